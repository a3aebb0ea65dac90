# From this folder: dqnflow train motor.yaml --name motor
description: Control a DC motor's speed, from its equations to tested C code.

env:
  plant:
    ode: motor:dynamics
    solver: rk4
    substeps: 2
    sample_time: 0.01
    duration: 0.6
    parameters:
      K: 0.05  # N·m/A
      L: 0.01  # H
      viscous: 1e-5  # N·m·s
      R: {nominal: 2, spread: spread}  # Ω
      J: {nominal: 1e-4, spread: spread}  # kg·m²
      dry: {nominal: 0.004, spread: spread}  # N·m
      spread: 0.2
      goal: {min: 120, max: 200}  # rad/s
      load: {min: 0, max: 0.04}  # N·m
      noise: {min: 0, max: 2.5}  # rad/s
    states: [speed, current]
    inputs: {voltage: {min: -24, max: 24, delay: 0.01}}
    outputs: {speed: {noise: noise}, current: {noise: 0.02}}
    references: {target: goal}
    units: {speed: rad/s, target: rad/s, current: A, voltage: V, load_torque: N·m}
    disturbances: {load_torque: {step: {time: 0.3, size: load}}}  # not measured
    errors: {error: {reference: target, output: speed, integral_band: 15, integral_limit: 1}}
    reward: {weights: {voltage_change: 2e-3}, function: "motor:reward"}
    operating_point: {speed: 160}

pipeline:
  train: {task: train_epoch}
  trial:
    task: simulate
    at: end
    with:
      episodes: 1000  # each with another motor, target, load and sensor
      requirements:
        - speed.overshoot < 5
        - speed.rise_time < 0.06
        - speed.steady_state_error < 3
        - current.max < 13
        - margins.phase_deg > 30
      pass_rate: 0.99
      step_response: {signal: speed, reference: target}
      plot: [speed, voltage, current]
      baselines:  # both tuned for this reward
        pid: {kp: 0.112, ki: 1.12, kd: 0.0004, tf: 0.00074}
        lqr: {weights: {error: 1, voltage_change: 0.073}, integral_time: 0.176, sensor_noise: {speed: 0.06, current: 0.005}}
  export: {task: export, at: end, needs: [trial], with: {format: c}}
  register: {task: register, at: end, needs: [export], with: {name: motor}}
