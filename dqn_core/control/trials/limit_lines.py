"""Drawing requirements' limits on the plot of a signal."""

import itertools
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from dqn_core.control.trials.step_response import StepInfo
from dqn_core.control.trials.tables import figure_words
from dqn_core.spec.requirements import Requirement

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_COLOUR = "#b3261e"
_END = 0.15  # the part of a span over which a limit on its end is drawn
_FROM_A_STEP = ("settling_time", "transient_time", "peak_time")

Span = tuple[StepInfo, float]
"""A step, and the time at which it ends."""


def draw_limits(
    axes: "Axes",
    requirements: Sequence[Requirement],
    time: np.ndarray,
    spans: Sequence[Span],
    disturbed: Sequence[float],
) -> None:
    """Draw each limit as a level or a time, with its name. `disturbed` are the times of the disturbances. A limit
    that has no place on the plot, as that on an RMS, is only named."""
    unplaced, heights = [], itertools.count(0, 0.08)
    levels = [(each, list(_levels(each, float(time[0]), float(time[-1]), spans))) for each in requirements]
    for _, lines in levels:
        for start, end, level in lines:
            axes.plot((start, end), (level, level), ":", color=_COLOUR, lw=1.4, label=" limit", zorder=4)
    axes.margins(y=0.25 if requirements else 0.05)
    for requirement, lines in levels:
        figure = requirement.figure
        starts = disturbed if figure == "recovery_time" else [step.time for step, _ in spans if figure in _FROM_A_STEP]
        if deadlines := [start + requirement.limit for start in starts if start + requirement.limit <= time[-1]]:
            for deadline in deadlines:
                axes.axvline(deadline, ls=":", color=_COLOUR, lw=1.4, label=" limit")
            side = "left" if deadlines[0] < (time[0] + time[-1]) / 2 else "right"
            _name(axes, [requirement], (deadlines[0], next(heights)), axes.get_xaxis_transform(), side, "bottom")
        elif lines:
            (start, end, level), at_end = lines[-1], figure in ("final", "steady_state_error")
            is_below = figure in ("steady_state_error", "undershoot") or not requirement.is_upper_limit
            sides = "right" if at_end else "left", "top" if is_below else "bottom"
            _name(axes, [requirement], (end if at_end else start, level), "data", *sides)
        else:
            unplaced.append(requirement)
    if unplaced:
        _name(axes, unplaced, (1, 1), "axes fraction", "right", "top")


def _levels(requirement: Requirement, first: float, last: float, spans: Sequence[Span]) -> Iterator[tuple[float, ...]]:
    """The level lines of a limit, each as its start, its end and its height."""
    figure, limit = requirement.figure, requirement.limit
    if figure in ("min", "max", "settling_min", "settling_max", "final"):
        yield last - _END * (last - first) if figure == "final" else first, last, limit
    for step, end in spans:
        size = step.final - step.initial
        if figure == "overshoot":
            yield step.time, end, step.final + size * limit / 100
        elif figure == "undershoot":
            yield step.time, end, step.initial - size * limit / 100
        elif figure == "peak":
            yield step.time, end, step.initial + np.sign(size) * limit
        elif figure == "steady_state_error":
            yield from ((end - _END * (end - step.time), end, step.final + side * limit) for side in (1, -1))


def _name(axes: "Axes", named: Sequence[Requirement], place: tuple[float, float], frame: Any, ha: str, va: str) -> None:
    axes.annotate(
        ", ".join(f"{figure_words(each.figure)} {each.comparison} {each.limit:g}" for each in named),
        place,
        xycoords=frame,
        xytext=(3 if ha == "left" else -3, 2 if va == "bottom" else -3),
        textcoords="offset points",
        ha=ha,
        va=va,
        color=_COLOUR,
        fontsize=8,
        in_layout=False,
        zorder=5,
    )
