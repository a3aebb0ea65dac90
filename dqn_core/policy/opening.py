"""A run's policy, ready to play. Bad input is refused before torch is imported, which takes seconds."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from dqn_core.policy.file import read_policy_file
from dqn_core.runs.documents import Json
from dqn_core.spec.reading.load import load_spec

if TYPE_CHECKING:
    from dqn_core.policy.policy import Policy


def open_policy(path: Path, run_spec: Json, overrides: dict[str, Any]) -> tuple["Policy", int]:
    """Load a policy to play on one thread, under the run's present spec and `overrides`. Return it and its step."""
    file = read_policy_file(path)
    # In a spec `{}` keeps the inherited arguments, but here it can only mean to clear them.
    overrides = {key: None if (key, value) == ("env.kwargs", {}) else value for key, value in overrides.items()}
    spec = load_spec(run_spec, overrides)
    import torch

    from dqn_core.control.plants.checks import check_new_plant
    from dqn_core.policy.policy import Policy

    if overrides:
        check_new_plant(spec.env, load_spec(run_spec).env)
    # The batches are tiny, and beside a training run, threads would spend their time waiting for each other.
    torch.set_num_threads(1)
    return Policy.with_spec(file, spec), file.step
