# DDPG, and TD3 too.
- set:
    agent:
      noise:
        sigma: {start: 0.3, end: 0.1, steps: {share: 0.5, min: 5_000, max: 100_000}}
