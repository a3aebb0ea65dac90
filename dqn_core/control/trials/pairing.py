"""Step tests of a plant, and the loops that they suggest where a `pid` baseline names none."""

import numpy as np

from dqn_core.control.plants.batch import PlantBatch
from dqn_core.control.plants.conditioning import conditioning_of
from dqn_core.control.plants.episodes import Episodes
from dqn_core.spec.loop import Loop

_STEP = 0.05  # of an input's range

Target = tuple[str, float | str]
"""A measured signal, and the reference that it should follow."""


class StepTests:
    """Episodes in which the inputs rest, and the same ones with a step on each input in turn."""

    def __init__(self, batch: PlantBatch, seeds: list[int]) -> None:
        self._plant = plant = batch.plant
        low, high, rest = np.array([limits[:3] for limits in conditioning_of(plant).inputs]).T
        self.ranges = dict(zip(plant.inputs, (high - low).tolist(), strict=True))
        sizes = _STEP * (high - low) * np.where(high - rest >= rest - low, 1, -1)
        held = [self._record(batch, seed, rest) for seed in seeds]
        stepped = [self._record(batch, seeds[0], rest + step) for step in np.diag(sizes)]
        length = min(map(len, (held[0], *stepped)))
        self._held = np.vstack(held)
        # Equal seeds give equal noise, references and disturbances, so the differences are the inputs' work alone.
        self._responses = np.array([each[:length] - held[0][:length] for each in stepped]) / sizes[:, None, None]

    def _record(self, batch: PlantBatch, seed: int, inputs: np.ndarray) -> np.ndarray:
        episodes = Episodes(batch, [seed])
        rows = [episodes.measured[0].copy()]
        while episodes.running.any():
            episodes.step(inputs[None])
            rows.append(episodes.measured[0].copy())
        return np.array(rows)

    def gain(self, name: str, signal: str) -> float:
        """How far the input `name` has moved a signal in the second half of an episode, for each unit of its own."""
        response = self._responses[list(self._plant.inputs).index(name), :, self._plant.measured.index(signal)]
        return float(response[len(response) // 2 :].mean())

    def peak(self, name: str, signal: str) -> float:
        response = self._responses[list(self._plant.inputs).index(name), :, self._plant.measured.index(signal)]
        return float(abs(response).max())

    def first_reading(self, signal: str) -> float:
        return float(self._held[0, self._plant.measured.index(signal)])

    def typical_error(self, loop: Loop) -> float:
        """The size of a loop's error without control, or else of the change that a step of its input makes."""
        place = self._plant.measured.index
        reference = self._held[:, place(loop.reference)] if isinstance(loop.reference, str) else loop.reference
        errors = abs(reference - self._held[:, place(loop.signal)])
        moved = self.peak(loop.input, loop.signal) * self.ranges[loop.input] * _STEP
        return float(np.median(errors[errors > 0])) if errors.any() else moved or 1.0


def paired_loops(targets: list[Target], tests: StepTests) -> list[Loop]:
    """Give each target the input whose relative gain (Bristol 1966) is positive and nearest to 1. Targets that are
    left over go to the input that moves them most."""
    from scipy.optimize import linear_sum_assignment

    names = list(tests.ranges)
    gains = np.array([[tests.gain(name, signal) * tests.ranges[name] for name in names] for signal, _ in targets])
    gains /= np.maximum(abs(gains).max(1, keepdims=True), 1e-300)
    relative = gains * np.linalg.pinv(gains).T
    distances = abs(np.log(relative.clip(1e-30)))
    chosen = dict(zip(*linear_sum_assignment(distances), strict=True))
    return [Loop(names[chosen.get(row, abs(gains[row]).argmax())], *target) for row, target in enumerate(targets)]
