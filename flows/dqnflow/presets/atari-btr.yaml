description: Beyond The Rainbow, after Clark et al. 2025. It needs a GPU.
env:
  id: ALE/Pong-v5
  count: 64
  workers: auto
  stack: 4
  pixels: {size: [84, 84]}
  atari: {fire: false}
network:
  conv: impala
  impala: {channels: [32, 64, 64], pool: 6}
  hidden: [512]
  layer_norm: false
  dueling: true
  normalize: false
  pixel_offset: 0
  pixel_scale: 255
  motion_scale: null
  noisy: 0.5
agent:
  gamma: 0.997
  n_step: 3
  double: false
  loss: iqn
  iqn: {samples: 8, cosines: 64}
  munchausen: {alpha: 0.9, tau: 0.03, bonus_from: target}
  clip_rewards: true
  return_scale: null
  life_loss: false
  target: {period: 32_000}  # 500 updates
  epsilon: {end: 0.01, steps: 9_200_000, shape: exponential}  # a time constant of 2 million steps
optimizer:
  lr: 1.0e-4
  lr_scale: {end: 1, after: 0, steps: 100_000}
  eps: 1.953125e-5  # 0.005 / 256
  max_grad_norm: 10
replay:
  capacity: 1_048_576
  prefill: 200_000
  prioritized: {alpha: 0.2, beta: {start: 0.45, end: 0.45, steps: 100_000}}
train: {batch_size: 256, steps_per_update: 64, round_steps: 64, overlap: true, epoch_steps: 250_000}
eval: {episodes: 10, epsilon: 0.01, max_episode_steps: 27_000, q_states: 3_200}
gif: {stride: 2, fps: 20}
stop: {steps: 50_000_000}
