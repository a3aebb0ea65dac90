env: {id: Pendulum-v1, count: 8}
network: {hidden: [64, 64], normalize: true}
agent: {kind: "naf:Naf", options: {noise: 0.3}, gamma: 0.98, n_step: 3}
optimizer: {lr: 3.0e-3}
replay: {prefill: 1_600}
train: {batch_size: 128, round_steps: 64, epoch_steps: 6_000}
eval: {episodes: 24}
stop: {steps: 30_000}
