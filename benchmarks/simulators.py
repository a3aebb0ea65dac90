"""Two small simulators of `bench defaults` that no package registers. Importing this module registers them."""

import gymnasium as gym
import numpy as np


class BitFlip(gym.Env):
    """Flip one bit a step until all match a random goal (Andrychowicz et al. 2017). Every other step costs 1."""

    def __init__(self, bits=15):
        keys = ("observation", "achieved_goal", "desired_goal")
        self.observation_space = gym.spaces.Dict({key: gym.spaces.MultiBinary(bits) for key in keys})
        self.action_space = gym.spaces.Discrete(bits)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state = self.goal = None
        while np.array_equal(self.state, self.goal):
            self.state, self.goal = self.np_random.integers(2, size=(2, self.action_space.n), dtype=np.int8)
        return self._observation(), {}

    def step(self, action):
        self.state[action] ^= 1
        reward = float(self.compute_reward(self.state, self.goal, {}))
        return self._observation(), reward, reward == 0, False, {"is_success": reward == 0}

    def compute_reward(self, achieved_goal, desired_goal, info):
        return (achieved_goal == desired_goal).all(-1) - 1.0

    def _observation(self):
        return {"observation": self.state.copy(), "achieved_goal": self.state.copy(), "desired_goal": self.goal.copy()}


def pendulum_without_velocity(**kwargs):
    """Gymnasium's Pendulum, which shows only the cosine and the sine of its angle."""
    env = gym.make("Pendulum-v1", **kwargs).unwrapped
    return gym.wrappers.TransformObservation(env, lambda observation: observation[:2], gym.spaces.Box(-1, 1, (2,)))


gym.register("BitFlip15-v0", BitFlip, max_episode_steps=15)
gym.register("PendulumWithoutVelocity-v0", pendulum_without_velocity, max_episode_steps=200)
