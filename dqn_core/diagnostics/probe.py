"""A fixed set of states whose average max Q shows learning long before scores do (Mnih et al. 2013)."""

import zipfile
import zlib
from pathlib import Path

import numpy as np

from dqn_core.errors import CorruptError
from dqn_core.files import atomic_file
from dqn_core.policy.policy import Policy
from dqn_core.replay import Sampler

_BLOCK = 64  # states in RAM at a time: 3,200 Atari states together would take 90 MB


def write_probe(path: Path, sampler: Sampler, count: int, seed: int) -> None:
    """Draw up to `count` different states into a `.npz` file, since replay's window will move past them."""
    ready = sampler.ready
    steps = ready.start + np.random.default_rng(seed).choice(len(ready), min(count, len(ready)), replace=False)
    with atomic_file(path) as file, zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        for start in range(0, len(steps), _BLOCK):
            for name, stacks in sampler.load(steps[start : start + _BLOCK]).observation.items():
                with archive.open(f"{start}/{name}.npy", "w") as entry:
                    np.save(entry, np.ascontiguousarray(stacks), allow_pickle=False)


def average_max_q(path: Path, policy: Policy) -> float:
    values = []
    try:
        with np.load(path, allow_pickle=False) as archive:
            for block in dict.fromkeys(key.partition("/")[0] for key in archive.files):
                values.append(policy.values({name: archive[f"{block}/{name}"] for name in policy.spaces.parts}))
    except (OSError, EOFError, KeyError, ValueError, zipfile.BadZipFile, zlib.error) as error:
        raise CorruptError(f"{path} is damaged: {error}.") from error
    return float(np.concatenate(values).mean())
