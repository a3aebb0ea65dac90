"""Curves with bands across seeds: one panel for each simulator, and one colour for each configuration."""

import io
import math
import warnings
from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np

from dqn_core.compare.comparison import Comparison
from dqn_core.compare.groups import group_by
from dqn_core.compare.series import MAX_POINTS, Series
from dqn_core.compare.statistics import MIN_BOOTSTRAP_SCORES, iqm, iqm_interval, mean_by_seed
from dqn_core.text.safe_text import printable

_STYLES = ("-", "--", ":", "-.")


class Band(NamedTuple):
    steps: np.ndarray
    middle: np.ndarray
    low: np.ndarray
    high: np.ndarray


def band(runs: Sequence[Series]) -> Band:
    """The IQM and its interval, over the steps that every run covers. Beyond them, only survivors would count."""
    steps = np.unique(np.concatenate([run.steps for run in runs]))
    steps = steps[(steps >= max(run.steps[0] for run in runs)) & (steps <= min(run.steps[-1] for run in runs))]
    if len(steps) > MAX_POINTS:
        steps = np.linspace(steps[0], steps[-1], MAX_POINTS)
    values = np.stack([np.interp(steps, run.steps, run.values) for run in runs], axis=1)
    values = mean_by_seed([run.seed for run in runs], values)
    bounds = np.array([(iqm_interval([point]) or (point[0], point[0]))[:2] for point in values]).reshape(-1, 2)
    return Band(steps, iqm(values), bounds[:, 0], bounds[:, 1])


def legend_title(comparison: Comparison) -> str:
    kinds = {row["score"]["interval"] for row in comparison.rows if row["score"]}
    if {"range", "95% CI"} <= kinds:
        bands = f" with its 95% CI, or their range if under {MIN_BOOTSTRAP_SCORES}"
    else:
        bands = " with their range" if "range" in kinds else " with its 95% CI" if "95% CI" in kinds else ""
    return f"IQM across seeds{bands}; thin lines are single runs"


def draw(comparison: Comparison, kind: Literal["png", "svg"]) -> bytes:
    import matplotlib
    from matplotlib.figure import Figure
    from matplotlib.ticker import EngFormatter

    panels = group_by(comparison.groups, lambda group: group.env)
    labels = list(dict.fromkeys(group.label for group in comparison.groups))
    columns = math.ceil(math.sqrt(len(panels)))
    rows = math.ceil(len(panels) / columns)
    # Dollar signs in a user's text are not mathematics, and a glyph that the font lacks is not worth a warning.
    with matplotlib.rc_context({"text.parse_math": False, "text.usetex": False}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")
        size = (max(8, 4 * columns), max(4.5, 3 * rows) + 0.22 * len(labels))
        figure, lines = Figure(figsize=size, layout="constrained"), {}
        for number, groups in enumerate(panels, 1):
            axes = figure.add_subplot(rows, columns, number)
            for group in groups:
                index, found = labels.index(group.label), band(group.runs)
                colour, style = f"C{index % 10}", _STYLES[index // 10 % len(_STYLES)]
                for run in group.runs:
                    axes.plot(run.steps, run.values, "." if len(run.steps) == 1 else "-", c=colour, lw=0.6, alpha=0.35)
                axes.fill_between(found.steps, found.low, found.high, color=colour, alpha=0.18, linewidth=0)
                marker = "o" if len(found.steps) == 1 else ""
                (lines[group.label],) = axes.plot(found.steps, found.middle, c=colour, ls=style, lw=2, marker=marker)
            axes.set(title=printable(groups[0].env), xlabel="steps", ylabel=printable(comparison.metric))
            axes.xaxis.set_major_formatter(EngFormatter(sep=""))
            axes.grid(alpha=0.3)
        title = legend_title(comparison)
        figure.legend(
            [lines[label] for label in labels],
            list(map(printable, labels)),
            loc="outside lower center",
            title=title,
            frameon=False,
        )
        image = io.BytesIO()
        figure.savefig(image, format=kind, dpi=110)
    return image.getvalue()
