"""Tuning a `pid` baseline for a plant's own reward, by playing many candidates on equal episodes.

Gains are first scattered over several decades, which finds their signs and a stable loop, and the best are then
refined by an evolution strategy. No linear model is needed, so limits, dead time and rounding count as they are.
"""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from dqn_core.control.plants.batch import PlantBatch
from dqn_core.control.plants.columns import Status
from dqn_core.control.plants.episodes import Episodes
from dqn_core.control.plants.parameters import Parameters
from dqn_core.control.trials.evolution import EvolutionStrategy
from dqn_core.control.trials.pairing import StepTests, Target, paired_loops
from dqn_core.control.trials.pid import Limits, PidLaw, pid_controller
from dqn_core.seeds import derive_seed
from dqn_core.spec.loop import Loop


class Effort(NamedTuple):
    scattered: int
    """The candidates of the first search."""
    population: int
    episodes: int
    """The episodes on which one generation is judged."""
    generations: int


_COMPILED, _IN_PYTHON = Effort(768, 32, 8, 50), Effort(128, 12, 3, 30)
_SETTLED = 2e-3  # the search ends when a generation's median candidate is this near to its best


class Ranking(NamedTuple):
    """How candidates have done. One that fails less is better, whatever its cost, so that none gains by failing."""

    lost: np.ndarray
    """The share of the episodes' steps that failures cut off."""
    cost: np.ndarray

    @property
    def order(self) -> np.ndarray:
        return np.lexsort((self.cost, self.lost))


class PidTuner:
    """Tunes loops on episodes of its own, which depend on no run's seed and are in no trial."""

    def __init__(self, batch: PlantBatch, limits: Limits = None) -> None:
        self._plant = plant = batch.plant
        self._batch, self._limits = batch, limits
        self._effort = _IN_PYTHON if self._batch.obstacle else _COMPILED
        p = Parameters(plant.parameters)
        if not (any(map(p.is_drawn, plant.parameters)) or any(p[each.noise] for each in plant.sensors.values())):
            self._effort = self._effort._replace(episodes=1)  # they are all alike
        self._seeds: Iterator[int] = (derive_seed(0, "pid tuning", number) for number in itertools.count())
        self._rng = np.random.default_rng(0)
        self._tests = StepTests(batch, self._fresh(4))
        self._failing_is_bad = not plant.fail or p[plant.fail.reward] <= 0

    def pair_and_tune(self, targets: list[Target]) -> list[Loop]:
        """Tune a loop for each target. Other outputs, such as a pendulum's angle, get loops where the plant needs
        them: if that halves the failures, or a cost that has a weight on them."""
        plant, seeds = self._plant, self._fresh(4 * self._effort.episodes)
        plain = self.tune(paired_loops(targets, self._tests))
        ours = self._play(plain, _gains_of(plain)[None], seeds)
        others = [name for name in plant.sensors if name not in dict(targets)]
        others = [name for name in others if ours.lost[0] or plant.reward.weights.get(name)]
        if not others:
            return plain
        levels = [(name, 0.0 if plant.reward.weights.get(name) else self._tests.first_reading(name)) for name in others]
        added = [paired_loops([level], self._tests)[0] for level in levels]
        wider = self.tune([Loop(*loop[:3]) for loop in plain] + added, without_integral=len(added))
        theirs = self._play(wider, _gains_of(wider)[None], seeds)
        halves_cost = theirs.lost[0] == ours.lost[0] and 0 <= theirs.cost[0] < ours.cost[0] / 2
        return wider if theirs.lost[0] < ours.lost[0] / 2 or halves_cost else plain

    def tune(self, loops: list[Loop], without_integral: int = 0) -> list[Loop]:
        """Give gains to the loops that have none. The last `without_integral` of them become PD loops."""
        effort, free = self._effort, np.array([[not loop.has_gains] * 4 for loop in loops])
        free[len(loops) - without_integral :, 1] = False
        scattered = np.where(free, self._scatter(loops), _gains_of(loops))
        best = scattered[self._play(loops, scattered, self._fresh(1)).order[: effort.population]]
        start = best[self._play(loops, best, self._fresh(effort.episodes)).order[0]]
        found = np.array([self._refine(loops, start, free), start])
        found = np.where(free, np.vectorize(lambda gain: float(f"{gain:.3g}"))(found), found)
        chosen = found[self._play(loops, found, self._fresh(4 * effort.episodes)).order[0]]
        return [Loop(*loop[:3], *gains) for loop, gains in zip(loops, chosen.tolist(), strict=True)]

    def _scatter(self, loops: list[Loop]) -> np.ndarray:
        """Random gains, shaped (candidates, loops, 4), whose range comes from the step tests and the plant's times."""
        tests, rng, count = self._tests, self._rng, self._effort.scattered
        sample, duration = self._plant.sample_time, self._plant.duration

        def between(low: float, high: float) -> np.ndarray:
            return np.asarray(low * (high / low) ** rng.random(count))

        columns = []
        for loop in loops:
            saturating = tests.ranges[loop.input] / tests.typical_error(loop)
            peak = tests.peak(loop.input, loop.signal)
            gentle = min(1 / peak, saturating) if peak else saturating
            # An unstable plant may need the sign that its step response does not suggest.
            signs = np.copysign(1, tests.gain(loop.input, loop.signal)) * rng.choice([1, -1], count, p=[0.7, 0.3])
            kp = signs * between(max(gentle / 20, saturating / 1e4), 20 * saturating)
            kd = kp * between(sample / 10, duration / 10)
            columns.append([kp, kp / between(2 * sample, 5 * duration), kd, abs(kd / kp) * between(0.03, 0.5)])
        return np.transpose(columns, (2, 0, 1))

    def _refine(self, loops: list[Loop], start: np.ndarray, free: np.ndarray) -> np.ndarray:
        """Search around `start`. Large gains move by factors, and small ones can pass through 0."""
        effort, sample, duration = self._effort, self._plant.sample_time, self._plant.duration
        scales = abs(start[:, :1]) * [0.2, 1 / duration, sample, 0] + [0, 0, 0, sample / 2]

        def gains_at(points: np.ndarray) -> np.ndarray:
            gains = np.tile(start, (len(points), 1, 1))
            gains[:, free] = scales[free] * np.sinh(points.clip(-15, 15))
            # A slower filter would make the derivative another proportional term.
            gains[..., 3] = np.where(free[:, 3], abs(gains[..., 3]).clip(sample / 20, duration / 10), start[:, 3])
            return gains

        search = EvolutionStrategy(np.arcsinh(start[free] / scales[free]), 0.7, effort.population, self._rng)
        calm = 0
        for _ in range(effort.generations):
            scores = self._play(loops, gains_at(search.ask()), self._fresh(effort.episodes))
            search.tell(order := scores.order)
            best, median = order[0], order[len(order) // 2]
            gap = scores.cost[median] - scores.cost[best]
            has_settled = scores.lost[median] == scores.lost[best] and gap <= _SETTLED * abs(scores.cost[best])
            calm = calm + 1 if has_settled else 0
            if calm == 3:
                break
        return np.asarray(gains_at(search.mean[None])[0])

    def _fresh(self, count: int) -> list[int]:
        return list(itertools.islice(self._seeds, count))

    def _play(self, loops: list[Loop], candidates: np.ndarray, seeds: list[int]) -> Ranking:
        """Play each of the `candidates`, shaped (candidates, loops, 4), on the episodes of all `seeds`."""
        gains, all_seeds, size = candidates.repeat(len(seeds), 0), seeds * len(candidates), self._batch.capacity
        parts = [
            self._play_together(loops, gains[at : at + size], all_seeds[at : at + size])
            for at in range(0, len(gains), size)
        ]
        return Ranking(*np.hstack(parts).reshape(2, len(candidates), len(seeds)).mean(2))

    def _play_together(self, loops: list[Loop], gains: np.ndarray, seeds: list[int]) -> np.ndarray:
        """Each episode's lost share and cost, under its own row of `gains`."""
        controller, episodes = pid_controller(self._plant, loops, self._limits), Episodes(self._batch, seeds)
        conditioning = controller.conditioning
        assert conditioning
        wiring = tuple(
            loop._replace(direction=np.sign(gains[:, n, 1]), tf=gains[:, n, 3])
            for n, loop in enumerate(conditioning.loops)
        )
        controller.conditioning = conditioning._replace(loops=wiring)
        controller.law = PidLaw(gains[..., :3].reshape(len(gains), -1), conditioning)
        controller.reset(episodes=len(seeds))
        while episodes.running.any():
            episodes.step(controller.step(episodes.measured))
        is_lost = (episodes.status == Status.BROKEN) | (self._failing_is_bad & (episodes.status == Status.FAILED))
        return np.array([is_lost * (1 - (episodes.lengths - 1) / self._plant.steps), -episodes.returns])


def _gains_of(loops: list[Loop]) -> np.ndarray:
    return np.array([(loop.kp, loop.ki, loop.kd, loop.tf) for loop in loops])
