description: Swing a pendulum up and hold it, with TD3.
extends: pendulum-ddpg
agent: {kind: td3}
