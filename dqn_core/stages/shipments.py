"""What a run has shipped. `exports/` and the aliases in MLflow hold only what a standing verdict vouches for."""

import logging
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

from dqn_core.errors import CorruptError, RunError
from dqn_core.policy.file import read_policy_file
from dqn_core.runs.documents import Json, read_document, write_document
from dqn_core.runs.files import rename, writing
from dqn_core.runs.run import EXPORTS, WITHDRAWN, Run
from dqn_core.runs.verdicts import Verdict
from dqn_core.spec.edges import referenced_stages
from dqn_core.spec.graph import Graph
from dqn_core.stages.data_files import are_unchanged
from dqn_core.stages.fingerprints import Fingerprints, digest
from dqn_core.stages.job import Job, Record
from dqn_core.stages.shipping import export_name, gates_of, judges_of, testers_of

logger = logging.getLogger(__name__)

_STAGES_FILE = re.compile(r"(?P<stage>.+)(-\d{9,}(\.(c|h|fmu|onnx|pt2)|_test\.c)|_\d{9,}\.m)")

MoveAlias = Callable[[Run, str, int | None], None]
"""Points the alias in a URI at a version, or deletes it, unless another run has taken it over."""


def checkpoint_to_ship(graph: Graph, job: Job, stated: str | None, policies: Mapping[str, Path]) -> str:
    """Which of `policies` the job ships: the one that was tested, else one that a stage before it shipped, else
    the best. Raises `RunError` if the stated one was not tested, or if the tests took different ones."""
    tested = {name: found for name in testers_of(graph, job.name) if (found := _tested_by(graph, job, name))}
    if not tested:
        before = (job.upstream.get(name) for name in reversed(graph.order) if graph.stages[name].ships)
        shipped = (which for record in before if record and record.fingerprint for which in record.fingerprint.policies)
        return stated or next((which for which in shipped if which in policies), "best")
    for which in [stated] if stated else policies:
        if which not in policies or read_policy_file(policies[which]).sha256 in set.intersection(*tested.values()):
            return which
    raise RunError(
        f"Stage '{job.name}' ships nothing, since {f'the checkpoint {stated} is not the' if stated else 'there is no'} "
        f"policy that {' and '.join(map(repr, tested))} tested. Let the tests take one checkpoint, and leave "
        f"`checkpoint` out of '{job.name}', which then ships that one. A resume can set it to that one instead."
    )


def _tested_by(graph: Graph, job: Job, name: str) -> set[str]:
    """The weights that a stage's outputs speak of. A user's stage that took no policy speaks of its inputs'."""
    stage, record = graph.stages[name], job.upstream.get(name)
    if record and record.fingerprint and record.fingerprint.policies:
        return set(record.fingerprint.policies.values())
    read = (referenced_stages(stage.arguments, graph.stages) or graph.needs[name]) if stage.is_users else ()
    return set().union(*(_tested_by(graph, job, other) for other in read))


def _files_of(verdict: Verdict) -> list[str]:
    return verdict.written or ([verdict.file] if verdict.file else [])


class Shipments:
    def __init__(self, run: Run, graph: Graph, fingerprints: Fingerprints, state: list[Json]) -> None:
        """A stored verdict lapses with its stage, with its file, and with any change to its gates or what they read."""
        self._run, self._graph, self._fingerprints = run, graph, fingerprints
        verdicts = [Verdict(**stored) for stored in state]
        if aliases := {verdict.uri: verdict.weights_sha256 for verdict in verdicts if verdict.uri}:
            self._write_aliases(aliases | self._aliases())  # a mirror holds the verdicts, but not these notes
        self._verdicts = list(filter(self._stands, verdicts))

    def has_verdict(self, name: str, step: int) -> bool:
        return any((verdict.stage, verdict.step) == (name, step) for verdict in self._verdicts)

    def add(self, job: Job, record: Record, policies: Mapping[str, Path]) -> None:
        """Keep the job's verdict. A stage that runs once has one; one that repeats has one for each step and policy."""
        graph, outputs = self._graph, record.outputs
        weights = outputs.get("weights_sha256") or self._judged_weights(job, policies)
        self._verdicts = [
            old
            for old in self._verdicts
            if old.stage != job.name
            or (graph.timing[job.name] == "loop" and old.step != job.step and old.weights_sha256 != weights)
        ]
        if record.state != "failed":
            judges = (job.upstream.get(name) for name in self._checks(job.name))
            files = {k: v for each in judges if each and each.fingerprint for k, v in each.fingerprint.files.items()}
            terms = self._terms(job.name, job.phase_number)
            shipped = {key: outputs.get(key) for key in ("file", "uri", "version")}
            shipped["written"] = outputs.get("files", [])
            verdict = Verdict(job.name, job.step, job.phase_number, weights, terms, files, record.reason, **shipped)
            self._verdicts.append(verdict)

    def note_alias(self, uri: str, weights_sha256: str) -> None:
        """Note an alias before it is set, since a kill can come between that and the checkpoint with its verdict."""
        self._write_aliases(self._aliases() | {uri: weights_sha256})

    def withdraw_the_rest(self, move_alias: MoveAlias) -> None:
        """Take back each file and alias that no verdict vouches for. A kill may cut this short, and it is repeated."""
        self._withdraw_files()
        standing = {verdict.uri: verdict for verdict in self._verdicts}
        for uri, weights in self._aliases().items():
            verdict = standing.get(uri)
            if verdict is None or verdict.weights_sha256 != weights:
                move_alias(self._run, uri, verdict.version if verdict else None)
                others = {key: value for key, value in self._aliases().items() if key != uri}
                self._write_aliases(others | ({uri: verdict.weights_sha256} if verdict else {}))

    def state(self) -> list[Json]:
        return list(map(asdict, self._verdicts))

    def _stands(self, verdict: Verdict) -> bool:
        stage = self._graph.stages.get(verdict.stage)
        if not (stage and stage.ships) or not all((self._run.artifacts_path / f).exists() for f in _files_of(verdict)):
            return False
        terms = self._terms(verdict.stage, verdict.phase_number)
        return terms == verdict.terms and are_unchanged(verdict.files, self._run.home)

    def _terms(self, name: str, phase_number: int) -> str | None:
        gates = [gate.text for gate in gates_of(self._graph, name)]
        methods = [self._fingerprints.method(check, phase_number) for check in self._checks(name)]
        return digest([gates, methods]) if gates or methods else None

    def _checks(self, name: str) -> list[str]:
        """The stages that the gates read, and the user's stages that it needs, which may object by raising."""
        graph, judges = self._graph, judges_of(self._graph, name)
        needed = {other for other in graph.sources[name] if graph.timing[other] == graph.timing[name] == "end"}
        users = {other for other in needed if graph.stages[other].is_users}
        users = users.union(*(graph.sources[other] & needed for other in users))
        return [other for other in graph.order if other in judges or other in users]

    def _judged_weights(self, job: Job, policies: Mapping[str, Path]) -> str | None:
        stage = self._graph.stages[job.name]
        with suppress(RunError, KeyError):
            stated = stage.checkpoint if "checkpoint" in stage.arguments else None
            return read_policy_file(policies[checkpoint_to_ship(self._graph, job, stated, policies)]).sha256
        return None

    def _withdraw_files(self) -> None:
        """Move the exports without a verdict aside. Files that are not named as a stage's are the user's, and stay.
        So do those of a repeating stage with no gate, for which earlier formats kept no verdicts."""
        graph, folder = self._graph, self._run.artifacts_path
        standing = [Path(file) for verdict in self._verdicts for file in _files_of(verdict)]
        names = {file.name for file in standing} | {f"{file.stem}.h" for file in standing if file.suffix == ".c"}
        ungated = [name for name in graph.order if graph.timing[name] == "loop" and not gates_of(graph, name)]
        ungated += [export_name(name, "m").removesuffix(".m") for name in ungated]
        for path in sorted((folder / EXPORTS).glob("*")):
            found, target = _STAGES_FILE.fullmatch(path.name), folder / WITHDRAWN / path.name
            with writing(target):
                if path.name in names:
                    target.unlink(missing_ok=True)
                elif found and found["stage"] not in ungated:
                    target.parent.mkdir(exist_ok=True)
                    rename(path, target)
                    logger.info("%s has moved to %s, since no verdict stands for it now.", path.name, target.parent)

    def _aliases(self) -> Json:
        """The weights that the run last pointed each alias at, by the alias's URI."""
        try:
            return dict(read_document(self._run.aliases_path)["aliases"])
        except CorruptError:
            return {}

    def _write_aliases(self, aliases: Json) -> None:
        if aliases != self._aliases():
            write_document(self._run.aliases_path, {"aliases": aliases})
