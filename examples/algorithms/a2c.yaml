env: {id: CartPole-v1, count: 8}
network: {hidden: [64, 64], activation: tanh, normalize: running}
agent: {kind: "a2c:A2C", return_scale: 1}
optimizer: {lr: 2.0e-3, max_grad_norm: 0.5}
replay: {prefill: 0}
train: {round_steps: 64, epoch_steps: 4_000}
stop: {steps: 40_000}
