"""A `Job` is one run of a stage, from when it is due until it has ended. A `Record` is what then stays of it."""

from collections.abc import Mapping
from concurrent.futures import Future
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from dqn_core.errors import CorruptError, DqnflowError
from dqn_core.policy.file import read_policy_file
from dqn_core.runs.documents import Json
from dqn_core.stages.calls import Call, Result

STORED_FIELDS = ("name", "step", "phase_number", "has_probe", "saved", "metrics", "upstream")
"""What a checkpoint holds of an open job. A resume starts the job again from these."""


@dataclass(frozen=True)
class Fingerprint:
    """What a stage's result depended on, so that a resume can tell whether it still holds."""

    method: str
    """A digest of the stage's own keys, of the spec as it saw it, and of the user's code."""
    inputs: str
    """A digest of the step, and of the fingerprints and outputs of the stages that it needs."""
    policies: dict[str, str] = field(default_factory=dict)
    """The weights' SHA-256 of each policy that the stage took, by `best`, `last` or a saved step."""
    files: dict[str, str] = field(default_factory=dict)
    """The digest of each data file that the stage read."""


def hold_weights(files: Mapping[str, Path], weights: Mapping[str, str]) -> bool:
    """Whether the policy files have the weights that a fingerprint's `policies` lists."""
    try:
        return all(which in files and read_policy_file(files[which]).sha256 == sha for which, sha in weights.items())
    except CorruptError:
        return False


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
    conditions: list[Json] = field(default_factory=list)
    """Each condition of the stage's gate, with its value and its result."""

    def to_status(self) -> dict[str, Any]:
        optional = {"reason": self.reason, "conditions": self.conditions}
        return {"state": self.state, "outputs": self.outputs} | {key: value for key, value in optional.items() if value}


@dataclass(eq=False)
class Job:
    name: str
    step: int
    phase_number: int
    has_probe: bool = False
    saved: list[int] = field(default_factory=list)
    """The steps of the policies that save rules had kept when the job was due."""
    metrics: dict[str, float] = field(default_factory=dict)
    upstream: dict[str, Record] = field(default_factory=dict)
    """`metrics` and `upstream` are what the stage would see if all stages ran in turn: as they were when it was due,
    and then updated with the results of the jobs before it."""
    skip_reason: str | None = None
    conditions: list[Json] = field(default_factory=list)
    """What the job's gate found, once it is decided."""
    start_error: DqnflowError | None = None
    calls: list[Call] = field(default_factory=list)
    """One call for each combination of `for_each`, once the job's gate has let it through."""
    futures: dict[int, Future[Result]] = field(default_factory=dict)
    """The futures of the calls that have started, by their place in `calls`."""

    @property
    def status(self) -> Literal["waiting", "running", "done", "skipped", "failed"]:
        """A job is `waiting` until its gate is decided, and `running` until all its calls have ended."""
        if self.skip_reason:
            return "skipped"
        if not (self.calls or self.start_error):
            return "waiting"
        if sum(future.done() for future in self.futures.values()) < len(self.calls):
            return "running"
        return "failed" if self.error else "done"

    @property
    def error(self) -> BaseException | None:
        """Why a job that has ended could not start, or else the error of its first call that failed."""
        errors = (self.futures[place].exception() for place in sorted(self.futures))
        return self.start_error or next(filter(None, errors), None)

    @property
    def results(self) -> list[Result]:
        return [self.futures[place].result() for place in sorted(self.futures)]


def outputs_of(records: Mapping[str, Record]) -> dict[str, object]:
    return {name: record.outputs for name, record in records.items()}
