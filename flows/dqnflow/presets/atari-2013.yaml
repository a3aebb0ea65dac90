description: DQN as in Mnih et al. 2013, with the settings of deep_q_rl.
env:
  id: PongNoFrameskip-v4
  count: 1
  workers: 0
  stack: 4
  pixels:
    size: [84, 84]
    crop: {offset: [34, 0], size: [160, 160]}  # for Breakout, offset [42, 0]
  atari: {noop_max: 0, fire: false}
network:
  conv: mnih2013
  hidden: [256]
  init: normal
  layer_norm: false
  dueling: false
  normalize: false
  pixel_offset: 0
  pixel_scale: 255
  motion_scale: null
agent:
  gamma: 0.95
  n_step: 1
  double: false
  munchausen: null
  loss: squared
  clip_rewards: true
  return_scale: null
  life_loss: false
  target: {kind: none}
  epsilon: {end: 0.1, steps: 1_000_000}
optimizer:
  kind: rmsprop
  decay: 0.99
  lr: 2.0e-4
  lr_scale: {end: 1, after: 0, steps: 100_000}
  eps: 1.0e-6
replay: {capacity: 1_000_000, prefill: 100, prioritized: null}
train: {batch_size: 32, steps_per_update: 1, round_steps: 8, overlap: true, epoch_steps: 50_000}
eval: {episodes: 10, steps: 10_000, epsilon: 0.05, max_episode_steps: 100_000, q_states: 3_200}
gif: {stride: 2, fps: 20}
stop: {steps: 5_000_000}
