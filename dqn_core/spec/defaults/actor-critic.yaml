# What DDPG, TD3 and SAC share.
- set:
    agent:
      target: {kind: soft}
