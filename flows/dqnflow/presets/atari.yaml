description: Our best recipe for Atari on a CPU. Set env.id to any game.
env:
  id: ALE/Pong-v5
  count: 16
  workers: auto  # the emulator holds the GIL, which would stall the updates
  stack: 4
  pixels: {size: [68, 68]}
  atari: {fire: true}
network:
  conv:
    - {channels: 16, kernel: 8, stride: 4}
    - {channels: 32, kernel: 4, stride: 2}
    - {channels: 32, kernel: 3, stride: 1}
  hidden: [256]
  layer_norm: true
  dueling: true
  pixel_offset: 32
  pixel_scale: 128
  motion_scale: 32
agent:
  gamma: 0.995
  n_step: 3
  munchausen: {bonus_from: online}
  loss: c51
  atoms: 51
  v_min: -5
  v_max: 20
  clip_rewards: true
  life_loss: true
  target: {period: 2_000}
  epsilon: {end: 0.01, steps: 60_000}
optimizer:
  lr: 5.0e-4
  eps: 1.5e-5
  lr_scale: {after: 500_000, steps: 2_000_000, end: 0.05}
replay:
  capacity: 500_000
  prefill: 8_000
  prioritized: {alpha: 0.5, beta: {start: 0.4, end: 0.4}}
train: {batch_size: 64, steps_per_update: 16, overlap: true, round_steps: 64}
eval: {episodes: 8, epsilon: 0.05, max_episode_steps: 27_000, q_states: 3_200}
gif: {stride: 2, fps: 20}
stop: {steps: 2_500_000}
