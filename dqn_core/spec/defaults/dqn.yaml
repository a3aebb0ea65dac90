# DQN: double and dueling, with 3-step returns.
- set:
    network: {dueling: true}
    agent:
      n_step: 3
      double: true
      target: {period: 256}
      epsilon: {end: 0.03, steps: {share: 0.15, min: 1_500, max: 100_000}}
    optimizer:
      lr: 1.5e-3
      lr_scale: {end: 0.05, steps: {share: 1.0, min: 10_000}}
    train: {batch_size: 64, round_steps: 64}
- when: {tabular: true}  # numbered states share nothing, and hidden layers would only mix their values up
  unless: {network.hidden: true, network.recurrent: true, network.module: true, agent.loss: iqn, env.stack: true}
  set:
    network: {hidden: [], dueling: false}
    agent: {n_step: 1}
    optimizer: {lr: 5.0e-3}
- when: {images: true}
  set:
    optimizer: {lr: 5.0e-4, eps: 1.5e-5}
    train: {batch_size: 32}
- when: {images: true, atari: true}
  set:
    agent:
      gamma: 0.995
      double: false
      target: {period: 2_000}
      epsilon: {end: 0.01, steps: {share: 0.024, min: 1_500, max: 250_000}}
    optimizer:
      lr_scale: {after: {share: 0.2, min: 2_000}, steps: {share: 0.8, min: 8_000}}
    replay: {prefill: {share: 0.05, min: 1_000, max: 8_000}}
    train: {batch_size: 64, steps_per_update: 16, overlap: true}
- when: {images: true, atari: true}  # Seaquest gains from long returns, and Breakout stalls on them
  unless: {agent.n_step: true, own_class: true, offline: true}
  set:
    agent:
      n_step: 10
      n_step_scale: {end: 0.1, steps: {share: 0.5, min: 5_000}, shape: exponential}
- when: {images: true, atari: true, agent.n_step_scale: true}  # at the recipe's pace, whatever n it starts from
  set:
    agent:
      n_step_scale: {steps: {share: 0.5, min: 5_000}, shape: exponential}
- when: {images: true, atari: true}
  unless: {imports: true}
  set:
    replay: {capacity: 500_000}
- when: {images: true, atari: true}
  unless:
    own_class: true  # its target or its loss may be written for one value and one weight for each action
    agent.clip_rewards: [false]  # these atoms cover clipped rewards only
  set:
    agent:
      munchausen: {bonus_from: online}
      loss: c51
      v_min: -5
      v_max: 20
    replay:
      prioritized: {alpha: 0.5, beta: {start: 0.4, end: 0.4}}
