"""Train DQN-style agents with replay on disk, exact resume, Prefect and MLflow."""

import importlib
from typing import TYPE_CHECKING, Any

import dqn_tasks  # noqa: F401  turns telemetry off before Prefect or MLflow is imported
from dqn_core.errors import DqnflowError, InputError, RunError
from dqnflow.api import RunResult, load_policy, resume, train

__all__ = [
    "DqnflowError",
    "InputError",
    "Policy",
    "RunError",
    "RunResult",
    "StageContext",
    "load_policy",
    "resume",
    "train",
]

if TYPE_CHECKING:
    from dqn_core.policy.policy import Policy
    from dqn_core.stages.context import StageContext
else:

    def __getattr__(name: str) -> Any:
        """Import the names that load torch on first use, since the quick commands do without it."""
        if module := {"Policy": "dqn_core.policy.policy", "StageContext": "dqn_core.stages.context"}.get(name):
            return getattr(importlib.import_module(module), name)
        raise AttributeError(f"module 'dqnflow' has no attribute '{name}'")
