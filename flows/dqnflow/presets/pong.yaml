description: Pong on two cores, without a GPU.
env:
  id: PongNoFrameskip-v4
  count: 16
  workers: auto
  stack: 4
  pixels:  # the field between the paddles alone, at an eighth of the usual pixels
    size: [34, 26]
    crop: {offset: [34, 15], size: [160, 130]}
  atari: {fire: false}
network:
  conv:
    - {channels: 16, kernel: 4, stride: 2}
    - {channels: 32, kernel: 4, stride: 2}
  pixel_offset: 87
  pixel_scale: 32
  motion_scale: null
agent:
  gamma: 0.99
  n_step: 5
  munchausen: null
  loss: huber
  target: {period: 320}
  epsilon: {steps: 15_000}
optimizer:
  lr: 6.0e-4
  lr_scale: {after: 80_000, steps: 160_000, end: 0.07}
replay: {capacity: 60_000, prefill: 3_000, prioritized: null}
train:
  batch_size: 32
  steps_per_update: 4
  epoch_steps: 200_000  # an evaluation takes as long as 15,000 steps of training
  near_goal: {average_return: 6, epoch_steps: 25_000}  # the average lags the policy by some 30,000 steps
eval:
  episodes: 10
  epsilon: 0.001  # with no chance at all, a rally can repeat itself for ever
stop: {steps: 400_000, eval_return: 19}
