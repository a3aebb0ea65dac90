"""A fixed set of states whose average max Q shows learning long before scores do (Mnih et al. 2013)."""

import math
import zipfile
import zlib
from pathlib import Path

import numpy as np

from dqn_core.errors import CorruptError
from dqn_core.policy.policy import Policy
from dqn_core.replay import Sampler
from dqn_core.runs.files import atomic_file

_BLOCK_STATES = 64
_BLOCK_NUMBERS = 2 << 20


def _block_size(numbers_per_state: int) -> int:
    """How many states to hold in RAM at a time. 3,200 Atari states would take 90 MB, and 64 from a camera 900."""
    return max(1, min(_BLOCK_STATES, _BLOCK_NUMBERS // numbers_per_state))


def write_probe(path: Path, sampler: Sampler, count: int, seed: int) -> None:
    """Draw up to `count` different states into a `.npz` file, since replay's window will move past them."""
    ready, size = sampler.ready, _block_size(sampler.log.frame_bytes * sampler.stack)
    steps = ready.start + np.random.default_rng(seed).choice(len(ready), min(count, len(ready)), replace=False)
    with atomic_file(path) as file, zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        for start in range(0, len(steps), size):
            for name, stacks in sampler.load(steps[start : start + size]).observation.items():
                with archive.open(f"{start}/{name}.npy", "w") as entry:
                    np.save(entry, np.ascontiguousarray(stacks), allow_pickle=False)


def average_max_q(path: Path, policy: Policy) -> float:
    values, size = [], _block_size(sum(map(math.prod, policy.network.preprocess.shapes.values())))
    try:
        with np.load(path, allow_pickle=False) as archive:
            for block in dict.fromkeys(key.partition("/")[0] for key in archive.files):
                stacks = {name: archive[f"{block}/{name}"] for name in policy.spaces.parts}
                for start in range(0, max(map(len, stacks.values())), size):  # one-hot inputs outgrow what is stored
                    values.append(policy.values({name: part[start : start + size] for name, part in stacks.items()}))
    except (OSError, EOFError, KeyError, ValueError, zipfile.BadZipFile, zlib.error) as error:
        raise CorruptError(f"{path} is damaged: {error}.") from error
    return float(np.concatenate(values).mean())
