"""Train DQN-style agents with replay on disk, exact resume, Prefect and MLflow."""

import importlib
from typing import TYPE_CHECKING, Any

import dqn_tasks  # noqa: F401  turns telemetry off before Prefect or MLflow is imported
from dqn_core.errors import DqnflowError, InputError, RunError
from dqnflow.api.control import fit, linearize, simulate
from dqnflow.api.policies import evaluate, export, load_policy, render
from dqnflow.api.report import Report
from dqnflow.api.result import RunResult
from dqnflow.api.runs import compare, ls, metrics, rm, status, stop, verify
from dqnflow.api.serving import up
from dqnflow.api.specs import init, list_presets, make_env, plan, preset, schema
from dqnflow.api.sweeps import sweep, tune
from dqnflow.api.tools import check_env, inspect
from dqnflow.api.training import provide, resume, train

__all__ = [
    "DqnflowError",
    "InputError",
    "Policy",
    "Report",
    "RunError",
    "RunResult",
    "StageContext",
    "check_env",
    "compare",
    "evaluate",
    "export",
    "fit",
    "init",
    "inspect",
    "linearize",
    "list_presets",
    "load_policy",
    "ls",
    "make_env",
    "metrics",
    "plan",
    "preset",
    "provide",
    "render",
    "resume",
    "rm",
    "schema",
    "simulate",
    "status",
    "stop",
    "sweep",
    "train",
    "tune",
    "up",
    "verify",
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
