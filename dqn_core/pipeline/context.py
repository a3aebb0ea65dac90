"""What a user's own stage is given."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from dqn_core.config.spec import Spec
from dqn_core.metric_names import check_metric_name
from dqn_core.policy.policy import Policy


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
    """By name, the outputs of the stages that this one needs, directly or not."""
    logged: dict[str, float] = field(default_factory=dict, init=False)

    def log_metric(self, name: str, value: float) -> None:
        """Log a point at this step."""
        self.logged[check_metric_name(name)] = float(value)
