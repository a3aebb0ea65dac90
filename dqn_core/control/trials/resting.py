"""Playing a controller on the nominal plant, with ideal sensors, until the loop comes to rest."""

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

from dqn_core.control.plants.batch import PlantBatch
from dqn_core.control.plants.columns import BROKEN, FAILED, RUNNING
from dqn_core.control.plants.parameters import Parameters
from dqn_core.control.plants.waveforms import value_at
from dqn_core.errors import InputError
from dqn_core.policy.controller import Controller
from dqn_core.policy.network_law import NetworkLaw

MAX_WINDOWS = 80
"""How long a loop may take to settle after its episode, in windows of a quarter of the episode."""

_STILL = 1e-4  # an input that moves by this part of its whole swing in a window is at rest
_HUNTING = 0.02  # and one that keeps moving by this part, as around a rounded value, rests at its mean
_COMPARED_WINDOWS = 4


class NoMargins(Exception):
    """A loop has no margins, for the reason given. `stable` is None if its stability is not known either."""

    def __init__(self, reason: str, stable: bool | None = None) -> None:
        super().__init__(reason)
        self.stable = stable


class RestPoint(NamedTuple):
    row: np.ndarray
    """The plant's state, as a row of its batch."""
    state: np.ndarray
    """The controller's."""
    measured: np.ndarray
    inputs: np.ndarray


def window_of(batch: PlantBatch, steps: int) -> int:
    """The number of samples over which a loop must be still. It outlasts the dead times."""
    c = batch.columns
    delays = sum(max(delay.nominal for delay in each) for each in (c.input_delays, c.output_delays))
    return max(steps // 4, 50, 2 * (delays + len(batch.model.delay_states)))


@contextmanager
def _catching_plant_errors() -> Iterator[None]:
    """An error that the trial's own episodes meet too is theirs to raise, with the episode's number."""
    try:
        yield
    except Exception as error:
        raise NoMargins(f"the nominal plant raised {type(error).__name__}: {error}") from error


class NominalLoop:
    """An episode of `steps` samples with nominal parameters, and with no noise or rounding in its sensors.

    It goes on past its end, where references and disturbances keep their last values, and a sine its middle.
    """

    def __init__(self, batch: PlantBatch, controller: Controller, steps: int, on_progress: Callable[[], None]) -> None:
        assert controller.conditioning
        self.batch, self.controller, self.steps, self._on_progress = batch, controller, steps, on_progress
        plant, place = batch.plant, batch.signal_names.index
        self.parameters = p = Parameters(plant.parameters)
        self.end_time = round(steps * plant.sample_time, 12)
        self.window = window_of(batch, steps)
        if unknown := [name for name in controller.measured_names if name not in (*plant.measured, *plant.errors)]:
            raise NoMargins(f"the controller reads '{unknown[0]}', which is no sensor, reference or error.")
        waveforms = plant.reference_signals | plant.disturbances
        self._held_places = list(map(place, waveforms))
        self._held = [value_at(self.end_time, each.model_copy(update={"sine": None}), p) for each in waveforms.values()]
        self._sensors = list(map(place, plant.sensors))
        self._errors = [(place(name), place(each.reference), place(each.output)) for name, each in plant.errors.items()]
        self._read = list(map(place, controller.measured_names))
        self._noise = np.zeros((1, len(plant.sensors)))
        self.low, self.high = np.array([(each.min, each.max) for each in controller.conditioning.inputs]).T
        self._is_network = isinstance(controller.law, NetworkLaw)
        looped = [loop.input for loop in controller.loops]
        self._is_driven = np.array([self._is_network or not looped or name in looped for name in plant.inputs])

    def play_until(self, sample: int) -> None:
        """Begin anew, and play up to that sample."""
        batch, c = self.batch, self.batch.columns
        values = [self.parameters[name] for name in batch.plant.parameters]
        with _catching_plant_errors():
            self._rows = batch.start(np.array([values], float), self._noise)
        self._require_running()
        first = self._rows[0, c.signals][self._sensors]
        self._lines = [deque([y] * (d.nominal + 1), d.nominal + 1) for y, d in zip(first, c.output_delays, strict=True)]
        self.controller.reset(inputs=self._rows[0, c.commands])
        self._count = 0
        self._measured = self._sense()
        self._least = self._most = np.concatenate([self._rows[0, c.commands], first])
        self.play(sample)

    def play(self, steps: int, offset: np.ndarray | float = 0.0) -> np.ndarray:
        """Play on, with `offset` added to the controller's outputs. Return those, then the plant's, by sample."""
        played = np.array([self._step(offset) for _ in range(steps)])
        self._least, self._most = np.minimum(self._least, played.min(0)), np.maximum(self._most, played.max(0))
        return played

    def settle(self) -> RestPoint:
        """Play the episode, and then on until the inputs stand still within their limits."""
        self.play_until(self.steps)
        count, motions = len(self.low), []
        for _ in range(MAX_WINDOWS):
            played = self.play(self.window)
            inputs, swings = played[-1, :count], self._most - self._least
            motion = np.ptp(played, axis=0)
            motion[:count] = np.maximum(motion[:count] - self.rounding(inputs), 0)
            # An input may leave its limit later, for as long as the plant still moves.
            watched = len(motion) if self._saturated(inputs).any() else count
            motions.append(np.max(motion[:watched] / np.maximum(swings[:watched], 1e-300)))
            recent, earlier = motions[-_COMPARED_WINDOWS:], motions[-2 * _COMPARED_WINDOWS : -_COMPARED_WINDOWS]
            if motions[-1] <= _STILL or (len(earlier) == len(recent) and max(recent) > 0.98 * max(earlier)):
                break
        if (is_stuck := self._saturated(played[:, :count]).all(axis=0) & ~(motion[:count] > 0)).any():
            name, value = self.controller.input_names[is_stuck.argmax()], inputs[is_stuck.argmax()]
            raise NoMargins(f"'{name}' rests in saturation, at {value:.4g}, where the loop is open.")
        if motions[-1] <= _STILL:
            return self._point(inputs)
        if max(recent) > _HUNTING:
            which = np.argmax(motion[:count] / np.maximum(swings[:count], 1e-300))
            low, high = played[:, which].min(), played[:, which].max()
            name, time = self.controller.input_names[which], self._count * self.batch.plant.sample_time
            moves = f"after {time:.4g} s, '{name}' still moves between {low:.4g} and {high:.4g}"
            raise NoMargins(f"the loop comes to no rest: {moves}.", stable=False)
        total = self._point(inputs)
        for _ in range(self.window - 1):
            total = RestPoint(*map(np.add, total, self._point(self._step(0.0)[:count])))
        return RestPoint(*(part / self.window for part in total))

    @property
    def played_steps(self) -> int:
        return self._count

    def rounding(self, inputs: np.ndarray) -> np.ndarray:
        """How far the controller's own arithmetic keeps each input moving. A network works in float32."""
        return np.asarray(1e-9 * abs(inputs) + (3e-6 if self._is_network else 1e-14) * (self.high - self.low))

    def headroom(self, inputs: np.ndarray) -> np.ndarray:
        """The distance of each input from its nearer limit."""
        return np.asarray(np.minimum(inputs - self.low, self.high - inputs))

    def _saturated(self, inputs: np.ndarray) -> np.ndarray:
        """Which inputs the controller holds at a limit. A network's tanh only ever comes near one."""
        near = (1e-3 if self._is_network else 1e-12) * (self.high - self.low)
        return np.asarray(self._is_driven & (self.headroom(inputs) <= near))

    def _point(self, inputs: np.ndarray) -> RestPoint:
        return RestPoint(self._rows[0].copy(), self.controller.state, self._measured, inputs)

    def _step(self, offset: np.ndarray | float) -> np.ndarray:
        batch, c, row = self.batch, self.batch.columns, self._rows[0]
        try:
            inputs = self.controller.step(self._measured)
        except InputError:
            raise NoMargins("the loop comes to no rest: the controller's values overflow.", stable=False) from None
        if self._count >= self.steps:
            row[c.signals][self._held_places], row[c.status] = self._held, RUNNING
            if not batch.plant.fmu:  # the plant's functions need not be defined for later times
                row[c.steps], row[c.time] = self.steps - 1, self.end_time - batch.plant.sample_time
        with _catching_plant_errors():
            batch.step(self._rows, (inputs + offset)[None], self._noise)
        self._count += 1
        self._require_running()
        self._on_progress()
        self._measured = self._sense()
        return np.concatenate([inputs, row[c.signals][self._sensors]])

    def _sense(self) -> np.ndarray:
        signals = self._rows[0, self.batch.columns.signals].copy()
        if self._count >= self.steps:
            signals[[0, *self._held_places]] = [self.end_time, *self._held]
        for place, line in zip(self._sensors, self._lines, strict=True):
            line.append(signals[place])
            signals[place] = line[0]
        for error, reference, output in self._errors:
            signals[error] = signals[reference] - signals[output]
        return signals[self._read]

    def _require_running(self) -> None:
        if (status := self._rows[0, self.batch.columns.status]) in (FAILED, BROKEN):
            event = "fails" if status == FAILED else "runs away, or cannot be solved"
            raise NoMargins(f"the loop comes to no rest: the nominal plant {event}.", stable=False)
