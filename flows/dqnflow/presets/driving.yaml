description: Keep a car in its lane among traffic, with DDPG.
env: {id: Driving-v0, count: 8}
network: {hidden: [64, 64], layer_norm: false, normalize: true}
agent:
  kind: ddpg
  gamma: 0.95
  n_step: 3
  return_scale: null
  target: {tau: 0.02}
  noise:
    kind: ou
    theta: 0.3
    sigma: {start: 0.25, end: 0.05, steps: 20_000}
optimizer: {lr: 2.0e-3}
actor_optimizer: {lr: 5.0e-4}
replay: {capacity: 10_000_000, prefill: 2_000}
train: {steps_per_update: 4, round_steps: 64, epoch_steps: 5_000}
eval: {episodes: 16}
gif: {fps: 10}
stop: {steps: 20_000}
