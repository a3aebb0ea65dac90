# What DDPG, TD3 and SAC share.
- set:
    agent:
      target: {kind: soft, tau: 0.01}
    optimizer:
      lr: 1.0e-3
      lr_scale: {end: 0.1, after: {share: 0.5, min: 5_000}, steps: {share: 0.5, min: 5_000}}
    train: {batch_size: 128, steps_per_update: 1}
- unless: {stop: true, images: true}
  set:
    stop: {steps: 40_000}  # with an update at every step, this takes about a minute
- when: {images: true}
  set:
    optimizer: {lr: 3.0e-4}
    train: {batch_size: 64, steps_per_update: 4}
