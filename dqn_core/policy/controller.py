"""The whole controller, from readings to the actuators: what `simulate` plays, and what the exports write."""

from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np

from dqn_core.control.plants.conditioning import Conditioning
from dqn_core.errors import InputError
from dqn_core.spec.loop import Loop

_LARGEST = float(np.finfo(np.float32).max)


class Law(Protocol):
    """What turns observations into actions within a `Controller`: a network, PID gains or an LQR."""

    def reset(self, inputs: np.ndarray) -> None:
        """Begin episodes in which the actuators stand at `inputs`, shaped (episodes, inputs)."""

    def act(self, observations: np.ndarray, first: bool) -> np.ndarray:
        """The actions, with a row for each episode, as `observations` has."""

    def memory(self) -> list[np.ndarray]:
        """The arrays that hold the law's state, with the episodes first. Writing to them sets it."""

    def act_on(self, observation: Any, mask: Any, first: bool) -> Any:
        """The action for one observation in the simulator's own form."""
        return self.act(np.asarray(observation, float)[None], first)[0]


class Controller:
    """Takes a plant's readings and references, and gives its inputs. It holds all the state between the two.

    For a simulator that is no plant there is no `conditioning`, and `step` takes one observation.
    """

    def __init__(
        self,
        law: Law,
        conditioning: Conditioning | None = None,
        measured_names: Sequence[str] = (),
        input_names: Sequence[str] = (),
        loops: tuple[Loop, ...] = (),
    ) -> None:
        self.law, self.conditioning = law, conditioning
        self.measured_names, self.input_names = list(measured_names), list(input_names)
        self.loops = loops
        """The PID loops, with the gains that are in use."""
        self.reset()

    def reset(self, *, inputs: Any = None, episodes: int | None = None) -> None:
        """Begin an episode, or that many side by side, each of which then has a row in every array.

        `inputs` is where the actuators stand, if that is not at the spec's `initial`.
        """
        conditioning = self.conditioning
        if not conditioning and (episodes or inputs is not None):
            raise InputError("Only the controller of an env.plant takes inputs or episodes at its reset.")
        state = np.tile(conditioning.start() if conditioning else [], (episodes or 1, 1))
        if conditioning and inputs is not None:
            given = _checked(inputs, self.input_names, episodes)
            state[:, conditioning.commands] = state[:, conditioning.positions] = given
        self._episodes, self._first = episodes, True
        self._state = self._numbers(state)
        self.law.reset(state[:, conditioning.commands] if conditioning else state)

    def step(self, measured: Any, mask: Any = None) -> Any:
        """The inputs for the next sample, within their limits and rates, in the order of `input_names`.

        `measured` follows `measured_names`, or maps them to numbers. A reading that is not finite raises `InputError`,
        and leaves the state as it was.
        """
        if not (conditioning := self.conditioning):
            action = self.law.act_on(measured, mask, self._first)
            self._first = False
            return action
        if mask is not None:
            raise InputError("The controller of a plant takes no mask.")
        state, readings = list(self._state), _checked(measured, self.measured_names, self._episodes)
        values = conditioning.sense(state, self._numbers(readings), self._first)
        observations = self._rows([values[place] for place in conditioning.observed])
        if not (abs(observations) <= _LARGEST).all():
            raise InputError("The readings are so large that the controller's own values overflow.")
        inputs = self._rows(conditioning.actuate(state, self._numbers(self.law.act(observations, self._first))))
        self._state, self._first = state, False
        return inputs if self._episodes else inputs[0]

    @property
    def state(self) -> np.ndarray:
        """All that the controller remembers: 1 if it has taken a step, the conditioning's state, then the law's."""
        memory = [array.reshape(len(array), -1) for array in self.law.memory()]
        rows = np.hstack([self._rows([float(not self._first), *self._state]), *memory])
        return rows if self._episodes else rows[0]

    @state.setter
    def state(self, given: Any) -> None:
        rows, shape = np.array(given, float), self.state.shape
        if rows.shape != shape or not np.isfinite(rows).all():
            raise InputError(f"The controller's state must be finite numbers in the shape {shape}.")
        rows, memory = np.atleast_2d(rows), self.law.memory()
        ends = np.cumsum([1, len(self._state), *(array[0].size for array in memory)])
        started, own, *of_law = np.split(rows, ends[:-1], axis=1)
        self._first, self._state = not started.any(), self._numbers(own)
        for array, values in zip(memory, of_law, strict=True):
            array[...] = values.reshape(array.shape)

    def _numbers(self, rows: np.ndarray) -> list[Any]:
        """Rows as the conditioning takes them: columns for many episodes, and floats, which are faster, for one."""
        return list(np.array(rows.T, float, order="C")) if self._episodes else list(map(float, rows[0]))

    def _rows(self, numbers: Sequence[Any]) -> np.ndarray:
        rows = np.empty((len(numbers), self._episodes or 1))
        for row, number in zip(rows, numbers, strict=True):
            row[:] = number
        return rows.T


def _checked(given: Any, names: list[str], episodes: int | None) -> np.ndarray:
    """Finite values of the signals `names`, given in order or by name, as an array with a row for each episode."""
    shape = (episodes, len(names)) if episodes else (len(names),)
    if by_name := hasattr(given, "keys"):
        if missing := [name for name in names if name not in given]:
            raise InputError(f"The controller was given no '{missing[0]}'. It takes {', '.join(names)}.")
        given = [given[name] for name in names]
    try:
        values = np.atleast_1d(np.asarray(given, float))
    except (TypeError, ValueError):
        raise InputError(f"The controller takes numbers for {', '.join(names)}, but got {given!r:.60}.") from None
    values = values.T if by_name else values
    if values.shape != shape:
        raise InputError(f"The controller takes {', '.join(names)} in the shape {shape}, but got {values.shape}.")
    rows = np.atleast_2d(values)
    if not (is_finite := abs(rows) <= _LARGEST).all():
        row, column = np.argwhere(~is_finite)[0]
        raise InputError(f"The controller's '{names[column]}' is {rows[row, column]:g}. Its state is left as it was.")
    return rows
