"""A scenario's signals as a PNG: a row for each signal, for the first episode and for the policy's worst."""

import json
import math
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from dqn_core.control.trials.signal_files import Origin
from dqn_core.control.trials.signals import TIME, Signals, look_up
from dqn_core.control.trials.step_response import StepInfo
from dqn_core.runs.documents import Json
from dqn_core.runs.files import atomic_file
from dqn_core.spec.plant import Plant
from dqn_core.spec.simulation import POLICY
from dqn_core.spec.task_arguments import Simulate

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MAX_ROWS = 10
_MAX_POINTS = 4000


def plot_name(scenario: int) -> str:
    return f"scenario-{scenario}.png"


def scenario_title(number: int, settings: Json) -> str:
    listed = ", ".join(f"{key}={json.dumps(value, ensure_ascii=False)}" for key, value in settings.items())
    return f"Scenario {number}: {listed}" if listed else f"Scenario {number}"


class _Trace(NamedTuple):
    lines: dict[str, tuple[np.ndarray, np.ndarray]]
    steps: Sequence[StepInfo]


def thinned(time: np.ndarray, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Thin a curve to the least and the greatest value of each stretch, so that no spike is lost."""
    width = math.ceil(2 * len(values) / _MAX_POINTS)
    stretches = values[: len(values) // width * width].reshape(-1, width)
    starts = np.arange(len(stretches)) * width
    ends = [[0], np.arange(stretches.size - 1, len(values))]
    kept = np.unique(np.concatenate([starts + stretches.argmin(1), starts + stretches.argmax(1), *ends]))
    return time[kept], values[kept]


def _badness(figures: Json) -> tuple[float, ...]:
    """Rank an episode by its step response if it has one, and then by its return."""
    unsettled = bool(figures.get("step_responses")) and figures["settling_time_max"] is None
    unrisen = bool(figures.get("step_responses")) and figures["overshoot_max"] is None
    return unrisen, unsettled, figures.get("overshoot_max") or 0, -figures["return_mean"]


class SignalPlot:
    """The plot of one scenario. The controller whose episodes are offered first decides which is the worst."""

    def __init__(self, options: Simulate, plant: Plant | None = None) -> None:
        self._options, self._plant = options, plant
        self._reference = options.step_response and options.step_response.reference
        self._rows: list[str] = []
        self._first = ""
        self._traces: dict[int, dict[str, _Trace]] = {}
        self._worst: tuple[float, ...] = ()

    def offer(self, origin: Origin, signals: Signals, figures: Json, steps: Sequence[StepInfo]) -> None:
        self._rows = self._rows or self._choose_rows(signals)
        self._first = self._first or origin.controller
        if origin.controller == self._first and (badness := _badness(figures)) > self._worst:
            self._worst, self._traces = badness, {0: self._traces.get(0, {}), origin.episode: {}}
        if origin.episode in self._traces:
            names = [name for name in signals if name in (*self._rows, self._reference)]
            lines = {name: thinned(signals[TIME], signals[name]) for name in names}
            self._traces[origin.episode][origin.controller] = _Trace(lines, steps[:_MAX_POINTS])

    def _choose_rows(self, signals: Signals) -> list[str]:
        for name in self._options.plot:
            look_up(signals, name, "plot")
        response = [self._options.step_response.signal] if self._options.step_response else []
        others = [name for name in signals if name not in (TIME, self._reference, *response)]
        return self._options.plot or [*response, *others][:_MAX_ROWS]

    def draw(self, path: Path, title: str) -> None:
        import matplotlib
        from matplotlib.figure import Figure

        heights = [2.4, *[1.2] * (len(self._rows) - 1)]
        with matplotlib.rc_context({"text.parse_math": False, "text.usetex": False}), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph")
            figure = Figure(figsize=(10, sum(heights) + 1), layout="constrained")
            grid = figure.subplots(len(heights), len(self._traces), sharex="col", height_ratios=heights, squeeze=False)
            for column, (episode, traces) in zip(grid.T, self._traces.items(), strict=True):
                for axes, name in zip(column, self._rows, strict=True):
                    self._draw_signal(axes, name, traces)
                whose = "the policy" if self._first == POLICY else self._first
                column[0].set_title(f"episode {episode}, {whose}'s worst" if episode else "episode 0", fontsize=10)
                column[0].tick_params(labelbottom=True)
                column[-1].set_xlabel(self._label(TIME))
            for axes, name in zip(grid[:, 0], self._rows, strict=True):
                axes.set_ylabel(self._label(name))
            figure.align_ylabels()
            lines = grid[0, 0].get_lines()
            labels = [f" {line.get_label()}" for line in lines]  # Matplotlib hides a label that begins with _
            figure.legend(lines, labels, title=title[:120], loc="outside upper center", ncols=6, frameon=False)
            with atomic_file(path) as file:
                figure.savefig(file, format="png", dpi=100)

    def _label(self, name: str) -> str:
        unit = self._plant and (self._plant.unit_of(name) or self._plant.unit_of(name.removesuffix("_applied")))
        return f"{name} ({unit})" if unit else name

    def _draw_signal(self, axes: "Axes", name: str, traces: dict[str, _Trace]) -> None:
        for number, (controller, trace) in enumerate(traces.items()):
            width, order = (1.8, 3) if controller == POLICY else (1.1, 2)
            axes.plot(*trace.lines.get(name, ()), label=controller, color=f"C{number % 10}", lw=width, zorder=order)
        axes.grid(alpha=0.3)
        if (response := self._options.step_response) and name == response.signal:
            lines, steps = max(traces.values(), key=lambda trace: trace.lines[name][0][-1])
            time, reference = lines[name][0], response.reference
            level = lines[reference] if isinstance(reference, str) else (time[[0, -1]], [reference] * 2)
            axes.plot(*level, "k--", label="reference", linewidth=1, drawstyle="steps-post")
            ends = [*(step.time for step in steps[1:]), min(time[-1], response.end or math.inf)]
            for step, end in zip(steps, ends, strict=False):
                band = response.settling_threshold * abs(step.final - step.initial)
                axes.fill_between((step.time, end), step.final - band, step.final + band, color="k", alpha=0.12, lw=0)
