"""The Bode plot of a scenario's open loops as a PNG, with their margins marked."""

import math
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from dqn_core.control.trials.margins import BrokenLoop
from dqn_core.runs.files import atomic_file

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MAX_INPUTS = 6


def draw_bode(path: Path, controllers: Mapping[str, Mapping[str, BrokenLoop]]) -> None:
    """Draw the gain and the phase for each input. Controllers have the colours of the plot of the signals."""
    import matplotlib
    from matplotlib.figure import Figure

    inputs = list(dict.fromkeys(name for loops in controllers.values() for name in loops))[:_MAX_INPUTS]
    if not inputs:
        path.unlink(missing_ok=True)  # an earlier trial's
        return
    settings: Any = {"text.parse_math": False, "text.usetex": False, "font.size": 9}
    with matplotlib.rc_context(settings), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")
        figure = Figure(figsize=(8, (3.8 + 0.17 * len(controllers)) * len(inputs)), layout="constrained")
        grid = figure.subplots(2 * len(inputs), 1).reshape(-1, 2)
        for (gain, phase), name in zip(grid, inputs, strict=True):
            drawn = [(n, who, loops[name]) for n, (who, loops) in enumerate(controllers.items()) if name in loops]
            _prepare(gain, phase, [loop for *_, loop in drawn])
            for number, controller, loop in drawn:
                _draw_loop(gain, phase, loop, controller, f"C{number % 10}")
            title = f"The open loop, broken at {name}"
            gain.legend(title=title, loc="lower center", bbox_to_anchor=(0.5, 1), fontsize=8, frameon=False)
        with atomic_file(path) as file:
            figure.savefig(file, format="png", dpi=120)


def _prepare(gain: "Axes", phase: "Axes", loops: list[BrokenLoop]) -> None:
    """Lay out the axes around the crossovers. Frequencies are plotted as logarithms, which draws much faster."""
    nyquist = loops[0].frequencies[-1]
    marks = [(each.frequency, loop) for loop in loops for each in loop.margins.values()]
    crossovers = [frequency for frequency, loop in marks if frequency > loop.frequencies[0]]
    lowest = min(min(crossovers, default=nyquist / 30) / 30, nyquist / 300)
    decades = range(math.ceil(math.log10(lowest)), math.floor(math.log10(nyquist)) + 1)
    for axes, label in ((gain, "gain (dB)"), (phase, "phase (deg)")):
        axes.set_xticks(decades, [f"{10.0**decade:g}" if axes is phase else "" for decade in decades])
        axes.set(xlim=(math.log10(lowest), math.log10(nyquist)), ylabel=label)
        axes.grid(alpha=0.3)
    gain.axhline(0, color="0.3", lw=0.8)
    phase.axhline(-180, color="0.3", lw=0.8)
    phase.set(xlabel="frequency (rad/s), up to half the sample rate", ylim=(-370, 10), yticks=range(-360, 1, 90))


def _draw_loop(gain: "Axes", phase: "Axes", loop: BrokenLoop, controller: str, colour: str) -> None:
    """Draw a loop, with a bar for each margin. Its label begins with a space, lest an underscore hide it."""
    left = gain.get_xlim()[0]
    is_shown = np.log10(loop.frequencies) >= left - 0.1
    x, response = np.log10(loop.frequencies[is_shown]), loop.response[is_shown]
    degrees = _degrees(response)
    wraps = np.flatnonzero(abs(np.diff(degrees)) > 180) + 1
    words = {"gain_db": "gain margin {:.3g} dB", "phase_deg": "phase margin {:.3g}°", "delay": "delay margin {:.3g} s"}
    margins = ", ".join(words[name].format(crossing.margin) for name, crossing in loop.margins.items())
    gain.plot(x, _decibels(response), color=colour, lw=1.3, label=f" {controller}: {margins or 'no crossover'}")
    phase.plot(np.insert(x, wraps, np.nan), np.insert(degrees, wraps, np.nan), color=colour, lw=1.3)
    for name, axes, critical, scale in (("gain_db", gain, 0, _decibels), ("phase_deg", phase, -180, _degrees)):
        if crossing := loop.margins.get(name):
            at, value = max(math.log10(crossing.frequency), left), float(scale(np.array(crossing.value)))
            axes.plot([at, at], [critical, value], color=colour, lw=2, marker="o", ms=4, markevery=[1], clip_on=False)
            (phase if axes is gain else gain).axvline(at, color=colour, lw=0.7, ls=":")


def _decibels(response: np.ndarray) -> np.ndarray:
    return np.asarray(20 * np.log10(np.clip(abs(response), 1e-5, 1e5)))


def _degrees(response: np.ndarray) -> np.ndarray:
    """The phase within one turn around −180°, so that every margin is read against that one line."""
    return np.asarray(np.angle(-response, deg=True) - 180)
