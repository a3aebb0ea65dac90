"""Working out the `Fingerprint` of a stage's result, and whether a stored one still holds."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from dqn_core.spec.graph import Graph
from dqn_core.spec.model import Spec
from dqn_core.spec.stage_specs import stage_spec
from dqn_core.spec.traits import INCIDENTAL, keys_with
from dqn_core.stages.calls import Result
from dqn_core.stages.data_files import are_unchanged
from dqn_core.stages.job import Fingerprint, Job, Record
from dqn_core.stages.shipping import phase_followed
from dqn_core.training.provenance import code_of

_OWN_KEYS = {"task", "arguments", "settings", "for_each"}
_HOW_IT_IS_RUN = {"env": {"workers", "timeout_seconds", "on_error"}}


class Fingerprints:
    """The fingerprints that stages get under one spec."""

    def __init__(self, spec: Spec, graph: Graph, home: Path) -> None:
        self._spec, self._graph, self._home = spec, graph, home
        self._methods: dict[tuple[str, int], str] = {}

    def of(self, job: Job, results: Sequence[Result] = ()) -> Fingerprint:
        """What the job depends on, with what its `results` say that they read. Shipping reads only a policy."""
        readers = () if self._graph.stages[job.name].ships else results
        return Fingerprint(
            self.method(job.name, job.phase_number),
            self.inputs(job.name, job.step, job.upstream),
            {which: weights for result in results for which, weights in result.policies.items()},
            {path: found for result in readers for path, found in result.files.items()},
        )

    def is_current(self, name: str, record: Record) -> bool:
        """Whether a stage's keys, settings, code and data files are still those that gave its record."""
        if not (stored := record.fingerprint):
            return False
        return stored.method == self.method(name, record.phase_number) and are_unchanged(stored.files, self._home)

    def inputs(self, name: str, step: int, upstream: Mapping[str, Record]) -> str:
        """Digest the step and the upstream records, without skipped phases, which are decided after the stage ran."""
        wanted = self._graph.sources[name] | set(self._graph.phases)
        inputs = [
            [other, record.outputs, record.fingerprint and asdict(record.fingerprint)]
            for other, record in sorted(upstream.items())
            if other in wanted and record.state != "skipped"
        ]
        return digest([step, inputs])

    def method(self, name: str, phase_number: int) -> str:
        key = (name, max(0, phase_number))
        if key not in self._methods:
            self._methods[key] = self._digest_method(name, phase_followed(self._graph, *key))
        return self._methods[key]

    def _digest_method(self, name: str, phase: str) -> str:
        """Defaults are left out, so that a key which a later release adds outdates nothing."""
        stage = self._spec.pipeline[name]
        if stage.is_users:
            sections = set(Spec.model_fields) - {"stop", *keys_with(INCIDENTAL, Spec)}
        else:
            sections = {"env", "network", "agent"} if stage.takes_a_policy else set()
            sections |= {"seed", "eval"} if stage.plays else set()
            sections |= {stage.row.section} if stage.row.section else set()
        seen = stage_spec(self._spec, phase, name, stage.combinations[0])
        parts = [
            stage.model_dump(mode="json", include=_OWN_KEYS),
            seen.model_dump(mode="json", include=sections, exclude=_HOW_IT_IS_RUN, exclude_defaults=True),
        ]
        return digest([parts, sorted(code_of(*parts).items()), name == self._graph.main_evaluation])


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:16]
