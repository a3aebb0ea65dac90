"""Episodes of a compiled plant whose steps can be gone back through, for the gradient of their cost by the actions."""

from typing import Any

import numpy as np

from dqn_core.control.plants.batch import PlantBatch
from dqn_core.control.plants.columns import FAILED, FINISHED
from dqn_core.errors import InputError


class Tape:
    """`count` episodes, and their last steps since a `rewind`, of which there may be `length`.

    An episode that is over stands still, with a reward of 0. Rounding passes a gradient straight through, a clip counts
    as open at its bound, and the reward for failing has no gradient.
    """

    def __init__(self, batch: PlantBatch, count: int, length: int) -> None:
        if not batch.compiled:
            raise InputError(f"'{batch.plant.name}' has no derivative, since it cannot be compiled: {batch.obstacle}.")
        self._batch, self._columns, self._compiled = batch, batch.columns, batch.compiled
        self._step_back = batch.compiled.differentiate()
        self._history = np.zeros((length + 1, count, batch.columns.width))
        self._history[0, :, batch.columns.status] = FINISHED
        self._position = 0
        self._rows: np.ndarray = self._history[0].copy()
        self._noise = np.zeros((count, len(batch.plant.sensors)))
        self._action_shape = count, len(batch.plant.inputs)
        self._margin_shape = self._rows[:, batch.columns.margins].shape
        self._rng = np.random.default_rng(0)
        self.adjoints = np.zeros_like(self._rows)
        """The gradient by each episode's row, at the step that `back` has come to."""

    @property
    def rows(self) -> np.ndarray:
        """The episodes after the newest step, however far `back` has gone."""
        return self._rows

    @property
    def status(self) -> np.ndarray:
        return self._rows[:, self._columns.status].astype(int)

    @property
    def lengths(self) -> np.ndarray:
        return self._rows[:, self._columns.steps].astype(int)

    def reset(self, seed: int, which: np.ndarray | None = None) -> np.ndarray:
        """Begin the episodes that `which` marks anew, or all, and rewind. Return every episode's observation."""
        self._rng = rng = np.random.default_rng(seed)
        which = np.ones(len(self._rows), bool) if which is None else which
        if count := int(which.sum()):
            drawn = self._batch.draw(rng, count)
            self._rows[which] = self._batch.start(drawn, rng.standard_normal((count, self._noise.shape[1])))
        self.rewind()
        return np.asarray(self._rows.take(self._columns.observation, axis=1))

    def rewind(self) -> None:
        """Forget the steps so far and their gradient. The episodes stay where they are."""
        self._history[0], self._position, self.adjoints[:] = self._rows, 0, 0

    def step(self, actions: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
        """Return the observations, the rewards, which episodes have failed or broken, and the margins."""
        c, rows, before = self._columns, self._rows, self._history[self._position]
        after = self._history[self._position + 1]
        self._compiled.step(rows, _shaped(actions, self._action_shape), self._rng.standard_normal(out=self._noise))
        after[:], self._position = rows, self._position + 1
        rewards = rows[:, c.reward] * (rows[:, c.steps] - before[:, c.steps])
        return rows.take(c.observation, axis=1), rewards, rows[:, c.status] >= FAILED, after[:, c.margins]

    def back(self, by_observation: np.ndarray, by_reward: np.ndarray, by_margin: np.ndarray) -> np.ndarray:
        """Go back through the newest step left, from the gradients by its results to those by its actions."""
        if not self._position:
            raise IndexError("The tape has no step to go back through.")
        self._position -= 1
        count, observed, by_action = len(self._rows), self._columns.observation, np.empty(self._action_shape)
        self._step_back(
            self._history[self._position],
            self._history[self._position + 1],
            self.adjoints,
            observed,
            _shaped(by_observation, (count, len(observed))),
            _shaped(by_reward, (count,)),
            _shaped(by_margin, self._margin_shape),
            by_action,
        )
        return by_action

    def state(self) -> dict[str, Any]:
        return {"rows": self._rows.copy(), "rng": self._rng.bit_generator.state}

    def load_state(self, state: dict[str, Any]) -> None:
        self._rows[:], self._rng.bit_generator.state = state["rows"], state["rng"]
        self.rewind()


def _shaped(values: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """An array as the kernels take it. They do not check its size themselves."""
    return np.ascontiguousarray(values, float).reshape(shape)
