"""A comparison as a file. Names and settings come from users, and must stay text wherever they are opened."""

import io
from collections.abc import Callable
from pathlib import Path

from dqn_core.compare.comparison import Comparison, changed_code
from dqn_core.compare.plot import draw
from dqn_core.errors import InputError
from dqn_core.runs.documents import Json
from dqn_core.sweeps.grid import canonical
from dqn_core.text.csv_cells import write_csv_rows
from dqn_core.text.html_page import html_image, html_page, html_table

_FIGURES = ("mean", "iqm", "low", "high")


def as_csv(comparison: Comparison) -> bytes:
    rows = [_csv_row(row, comparison.metric) for row in comparison.rows]
    file = io.BytesIO()
    write_csv_rows(file, [list(rows[0]), *(list(row.values()) for row in rows)], quote_text=True)
    return file.getvalue()


def _csv_row(row: Json, metric: str) -> Json:
    runs, score, normalized = row["runs"], row["score"] or {}, row["human_normalized"] or {}
    return {
        "configuration": row["configuration"],
        "env": row["env"],
        "metric": metric,
        "runs": len(runs),
        "unfinished": sum(run["state"] != "finished" for run in runs),
        "step": min(run["step"] for run in runs),
        **{name: score.get(name) for name in _FIGURES},
        **{f"human_normalized_{name}": normalized.get(name) for name in _FIGURES},
        "names": " ".join(run["name"] for run in runs),
        "settings": canonical(row["settings"]),
        "changed": changed_code(row),
        "interval": (score or normalized)["interval"],
    }


def as_html(comparison: Comparison) -> bytes:
    body = html_table(comparison.cells()), html_image(draw(comparison, "png"), "The curves of these runs")
    return b"".join(html_page(comparison.title, body))


_BY_SUFFIX: dict[str, Callable[[Comparison], bytes]] = {
    ".csv": as_csv,
    ".html": as_html,
    ".png": lambda comparison: draw(comparison, "png"),
    ".svg": lambda comparison: draw(comparison, "svg"),
}


def format_for(path: Path) -> Callable[[Comparison], bytes]:
    if path.suffix.lower() not in _BY_SUFFIX or path.is_dir():
        raise InputError(f"Cannot write a comparison to {path}. Name a file that ends in {', '.join(_BY_SUFFIX)}.")
    return _BY_SUFFIX[path.suffix.lower()]
