"""What a user's own stage is given."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from dqn_core.errors import InputError
from dqn_core.policy.policy import Policy
from dqn_core.spec.metric_names import check_metric_name, is_built_in_metric
from dqn_core.spec.model import Spec
from dqn_core.text.foreign import described


@dataclass(frozen=True)
class StageContext:
    """The first argument of a `module:function` stage. Nothing in it can affect training."""

    run_name: str
    stage: str
    step: int
    spec: Spec
    artifacts: Path
    """A folder whose files are copied to MLflow."""
    metrics: Mapping[str, float]
    """The latest value of every metric, such as `eval/return_mean`."""
    policy: Callable[..., Policy]
    """Call it for a copy of the present policy, or with `best` or a saved step for that one."""
    inputs: Mapping[str, Any] = field(default_factory=dict)
    """The outputs of the stages that this one needs, directly or not, by their names."""
    logged: dict[str, float] = field(default_factory=dict, init=False)

    def log_metric(self, name: str, value: float) -> None:
        """Log a point at this step. The name of a built-in metric is refused."""
        if _is_taken(check_metric_name(name), self.spec):
            raise InputError(
                f"Stage '{self.stage}' cannot log '{name}', which is a built-in metric. Give it another name, "
                f"such as 'my_{name}'."
            )
        try:
            self.logged[name] = float(value)
        except (TypeError, ValueError):
            raise InputError(
                f"Stage '{self.stage}' cannot log '{name}': a point is one number, but this is {described(value)}. "
                "Log its mean, or return it among the stage's outputs."
            ) from None


def _is_taken(name: str, spec: Spec) -> bool:
    prefix, _, figure = name.partition("/")
    if is_built_in_metric(name) or (prefix in ("episode", "eval") and figure in spec.env.log_info):
        return True
    stage = spec.pipeline.get(prefix) if figure and prefix != spec.graph.main_evaluation else None
    return bool(stage and stage.logs(figure, spec.env.log_info))
