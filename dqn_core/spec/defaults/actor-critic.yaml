# What DDPG, TD3 and SAC share.
- set:
    agent:
      target: {kind: soft, tau: 0.01}
    optimizer:
      lr: 1.0e-3
      lr_scale: {end: 0.1, after: {share: 0.5}, steps: {share: 0.5}}
    train: {batch_size: 128, steps_per_update: 1}
- when: {images: true}
  set:
    optimizer: {lr: 3.0e-4}
    train: {batch_size: 64, steps_per_update: 4}
