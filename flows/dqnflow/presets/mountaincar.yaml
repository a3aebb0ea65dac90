description: Rock a weak car out of a valley.
env: {id: MountainCar-v0, count: 8}
eval: {episodes: 24}
train: {epoch_steps: 12_000}
stop: {steps: 120_000}
