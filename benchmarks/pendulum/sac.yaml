description: SAC with the defaults of RLtools 2.2.1.
env: {id: Pendulum-v1, count: 1}
network: {hidden: [64, 64], activation: relu, layer_norm: false, normalize: false}
agent:
  kind: sac
  gamma: 0.99
  n_step: 1
  loss: squared
  return_scale: null
  target: {kind: soft, tau: 0.005}
  sac: {initial_temperature: 0.5}
optimizer: {lr: 1.0e-3, eps: 1.0e-7, lr_scale: {end: 1}, max_grad_norm: null}
replay: {capacity: 100_000}
train: {batch_size: 100, steps_per_update: 1, threads: 1}
