description: DQN as in Mnih et al. 2015 (Nature).
env:
  id: PongNoFrameskip-v4
  count: 1
  workers: 0
  stack: 4
  pixels: {size: [84, 84]}
  atari: {fire: false}
network:
  conv: nature
  hidden: [512]
  layer_norm: false
  dueling: false
  normalize: false
  pixel_offset: 0
  pixel_scale: 255
  motion_scale: null
agent:
  gamma: 0.99
  n_step: 1
  double: false
  munchausen: null
  loss: huber
  v_min: -10
  v_max: 10
  clip_rewards: true
  return_scale: null
  life_loss: true
  target: {period: 10_000}
  epsilon: {end: 0.1, after: 50_000, steps: 1_000_000}
optimizer:
  kind: rmsprop
  centered: true
  decay: 0.95
  lr: 2.5e-4
  lr_scale: {end: 1, after: 0, steps: 100_000}
  eps: 9.765625e-6  # 0.01 / 32²
replay: {capacity: 1_000_000, prefill: 50_000, prioritized: null}
train: {batch_size: 32, steps_per_update: 4, round_steps: 32, overlap: true}
eval: {episodes: 10, epsilon: 0.05, max_episode_steps: 27_000, q_states: 3_200}
gif: {stride: 2, fps: 20}
stop: {steps: 10_000_000}
