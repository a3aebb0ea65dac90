"""A PID controller with a filtered derivative, output limits and anti-windup."""

import itertools
import math

import numpy as np
from gymnasium.spaces import Box

from dqn_core.control.plants.env import PlantEnv
from dqn_core.control.trials.controllers import Controller, Reading, StartController
from dqn_core.control.trials.signals import look_up
from dqn_core.envs.spaces import Env
from dqn_core.errors import InputError
from dqn_core.spec.simulation import Pid

_FILTER_RATIO = 10  # the usual N: the derivative's gain is at most N times the proportional one


class PidLoop:
    """A discrete PID: forward Euler for the integral, and backward Euler for the filter, which is then always stable.

    The derivative acts on the signal alone, so that a step of the reference gives no kick. The integral stops at the
    value with which the output reaches a limit. It starts at `initial`, so that a plant at rest stays there.
    """

    def __init__(self, gains: Pid, low: float = -math.inf, high: float = math.inf, initial: float = 0.0) -> None:
        self._gains, self._low, self._high = gains, low, high
        self._tf = abs(gains.kd / gains.kp) / _FILTER_RATIO if gains.tf is None and gains.kp else gains.tf or 0.0
        self._integral, self._derivative = initial, 0.0
        self._last: tuple[float, float, float] | None = None

    def __call__(self, time: float, reference: float, signal: float) -> float:
        gains, error, growth = self._gains, reference - signal, 0.0
        if self._last and time > self._last[0]:
            then, last_signal, last_error = self._last
            growth, change = gains.ki * last_error * (time - then), signal - last_signal
            self._derivative = (self._tf * self._derivative - gains.kd * change) / (self._tf + time - then)
        self._last = time, signal, error
        output = gains.kp * error + self._integral + self._derivative
        growth = min(max(growth, min(0.0, self._low - output)), max(0.0, self._high - output))
        self._integral += growth
        return min(max(output + growth, self._low), self._high)


def pid_controller(gains: Pid, env: Env, key: str) -> StartController:
    space, signal, reference = env.action_space, gains.signal, gains.reference
    if not (isinstance(space, Box) and space.low.size == 1):
        raise InputError(f"{key}: a PID drives one continuous input, but the actions are {space}.")
    if signal is None or reference is None:
        raise InputError(f"{key} needs a signal and a reference: its own, or those of step_response.")
    low, high = np.clip(gains.limits or (-math.inf, math.inf), space.low.item(), space.high.item()).tolist()

    def start() -> Controller:
        (initial,) = env.unwrapped.asked_inputs().values() if isinstance(env.unwrapped, PlantEnv) else [0.0]
        loop, calls = PidLoop(gains, low, high, initial), itertools.count()

        def control(reading: Reading) -> np.ndarray:
            measured, output = reading.measured, min(max(0.0, low), high)
            if next(calls) or signal in measured:  # a simulator may report no signals at its reset
                wanted, found = look_up(measured, reference, key), look_up(measured, signal, key)
                output = loop(reading.time, wanted, found)
            return np.full(space.shape, output, space.dtype)

        return control

    return start
