description: Balance a pole, in about a minute.
env: {id: CartPole-v1}
stop: {steps: 50_000}
