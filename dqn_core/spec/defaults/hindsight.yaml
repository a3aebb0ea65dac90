# Hindsight replay.
- when: {replay.hindsight: true}
  set:
    agent:
      n_step: 1  # the later steps of a sum were taken towards another goal
      gamma: 0.98
