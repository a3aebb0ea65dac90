# Learning from recorded data, where nothing corrects the value of an action that was never taken.
- when: {offline: true, actions: discrete}
  unless: {agent.conservative: true}
  set:
    agent: {conservative: 1.0, cautious_online: false}
- when: {offline: true, actions: box}
  unless: {agent.behavior_cloning: true}
  set:
    agent: {behavior_cloning: 0.1, cautious_online: false}
- when: {init.offline: true, actions: box}
  set:
    stop: {steps: 25_000}  # as many updates as DQN's default makes
