# Learning that does not depend on the units of observations and rewards.
- unless: {network.module: true}  # it may give the raw numbers a meaning
  set:
    network: {normalize: running}
- unless:  # each of these is stated in the simulator's own units of reward
    agent.clip_rewards: true
    agent.loss: c51
    agent.munchausen.tau: true
    agent.sac.initial_temperature: true
  set:
    agent: {return_scale: 1.0}
