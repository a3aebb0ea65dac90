description: Swing a pendulum up and hold it, with SAC.
env: {id: Pendulum-v1, count: 8}
network: {hidden: [64, 64], normalize: true}
agent:
  kind: sac
  gamma: 0.98
  n_step: 3
  loss: squared
  target: {tau: 0.02}
optimizer:
  lr: 3.0e-3
  lr_scale: {end: 0.1, after: 12_000, steps: 12_000}
replay: {capacity: 100_000, prefill: 1_600}
train: {batch_size: 128, steps_per_update: 4, round_steps: 64, epoch_steps: 8_000}
eval: {episodes: 96}  # the start decides much of a return, and fewer episodes would pick a lucky checkpoint
stop: {steps: 24_000}
