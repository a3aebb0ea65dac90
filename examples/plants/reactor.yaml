# From this folder: dqnflow train reactor.yaml
description: Hold a chemical reactor near its unstable steady state, from which it either ignites or goes out.
env:
  plant:
    ode: reactor:dynamics
    sample_time: 3
    duration: 480
    parameters:
      transfer: {nominal: 5e4, spread: 0.05}  # J/(min·K)
      goal: {min: 345, max: 355}  # K
      warmer: {min: -5, max: 5}
    states: {concentration: 0.5, temperature: 350}
    inputs: {coolant: {min: 270, max: 330, initial: 300}}
    outputs: {temperature: {noise: 0.05}}
    references: {target: goal}
    disturbances: {feed: {constant: 350, step: {time: 240, size: warmer}}}
    errors: {error: {reference: target, output: temperature}}
    units: {temperature: K, coolant: K}
    fail: {limits: {temperature: {max: 400}}, reward: -10_000}
    reward: {weights: {error: 1, coolant_change: 0.01}}
pipeline:
  trial:
    task: simulate
    at: end
    with:
      episodes: 100
      step_response: {signal: temperature, reference: target}
      baselines: {pid: pid}
