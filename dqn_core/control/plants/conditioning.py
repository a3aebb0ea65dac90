"""The controller's side of the instruments: errors, their integrals, the last inputs, limits, and a PID's terms.

This is their one definition. A plant makes its observations with it, a log is read through it, and a `Controller`
runs it on real readings. It takes no branch on a value, so a number may also be a column of episodes, or a symbol.

A PID's terms depend on the readings and the actions, but not on the size of a gain. So they are columns of the
observation, what replay holds stays true while gains are trained, and the PID itself is a linear layer.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from dqn_core.control.plants.arithmetic import clip, where
from dqn_core.control.plants.parameters import Parameters
from dqn_core.spec.loop import Loop
from dqn_core.spec.plant import Plant

Number = Any
"""A float, a column with one for each episode, or a symbol."""

_ROUNDING = 1e-6  # an action comes as a float32, which may stop this share of a limit short of it


class ErrorWiring(NamedTuple):
    """A tracking error: the places of its two signals among those measured, and the bounds of its integral."""

    reference: int
    output: int
    limit: Number
    band: Number


class InputLimits(NamedTuple):
    min: float
    max: float
    initial: Number
    largest_change: Number
    """The rate limit, for one sample."""


class LoopWiring(NamedTuple):
    """A PID loop without its gains: the place of its input, and those of its signals among those measured."""

    input: int
    signal: int
    reference: int | None
    constant: float
    """The reference, where that is no signal."""
    direction: Number
    """The sign of the integral gain."""
    tf: Number


class Conditioning(NamedTuple):
    """What lies between readings and an observation, and between an action and the actuators, as plain data.

    Its state is a list of numbers: each error's sum, each input's last action, each input's position after the rate
    limit, and for each loop its error, integral, derivative and signal.
    """

    errors: tuple[ErrorWiring, ...]
    inputs: tuple[InputLimits, ...]
    loops: tuple[LoopWiring, ...]
    observed: tuple[int, ...]
    """The places of the observation's elements among the values that `sense` returns."""
    sample_time: float

    @property
    def commands(self) -> slice:
        """The place of the last actions in the state."""
        return slice(len(self.errors), len(self.errors) + len(self.inputs))

    @property
    def positions(self) -> slice:
        """The place in the state of the inputs after their rate limits."""
        return slice(self.commands.stop, self.commands.stop + len(self.inputs))

    def start(self) -> list[Number]:
        """The state at an episode's start."""
        initial = [limits.initial for limits in self.inputs]
        return [*[0.0] * len(self.errors), *initial, *initial, *[0.0] * (4 * len(self.loops))]

    def sense(self, state: list[Number], measured: Sequence[Number], first: bool) -> list[Number]:
        """Take a sample's readings into `state`, and return the values that `value_names` lists.

        Integrals go by forward Euler, as in Simulink: they start at 0, and lack the present error.
        """
        errors = [measured[error.reference] - measured[error.output] for error in self.errors]
        values = [*measured, *errors, *state[: self.commands.stop]]
        for n, (error, wiring) in enumerate(zip(errors, self.errors, strict=True)):
            grown = clip(state[n] + self.sample_time * error, -wiring.limit, wiring.limit)
            state[n] = where(abs(error) <= wiring.band, grown, state[n])
        for n, loop in enumerate(self.loops):
            own = slice(self.positions.stop + 4 * n, self.positions.stop + 4 * n + 4)
            error, integral, derivative, before = state[own]
            signal = measured[loop.signal]
            if not first:
                integral = where(self._may_integrate(loop, error, state), integral + self.sample_time * error, integral)
                # Backward Euler is stable for any `tf`. The reference is left out, so that its steps give no kick.
                derivative = (loop.tf * derivative - (signal - before)) / (loop.tf + self.sample_time)
            error = (loop.constant if loop.reference is None else measured[loop.reference]) - signal
            state[own] = error, integral, derivative, signal
            values += [error, integral, derivative]
        return values

    def actuate(self, state: list[Number], action: Sequence[Number]) -> list[Number]:
        """Saturate an action and limit its rate. Return what then goes to the actuators."""
        commands = [clip(value, limits.min, limits.max) for value, limits in zip(action, self.inputs, strict=True)]
        positions = [
            clip(command, position - limits.largest_change, position + limits.largest_change)
            for command, position, limits in zip(commands, state[self.positions], self.inputs, strict=True)
        ]
        state[self.commands], state[self.positions] = commands, positions
        return positions

    def _may_integrate(self, loop: LoopWiring, error: Number, state: list[Number]) -> Any:
        """Anti-windup by clamping: an integral stands still while it pushes its input against a limit or a rate."""
        limits, push = self.inputs[loop.input], loop.direction * error
        command, position = state[self.commands][loop.input], state[self.positions][loop.input]
        margin = _ROUNDING * max(abs(limits.min), abs(limits.max))
        may_rise = (push >= 0) & (command < limits.max - margin) & (command <= position)
        may_fall = (push <= 0) & (command > limits.min + margin) & (command >= position)
        return (may_rise | may_fall) & (loop.direction != 0)


def value_names(plant: Plant) -> list[str]:
    """The names of the values that `Conditioning.sense` returns."""
    return [*plant.measured, *plant.errors, *plant.integrals, *plant.inputs, *plant.pid_terms]


def state_names(plant: Plant) -> list[tuple[str, str]]:
    """For each number of a `Conditioning`'s state, an identifier for source code, and what it means."""
    roles = {
        "integral": [f"the integral of {name}" for name in plant.errors],
        "command": [f"{name} before its rate limit" for name in plant.inputs],
        "position": [f"{name} as it goes to the actuator" for name in plant.inputs],
    }
    return [(f"{role}{n}", meaning) for role, meanings in roles.items() for n, meaning in enumerate(meanings)] + [
        (f"loop{n}_{term}", f"the {term} of the PID from {loop.signal} to {loop.input}")
        for n, loop in enumerate(plant.loops)
        for term in ("error", "integral", "derivative", "signal")
    ]


def conditioning_of(plant: Plant, p: Parameters | None = None) -> Conditioning:
    """A plant's conditioning in an episode with the parameters `p`, or else as a controller knows it.

    A controller knows the nominal values. A rate that is drawn is the actuator's own, so it leaves that alone.
    """
    is_nominal, p = p is None, Parameters(plant.parameters) if p is None else p
    place, errors, inputs = plant.measured.index, [], []
    for name, error in plant.errors.items():
        limit = p.bound(error.integral_limit, f"errors.{name}.integral_limit")
        band = p.bound(error.integral_band, f"errors.{name}.integral_band")
        errors.append(ErrorWiring(place(error.reference), place(error.output), limit, band))
    for name, actuator in plant.inputs.items():
        is_unknown = is_nominal and actuator.rate is not None and p.is_drawn(actuator.rate)
        rate = p.bound(None if is_unknown else actuator.rate, f"inputs.{name}.rate")
        initial = clip(p[actuator.initial], actuator.min, actuator.max)
        inputs.append(InputLimits(actuator.min, actuator.max, initial, rate * plant.sample_time))
    loops = tuple(wiring_of(loop, list(plant.inputs), plant.measured) for loop in plant.loops)
    observed = tuple(map(value_names(plant).index, plant.observed))
    return Conditioning(tuple(errors), tuple(inputs), loops, observed, plant.sample_time)


def wiring_of(loop: Loop, inputs: list[str], measured: list[str]) -> LoopWiring:
    name = loop.reference
    reference, constant = (measured.index(name), 0.0) if isinstance(name, str) else (None, name)
    direction = float(np.sign(loop.ki))
    return LoopWiring(inputs.index(loop.input), measured.index(loop.signal), reference, constant, direction, loop.tf)
