description: Land on the moon with dueling double DQN. It needs the extra box2d.
env: {id: LunarLander-v3, count: 8}
train: {epoch_steps: 20_000}
eval: {episodes: 24}
gif: {stride: 2}
stop: {steps: 300_000, eval_return: 240}
