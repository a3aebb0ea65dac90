# From this folder: dqnflow train linear.yaml
description: An unstable linear plant with a quadratic cost, for which the Riccati equation gives the best controller.
env:
  plant:
    state_space:
      A: [[0, 1, 0], [4, -0.2, 1], [0, 0, -3]]
      B: [[0], [0], [3]]
    sample_time: 0.05
    duration: 8
    parameters: {a: {nominal: 0, std: 1}, b: {nominal: 0, std: 1}, c: {nominal: 0, std: 1}}
    states: {angle: a, speed: b, torque: c}
    inputs: {command: {min: -10_000, max: 10_000}}  # never reached
    reward: {weights: {angle: 1, speed: 0.1, command: 0.05}}
pipeline:
  trial:
    task: simulate
    at: end
    with:
      episodes: 100
      baselines:
        lqr: {signal: angle, reference: 0, tracking: feedforward}
