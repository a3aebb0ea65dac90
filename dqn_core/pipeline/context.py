"""What a user's own stage is given."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from dqn_core.config.spec import Spec
from dqn_core.errors import InputError
from dqn_core.policy.policy import Policy

_METRIC_NAME = re.compile(r"\w[\w -]*([./]\w[\w -]*)*")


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
    policy: Callable[[], Policy]
    """Call it for a copy of the present policy."""
    logged: dict[str, float] = field(default_factory=dict, init=False)

    def log_metric(self, name: str, value: float) -> None:
        """Log a point at this step."""
        # MLflow refuses a whole batch for one bad name, which would hold up every other point.
        if not _METRIC_NAME.fullmatch(name) or len(name) > 250:
            raise InputError(f"'{name}' cannot name a metric. Use letters, digits, spaces and _ - . /")
        self.logged[name] = float(value)
