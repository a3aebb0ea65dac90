description: PPO with the defaults of RLtools 2.2.1, on rollouts of 4 × 1,024 steps in 2 epochs of batches of 256.
env: {id: Pendulum-v1, count: 4}
network: {hidden: [64, 64], activation: relu, layer_norm: false, normalize: false}
agent:
  kind: ppo
  gamma: 0.99
  return_scale: null
  ppo: {epochs: 2, clip: 0.2, gae_lambda: 0.95, entropy_weight: 0.01, initial_std: 0.5}
optimizer: {lr: 1.0e-3, eps: 1.0e-7, lr_scale: {end: 1}, max_grad_norm: null}
train: {round_steps: 4_096, batch_size: 256, threads: 1}
