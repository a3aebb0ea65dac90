"""The training-progress figure. Its cost does not grow with the run."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from dqn_core.runs.files import atomic_file

PHASE = "pipeline/phase"
"""The metric that is logged when a phase begins. Its value is the phase's number, from 0."""

_PANELS: dict[str, dict[str, tuple[str, dict[str, Any]]]] = {
    "return": {
        "episode/return": ("episode", {"color": "#9ecae1", "linewidth": 0.7}),
        "episode/return_avg": ("running average", {"color": "#08519c", "linewidth": 1.8}),
        "eval/return_mean": ("evaluation", {"color": "#d94801", "marker": "o", "markersize": 4, "linewidth": 1}),
    },
    "estimated return": {
        "episode/q0": ("at each episode's first state", {"color": "#74c476", "linewidth": 0.9}),
        "eval/avg_max_q": ("on fixed states", {"color": "#00441b", "marker": "o", "markersize": 3, "linewidth": 1}),
    },
    "RAM (MB)": {"system/rss_mb": ("all processes", {"color": "#54278f"})},
}


class EvenSample:
    """A bounded sample of a curve. It keeps every k-th point and the newest, and doubles k whenever it is full."""

    def __init__(self, max_points: int = 2000) -> None:
        self.points: list[tuple[int, float]] = []
        self._max_points, self._spacing = max_points, 1
        self._seen = 0

    def add(self, step: int, value: float) -> None:
        if self._seen and (self._seen - 1) % self._spacing:
            self.points.pop()
        self.points.append((step, value))
        self._seen += 1
        if len(self.points) > self._max_points:
            self.points, self._spacing = self.points[::2], self._spacing * 2


class Curve:
    def __init__(self, title: str, phases: Sequence[str] = ()) -> None:
        self._phases = phases
        self._boundaries: list[tuple[int, int]] = []
        self._title = title
        self._series = {key: EvenSample() for panel in _PANELS.values() for key in panel}

    def add(self, step: int, metrics: Mapping[str, float]) -> None:
        for key, value in metrics.items():
            if key in self._series:
                self._series[key].add(step, value)
            elif key == PHASE and value in range(len(self._phases)):
                self._boundaries.append((step, int(value)))

    def draw(self, path: Path) -> None:
        # Importing matplotlib takes most of a second, which a run should not pay before its first step.
        from matplotlib.figure import Figure
        from matplotlib.ticker import EngFormatter

        figure = Figure(figsize=(8, 6.5))
        figure.subplots_adjust(left=0.1, right=0.98, top=0.94, bottom=0.08, hspace=0.1)
        rows = figure.subplots(len(_PANELS), sharex=True, height_ratios=(3, 1.5, 1))
        for axes, (label, lines) in zip(rows, _PANELS.items(), strict=True):
            for key, (name, style) in lines.items():
                if points := self._series[key].points:
                    axes.plot(*zip(*points, strict=True), label=name, **style)
            axes.set_ylabel(label)
            for step, _ in self._boundaries:
                axes.axvline(step, color="#636363", linestyle="--", linewidth=0.9)
            axes.grid(alpha=0.3)
            if axes.get_legend_handles_labels()[0]:
                axes.legend(loc="lower right", fontsize=8)
        for step, number in self._boundaries:
            place: dict[str, Any] = {"xycoords": ("data", "axes fraction"), "textcoords": "offset points"}
            rows[0].annotate(self._phases[number], (step, 1), (3, -3), rotation=90, va="top", fontsize=8, **place)
        rows[0].set_title(self._title, parse_math=False)
        rows[-1].set_ylim(0, rows[-1].get_ylim()[1] * 1.2)
        rows[-1].set_xlabel("steps")
        rows[-1].xaxis.set_major_formatter(EngFormatter(sep=""))
        with atomic_file(path, durable=False) as file:
            figure.savefig(file, format="png", dpi=100)
