"""Tiny simulators whose right answers are known."""

import gymnasium as gym
import numpy as np


class Recall(gym.Env):
    """Answer a cue; the reward for it comes one step later, so only bootstrapping can learn it."""

    def __init__(self, continuous=False):
        self.observation_space = gym.spaces.Box(-1, 1, (3,))
        self.action_space = gym.spaces.Box(np.float32([1]), np.float32([5])) if continuous else gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cue, self.earned = int(self.np_random.integers(2)), None
        return np.float32([2 * self.cue - 1, 0, 0]), {}

    def step(self, action):
        if self.earned is not None:
            return np.zeros(3, np.float32), self.earned, True, False, {}
        discrete = isinstance(self.action_space, gym.spaces.Discrete)
        self.earned = float(action == self.cue) if discrete else max(-1, 1 - abs(float(action[0]) - 2 - 2 * self.cue))
        return np.float32([0, 1, self.earned]), 0.0, False, False, {}


class Counter(gym.Env):
    """Counts up from 100 × its episode's number. Instances take their lengths from `lengths` in turn."""

    made = 0
    observation_space = gym.spaces.Box(0, 1e6, (1,))
    action_space = gym.spaces.Discrete(2)

    def __init__(self, lengths=(3,), rewards=(1.0,), lose_life_at=None, truncate=False):
        self.length = lengths[Counter.made % len(lengths)]
        Counter.made += 1
        self.rewards, self.lose_life_at, self.truncate, self.episode = rewards, lose_life_at, truncate, 0

    def reset(self, *, seed=None, options=None):
        self.episode, self.steps = self.episode + 1, 0
        return np.float32([100 * self.episode]), {}

    def step(self, action):
        self.steps += 1
        ends, reward = self.steps == self.length, self.rewards[(self.steps - 1) % len(self.rewards)]
        flags = np.uint8(ends and not self.truncate), np.uint8(ends and self.truncate)
        return (
            np.float32([100 * self.episode + self.steps]),
            reward,
            *flags,
            {"life_lost": self.steps == self.lose_life_at},
        )


class Gamble(gym.Env):
    """One step. Action 0 pays 0 or 10, at even odds, and action 1 pays 4. A continuous action `a` pays −a²."""

    observation_space = gym.spaces.Box(-1, 1, (1,))

    def __init__(self, continuous=False):
        self.action_space = gym.spaces.Box(-1, 1, (1,)) if continuous else gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return np.ones(1, np.float32), {}

    def step(self, action):
        if isinstance(self.action_space, gym.spaces.Box):
            reward = -(float(action[0]) ** 2)
        else:
            reward = 4.0 if action else 10.0 * self.np_random.integers(2)
        return np.ones(1, np.float32), reward, True, False, {}


gym.register("Gamble-v0", Gamble)
gym.register("Recall-v0", Recall)
gym.register("Counter-v0", Counter)

GAMBLE = "tests.support.toys:Gamble-v0"
RECALL = "tests.support.toys:Recall-v0"
COUNTER = "tests.support.toys:Counter-v0"

AGENTS = {
    "dqn": {},
    "no-target": {"agent.target.kind": "none", "agent.loss": "squared", "optimizer.kind": "rmsprop"},
    "double-dueling-soft": {
        "agent.double": True,
        "network.dueling": True,
        "agent.target": {"kind": "soft", "tau": 0.1},
    },
    "qr-dqn": {"agent.loss": "quantile", "agent.atoms": 8},
    "rainbow": {
        "agent": {"loss": "c51", "atoms": 11, "v_min": -2, "v_max": 2, "double": True, "n_step": 2},
        "agent.epsilon": {"start": 0, "end": 0},
        "network": {"dueling": True, "noisy": 0.5},
        "replay.prioritized": {},
    },
    "munchausen": {"agent.munchausen": {}},
    "munchausen-c51": {"agent": {"munchausen": {}, "loss": "c51", "atoms": 21, "v_min": -2, "v_max": 2}},
    "munchausen-online": {"agent.munchausen": {"bonus_from": "online"}},
    "iqn": {"agent": {"loss": "iqn", "double": True}},
    "btr": {
        "agent": {"loss": "iqn", "munchausen": {}, "n_step": 2},
        "network": {"dueling": True, "noisy": 0.5},
        "replay.prioritized": {},
    },
    "sac": {"agent": {"kind": "sac", "sac": {"initial_temperature": 0.05}, "target": {"tau": 0.1}}},
    "ddpg": {"agent.kind": "ddpg", "agent.noise": {"kind": "ou"}, "agent.target.tau": 0.1},
    "td3": {"agent.kind": "td3", "agent.target.tau": 0.1, "replay.prioritized": {}},
}
"""Overrides for each member of the family."""


def is_continuous(overrides):
    return overrides.get("agent.kind", overrides.get("agent", {}).get("kind", "dqn")) != "dqn"
