"""What a stage's result depended on, so that a resume can tell whether it still holds."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from dqn_core.errors import CorruptError
from dqn_core.policy.file import read_policy_file
from dqn_core.spec.graph import Graph
from dqn_core.spec.model import Spec
from dqn_core.spec.stage_specs import stage_spec
from dqn_core.spec.traits import INCIDENTAL, keys_with
from dqn_core.stages.data_files import are_unchanged
from dqn_core.stages.shipping import phase_followed
from dqn_core.training.provenance import code_of

_OWN_KEYS = {"task", "arguments", "settings", "for_each"}
_HOW_IT_IS_RUN = {"env": {"workers", "timeout_seconds", "on_error"}}


@dataclass(frozen=True)
class Fingerprint:
    method: str
    """A digest of the stage's own keys, of the spec as it saw it, and of the user's code."""
    inputs: str
    """A digest of the step, and of the fingerprints and outputs of the stages that it needs."""
    policies: dict[str, str] = field(default_factory=dict)
    """The weights' SHA-256 of each policy that the stage took, by `best`, `last` or a saved step."""
    files: dict[str, str] = field(default_factory=dict)
    """The digest of each data file that the stage read."""

    def took(self, policies: Mapping[str, Path]) -> bool:
        """Whether these files hold the policies that the stage took."""
        try:
            return all(
                which in policies and read_policy_file(policies[which]).sha256 == weights
                for which, weights in self.policies.items()
            )
        except CorruptError:
            return False


class Methods:
    """The `Fingerprint.method` of each stage under one spec."""

    def __init__(self, spec: Spec, graph: Graph, home: Path) -> None:
        self._spec, self._graph, self._home = spec, graph, home
        self._known: dict[tuple[str, int], str] = {}

    def of(self, name: str, phase_number: int) -> str:
        key = (name, max(0, phase_number))
        if key not in self._known:
            self._known[key] = self._work_out(name, phase_followed(self._graph, *key))
        return self._known[key]

    def is_current(self, fingerprint: Fingerprint, name: str, phase_number: int) -> bool:
        """Whether the stage would still do what it did, with the same data files."""
        return fingerprint.method == self.of(name, phase_number) and are_unchanged(fingerprint.files, self._home)

    def _work_out(self, name: str, phase: str) -> str:
        """Defaults are left out, so that a key which a later release adds outdates nothing."""
        stage = self._spec.pipeline[name]
        if stage.is_users:
            sections = set(Spec.model_fields) - {"stop", *keys_with(INCIDENTAL, Spec)}
        else:
            sections = {"env", "network", "agent"} if stage.takes_a_policy else set()
            sections |= {"seed", "eval"} if stage.plays else set()
            sections |= {"gif"} if stage.task == "render_gif" else set()
        seen = stage_spec(self._spec, phase, name, stage.combinations[0])
        parts = [
            stage.model_dump(mode="json", include=_OWN_KEYS),
            seen.model_dump(mode="json", include=sections, exclude=_HOW_IT_IS_RUN, exclude_defaults=True),
        ]
        return digest([parts, sorted(code_of(*parts).items()), name == self._graph.main_evaluation])


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:16]
