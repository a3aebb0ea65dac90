# What all algorithms that learn from replay share.
- set:
    network: {hidden: [128, 128], layer_norm: true}
    agent: {loss: squared}  # Huber's caps the rare large errors at a failure, and values then overshoot
- unless: {imports: true}  # replay then grows to hold them
  set:
    replay: {capacity: {share: 1.0, min: 100_000, max: 1_000_000}}
- when: {replay.prioritized: true}
  set:
    replay:
      prioritized:
        beta: {steps: {share: 1.0, min: 10_000}}
