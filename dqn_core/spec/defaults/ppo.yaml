- set:
    agent:
      target: {kind: none}
    optimizer:
      lr: 1.0e-3
      lr_scale: {end: 0.05, steps: {share: 1.0}}
      eps: 1.0e-5
      max_grad_norm: 0.5
    replay: {prefill: 0, capacity: 131_072}  # only the newest round is read, but less means many small files
    train: {round_steps: 2_048, batch_size: 128}
- when: {copies: true}
  unless: {atari: true}
  set:
    env: {count: 8}
- when: {actions: discrete}
  set:
    agent:
      ppo: {entropy_weight: 0.01}
- when: {actions: box}
  set:
    agent:
      ppo: {entropy_weight: 0.005}  # with less noise, Hopper settles for a dive forwards
    train: {batch_size: 64}
- unless: {images: true}
  set:
    network: {hidden: [64, 64], activation: tanh}
- when: {images: true}
  set:
    agent:
      ppo: {epochs: 4}
    optimizer: {lr: 5.0e-4}
    replay: {capacity: 4_096}
    train: {round_steps: 1_024}
