# From this folder: dqnflow train servo.yaml
description: Position a motor whose equations are stiff, with poles at -59 and -1,450,000 per second.
env:
  plant:
    ode: servo:dynamics
    sample_time: 0.002
    duration: 0.2
    parameters:
      K: 0.0274  # N·m/A
      L: 2.75e-6  # H
      R: {nominal: 4, spread: 0.1}  # Ω
      J: {nominal: 3.2284e-6, spread: 0.1}  # kg·m²
      friction: 3.5077e-6  # N·m·s
      goal: {min: -1, max: 1}  # rad
      load: {min: -0.01, max: 0.01}  # N·m
    states: [angle, speed, current]
    inputs: {voltage: {min: -12, max: 12}}
    outputs: {angle: {resolution: 0.001534}}
    references: {target: goal}
    disturbances: {load_torque: {step: {time: 0.1, size: load}}}
    errors: {error: {reference: target, output: angle}}
    units: {angle: rad, voltage: V}
    reward: {weights: {error: 1, voltage_change: 1e-4}}
pipeline:
  trial:
    task: simulate
    at: end
    with:
      episodes: 100
      step_response: {signal: angle, reference: target}
      baselines: {pid: pid}
