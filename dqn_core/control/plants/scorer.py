"""A step's reward, and whether it fails the episode."""

import math

from dqn_core.control.plants.parameters import Named, Parameters
from dqn_core.own_code.references import resolve
from dqn_core.spec.plant import Plant


class Scorer:
    def __init__(self, plant: Plant) -> None:
        self._weights, self._limits = plant.reward.weights, plant.fail.limits if plant.fail else {}
        reward, fails = plant.reward.function, plant.fail and plant.fail.function
        self._reward = resolve(reward, "env.plant.reward.function") if reward else None
        self.fail_function = resolve(fails, "env.plant.fail.function") if fails else None

    def reward(self, signals: Named, p: Parameters) -> float:
        """The reward without that for failing. `signals` are those after a step, with inputs as the action asked."""
        reward = -sum(weight * signals[name] * signals[name] for name, weight in self._weights.items() if weight)
        return float(reward + float(self._reward(signals, p.named)) if self._reward else reward)

    def fails(self, signals: Named, p: Parameters) -> bool:
        for name, limits in self._limits.items():
            if not p.get(limits.min, -math.inf) <= signals[name] <= p.get(limits.max, math.inf):
                return True
        return bool(self.fail_function and self.fail_function(signals, p.named))
