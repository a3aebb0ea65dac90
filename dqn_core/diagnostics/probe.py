"""A fixed set of states whose average max Q shows learning long before scores do (Mnih et al. 2013)."""

import math
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from dqn_core.algorithms.protocol import Setup
from dqn_core.algorithms.sequences import history_inputs
from dqn_core.envs.spaces import Observation
from dqn_core.errors import CorruptError
from dqn_core.networks.tensors import to_array
from dqn_core.policy.policy import Policy
from dqn_core.replay import Sampler
from dqn_core.replay.sequences import Histories, SequenceSampler
from dqn_core.runs.files import atomic_file
from dqn_core.seeds import derive_seed
from dqn_core.spec.model import Spec

_BLOCK_STATES = 64
_BLOCK_NUMBERS = 2 << 20
_OF_HISTORY = ("previous_action", "is_first", "positions", "next_positions")


def _block_size(numbers_per_state: int) -> int:
    """How many states to hold in RAM at a time. 3,200 Atari states would take 90 MB, and 64 from a camera 900."""
    return max(1, min(_BLOCK_STATES, _BLOCK_NUMBERS // numbers_per_state))


def write_probe(path: Path, sampler: Sampler, spec: Spec) -> None:
    """Draw up to `eval.q_states` states into a `.npz` file, since replay's window will move past them."""
    ready, rng = sampler.ready, np.random.default_rng(derive_seed(spec.seed, "probe"))
    steps = ready.start + rng.choice(len(ready), min(spec.eval.q_states, len(ready)), replace=False)
    blocks = _sequences(sampler, steps, spec) if spec.network.recurrent else _states(sampler, steps)
    with atomic_file(path) as file, zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        for number, block in enumerate(blocks):
            for name, values in block.items():
                with archive.open(f"{number}/{name}.npy", "w") as entry:
                    np.save(entry, np.ascontiguousarray(values), allow_pickle=False)


def _states(sampler: Sampler, steps: np.ndarray) -> Iterator[Observation]:
    size = _block_size(sampler.log.frame_bytes * sampler.stack)
    for start in range(0, len(steps), size):
        yield sampler.load(steps[start : start + size]).observation


def _sequences(sampler: Sampler, steps: np.ndarray, spec: Spec) -> Iterator[Observation]:
    """A recurrent network values a state by its history, so its states come in sequences."""
    reader = SequenceSampler(sampler, length=spec.sequence_length, burn_in=spec.train.burn_in)
    anchors = steps[:: reader.length]
    for sequence in reader.around(anchors, np.full_like(anchors, reader.length // 2), sampler.ready):
        history = reader.history(sequence[None], sampler.ready.start)
        yield history.observation | {name: getattr(history, name) for name in _OF_HISTORY}


def _values_in_sequence(history: Histories, policy: Policy) -> np.ndarray:
    preprocess, setup = policy.network.preprocess, Setup(policy.spec, policy.spaces, None)
    stacks = {name: values[0, history.positions[0]] for name, values in history.observation.items()}
    inputs = setup.inputs(preprocess, stacks) | history_inputs(history, preprocess, setup)[0]
    return to_array(policy.network.value(inputs) * preprocess.reward_unit)


def average_max_q(path: Path, policy: Policy) -> float:
    values, size = [], _block_size(sum(map(math.prod, policy.network.preprocess.shapes.values())))
    try:
        with np.load(path, allow_pickle=False) as archive:
            for block in dict.fromkeys(key.partition("/")[0] for key in archive.files):
                stacks = {name: archive[f"{block}/{name}"] for name in policy.spaces.parts}
                if policy.spec.network.recurrent:
                    history = Histories(stacks, *(archive[f"{block}/{name}"] for name in _OF_HISTORY))
                    values.append(_values_in_sequence(history, policy))
                    continue
                for start in range(0, max(map(len, stacks.values())), size):  # one-hot inputs outgrow what is stored
                    values.append(policy.values({name: part[start : start + size] for name, part in stacks.items()}))
    except (OSError, EOFError, KeyError, ValueError, zipfile.BadZipFile, zlib.error) as error:
        raise CorruptError(f"{path} is damaged: {error}.") from error
    return float(np.concatenate(values).mean())
