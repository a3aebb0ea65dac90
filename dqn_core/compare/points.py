"""All points of the named runs and sweeps, as one table."""

import sys
from array import array
from collections.abc import Sequence

import numpy as np
import pandas

from dqn_core.compare.series import runs_named
from dqn_core.runs.journal import read_journal
from dqn_core.runs.run import Run
from dqn_core.runs.workspace import Workspace
from dqn_core.sweeps.run_status import RunStatuses


def read_points(workspace: Workspace, names: Sequence[str]) -> pandas.DataFrame:
    """A row for each point that a checkpoint covers, in the order of runs and then of steps."""
    statuses, tables = RunStatuses(workspace), []
    for name, url in dict(runs_named(workspace, names)).items():
        if status := statuses.of(name, url):
            with statuses.open_run(name, status) as run:
                tables.append(_points_of(run, name))
    return pandas.concat(tables or [_points_of(None, "")], ignore_index=True)


def _points_of(run: Run | None, name: str) -> pandas.DataFrame:
    steps, keys, values = array("q"), list[str](), array("d")
    if run and (checkpoint := run.checkpoints.latest()):
        for entry in read_journal(run.journal_path, checkpoint.manifest["journal"]["bytes"]):
            steps.extend([entry.step] * len(entry.metrics))
            keys.extend(map(sys.intern, entry.metrics))
            values.extend(entry.metrics.values())
    table = pandas.DataFrame({"run": name, "step": np.array(steps), "key": keys, "value": np.array(values)})
    # A stage that ran again replaces its earlier point.
    return table.drop_duplicates(["step", "key"], keep="last").sort_values("step", kind="stable")
