# Learning that does not depend on the units of observations and rewards.
- unless: {network.module: true}  # it may give the raw numbers a meaning
  set:
    network: {normalize: running}
- unless: &in_units_of_reward  # whoever states one of these means the simulator's own rewards
    agent.clip_rewards: true
    agent.v_min: true
    agent.v_max: true
    agent.munchausen.tau: true
    agent.sac.initial_temperature: true
  set:
    agent: {return_scale: 1.0}
- when: {kind: [dqn, ddpg, td3, sac]}
  unless: {<<: *in_units_of_reward, agent.loss: c51}  # C51's atoms end at ±10
  set:
    agent: {return_scale: 3.0}  # the gaps between actions' values then stand clear of the optimiser's noise
