# From this folder: dqnflow train dead_time.yaml
description: Three lags of a second behind a dead time of fifteen, which is 30 samples.
env:
  plant:
    transfer_function: {num: [gain], den: [[1, 1], [1, 1], [1, 1]], delay: 15}
    sample_time: 0.5
    duration: 150
    parameters: {gain: {nominal: 1, spread: 0.1}, goal: {min: -1, max: 1}, size: {min: -0.5, max: 0.5}}
    inputs: {valve: {min: -3, max: 3}}
    outputs: {quality: {noise: 0.005}}
    references: {target: goal}
    disturbances: {load: {step: {time: 70, size: size}}}
    errors: {error: {reference: target, output: quality}}
    reward: {weights: {error: 1, valve_change: 0.1}}
pipeline:
  trial:
    task: simulate
    at: end
    with:
      episodes: 100
      step_response: {signal: quality, reference: target}
      baselines: {pid: pid}
