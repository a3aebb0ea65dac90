description: Pong with the field's usual frames and batches, and the 2013 convolutions. For `bench memory` and `bench cold`.
env:
  id: ALE/Pong-v5
  count: 16
  workers: auto
  stack: 4
  pixels: {size: [84, 84]}
  atari: {fire: true}
network: {conv: mnih2013, hidden: [256], layer_norm: true, dueling: true, pixel_offset: 32, pixel_scale: 128}
agent:
  loss: huber
  gamma: 0.99
  n_step: 5
  clip_rewards: true
  life_loss: true
  target: {period: 1_000}
  epsilon: {end: 0.01, steps: 40_000}
optimizer: {lr: 3.0e-4, eps: 1.5e-5}
replay: {capacity: 1_000_000, prefill: 8_000}
train: {batch_size: 32, steps_per_update: 4, overlap: true, round_steps: 64}
eval: {episodes: 8, epsilon: 0.05, max_episode_steps: 27_000, q_states: 3_200}
gif: {stride: 2, fps: 20}
stop: {steps: 1_000_000}
