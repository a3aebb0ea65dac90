"""A run's policy, ready to play. Bad input is refused before torch is imported, which takes seconds."""

from typing import TYPE_CHECKING, Any

from dqn_core.config.load import load_spec
from dqn_core.runs.run import Run
from dqn_core.runs.weights import read_policy_file

if TYPE_CHECKING:
    from dqn_core.agents.policy import Policy


def open_policy(run: Run, checkpoint: str, overrides: dict[str, Any]) -> tuple["Policy", int]:
    """The policy and its step, with the run's present spec and `overrides` on top. It plays on one thread."""
    file = read_policy_file(run.policy_path(checkpoint))
    spec = load_spec(run.record()["spec"], overrides)
    import torch

    from dqn_core.agents.policy import Policy

    # The batches are tiny, and beside a training run, threads would spend their time waiting for each other.
    torch.set_num_threads(1)
    return Policy.with_spec(file, spec), file.step
