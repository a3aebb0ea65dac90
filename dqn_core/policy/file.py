"""Policy files: a network's weights in safetensors, with the spec and spaces that give them meaning."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import safetensors.numpy

from dqn_core.errors import CorruptError
from dqn_core.runs.documents import Json, read_bytes, seal, unseal
from dqn_core.runs.migrations import migrate_spec

_METADATA_KEY = "dqnflow"


def weights_sha256(weights: Mapping[str, np.ndarray]) -> str:
    digest = hashlib.sha256()
    for name, array in sorted(weights.items()):
        digest.update(f"{name} {array.dtype} {array.shape}".encode())
        digest.update(np.ascontiguousarray(array).data)
    return digest.hexdigest()


@dataclass(frozen=True)
class PolicyFile:
    spec: Json
    spaces: Json
    step: int
    weights: dict[str, np.ndarray]

    @cached_property
    def sha256(self) -> str:
        return weights_sha256(self.weights)

    def to_bytes(self) -> bytes:
        about = {"spec": self.spec, "spaces": self.spaces, "step": self.step, "weights_sha256": self.sha256}
        return safetensors.numpy.save(self.weights, {_METADATA_KEY: seal(about)})


def read_policy_file(path: Path) -> PolicyFile:
    data = read_bytes(path)
    try:
        weights = safetensors.numpy.load(data)
        header = json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")])
        sealed = header["__metadata__"][_METADATA_KEY]
    except (safetensors.SafetensorError, KeyError, ValueError):
        raise CorruptError(f"{path} is damaged, or is not a dqnflow policy.") from None
    about = unseal(sealed, path)
    policy = PolicyFile(migrate_spec(about["spec"]), about["spaces"], about["step"], weights)
    if policy.sha256 != about["weights_sha256"]:
        raise CorruptError(f"{path} is damaged: its checksum does not match.")
    return policy
