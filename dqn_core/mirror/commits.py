"""What a mirror holds of one run.

    NAME/leases/EPOCH.json            who may write; the highest epoch wins
    NAME/data/EPOCH-SERIAL-SHA256     pieces of files, never rewritten
    NAME/commits/EPOCH-SERIAL.json    the manifest, written last: which pieces make which file

Every key starts with its writer's epoch, so a writer that has been replaced can overwrite nothing.
"""

import hashlib
import re
from collections.abc import Iterator
from typing import Annotated, Self

from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, ValidationError, field_validator

from dqn_core.errors import CorruptError, InputError
from dqn_core.mirror.store import Store
from dqn_core.runs.checkpoints import Checkpoint
from dqn_core.runs.documents import Json, unseal
from dqn_core.runs.migrations import migrate_run_record
from dqn_core.runs.run import Run, State
from dqn_core.runs.workspace import check_name
from dqn_core.spec.model import Spec

EPOCH = r"[0-9]{8}-[0-9a-f]{8}"
JOURNAL = "metrics.jsonl"
CONTENTS = ("probe.npz", "replay", "policies", "artifacts", JOURNAL, "checkpoints")
"""The parts of a run's folder that are mirrored, in the order in which a pull puts them back."""

_COMMIT_NAME = re.compile(rf"{EPOCH}-[0-9]{{8}}\.json")
_UNSAFE = re.compile(r'[\\:*?"<>|\x00-\x1f\ud800-\udfff]')

Piece = tuple[Annotated[str, Field(pattern=rf"^{EPOCH}-[0-9]{{8}}-[0-9a-f]{{64}}$")], NonNegativeInt]
"""A piece of a file: its name in `data/`, and its length."""


def is_mirrored(name: str) -> bool:
    """Whether a file's name stays, on every system, inside the mirrored part of a run's folder."""
    parts = name.split("/")
    return parts[0] in CONTENTS and all(part.strip(". ") and not _UNSAFE.search(part) for part in parts)


def piece_digest(name: str) -> str:
    return name.rpartition("-")[2]


class Commit(BaseModel):
    """A run at one checkpoint, with the pieces that make up each of its files."""

    model_config = ConfigDict(frozen=True)

    run: Json
    """The run's record."""
    checkpoint: NonNegativeInt = 0
    """The checkpoint's number, or 0 for a run that has yet to start."""
    summary: Json = Field(default_factory=dict)
    state: State = "running"
    reason: str | None = None
    tracking: dict[str, str] = Field(default_factory=dict)
    files: dict[str, list[Piece]] = Field(default_factory=dict)

    @field_validator("run")
    @classmethod
    def _migrate_and_check_record(cls, record: Json) -> Json:
        if missing := {"uid", "created", "spec", "spaces", "changes"} - record.keys():
            raise ValueError(f"its record lacks {', '.join(sorted(missing))}")
        try:
            record = migrate_run_record(record)
        except (LookupError, TypeError, AttributeError):
            raise ValueError("its spec was not written by dqnflow") from None
        Spec.model_validate(record["spec"])
        return record

    @field_validator("files")
    @classmethod
    def _check_file_names(cls, files: dict[str, list[Piece]]) -> dict[str, list[Piece]]:
        for name in files:
            if not is_mirrored(name):
                raise ValueError(f"{name!r} is not a file of a run's folder")
        return files

    @classmethod
    def at(cls, run: Run, checkpoint: Checkpoint | None) -> Self:
        """Describe a run of the workspace at a checkpoint, without its files."""
        if checkpoint is None:
            return cls(run=run.record())
        return cls(run=run.record(), checkpoint=int(checkpoint.path.name), summary=checkpoint.manifest["summary"])

    @property
    def step(self) -> int:
        return int(self.summary.get("step", 0))

    @property
    def pieces(self) -> set[str]:
        return {name for pieces in self.files.values() for name, _ in pieces}


class Mirror:
    """One run's place in a store."""

    def __init__(self, store: Store, name: str) -> None:
        self.store = store
        self.name = check_name(name)
        self.url = f"{store.url}/{name}"
        self.damaged: set[str] = set()
        """Pieces that failed their checksum, and that no new commit may build on."""

    def require_answer(self) -> None:
        self.store.require_answer(f"{self.name}/leases")

    def commits(self) -> Iterator[tuple[str, Commit]]:
        """Yield the readable commits and their names, newest first. Raise if there are only unreadable ones."""
        problems, found = [], False
        for name in reversed(self.store.names(f"{self.name}/commits")):
            if _COMMIT_NAME.fullmatch(name) and (text := self.store.read(f"{self.name}/commits/{name}")) is not None:
                source = f"{self.url}/commits/{name}"
                try:
                    commit = Commit.model_validate(unseal(text, source))
                except CorruptError as error:
                    problems.append(str(error))
                except ValidationError as error:
                    problems.append(f"{source} is refused: {error.errors()[0]['msg'].removeprefix('Value error, ')}.")
                else:
                    found = True
                    yield name, commit
        if problems and not found:
            raise CorruptError(problems[0])

    def latest(self) -> Commit | None:
        return next((commit for _, commit in self.commits()), None)

    def read_piece(self, name: str) -> bytes:
        data = self.store.read(f"{self.name}/data/{name}")
        if data is None or hashlib.sha256(data).hexdigest() != piece_digest(name):
            self.damaged.add(name)
            raise CorruptError(f"{self.url}/data/{name} is {'missing' if data is None else 'damaged'}.")
        return data

    def require_free(self, uid: str | None = None) -> None:
        """Refuse if the mirror holds a run of this name, other than the one with `uid`."""
        if (commit := self.latest()) and commit.run["uid"] != uid:
            raise InputError(
                f"The mirror {self.store.url} already holds another run named '{self.name}', which is left as it "
                f"is. Choose another name or mirror, or go on with that run in a workspace that has none of "
                f"this name: `dqnflow resume {self.name} --from {self.store.url}`."
            )
