"""A step's reward, and whether it fails the episode."""

from collections.abc import Callable
from typing import Any

from dqn_core.control.plants.arithmetic import where
from dqn_core.control.plants.parameters import Named, Parameters
from dqn_core.control.plants.tracing.branches import record
from dqn_core.control.plants.tracing.symbols import as_number
from dqn_core.own_code.references import resolve
from dqn_core.spec.plant import Plant


class Scorer:
    def __init__(self, plant: Plant) -> None:
        self._weights = plant.reward.weights
        self.bounds = [
            (name, side, bound)
            for name, limits in (plant.fail.limits if plant.fail else {}).items()
            for side, bound in ((1, limits.min), (-1, limits.max))
            if bound is not None
        ]
        """Each bound of `fail.limits`: its signal, 1 for a lower bound or −1 for an upper one, and its value."""
        reward, fails = plant.reward.function, plant.fail and plant.fail.function
        self._names = str(reward), str(fails)
        self._reward = resolve(reward, "env.plant.reward.function") if reward else None
        self.fail_function = resolve(fails, "env.plant.fail.function") if fails else None

    def reward(self, signals: Named, p: Parameters) -> Any:
        """The reward without that for failing. `signals` are those after a step, with inputs as the action asked."""
        reward = -sum(weight * signals[name] * signals[name] for name, weight in self._weights.items() if weight)
        if self._reward:
            reward += _evaluate(self._reward, self._names[0], signals, p, _reward_as_number)
        return as_number(reward)

    def margins(self, signals: Named, p: Parameters) -> list[Any]:
        """How far inside each of `bounds` its signal is."""
        return [side * (signals[name] - p[bound]) for name, side, bound in self.bounds]

    def failures(self, signals: Named, p: Parameters) -> Any:
        """The number of bounds that are broken, or else 1 if the plant's function says that the episode fails."""
        count = sum(where(margin >= 0, 0.0, 1.0) for margin in self.margins(signals, p))
        if self.fail_function and (p.is_symbolic or not count):
            fails = _evaluate(self.fail_function, self._names[1], signals, p, lambda said: where(said, 1.0, 0.0))
            count = where(count > 0, count, fails)
        return as_number(count)


def _reward_as_number(returned: Any) -> Any:
    return as_number(returned.item() if hasattr(returned, "item") else returned)


def _evaluate(function: Any, name: str, signals: Named, p: Parameters, as_result: Callable[[Any], Any]) -> Any:
    if not p.is_symbolic:
        return as_result(function(signals, p.named))
    return record(function, name, lambda copy: [as_result(copy(Named(**vars(signals)), p.named))])[0]
