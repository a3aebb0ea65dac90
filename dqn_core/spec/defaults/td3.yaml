- set:
    agent:
      target: {tau: 0.02}  # the targets move at every second update only
