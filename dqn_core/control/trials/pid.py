"""The `pid` baseline: loops with the terms and the anti-windup of `controller.pid`, and no network."""

import math
from collections.abc import Sequence

import numpy as np
from gymnasium.spaces import Box

from dqn_core.control.plants.conditioning import Conditioning, InputLimits, conditioning_of, wiring_of
from dqn_core.envs.spaces import Space
from dqn_core.errors import InputError
from dqn_core.policy.controller import Controller, Law
from dqn_core.spec.loop import Loop
from dqn_core.spec.plant import Plant
from dqn_core.spec.simulation import Pid

Limits = tuple[float, float] | None

NEEDS_GAINS = (
    "a PID needs its gains here, such as {kp: 2, ki: 0.5}. Only on an env.plant without wrappers does it tune itself, "
    "or take `loops`."
)


class PidLaw(Law):
    """Adds the loops' terms, times their gains, to the inputs with which the episode began."""

    def __init__(self, gains: np.ndarray, conditioning: Conditioning) -> None:
        self.gains = gains
        """The kp, ki and kd of each loop in turn. With two axes, each episode has a row of its own."""
        self._routing = np.eye(len(conditioning.inputs))[[loop.input for loop in conditioning.loops]].repeat(3, 0)

    def reset(self, inputs: np.ndarray) -> None:
        self._initial = inputs

    def act(self, observations: np.ndarray, first: bool) -> np.ndarray:
        return np.asarray(self._initial + (observations * self.gains) @ self._routing)

    def memory(self) -> list[np.ndarray]:
        return []


def pid_controller(plant: Plant, loops: Sequence[Loop], limits: Limits = None) -> Controller:
    """The loops on a plant. `limits` narrow those of its input."""
    inputs = dict(zip(plant.inputs, conditioning_of(plant).inputs, strict=True))
    return _controller(loops, inputs, plant.measured, plant.sample_time, limits)


def pid_on_signals(options: Pid, space: Space, key: str) -> Controller:
    """One loop on a simulator that is no plant. Its sample time is 1, until whoever plays it knows better."""
    if options.loops or not options.has_gains:
        raise InputError(f"{key}: {NEEDS_GAINS}")
    if not (isinstance(space, Box) and space.low.size == 1):
        raise InputError(f"{key}: a PID drives one continuous input, but the actions are {space}.")
    low, high = space.low.item(), space.high.item()
    inputs = {"action": InputLimits(low, high, min(max(0.0, low), high), math.inf)}
    return _controller([single_loop(options, "action", key)], inputs, [], 1.0, options.limits)


def single_loop(options: Pid, name: str, key: str) -> Loop:
    """The loop of a baseline that has its gains at the top, for the input `name`."""
    if options.signal is None or options.reference is None:
        raise InputError(f"{key} needs a signal and a reference: its own, or those of step_response.")
    return options.loop(name, options.signal, options.reference)


def _controller(
    loops: Sequence[Loop], inputs: dict[str, InputLimits], measured: list[str], sample_time: float, limits: Limits
) -> Controller:
    if limits:
        narrowed = {name: np.clip(limits, each.min, each.max).tolist() for name, each in inputs.items()}
        inputs = {name: inputs[name]._replace(min=low, max=high) for name, (low, high) in narrowed.items()}
    named = [name for loop in loops for name in (loop.signal, loop.reference) if isinstance(name, str)]
    measured = list(dict.fromkeys([*measured, *named]))
    wiring, terms = tuple(wiring_of(loop, list(inputs), measured) for loop in loops), len(measured) + len(inputs)
    observed = tuple(range(terms, terms + 3 * len(loops)))
    conditioning = Conditioning((), tuple(inputs.values()), wiring, observed, sample_time)
    gains = np.array([gain for loop in loops for gain in (loop.kp, loop.ki, loop.kd)])
    return Controller(PidLaw(gains, conditioning), conditioning, measured, list(inputs), tuple(loops))
