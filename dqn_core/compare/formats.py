"""A comparison as a file. Names and settings come from users, and must stay text wherever they are opened."""

import base64
import html
import io
from collections.abc import Callable
from pathlib import Path

from dqn_core.compare.comparison import Comparison, changed_code
from dqn_core.compare.plot import draw
from dqn_core.errors import InputError
from dqn_core.runs.documents import Json
from dqn_core.sweeps.grid import canonical
from dqn_core.text.csv_cells import write_csv_rows

_FIGURES = ("mean", "iqm", "low", "high")
_STYLE = (
    "body{font:15px system-ui,sans-serif;margin:2em}table{border-collapse:collapse;margin-bottom:2em}"
    "th,td{text-align:left;padding:.3em 1em .3em 0;border-bottom:1px solid #ccc}img{max-width:100%}"
)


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
    """Render the table and the curves as one page, which loads nothing and runs nothing."""
    rows = (
        "".join(f"<{tag}>{html.escape(cell)}</{tag}>" for cell in line)
        for number, line in enumerate(comparison.cells())
        for tag in ["td" if number else "th"]
    )
    title, image = html.escape(comparison.title), base64.b64encode(draw(comparison, "png")).decode()
    policy = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
    page = (
        '<!doctype html>\n<html lang="en"><meta charset="utf-8">',
        f'<meta http-equiv="Content-Security-Policy" content="{policy}">',
        f"<title>{title}</title><style>{_STYLE}</style><h1>{title}</h1><table>",
        *(f"<tr>{row}</tr>" for row in rows),
        f'</table><img alt="The curves of these runs" src="data:image/png;base64,{image}"></html>\n',
    )
    return "\n".join(page).encode(errors="replace")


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
