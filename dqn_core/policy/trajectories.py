"""Saving whole episodes as `.npz` or CSV. They wait on disk meanwhile, so their length costs no memory."""

import tempfile
import zipfile
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any, BinaryIO

import numpy as np

from dqn_core.envs.spaces import Spaces
from dqn_core.errors import InputError
from dqn_core.policy.evaluation import Evaluation, Transition, evaluate
from dqn_core.policy.policy import Policy
from dqn_core.replay import Field, Outcome
from dqn_core.replay.log import OBSERVATION
from dqn_core.runs.files import atomic_file
from dqn_core.spec.evaluation import EvalSpec
from dqn_core.text.csv_cells import write_csv_rows

_BUFFER_BYTES = 4 << 20  # for all the episodes in play together
_MAX_CSV_COLUMNS = 16_384  # what a spreadsheet opens; images belong in a `.npz`


@dataclass
class _SpooledEpisode:
    steps: int = 0
    ended: bool = False
    waiting: list[dict[str, bytes]] = field(default_factory=list)
    pieces: list[range] = field(default_factory=list)
    """The episode's rows in the spool, which holds the pieces of all episodes in the order of their arrival."""


class Trajectories:
    """Collects the steps of environments that play side by side, and writes each episode's rows together."""

    def __init__(self, spaces: Spaces, environments: int, folder: Path, cleanup: ExitStack) -> None:
        self.fields = _fields(spaces)
        self._piece_rows = max(1, _BUFFER_BYTES // environments // sum(100 + f.nbytes for f in self.fields.values()))
        # Beside the result, because the system's temporary folder is often held in RAM.
        self._spool: dict[str, IO[bytes]] = {
            name: cleanup.enter_context(tempfile.TemporaryFile(dir=folder))  # noqa: SIM115
            for name in self.fields
        }
        self._spooled = 0
        self._episodes: dict[int, _SpooledEpisode] = {}

    def add(self, transition: Transition) -> None:
        result, episode = transition.result, self._episodes.setdefault(transition.episode, _SpooledEpisode())
        episode.ended = result.last_observation is not None
        terminated = result.outcome == Outcome.TERMINATED
        row: dict[str, Any] = {
            "episode": transition.episode,
            "step": episode.steps,
            "actions": transition.action,
            "rewards": result.reward,
            "terminated": terminated,
            "truncated": episode.ended and not terminated,
        }
        for name, values in (result.last_observation or result.observation).items():
            row[_plural(name)], row[f"next_{_plural(name)}"] = transition.observation[name], values
        episode.steps += 1
        episode.waiting.append({name: np.asarray(row[name], f.dtype).tobytes() for name, f in self.fields.items()})
        if episode.ended or len(episode.waiting) >= self._piece_rows:
            self._flush(episode)

    def write_npz(self, file: BinaryIO) -> None:
        pieces = self._pieces()
        with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
            for name, column in self.fields.items():
                shape = (sum(map(len, pieces)), *column.shape)
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    header = {"descr": np.dtype(column.dtype).str, "fortran_order": False, "shape": shape}
                    np.lib.format.write_array_header_1_0(member, header)
                    for piece in pieces:
                        member.write(self._read(name, piece))

    def write_csv(self, file: BinaryIO) -> None:
        write_csv_rows(file, [_csv_header(self.fields)])
        for piece in self._pieces():
            arrays = [np.frombuffer(self._read(name, piece), f.dtype) for name, f in self.fields.items()]
            arrays = [(a.view(np.uint8) if a.dtype == bool else a).reshape(len(piece), -1) for a in arrays]
            write_csv_rows(file, ([value for values in row for value in values] for row in zip(*arrays, strict=True)))

    def _pieces(self) -> list[range]:
        """The pieces of the episodes that are scored. An unfinished episode counts only if none has finished."""
        episodes = [episode for _, episode in sorted(self._episodes.items())]
        scored = [episode for episode in episodes if episode.ended] or episodes
        for episode in scored:
            self._flush(episode)
        return [piece for episode in scored for piece in episode.pieces]

    def _flush(self, episode: _SpooledEpisode) -> None:
        if episode.waiting:
            for name, spool in self._spool.items():
                spool.writelines(row[name] for row in episode.waiting)
            episode.pieces.append(range(self._spooled, self._spooled + len(episode.waiting)))
            self._spooled, episode.waiting = episode.pieces[-1].stop, []

    def _read(self, name: str, piece: range) -> bytes:
        size = self.fields[name].nbytes
        self._spool[name].seek(piece.start * size)
        return self._spool[name].read(len(piece) * size)


def evaluate_and_save(policy: Policy, options: EvalSpec, seed: int, path: Path) -> Evaluation:
    """Evaluate a policy, and save every step of the scored episodes. The file appears complete or not at all."""
    spaces, suffix = policy.spaces, path.suffix.lower()
    if suffix not in (".npz", ".csv"):
        raise InputError(f"Trajectories are saved as .npz or .csv, and '{path}' ends in neither.")
    if suffix == ".csv":
        header = _csv_header(_fields(spaces))
        if len(header) > _MAX_CSV_COLUMNS:
            raise InputError(f"These trajectories would need {len(header):,} columns of CSV. Save them as .npz.")
        if len(set(header)) < len(header):  # a part `a` with several elements, beside a part `a_0`
            raise InputError("Two parts of the observation would share a column's name. Save them as .npz.")
    with atomic_file(path) as file, ExitStack() as cleanup:
        trajectories = Trajectories(spaces, policy.spec.env.count, path.parent, cleanup)
        result = evaluate(policy, options, seed, trajectories.add)
        (trajectories.write_npz if suffix == ".npz" else trajectories.write_csv)(file)
    return result


def _plural(name: str) -> str:
    return name.replace(OBSERVATION, "observations", 1)


def _fields(spaces: Spaces) -> dict[str, Field]:
    """The columns of a saved trajectory, named as `init.replay` reads them."""
    seen = {_plural(name): part for name, part in spaces.fields.items()}
    return {
        "episode": Field((), "int64"),
        "step": Field((), "int64"),
        **seen,
        "actions": spaces.action_field,
        "rewards": Field((), "float64"),
        **{f"next_{name}": part for name, part in seen.items()},
        "terminated": Field((), "bool"),
        "truncated": Field((), "bool"),
    }


def _csv_header(fields: dict[str, Field]) -> list[str]:
    return ["_".join(map(str, (name, *index))) for name, f in fields.items() for index in np.ndindex(f.shape)]
