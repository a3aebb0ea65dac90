"""Drawing the replay figure: sampled inputs above, counts below."""

from collections.abc import Mapping, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure, SubFigure
from matplotlib.ticker import EngFormatter, MaxNLocator

from dqn_core.runs.documents import Json
from dqn_core.runs.files import atomic_file

_WIDTH = 12.0  # inches
_COUNTS_HEIGHT = 2.6
_MAX_FRAMES = 8
_MAX_LABELS = 21
_BLUE = "#3182bd"


class Sample(NamedTuple):
    kind: Literal["image", "matrix", "vector"]
    values: np.ndarray
    """The inputs, shaped (samples, frames, height, width, 1 or 3), or (samples, inputs) for a vector."""


def draw_replay_figure(
    path: Path, title: str, parts: Mapping[str, Sample], captions: Sequence[str], stats: Json
) -> None:
    pictures = {name: part for name, part in parts.items() if part.kind != "vector"}
    vectors = {name: part.values for name, part in parts.items() if part.kind == "vector"}
    heights = [_grid(part.values)[2] for part in pictures.values()]
    heights += [3.8, _COUNTS_HEIGHT] if vectors else [_COUNTS_HEIGHT]
    figure = Figure(figsize=(_WIDTH, sum(heights) + 0.4), layout="constrained")
    figure.suptitle(title, parse_math=False, fontweight="bold")
    panels = figure.subfigures(len(heights), height_ratios=heights, squeeze=False)[:, 0]
    for panel, (name, part) in zip(panels, pictures.items(), strict=False):
        _draw_pictures(panel, name, part, captions)
    if vectors:
        _draw_vectors(panels[-2], vectors, captions)
    _draw_counts(panels[-1], stats)
    with atomic_file(path, durable=False) as file:
        figure.savefig(file, format="png", dpi=100)


def _grid(values: np.ndarray) -> tuple[int, int, float]:
    """The rows and columns in which to show sampled pictures, and the grid's height in inches."""
    samples, frames, height, width, _ = values.shape
    aspect = min(frames, _MAX_FRAMES) * width / height
    columns = 6 if aspect < 1.5 else 3 if aspect < 5 else 2
    rows = -(-samples // columns)
    return rows, columns, rows * (min(max(_WIDTH / columns / aspect, 0.4), 2.2) + 0.3) + 0.3


def _draw_pictures(panel: SubFigure, name: str, part: Sample, captions: Sequence[str]) -> None:
    frames = part.values.shape[1]
    values = part.values[:, -_MAX_FRAMES:]
    low, high = float(values.min()), float(values.max())
    order = "" if frames == 1 else f"; the last {values.shape[1]} of {frames} planes" if frames > _MAX_FRAMES else ""
    order += ", oldest on the left" if frames > 1 else ""
    panel.suptitle(
        f"{name}, as the network sees it: from {low:.3g} to {high:.3g}{order}", fontsize=10, parse_math=False
    )
    if part.kind == "matrix":
        low, high = -max(-low, high), max(-low, high)
    scaled = (values - low) / (high - low) if high > low else np.full_like(values, 0.5)
    cells = panel.subplots(*_grid(part.values)[:2], squeeze=False).ravel()
    for axes in cells[len(scaled) :]:
        axes.set_visible(False)
    for axes, stack, caption in zip(cells, scaled, captions, strict=False):
        strip = np.concatenate(stack, axis=1)
        colours = "RdBu_r" if part.kind == "matrix" else "gray"
        image = axes.imshow(strip[..., 0] if strip.shape[2] == 1 else strip, colours, vmin=0, vmax=1)
        for edge in range(1, len(stack)):
            axes.axvline(edge * stack.shape[2] - 0.5, color="#d94801", linewidth=1)
        axes.set(xticks=[], yticks=[])
        axes.set_title(caption, fontsize=7)
    if part.kind == "matrix":
        bar = panel.colorbar(image, ax=cells, shrink=0.6, pad=0.01)
        bar.set_ticks([0, 0.5, 1], labels=[f"{low:.3g}", "0", f"{high:.3g}"], fontsize=8)


def _draw_vectors(panel: SubFigure, vectors: Mapping[str, np.ndarray], captions: Sequence[str]) -> None:
    values = np.concatenate(list(vectors.values()), axis=1)
    reach = float(np.abs(values).max()) or 1.0
    axes = panel.subplots()
    panel.colorbar(axes.imshow(values, "RdBu_r", vmin=-reach, vmax=reach, aspect="auto"), pad=0.01)
    axes.set_title("inputs, as the network sees them", fontsize=10)
    axes.set_yticks(range(len(captions)), captions, fontsize=8)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    if len(vectors) > 1:
        edges = np.cumsum([0, *(part.shape[1] for part in vectors.values())]) - 0.5
        axes.set_xticks(
            (edges[1:] + edges[:-1]) / 2, list(vectors), fontsize=8, rotation=20, ha="right", parse_math=False
        )
        for edge in edges[1:-1]:
            axes.axvline(edge, color="black", linewidth=1)


def _draw_counts(panel: SubFigure, stats: Json) -> None:
    left, middle, right = panel.subplots(1, 3, width_ratios=(3, 3, 2))
    rewards, actions = stats["rewards"], stats["actions"]
    bins = (f"{low:.3g} to {high:.3g}" for low, high in pairwise(rewards.get("edges", ())))
    counted = rewards["counts"].items() if "counts" in rewards else zip(bins, rewards["histogram"], strict=True)
    _draw_bars(left, f"rewards of {stats['steps']:,} steps", list(counted))
    if "counts" in actions:
        _draw_bars(middle, "actions", list(actions["counts"].items()))
    else:
        histograms = np.array(actions["histograms"])
        image = middle.imshow(histograms, "Blues", vmin=0, aspect="auto", extent=(0, 1, len(histograms) - 0.5, -0.5))
        panel.colorbar(image, format=EngFormatter(sep=""), pad=0.01)
        middle.set_xticks([0, 1], ["lower bound", "upper bound"], fontsize=8)
        middle.yaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        middle.set_title("actions, by element", fontsize=10)
    _draw_bars(right, "episode ends", [(end.replace("_", " "), n) for end, n in stats["episode_ends"].items()])


def _draw_bars(axes: Axes, title: str, counts: Sequence[tuple[str, int]]) -> None:
    labels, heights = zip(*counts, strict=True)
    bars = axes.bar(range(len(counts)), heights, color=_BLUE)
    stride = -(-len(counts) // _MAX_LABELS)
    slanted = sum(map(len, labels[::stride])) > 45
    rotation, alignment = (35, "right") if slanted else (0, "center")
    axes.set_xticks(range(0, len(counts), stride), labels[::stride], fontsize=8, rotation=rotation, ha=alignment)
    if len(counts) <= 10:
        axes.bar_label(bars, [f"{height:,}" for height in heights], fontsize=7)
    axes.set_ylim(0, 1.15 * max(*heights, 1))
    axes.yaxis.set_major_locator(MaxNLocator(5, integer=True))
    axes.yaxis.set_major_formatter(EngFormatter(sep=""))
    axes.set_title(title, fontsize=10)
