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
  trial:
    task: simulate
    at: end
    for_each: {env.kwargs.load: [0, 0.03], env.kwargs.noise: [0, 2]}
    with:
      episodes: 25
      step_response: {signal: speed, reference: target}
      plot: [speed, voltage, current]
      baselines:  # both tuned for this reward on these scenarios
        pid: {kp: 0.117, ki: 1.15, kd: 0.00055, tf: 0.001}
        lqr: {weights: {error: 1, voltage_change: 0.071}, integral_time: 0.125, sensor_noise: {speed: 0.15, current: 0.0024}}
  export:
    task: export
    at: end
    needs: [trial]
    when: ["trial.overshoot_max < 5", "trial.steady_state_error_max < 4"]
    with: {format: c}  # of the policy that the trial played
  register: {task: register, at: end, needs: [export], with: {name: motor}}
