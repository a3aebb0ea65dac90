"""The part of a checkpoint that belongs to the stages. A session stores it and hands it back, and never changes it."""

from dataclasses import dataclass, field

from dqn_core.runs.documents import Json


@dataclass(frozen=True)
class StageState:
    """The defaults are those of a run in which no stage has run yet."""

    schedule: Json = field(default_factory=lambda: {"done": {}, "epoch": [0, 0]})
    records: str = '{"records": {}, "jobs": [], "outdated": {}}'
    """The records and open jobs as text, so that no key of a user's outputs can pass for one of the checkpoint's."""
    verdicts: list[Json] = field(default_factory=list)
    statuses: Json = field(default_factory=dict)
    """What `dqnflow status` shows of each stage."""
    pending_steps: list[int] = field(default_factory=list)
    """The steps of the policies that open jobs play."""
    saved_steps: list[int] = field(default_factory=list)
    """The steps of the saved policies that open jobs may ask for."""
