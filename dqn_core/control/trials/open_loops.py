"""A loop's frequency response at its rest, broken at each input in turn while the others stay closed."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from dqn_core.control.plants.conditioning import Conditioning
from dqn_core.control.plants.model import Matrices
from dqn_core.control.trials.resting import MAX_WINDOWS, NoMargins, NominalLoop, RestPoint
from dqn_core.errors import InputError
from dqn_core.policy.controller import Controller

_MAX_STATES = 3000  # of delays. The work on their eigenvalues grows with the cube of this
_ON_CIRCLE = 1e-8  # a pole as near as this to the unit circle is one that feedback does not touch
_PROBE = 2e-4  # of an input's range: large beside float32's rounding, and small beside a network's bends
_CHUNK = 1024  # frequencies that are solved for at once


class OpenLoops(NamedTuple):
    response: Callable[[np.ndarray], np.ndarray]
    """L for negative feedback, by frequency in radians per sample and by input."""
    order: int
    """A bound on the loop's delay in samples, and so on how fast its phase turns."""
    poles: np.ndarray
    """Those of the open and the closed loop, as far as they are known. The response may change quickly near them."""


def open_loops(loop: NominalLoop, rest: RestPoint) -> OpenLoops:
    """The loops by linearisation. An FMU may have states that it does not show, so it is measured."""
    batch, c = loop.batch, loop.batch.columns
    delays = sum(delay.nominal for delay in (*c.input_delays, *c.output_delays)) + len(batch.model.delay_states)
    if batch.plant.fmu or delays > _MAX_STATES:
        return _measured_loops(loop, rest)
    plant, controller = _linear_plant(loop, rest), _linear_controller(loop, rest)
    closed_poles = _closed_poles(plant, controller)
    if (radius := abs(closed_poles).max(initial=0)) > 1 + _ON_CIRCLE:
        doubling = batch.plant.sample_time * math.log(2) / math.log(radius)
        raise NoMargins(f"the loop is unstable at its rest: a deviation doubles in {doubling:.3g} s.", stable=False)
    of_plant, of_controller = _Triangular(plant), _Triangular(controller)

    def response(frequencies: np.ndarray) -> np.ndarray:
        z = (1 + 1e-12) * np.exp(1j * frequencies)  # beside the poles that lie on the circle
        whole = -of_controller.at(z) @ of_plant.at(z)
        sensitivity = np.linalg.inv(np.eye(len(rest.inputs)) + whole)
        return np.asarray(np.einsum("fij,fji->fi", whole, sensitivity) / np.einsum("fii->fi", sensitivity))

    order = delays + len(batch.model.state_names) + len(controller.A)
    return OpenLoops(response, order, np.concatenate([closed_poles, of_plant.poles, of_controller.poles]))


def _linear_plant(loop: NominalLoop, rest: RestPoint) -> Matrices:
    """The plant from the controller's outputs to its readings. Its states are the model's, then the delays'."""
    plant, c, model = loop.batch.plant, loop.batch.columns, loop.batch.model
    x, count = rest.row[c.model][: len(model.state_names)], len(plant.inputs)
    try:
        a, b, outputs, direct = model.linearize(x, rest.row[c.u], loop.parameters, loop.end_time)
    except InputError as error:
        raise NoMargins(str(error).partition(". Set env.plant.operating_point")[0].rstrip(".") + ".") from None
    except (ArithmeticError, ValueError) as error:  # as from the root of a level that rests at 0
        raise NoMargins(f"the plant is not defined all around its rest: {error}.") from None
    size = len(a) + count + sum(delay.nominal for delay in (*c.input_delays, *c.output_delays))
    unit, changes = np.eye(size + count), list[np.ndarray]()

    def delayed(row: np.ndarray, samples: int) -> np.ndarray:
        for _ in range(samples):
            changes.append(row)
            row = unit[len(a) + len(changes) - 1]
        return row

    arrived = np.array([delayed(unit[size + n], delay.nominal) for n, delay in enumerate(c.input_delays)])
    held = np.array([delayed(row, 1) for row in arrived])  # a reading shows the input of the sample that has ended
    shown = zip(plant.sensors, outputs @ unit[: len(a)] + direct[:, :count] @ held, c.output_delays, strict=True)
    rows = dict(zip(model.state_names, unit, strict=False))
    rows |= {name: delayed(row, delay.nominal) for name, row, delay in shown}
    rows |= {name: -rows[error.output] for name, error in plant.errors.items()}
    moved = np.vstack([a @ unit[: len(a)] + b[:, :count] @ arrived, *changes])
    read = np.array([rows.get(name, 0 * unit[0]) for name in loop.controller.measured_names])
    if not (np.isfinite(moved).all() and np.isfinite(read).all()):
        raise NoMargins("the plant has no finite slopes where the loop rests.")
    return Matrices(moved[:, :size], moved[:, size:], read[:, :size], read[:, size:])


def _linear_controller(loop: NominalLoop, rest: RestPoint) -> Matrices:
    """The controller from its readings to its outputs, by central differences over its whole state."""
    own = loop.controller
    assert own.conditioning
    conditioning = _without_switches(own.conditioning, rest)
    controller = Controller(own.law, conditioning, own.measured_names, own.input_names)
    point, size = np.concatenate([rest.state, rest.measured]), len(rest.state)

    def differences(steps: np.ndarray) -> np.ndarray:
        """Half the change of the next state and the outputs, with a column for each variable that is moved."""
        states, readings = np.split(point + np.vstack([np.diag(steps), -np.diag(steps)]), [size], axis=1)
        states[:, 1:][:, conditioning.positions] = states[:, 1:][:, conditioning.commands]
        controller.reset(episodes=len(states))
        controller.state = states
        outputs = controller.step(readings)
        above, below = np.split(np.hstack([controller.state, outputs]), 2)
        return np.asarray((above - below).T / 2)

    # Variables have any units, so each step is sized by what it does to the outputs.
    headroom = loop.headroom(rest.inputs)
    wanted = np.minimum(_PROBE * (loop.high - loop.low), np.where(headroom > 0, headroom / 4, math.inf))
    least, most = np.maximum(3e-5 * abs(point), 1e-12), 1e-2 * np.maximum(abs(point), 1)
    steps = most / 100
    for _ in range(3):
        effect = (abs(differences(steps)[size:]) / wanted[:, None]).max(axis=0)
        steps = np.clip(steps / np.maximum(effect, 0.03), least, most)
    slopes = differences(steps) / steps
    return Matrices(slopes[:size, :size], slopes[:size, size:], slopes[size:, :size], slopes[size:, size:])


def _without_switches(conditioning: Conditioning, rest: RestPoint) -> Conditioning:
    """The conditioning as it acts at the rest, however near a switch is: an integral either runs or stands still."""
    errors = []
    for wiring, total in zip(conditioning.errors, rest.state[1:], strict=False):
        error = rest.measured[wiring.reference] - rest.measured[wiring.output]
        runs = abs(error) <= wiring.band and abs(total + conditioning.sample_time * error) < wiring.limit
        errors.append(wiring._replace(limit=math.inf, band=math.inf if runs else -1.0))
    inputs = (limits._replace(min=-1e30, max=1e30, largest_change=math.inf) for limits in conditioning.inputs)
    return conditioning._replace(errors=tuple(errors), inputs=tuple(inputs))


def _closed_poles(plant: Matrices, controller: Matrices) -> np.ndarray:
    """The poles of the closed loop, without those of states that no input moves, such as a clock's."""
    a = np.block(
        [[plant.A + plant.B @ controller.D @ plant.C, plant.B @ controller.C], [controller.B @ plant.C, controller.A]]
    )
    is_moved = is_new = np.pad(plant.B.any(axis=1), (0, len(controller.A)))
    while is_new.any():
        is_new = a[:, is_new].any(axis=1) & ~is_moved
        is_moved = is_moved | is_new
    return np.linalg.eigvals(a[np.ix_(is_moved, is_moved)])


class _Triangular:
    """A system in Schur form, whose response takes one back substitution. A delay's states stay sparse in it."""

    def __init__(self, system: Matrices) -> None:
        from scipy.linalg import matrix_balance, schur

        balanced, (scale, _) = matrix_balance(system.A, permute=False, separate=True)
        self._a, basis = schur(balanced, output="complex")
        self._b, self._c, self._d = basis.conj().T @ (system.B / scale[:, None]), system.C * scale @ basis, system.D
        self._later = [np.flatnonzero(row) for row in np.triu(self._a, 1)]
        self.poles = np.diag(self._a)

    def at(self, z: np.ndarray) -> np.ndarray:
        """C (zI − A)⁻¹ B + D, with a matrix for each z."""
        return np.concatenate([self._solved(z[first : first + _CHUNK]) for first in range(0, len(z), _CHUNK)])

    def _solved(self, z: np.ndarray) -> np.ndarray:
        x = np.empty((len(self._a), len(z), self._b.shape[1]), complex)
        for row, later in reversed(list(enumerate(self._later))):
            x[row] = (self._b[row] + np.tensordot(self._a[row, later], x[later], 1)) / (z - self.poles[row])[:, None]
        return np.asarray(np.tensordot(self._c, x, 1).swapaxes(0, 1) + self._d)


def _measured_loops(loop: NominalLoop, rest: RestPoint) -> OpenLoops:
    """The loops from the closed loop's answer to a small step that is added to each input in turn."""
    start = loop.played_steps
    answers = [_step_response(loop, rest, place, start) for place in range(len(rest.inputs))]
    impulses = [np.diff(answer, prepend=0.0)[::-1] for answer in answers]

    def response(frequencies: np.ndarray) -> np.ndarray:
        closed = -np.transpose([np.polyval(impulse, np.exp(-1j * frequencies)) for impulse in impulses])
        return np.asarray(closed / (1 - closed))

    return OpenLoops(response, loop.window, np.zeros(0))


def _step_response(loop: NominalLoop, rest: RestPoint, place: int, start: int) -> np.ndarray:
    """One output of the controller after a unit step on its input at the sample `start`.

    The loop is played from its beginning with a step up, and again with a step down, which cancels any drift.
    """
    assert loop.controller.conditioning
    rate = loop.controller.conditioning.inputs[place].largest_change
    scale = min(loop.high[place] - loop.low[place], 100 * max(abs(rest.inputs[place]), 1))
    if not (size := min(1e-3 * scale, loop.headroom(rest.inputs)[place] / 10, rate / 10)):
        return np.zeros(1)  # the controller leaves this input alone
    offset, windows = size * np.eye(len(rest.inputs))[place], list[np.ndarray]()
    loop.play_until(start)
    while len(windows) < 2 or np.ptp(windows[-1]) > max(1e-3 * size, loop.rounding(rest.inputs)[place]):
        if len(windows) == MAX_WINDOWS:
            raise NoMargins("the loop does not settle after a small step at its input.", stable=False)
        windows.append(loop.play(loop.window, offset)[:, place])
    loop.play_until(start)
    up = np.concatenate(windows)
    return np.asarray((up - loop.play(len(up), -offset)[:, place]) / (2 * size))
