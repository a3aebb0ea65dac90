"""Simulators with goals, whose episodes can be worked out by hand."""

from typing import ClassVar

import gymnasium as gym
import numpy as np

FAR = 100.0


class Walk(gym.Env):
    """Walks from `start` one unit a step, whatever the action. It earns 0 at its goal, and −1 elsewhere.

    Each start is 10 beyond the last, up to 40. An episode is cut after `length` steps, and crashes at `crash_at`.
    """

    def __init__(self, goal=FAR, length=4, ends=False, crash_at=None, tolerance=0.5, box=False, reports=False):
        line = gym.spaces.Box(-np.inf, np.inf, (1,))
        self.observation_space = gym.spaces.Dict(dict.fromkeys(("observation", "achieved_goal", "desired_goal"), line))
        self.action_space = gym.spaces.Box(-1, 1, (1,)) if box else gym.spaces.Discrete(2)
        self.distance, self.length, self.ends, self.crash_at = goal, length, ends, crash_at
        self.tolerance, self.reports = tolerance, reports

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.start, self.steps = 10 * self.np_random.integers(5), 0
        return self.observe(), {}

    def observe(self):
        place, goal = np.float32([self.start + self.steps]), np.float32([self.start + self.distance])
        return {"observation": np.float32([self.steps]), "achieved_goal": place, "desired_goal": goal}

    def step(self, action):
        self.steps += 1
        seen, crashed = self.observe(), self.steps == self.crash_at
        hit = abs(self.steps - self.distance) < self.tolerance
        info = {"cost": self.steps / 8, "crashed": crashed} | ({"is_success": hit} if self.reports else {})
        reward = np.asarray(self.compute_reward(seen["achieved_goal"], seen["desired_goal"], info)).item() - 5 * crashed
        return seen, reward, crashed or (self.ends and hit), self.steps == self.length, info

    def compute_reward(self, achieved_goal, desired_goal, info):
        return (np.abs(achieved_goal - desired_goal).sum(-1) < self.tolerance) - 1.0


class WithTerminated(Walk):
    def compute_terminated(self, achieved_goal, desired_goal, info):
        return self.ends and bool(np.linalg.norm(achieved_goal - desired_goal) < self.tolerance)


class Unimplemented(Walk):
    def compute_terminated(self, achieved_goal, desired_goal, info):
        raise NotImplementedError


class OneAtATime(Walk):
    def compute_reward(self, achieved_goal, desired_goal, info):
        achieved_goal -= desired_goal
        return 0.0 if np.linalg.norm(achieved_goal) < self.tolerance else -1.0

    def step(self, action):
        _, *rest = super().step(action)
        return self.observe(), *rest


class WithCost(Walk):
    """Reads a cost from one info, or from one for each row."""

    def compute_reward(self, achieved_goal, desired_goal, info):
        cost = np.array([each["cost"] for each in info]) if achieved_goal.ndim > 1 else info["cost"]
        return super().compute_reward(achieved_goal, desired_goal, info) - cost


class Dense(Walk):
    def compute_reward(self, achieved_goal, desired_goal, info):
        return -np.abs(achieved_goal - desired_goal).sum(-1)


class Bonus(Walk):
    def compute_reward(self, achieved_goal, desired_goal, info):
        return 1000 * (super().compute_reward(achieved_goal, desired_goal, info) + 1)


class MovingGoal(WithCost):
    """Scores a step by the goal that was shown before it, which is always the next place."""

    def observe(self):
        seen = super().observe()
        return seen | {"desired_goal": seen["achieved_goal"] + 1}

    def step(self, action):
        seen, _, *rest, info = super().step(action)
        return seen, -info["cost"], *rest, info


class Faulty(Walk):
    FAULTS: ClassVar = {
        "ignores the goal": lambda reward, info: reward * 0 - 1,
        "multiplies": lambda reward, info: reward * info["cost"],
        "overrides": lambda reward, info: np.where(info["crashed"], -10, reward),
        "reads success": lambda reward, info: reward + info["is_success"],
    }

    def __init__(self, fault):
        super().__init__(reports=True)
        self.fault = self.FAULTS[fault]

    def compute_reward(self, achieved_goal, desired_goal, info):
        return self.fault(super().compute_reward(achieved_goal, desired_goal, info), info)


class Doubled(gym.RewardWrapper):
    def reward(self, reward):
        return 2 * float(reward)


class DoubledInStep(gym.Wrapper):
    def step(self, action):
        seen, reward, *rest = self.env.step(action)
        return seen, 2 * reward, *rest


class Shrunk(gym.ObservationWrapper):
    def observation(self, observation):
        return {key: value / 10 for key, value in observation.items()}


class ShrunkWithReward(Shrunk):
    def compute_reward(self, achieved_goal, desired_goal, info):
        return self.env.unwrapped.compute_reward(10 * achieved_goal, 10 * desired_goal, info)


class NoReward(Walk):
    def __getattribute__(self, name):
        if name == "compute_reward":
            raise AttributeError(name)
        return super().__getattribute__(name)


for simulator in (
    Walk,
    WithTerminated,
    Unimplemented,
    OneAtATime,
    WithCost,
    Dense,
    Bonus,
    MovingGoal,
    Faulty,
    NoReward,
):
    gym.register(f"Goal{simulator.__name__}-v0", simulator)
gym.register("GoalVector-v0", lambda **kwargs: gym.vector.SyncVectorEnv([lambda: Walk(**kwargs)] * 2))


def walk(kind="Walk", wrappers=(), **kwargs):
    """The `env` section for one of these simulators."""
    return {"id": f"{__name__}:Goal{kind}-v0", "kwargs": kwargs, "wrappers": [f"{__name__}:{w}" for w in wrappers]}
