"""The gain, phase and delay margins of a controller on a plant, as MATLAB's `allmargin` defines them.

python-control is only the tests' reference: its `margin` works on polynomials, which long delays make ill-conditioned.
"""

import math
from collections.abc import Callable
from contextlib import ExitStack, closing
from typing import NamedTuple

import numpy as np
from gymnasium.wrappers import TimeLimit

from dqn_core.control.plants.batch import PlantBatch
from dqn_core.control.plants.env import PlantEnv
from dqn_core.control.trials.open_loops import OpenLoops, open_loops
from dqn_core.control.trials.resting import MAX_WINDOWS, NoMargins, NominalLoop, window_of
from dqn_core.envs.spaces import Env
from dqn_core.policy.controller import Controller
from dqn_core.runs.documents import Json
from dqn_core.spec.requirements import UNLIMITED_MARGINS

_LOWEST = 1e-7  # radians per sample. It stands for a frequency of zero
_COARSEST = 0.3  # the largest change of log L between neighbouring frequencies
_MAX_FREQUENCIES = 200_000


class Crossing(NamedTuple):
    """A margin, and where on the Bode plot it is read."""

    margin: float
    frequency: float
    """In rad/s."""
    value: complex
    """L at that frequency."""


class BrokenLoop(NamedTuple):
    """The loop as it is when broken at one input. A margin that is unlimited is missing."""

    frequencies: np.ndarray
    """In rad/s."""
    response: np.ndarray
    margins: dict[str, Crossing]


class LoopMargins(NamedTuple):
    figures: Json
    """`stable`, the worst of each margin over the inputs, and a `reason` if there are none."""
    loops: dict[str, BrokenLoop]
    """By input, for those that have feedback."""


def margins_of(
    env: Env, controller: Controller, max_steps: int, on_progress: Callable[[], None] = lambda: None
) -> LoopMargins:
    """The margins of `controller` on a plant, where the loop rests after an episode of at most `max_steps`."""
    try:
        loops = _broken_loops(env, controller, max_steps, on_progress)
    except NoMargins as error:
        return LoopMargins({"stable": error.stable, **dict.fromkeys(UNLIMITED_MARGINS), "reason": str(error)}, {})
    found = {
        name: min([limit, *(loop.margins[name].margin for loop in loops.values() if name in loop.margins)])
        for name, limit in UNLIMITED_MARGINS.items()
    }
    return LoopMargins({"stable": True} | found, loops)


def _broken_loops(
    env: Env, controller: Controller, max_steps: int, on_progress: Callable[[], None]
) -> dict[str, BrokenLoop]:
    env = env.env if isinstance(env, TimeLimit) else env
    if not (isinstance(env, PlantEnv) and controller.conditioning):
        raise NoMargins("env.wrappers are part of the loop, and have no model.")
    batch, plant, steps = env.batch, env.plant, min(max_steps, env.plant.steps)
    with ExitStack() as stack, np.errstate(all="ignore"):
        if plant.fmu:  # it is told when it will stop, and may refuse to go further
            longest = (steps + 2 * (MAX_WINDOWS + 1) * window_of(batch, steps)) * plant.sample_time
            batch = stack.enter_context(closing(PlantBatch(plant.model_copy(update={"duration": longest}))))
        loop = NominalLoop(batch, controller, steps, on_progress)
        frequencies, responses = _sweep(open_loops(loop, loop.settle()))
        loops = {
            name: _with_margins(frequencies / plant.sample_time, response)
            for name, response in zip(plant.inputs, responses.T, strict=True)
            if abs(response).max() > 1e-9
        }
    if not loops:
        raise NoMargins("the controller gives no feedback where the loop rests.")
    return loops


def _sweep(loops: OpenLoops) -> tuple[np.ndarray, np.ndarray]:
    """Frequencies up to Nyquist's, which lie closer where L changes quickly or crosses over, and L at each."""
    sharp = loops.poles[(loops.poles.imag > 0) & (abs(abs(loops.poles) - 1) < 0.02)]
    beside = np.angle(sharp)[:, None] + np.maximum(abs(abs(sharp) - 1), 1e-9)[:, None] * [-2, -0.5, 0.5, 2]
    grids = np.geomspace(_LOWEST, math.pi, 300), np.linspace(0, math.pi, 100 + 4 * loops.order), beside.ravel()
    frequencies = np.unique(np.clip(np.concatenate(grids), _LOWEST, math.pi))
    responses = loops.response(frequencies)
    for _ in range(20):
        before, after = responses[:-1], responses[1:]
        change = abs(np.log(after / before))
        crosses = ((abs(before) > 1) != (abs(after) > 1)) | ((before.imag * after.imag < 0) & (before.real < 0))
        is_coarse = (change > np.where(crosses, _COARSEST / 10, _COARSEST)) & (abs(np.log10(abs(before))) < 6)
        if not (places := np.flatnonzero(is_coarse.any(axis=1))).size or len(frequencies) > _MAX_FREQUENCIES:
            break
        middles = (frequencies[places] + frequencies[places + 1]) / 2
        frequencies = np.insert(frequencies, places + 1, middles)
        responses = np.insert(responses, places + 1, loops.response(middles), axis=0)
    return frequencies, responses


def _with_margins(frequencies: np.ndarray, response: np.ndarray) -> BrokenLoop:
    """Read the margins off the response of a loop that is stable when closed."""
    logs = np.log(-response)  # the critical point is 0
    changes = np.log(response[1:] / response[:-1])

    def zeros(values: np.ndarray, rises: np.ndarray) -> list[tuple[float, complex]]:
        """The frequencies at which the real or the imaginary part of `logs` passes zero, with `logs` there."""
        shares = -values[:-1] / rises
        places = np.flatnonzero((shares >= 0) & (shares <= 1))
        at = frequencies[places] * (frequencies[places + 1] / frequencies[places]) ** shares[places]
        return list(zip(at.tolist(), (logs[places] + shares[places] * changes[places]).tolist(), strict=True))

    # L is real at both ends, so it crosses the axis there without a change of sign.
    ends = [(float(frequencies[end]), complex(logs[end])) for end in (0, -1) if abs(logs[end].imag) < 0.1]
    phase_crossovers, gain_crossovers = zeros(logs.imag, changes.imag) + ends, zeros(logs.real, changes.real)
    found = {
        "gain_db": [(abs(log.real) * 20 / math.log(10), at, log) for at, log in phase_crossovers],
        "phase_deg": [(math.degrees(abs(math.remainder(log.imag, math.tau))), at, log) for at, log in gain_crossovers],
        "delay": [(log.imag % math.tau / at, at, log) for at, log in gain_crossovers],
    }
    if abs(last := response[-1].real) > 1:
        # A whole sample turns L over at Nyquist's frequency. A part f of one mixes two samples, and scales L by 1 − 2f.
        nyquist = float(frequencies[-1])
        found["delay"].append((float(1 + 1 / last) / 2 * math.pi / nyquist, nyquist, complex(logs[-1])))
    crossings = {name: [Crossing(m, at, -np.exp(log)) for m, at, log in each] for name, each in found.items()}
    least = {name: min(each, key=lambda one: one.margin) for name, each in crossings.items() if each}
    margins = {name: crossing for name, crossing in least.items() if crossing.margin < UNLIMITED_MARGINS[name]}
    return BrokenLoop(frequencies, response, margins)
