"""A scenario's signals as a PNG: a row for each signal, for the first episode and for the policy's worst."""

import math
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from dqn_core.control.trials.limit_lines import draw_limits
from dqn_core.control.trials.measures import Response, responses_of, unit_of
from dqn_core.control.trials.played import PlayedEpisode
from dqn_core.control.trials.signal_files import Origin
from dqn_core.control.trials.signals import TIME, Signals, look_up
from dqn_core.runs.files import atomic_file
from dqn_core.spec.plant import Plant
from dqn_core.spec.simulation import POLICY
from dqn_core.spec.task_arguments import Simulate

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MAX_ROWS = 10
_MAX_POINTS = 4000
_MAX_STEPS = 200


def plot_name(scenario: int) -> str:
    return f"scenario-{scenario}.png"


def bode_name(scenario: int) -> str:
    return f"bode-{scenario}.png"


class _Trace(NamedTuple):
    lines: dict[str, tuple[np.ndarray, np.ndarray]]
    responses: Mapping[str, Response]


def thinned(time: np.ndarray, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Thin a curve to the least and the greatest value of each stretch, so that no spike is lost."""
    width = math.ceil(2 * len(values) / _MAX_POINTS)
    stretches = values[: len(values) // width * width].reshape(-1, width)
    starts = np.arange(len(stretches)) * width
    ends = [[0], np.arange(stretches.size - 1, len(values))]
    kept = np.unique(np.concatenate([starts + stretches.argmin(1), starts + stretches.argmax(1), *ends]))
    return time[kept], values[kept]


def _badness(episode: PlayedEpisode, excess: float) -> tuple[float, ...]:
    """Rank an episode by the requirements, then by its step response if it has one, and then by its return."""
    figures = episode.figures
    unsettled = bool(figures.get("step_responses")) and figures["settling_time_max"] is None
    unrisen = bool(figures.get("step_responses")) and figures["overshoot_max"] is None
    return excess, unrisen, unsettled, figures.get("overshoot_max") or 0, -figures["return_mean"]


class SignalPlot:
    """The plot of one scenario. The controller whose episodes are offered first decides which is the worst."""

    def __init__(self, options: Simulate, plant: Plant | None = None) -> None:
        self._options, self._plant = options, plant
        self._responses = responses_of(options, plant)
        self._rows: list[str] = []
        self._first = ""
        self._traces: dict[int, dict[str, _Trace]] = {}
        self._worst: tuple[float, ...] = ()

    def offer(self, origin: Origin, episode: PlayedEpisode, excess: float) -> None:
        """Keep the episode if it is the first or the worst so far. `excess` is how far it lies beyond a limit."""
        signals = episode.signals | episode.changes
        self._rows = self._rows or self._choose_rows(signals)
        self._first = self._first or origin.controller
        if origin.controller == self._first and (badness := _badness(episode, excess)) > self._worst:
            self._worst, self._traces = badness, {0: self._traces.get(0, {}), origin.episode: {}}
        if origin.episode in self._traces:
            wanted = (*self._rows, *(response.reference for response in self._responses.values()))
            lines = {name: thinned(signals[TIME], values) for name, values in signals.items() if name in wanted}
            self._traces[origin.episode][origin.controller] = _Trace(lines, episode.responses)

    def _choose_rows(self, signals: Signals) -> list[str]:
        """The signals that `plot` names, or else the first ten. Those with a requirement are always among them."""
        for name in self._options.plot:
            look_up(signals, name, "plot")
        required = [each.signal for each in self._options.requirements if not each.is_on_margins]
        references = [response.reference for response in self._responses.values()]
        changes = self._plant.changes if self._plant else ()
        others = [name for name in signals if name not in (TIME, *references, *changes)]
        first = self._options.plot or list(dict.fromkeys([*self._responses, *required, *others]))[:_MAX_ROWS]
        return list(dict.fromkeys([*first, *required]))

    def draw(self, path: Path, title: str) -> None:
        import matplotlib
        from matplotlib.figure import Figure

        heights = [2.4 if name in self._responses or not row else 1.2 for row, name in enumerate(self._rows)]
        settings: Any = {"text.parse_math": False, "text.usetex": False, "font.size": 9}
        with matplotlib.rc_context(settings), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph")
            figure = Figure(figsize=(8, sum(heights) + 1), layout="constrained")
            grid = figure.subplots(len(heights), len(self._traces), sharex="col", height_ratios=heights, squeeze=False)
            for column, (episode, traces) in zip(grid.T, self._traces.items(), strict=True):
                for axes, name in zip(column, self._rows, strict=True):
                    self._draw_signal(axes, name, traces)
                whose = "the policy" if self._first == POLICY else self._first
                is_worst = episode or len(self._traces) == 1
                column[0].set_title(f"episode {episode}" + f", {whose}'s worst" * bool(is_worst), fontsize=9)
                column[0].tick_params(labelbottom=True)
                column[-1].set_xlabel(self._label(TIME))
            for axes, name in zip(grid[:, 0], self._rows, strict=True):
                axes.set_ylabel(self._label(name), fontsize=8)
            figure.align_ylabels()
            drawn = (artist for axes in grid[:, 0] for artist in (*axes.get_lines(), *axes.collections))
            keys = {label: artist for artist in drawn if (label := str(artist.get_label())).startswith(" ")}
            figure.legend(keys.values(), keys, title=title[:100], loc="outside upper center", ncols=6, frameon=False)
            with atomic_file(path) as file:
                figure.savefig(file, format="png", dpi=120)

    def _label(self, name: str) -> str:
        unit = unit_of(name, "max", self._plant)
        return f"{name}{chr(10) if len(name + unit) > 12 else ' '}({unit})" if unit else name

    def _draw_signal(self, axes: "Axes", name: str, traces: dict[str, _Trace]) -> None:
        """Labels begin with a space, since Matplotlib hides one that begins with an underscore."""
        is_held = self._plant and name.removesuffix("_applied").removesuffix("_change") in self._plant.inputs
        for number, (controller, trace) in enumerate(traces.items()):
            width, order = (1.8, 3) if controller == POLICY else (1.1, 2)
            style: Any = {"color": f"C{number % 10}", "lw": width, "drawstyle": "steps-post" if is_held else "default"}
            axes.plot(*trace.lines.get(name, ()), label=f" {controller}", zorder=order, **style)
        axes.grid(alpha=0.3)
        if not (having := [trace for trace in traces.values() if name in trace.lines]):
            return
        lines, responses = max(having, key=lambda trace: trace.lines[name][0][-1])
        time, spans, disturbed = lines[name][0], [], []
        if response := self._responses.get(name):
            reference = response.reference
            level = lines[reference] if isinstance(reference, str) else (time[[0, -1]], [reference] * 2)
            axes.plot(*level, "k--", label=" reference", linewidth=1, drawstyle="steps-post")
            steps, disturbed = responses[name].steps[:_MAX_STEPS], list(responses[name].recovery_times)[:_MAX_STEPS]
            ends = [*(step.time for step in responses[name].steps[1:]), min(time[-1], response.end or math.inf)]
            spans = list(zip(steps, ends, strict=False))
            for step, end in spans:
                band = response.settling_threshold * abs(step.final - step.initial)
                edges = step.final - band, step.final + band
                axes.fill_between((step.time, end), *edges, color="k", alpha=0.12, lw=0, label=" settling band")
        draw_limits(axes, [each for each in self._options.requirements if each.signal == name], time, spans, disturbed)
