# From this folder: dqnflow train motor.yaml --name motor
description: Control a DC motor's speed, from a PID's log to tested C code.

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
    observe: [error, error_integral, speed, current, voltage]
    reward: {weights: {voltage_change: 2e-3}, function: "motor:reward"}
    operating_point: {speed: 160}
  stack: 2  # the change of speed, beside the current, tells the load
  count: 8

device: cpu
network: {hidden: [64, 64], layer_norm: true, normalize: running}
agent:
  kind: td3
  gamma: 0.85
  target: {tau: 0.1}
  td3: {target_noise: 0}
  noise: {sigma: {start: 0.15, end: 0.04, after: 3_000, steps: 12_000}}
optimizer: {lr: 3e-3, lr_scale: {end: 0.02, after: 20_000, steps: 80_000}}
train: {batch_size: 128, steps_per_update: 2, round_steps: 64, epoch_steps: 10_000}

pipeline:
  log:      {task: import_data, at: start, with: {file: pid_log.csv}}
  clone:    {task: train_epoch, needs: [log], set: {init.offline: true, agent.behavior_cloning: 0.02}, until: {steps: 3_000}}
  easy:     {task: train_epoch, needs: [clone], set: {env.kwargs.spread: 0.05}, until: {steps: 4_000}}
  hard:     {task: train_epoch, needs: [easy], set: {env.kwargs.spread: 0.3}, until: {steps: 93_000}}
  evaluate: {task: evaluate}
  trial:
    task: simulate
    at: end
    set: {env.kwargs.spread: 0.2}
    for_each: {env.kwargs.load: [0, 0.03], env.kwargs.noise: [0, 2]}
    with:
      checkpoint: last
      episodes: 20
      step_response: {signal: speed, reference: target}
      plot: [speed, voltage, current]
      baselines:  # both tuned for this reward on these scenarios
        pid: {kp: 0.117, ki: 1.15, kd: 0.00055, tf: 0.001}
        lqr: {weights: {error: 1, voltage_change: 0.071}, integral_time: 0.125, sensor_noise: {speed: 0.15, current: 0.0024}}
  export:
    task: export
    at: end
    needs: [trial]
    when: ["trial.overshoot_max < 5", "trial.steady_state_error_max < 10"]
    with: {format: c}  # of the policy that the trial played
  register: {task: register, at: end, needs: [export], with: {name: motor}}
