description: Pick a passenger up and drop them off, taking only legal actions.
env: {id: Taxi-v4, count: 8, action_mask: true}
network: {hidden: [], dueling: false}  # a table of Q values
agent: {n_step: 1}
optimizer: {lr: 5.0e-3}
train: {epoch_steps: 10_000}
eval: {episodes: 100}
gif: {fps: 4}
