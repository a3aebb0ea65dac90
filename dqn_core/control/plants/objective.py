"""A step's reward, and whether it fails the episode."""

import math
from collections.abc import Mapping

from dqn_core.control.plants.parameters import Named, Parameters
from dqn_core.own_code.references import resolve
from dqn_core.spec.plant import Plant


class Objective:
    def __init__(self, plant: Plant) -> None:
        self._weights, self._fail = plant.reward.weights, plant.fail
        reward, fails = plant.reward.function, plant.fail and plant.fail.function
        self._reward = resolve(reward, "env.plant.reward.function") if reward else None
        self._fails = resolve(fails, "env.plant.fail.function") if fails else None

    def __call__(self, values: Mapping[str, float], p: Parameters, has_failed: bool = False) -> tuple[float, bool]:
        """`values` are the signals after the step, with each input as the action asked for it. `has_failed` says that
        the plant failed on the way there."""
        signals = Named(**values)
        reward = -sum(weight * signals[name] * signals[name] for name, weight in self._weights.items() if weight)
        if self._reward:
            reward += float(self._reward(signals, p.named))
        if self._fail and (has_failed or self.fails(signals, p)):
            return reward + p[self._fail.reward], True
        return float(reward), False

    def fails(self, signals: Named, p: Parameters) -> bool:
        for name, limits in self._fail.limits.items() if self._fail else ():
            if not p.get(limits.min, -math.inf) <= signals[name] <= p.get(limits.max, math.inf):
                return True
        return bool(self._fails and self._fails(signals, p.named))
