description: Balance a pole, in under half a minute.
env: {id: CartPole-v1}
train: {epoch_steps: 10_000}  # an evaluation of a balanced pole takes as long as these steps of training
gif: {stride: 2}  # real time
stop: {steps: 40_000}
