# From this folder: dqnflow train water_tank.yaml
description: Bring a tank from any level to any other, and hold it there.
env:
  plant:
    ode: water_tank:dynamics
    sample_time: 1
    duration: 200
    parameters: {start: {nominal: 10, std: 3}, goal: {nominal: 10, std: 3}}
    states: {level: start}
    inputs: {pump: {min: 0, max: 10}}
    references: {target: goal}
    errors: {error: {reference: target, output: level}}
    reward: {weights: {error: 1, pump_change: 0.1}}
pipeline:
  trial:
    task: simulate
    at: end
    with:
      episodes: 100
      step_response: {signal: level, reference: target}
      baselines: {pid: pid}
