"""A fitted model against its log, as a PNG: each output, its error, and the inputs."""

import warnings
from contextlib import closing
from pathlib import Path

import numpy as np

from dqn_core.control.fitting.replay import LogReplay, in_pieces
from dqn_core.control.trials.plot import thinned
from dqn_core.datasets.signal_log import SignalLog
from dqn_core.runs.files import atomic_file
from dqn_core.spec.fit import FitResult
from dqn_core.spec.plant import Plant

_MAX_SIGNALS = 6


def draw_fit(path: Path, plant: Plant, log: SignalLog, result: FitResult) -> None:
    """Draw the log's stretches one after another."""
    import matplotlib
    from matplotlib.figure import Figure

    log = in_pieces(log, plant, list(result.parameters), result.piece_rows)
    with closing(LogReplay(plant, log, list(result.parameters), result.start)) as replay:
        predicted = replay.predict(np.array([[*result.parameters.values(), *result.initial_states]]))[0]
    outputs, inputs = log.output_names[:_MAX_SIGNALS], list(log.stretches[0].inputs)[:_MAX_SIGNALS]
    heights = [2.6, 0.9] * len(outputs) + [0.9] * len(inputs)
    with matplotlib.rc_context({"text.parse_math": False, "text.usetex": False}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")
        figure = Figure(figsize=(10, sum(heights) + 1), layout="constrained")
        rows, begin = figure.subplots(len(heights), sharex=True, height_ratios=heights), 0.0
        for number, stretch in enumerate(log.stretches):
            times, model = begin + stretch.times, predicted[replay.clock[:, 0] == number]
            for column in range(len(outputs)):
                readings = stretch.outputs[:, column]
                if (is_read := np.isfinite(readings)).any():
                    rows[2 * column].plot(*thinned(times[is_read], readings[is_read]), ".", color="0.55", ms=3)
                    rows[2 * column].plot(*thinned(times, model[:, column]), "C0", lw=1.4)
                    errors = (readings - model[:, column])[is_read]
                    rows[2 * column + 1].plot(*thinned(times[is_read], errors), "C3", lw=0.8)
            for axes, name in zip(rows[2 * len(outputs) :], inputs, strict=True):
                axes.plot(*thinned(times, stretch.inputs[name]), "C2", drawstyle="steps-post", lw=1.1)
            for axes in rows if number else ():
                axes.axvline(begin, color="k", lw=0.5)
            begin = times[-1] + log.interval
        labels = [label for name in outputs for label in (_label(plant, name), "log − model")]
        for axes, label in zip(rows, labels + [_label(plant, name) for name in inputs], strict=True):
            axes.set_ylabel(label)
            axes.grid(alpha=0.3)
        for axes, name in zip(rows[::2], outputs, strict=False):
            model_label = f"model: fits {result.fit_percent_by_output[name]:.1f}% of held-out rows"
            axes.legend(axes.get_lines()[:2], ["log", model_label])
        rows[-1].set_xlabel(_label(plant, "time"))
        figure.align_ylabels()
        figure.suptitle(",   ".join(map(result.describe, result.parameters)), fontsize=10, wrap=True)
        with atomic_file(path) as file:
            figure.savefig(file, format="png", dpi=100)


def _label(plant: Plant, name: str) -> str:
    return f"{name} ({unit})" if (unit := plant.unit_of(name)) else name
