description: Steer a dot to the centre, the quickest check of learning from pixels.
env:
  id: MovingDot-v0
  count: 8
  stack: 1  # nothing here has a speed
  pixels: {size: [84, 84]}
network: {conv: mnih2013, hidden: [128], pixel_offset: 0}
agent:
  gamma: 0.5
  n_step: 1
  epsilon: {end: 0.1, steps: 8_000}
optimizer: {lr: 1.0e-3}
replay: {capacity: 20_000, prefill: 2_000}
train: {overlap: true, epoch_steps: 4_000}
eval: {episodes: 16}
stop: {steps: 16_000}
