# Learning through the plant. What depends on the plant itself is in planning/closed_loop.py.
- set:
    env: {count: 32}
    network: {hidden: [32, 32], activation: tanh}
    agent:
      target: {kind: none}
    optimizer:
      lr: 5.0e-3
      betas: [0.8, 0.95]
      lr_scale: {end: 0.01}
    replay: {prefill: 0}
    eval: {episodes: 32, q_states: 0}
- when: {offline: true}
  set:
    train: {batch_size: 256, steps_per_update: 4}
- when: {network.recurrent: true}
  set:
    network:
      recurrent: {size: 16}
