description: Swing a pendulum up and hold it, with SAC.
env: {id: Pendulum-v1, count: 8}
network: {hidden: [64, 64]}
agent: {kind: sac}
train: {steps_per_update: 2, epoch_steps: 6_000}
eval: {episodes: 48}  # the start decides much of a return, and fewer episodes would pick a lucky checkpoint
stop: {steps: 24_000}
