"""The figures of a comparison, as data and as a table."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from dqn_core.compare.baselines import baseline
from dqn_core.compare.groups import RunGroup, group_by, make_groups
from dqn_core.compare.series import read_series
from dqn_core.compare.statistics import iqm, iqm_interval, mean_by_seed
from dqn_core.runs.documents import Json
from dqn_core.runs.workspace import Workspace

Score = Literal["last", "best"]

_RETURNS = re.compile(r"episode/return(_avg)?|[^/]+/return_(mean|min|max)")


@dataclass(frozen=True)
class Comparison:
    metric: str
    score: Score
    groups: list[RunGroup]
    rows: list[Json]
    """A row for each group, then one for each configuration with human-normalised scores on several games."""

    @classmethod
    def of(cls, workspace: Workspace, names: Sequence[str], metric: str, score: Score) -> "Comparison":
        groups = make_groups(read_series(workspace, names, metric))
        is_return = bool(_RETURNS.fullmatch(metric))
        rows = [_row(group, score, is_return) for group in groups]
        games = group_by((row for row in rows if row["human_normalized"]), lambda row: row["configuration"])
        return cls(metric, score, groups, [*rows, *(_row_across_games(games) for games in games if len(games) > 1)])

    @property
    def title(self) -> str:
        return f"{self.metric}, each run's {self.score} value"

    def to_json(self) -> Json:
        return {"metric": self.metric, "score": self.score, "rows": self.rows}

    def cells(self) -> list[list[str]]:
        """The table for people to read: a header, then the rows. The last two columns are left out if empty."""
        summaries = (row[key] for row in self.rows for key in ("score", "human_normalized"))
        kinds = sorted({summary["interval"] for summary in summaries if summary and summary["interval"]})
        estimate = f"IQM [{' or '.join(kinds)}]" if kinds else "IQM"
        optional = ["HUMAN-NORMALISED IQM", "CODE CHANGED ON RESUME"]
        lines = [["CONFIGURATION", "ENV", "RUNS", "STEPS", "MEAN", estimate, *optional]]
        for row in self.rows:
            steps = sorted({run["step"] for run in row["runs"]})
            unfinished = sum(run["state"] != "finished" for run in row["runs"])
            lines.append(
                [
                    row["configuration"],
                    row["env"],
                    str(len(row["runs"])) + (f" ({unfinished} unfinished)" if unfinished else ""),
                    f"{steps[0]:,}" + (f" to {steps[-1]:,}" if len(steps) > 1 else ""),
                    _number(row["score"]["mean"]) if row["score"] else "-",
                    _estimate(row["score"], is_named=len(kinds) > 1),
                    _estimate(row["human_normalized"], is_named=len(kinds) > 1),
                    changed_code(row) or "-",
                ]
            )
        columns = list(zip(*lines, strict=True))
        shown = columns[:-2] + [column for column in columns[-2:] if set(column[1:]) != {"-"}]
        return [list(line) for line in zip(*shown, strict=True)]


def changed_code(row: Json) -> str:
    return "; ".join(f"{run['name']}: {', '.join(run['changed'])}" for run in row["runs"] if run["changed"])


def _row(group: RunGroup, score: Score, is_return: bool) -> Json:
    known = baseline(group.runs[0].record["spec"]["env"]) if is_return else None
    runs = [
        {
            "name": run.name,
            "seed": run.seed,
            "state": run.state,
            "step": run.step,
            "score": (value := run.best if score == "best" else run.last),
            "human_normalized": (value - known[0]) / (known[1] - known[0]) if known else None,
            "changed": run.changed,
        }
        for run in group.runs
    ]
    return {
        "configuration": group.label,
        "settings": group.settings,
        "env": group.env,
        "score": _summary([runs], "score"),
        "human_normalized": _summary([runs], "human_normalized") if known else None,
        "runs": runs,
    }


def _row_across_games(games: list[Json]) -> Json:
    strata = [game["runs"] for game in games]
    return games[0] | {
        "env": f"{len(games)} games",
        "score": None,
        "human_normalized": _summary(strata, "human_normalized"),
        "runs": [run for runs in strata for run in runs],
    }


def _summary(strata: list[list[Json]], key: str) -> Json:
    scores = [mean_by_seed([run["seed"] for run in runs], np.array([run[key] for run in runs])) for runs in strata]
    pooled, (low, high, kind) = np.concatenate(scores), iqm_interval(scores) or (None, None, None)
    return {"mean": float(pooled.mean()), "iqm": float(iqm(pooled)), "low": low, "high": high, "interval": kind}


def _number(value: float) -> str:
    return f"{value:,.1f}" if abs(value) >= 10 else f"{value:.3g}"


def _estimate(summary: Json | None, *, is_named: bool) -> str:
    if summary is None:
        return "-"
    if summary["interval"] is None:
        return _number(summary["iqm"])
    name = f" {summary['interval']}" if is_named else ""
    return f"{_number(summary['iqm'])} [{_number(summary['low'])}, {_number(summary['high'])}]{name}"
