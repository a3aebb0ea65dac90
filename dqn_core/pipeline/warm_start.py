"""Starting a run from the weights of another."""

import logging
from pathlib import Path

import numpy as np

from dqn_core.config.merging import flatten
from dqn_core.config.spec import Spec
from dqn_core.datasets.sources import is_file_reference, source_run
from dqn_core.errors import CorruptError, InputError
from dqn_core.networks.base import PolicyNetwork
from dqn_core.policy.file import read_policy_file

logger = logging.getLogger(__name__)


def initial_weights(
    reference: str, runs: Path, network: PolicyNetwork, spec: Spec | None = None
) -> dict[str, np.ndarray]:
    """The weights that `init.weights` names, checked to fit `network`. With `spec`, warn where they were
    trained on other inputs or activations, which their shapes do not show."""
    name, _, which = reference.partition(":")
    path = Path(reference)
    if not is_file_reference(reference):
        path = source_run(name, runs, "init.weights").policy_path(which or "best")
    try:
        file = read_policy_file(path)
    except CorruptError as error:
        raise InputError(f"init.weights: {error}") from None
    theirs = {key: array.shape for key, array in file.weights.items()}
    ours = {key: tuple(tensor.shape) for key, tensor in network.state_dict().items()}
    for key in theirs | ours:
        if theirs.get(key) != ours.get(key):
            raise InputError(
                f"init.weights: '{reference}' has another network. Its {key} is {theirs.get(key, 'absent')}, "
                f"and this spec's is {ours.get(key, 'absent')}."
            )
    if spec:
        then, now = flatten(Spec.model_validate(file.spec).to_json()), flatten(spec.to_json())
        meaning = ("network.", "env.pixels", "agent.v_")
        if changed := [key for key in now if key.startswith(meaning) and then.get(key) != now[key]]:
            logger.warning("init.weights: '%s' was trained with other values of %s.", reference, ", ".join(changed))
    return file.weights
