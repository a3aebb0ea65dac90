extends: ppo.yaml
description: The same PPO, on Gymnasium's pendulum written as a plant.
env:
  id: null
  plant:
    ode: benchmarks.pendulum.model:dynamics
    output: benchmarks.pendulum.model:output
    solver: rk4
    sample_time: 0.05
    duration: 10
    parameters: {tilt: {min: -3.14159, max: 3.14159}, spin: {min: -1, max: 1}}
    states: {angle: tilt, turning: spin}
    inputs: {torque: {min: -2, max: 2}}
    outputs: [height, side, speed]
    observe: [height, side, speed]
    reward: {function: "benchmarks.pendulum.model:reward"}
