"""What a checkpoint holds of the stages: how each last ended, and the runs of them that are still open."""

import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal

from dqn_core.spec.graph import Graph
from dqn_core.stages.fingerprints import Fingerprint, digest


@dataclass
class Record:
    state: Literal["waiting", "done", "skipped", "failed"]
    step: int
    outputs: Any = field(default_factory=dict)
    """A mapping, or a list of them after `for_each`, whose results only `simulate` merges."""
    reason: str | None = None
    phase_number: int = 0
    fingerprint: Fingerprint | None = None
    """None for a phase, for a stage that was skipped, and in a run of format 3 or earlier."""

    def to_status(self) -> dict[str, Any]:
        return {"state": self.state, "outputs": self.outputs} | ({"reason": self.reason} if self.reason else {})


@dataclass
class Job:
    """A stage that was due at a step, and whose result has not been taken up yet."""

    name: str
    step: int
    phase_number: int
    has_probe: bool
    saved: list[int]
    """The steps of the policies that save rules had kept by then."""
    metrics: dict[str, float]
    upstream: dict[str, Record]
    """These two are what the stage would see if all stages ran in turn: as they were when it was due, and then
    updated with the results of the jobs before it."""


def inputs_digest(graph: Graph, name: str, step: int, upstream: Mapping[str, Record]) -> str:
    """A stage's `Fingerprint.inputs`. Phases that were skipped do not count, since that is decided after it ran."""
    wanted = graph.sources[name] | set(graph.phases)
    inputs = [
        [other, record.outputs, record.fingerprint and asdict(record.fingerprint)]
        for other, record in sorted(upstream.items())
        if other in wanted and record.state != "skipped"
    ]
    return digest([step, inputs])


class StageRecords:
    def __init__(self, graph: Graph) -> None:
        self.records: dict[str, Record] = {}
        self.jobs: list[Job] = []
        """In the order in which they were due, which is also that in which their results are taken up."""
        self.outdated: dict[str, int] = {}
        """The step of each record that a resume has dropped. The stage's new metrics replace those of that step."""
        self._stages = graph.stages

    @property
    def pending_steps(self) -> list[int]:
        """Those whose policy an open job plays."""
        return sorted({job.step for job in self.jobs if self._stages[job.name].has_process})

    @property
    def saved_steps(self) -> list[int]:
        """Those of the saved policies that an open job may ask for."""
        return sorted({step for job in self.jobs for step in job.saved})

    def outdate(self, name: str) -> None:
        if record := self.records.pop(name, None):
            self.outdated[name] = record.step

    def put(self, name: str, record: Record) -> None:
        self.records[name] = record
        if self.outdated.get(name, record.step) <= record.step:
            self.outdated.pop(name, None)

    def prune_results(self, folder: Path, handed_out: Mapping[str, int]) -> None:
        """Delete the saved results that have been taken up. Call it once a checkpoint holds that."""
        still_open = {(job.name, str(job.step)) for job in self.jobs}
        for path in folder.glob("*.*.*.json"):
            name, step, *_ = path.name.split(".")
            if (name, step) not in still_open and step.isdecimal() and handed_out.get(name, -1) >= int(step):
                with suppress(OSError):
                    path.unlink()

    def state(self) -> str:
        """As text, so that no key of a user's outputs can pass for one of the checkpoint's own."""
        return json.dumps({"records": self.records, "jobs": self.jobs, "outdated": self.outdated}, default=asdict)

    def load_state(self, text: str) -> None:
        """Stages that have left the pipeline are forgotten."""
        state = json.loads(text)

        def records(stored: dict[str, Any]) -> dict[str, Record]:
            return {
                name: Record(**record | {"fingerprint": record["fingerprint"] and Fingerprint(**record["fingerprint"])})
                for name, record in stored.items()
                if name in self._stages
            }

        self.records, self.outdated = records(state["records"]), state["outdated"]
        jobs = (job for job in state["jobs"] if job["name"] in self._stages)
        self.jobs = [Job(**job | {"upstream": records(job["upstream"])}) for job in jobs]
