# From this folder: dqnflow train quadruple_tank.yaml
description: Two pumps hold two levels of four tanks, which first respond the wrong way.
env:
  plant:
    ode: quadruple_tank:dynamics
    solver: rk4
    sample_time: 10
    duration: 3000
    parameters:
      k1: {nominal: 3.14, spread: 0.03}  # cm³/(V·s)
      k2: {nominal: 3.29, spread: 0.03}
      valve1: {nominal: 0.43, spread: 0.03}  # the share that goes to the lower tank
      valve2: {nominal: 0.34, spread: 0.03}
      step1: {min: -1.5, max: 1.5}  # cm
      step2: {min: -1.5, max: 1.5}
      hole: {min: 0, max: 0.5}  # cm³/s
    states: {h1: 12.44, h2: 13.17, h3: 4.73, h4: 4.99}
    inputs: {v1: {min: 0, max: 10, initial: 3.15}, v2: {min: 0, max: 10, initial: 3.15}}
    outputs: {h1: {noise: 0.02}, h2: {noise: 0.02}}
    references:
      r1: {constant: 12.44, step: {time: 100, size: step1}}
      r2: {constant: 13.17, step: {time: 100, size: step2}}
    disturbances: {leak: {step: {time: 1800, size: hole}}}
    errors:
      e1: {reference: r1, output: h1, integral_limit: 1000}
      e2: {reference: r2, output: h2, integral_limit: 1000}
    units: {h1: cm, h2: cm, h3: cm, h4: cm, v1: V, v2: V}
    fail: {limits: {h1: {max: 20}, h2: {max: 20}, h3: {max: 20}, h4: {max: 20}}, reward: -200}
    reward: {weights: {e1: 0.1, e2: 0.1, v1_change: 0.1, v2_change: 0.1}}
pipeline:
  trial:
    task: simulate
    at: end
    with:
      episodes: 100
      requirements:
        - h1.steady_state_error < 0.05
        - h2.steady_state_error < 0.05
        - e1.rms < 0.4
        - e2.rms < 0.5
        - h3.max < 10
        - h4.max < 10
        - v1.max < 6
        - v2.max < 6
      step_response: {signal: h1, reference: r1}
      baselines:
        pi:  # each level is paired with the other side's pump
          kind: pid
          loops: {v2: {error: e1, kp: 0.25, ki: 0.00125}, v1: {error: e2, kp: 0.25, ki: 0.00125}}
        lqr: lqr
  export: {task: export, at: end, needs: [trial], with: {format: [c, fmu, m]}}
