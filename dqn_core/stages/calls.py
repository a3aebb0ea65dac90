"""What a task is given for one piece of a job, its `Call`, and the `Result` that it returns."""

import operator
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

from dqn_core.envs.factory import EnvFactory
from dqn_core.envs.spaces import Spaces
from dqn_core.errors import RunError
from dqn_core.policy.file import PolicyFile, read_policy_file
from dqn_core.policy.policy import Policy
from dqn_core.runs.run import Run
from dqn_core.spec.model import Spec
from dqn_core.spec.pipeline import Stage
from dqn_core.spec.task_arguments import checkpoint_name
from dqn_core.training.devices import stage_device


@dataclass
class Result:
    outputs: Any = field(default_factory=dict)
    """A mapping. Merging the combinations of `for_each` may make it a list of them."""
    metrics: dict[str, float] = field(default_factory=dict)
    policies: dict[str, str] = field(default_factory=dict)
    files: dict[str, str] = field(default_factory=dict)
    """The policies and data files that the task read, for its `Fingerprint`."""


@dataclass
class Call:
    """All that a task needs for one run of a stage. It can be sent to another process."""

    run: Run
    name: str
    step: int
    spec: Spec
    """The spec as the stage sees it, with its `set` and its combination. `trained` is the run's own."""
    trained: Spec
    arguments: dict[str, Any]
    index: int | None
    """The number of the combination, if the stage has `for_each`."""
    inputs: dict[str, Any]
    metrics: dict[str, float]
    policies: dict[str, Path]
    """The files of the policies that the task may take, by `best`, `last` and the saved steps."""
    has_probe: bool
    device: str
    env_factory: EnvFactory | None = None
    on_progress: Callable[[], None] = field(default=lambda: None, compare=False)
    """A long task calls this often, which obeys a request to stop, and shows that the task does not hang."""
    offload: Callable[[Callable[[], None]], object] = field(default=operator.call, compare=False)
    """Calls a picklable function that draws, and waits for it. It may be in a process that has imported matplotlib."""
    policy_step: int | None = None
    """The step of the policy that the task took last."""
    taken: dict[str, str] = field(default_factory=dict)
    """The weights' SHA-256 of each policy that the task took, by the keys of `policies`."""

    @property
    def stage(self) -> Stage:
        return self.trained.pipeline[self.name]

    @property
    def label(self) -> str:
        return self.name if self.index is None else f"{self.name}[{self.index}]"

    @property
    def checkpoint(self) -> str:
        """The policy that the stage's `with` names, or else the one that its task takes by default."""
        return str(self.arguments.get("checkpoint", self.stage.row.checkpoint))

    @property
    def file_stem(self) -> str:
        """The name of a file that shows or holds the policy which the task has taken."""
        return f"{self.name}{'' if self.index is None else f'-{self.index}'}-{self.policy_step:09d}"

    def policy_file(self, checkpoint: str | int) -> PolicyFile:
        which = checkpoint_name(checkpoint)
        if which not in self.policies:
            choices = ", ".join(self.policies)
            raise RunError(f"Stage '{self.name}' finds no checkpoint '{checkpoint}'. The run has: {choices}.")
        file = read_policy_file(self.policies[which])
        self.policy_step, self.taken[which] = file.step, file.sha256
        return file

    def policy(self, checkpoint: str | int = "last") -> Policy:
        """A copy of the present policy, or of the `best` or a saved one, with this stage's simulator."""
        file = self.policy_file(checkpoint)
        spec = self.trained.model_copy(update={key: getattr(self.spec, key) for key in ("seed", "env", "eval", "gif")})
        return Policy(spec, Spaces.from_json(file.spaces), file.weights, stage_device(self.device), self.env_factory)

    def checked_arguments(self) -> Any:
        return self.spec.arguments_of(self.name, self.arguments)

    @property
    def alias_uri(self) -> str:
        """The alias that a `register` stage sets."""
        options = self.checked_arguments()
        return f"models:/{options.name or self.run.name}@{options.alias}"


class Tasks(Protocol):
    """Whatever does the work of stages. `dqn_tasks` provides it."""

    has_mlflow: bool
    """Whether the run is tracked in MLflow, without which it can register no policy."""

    def run_here(self, call: Call) -> Result: ...

    def train_epoch(self, end: int) -> Generator[None, None, None]:
        """Train to step `end`, yielding between rounds."""

    def in_own_process(self, call: Call) -> Callable[[], Result] | None:
        """A function, for any thread, that makes one attempt in a new process. None if that cannot be done."""

    def merge(self, call: Call, results: Sequence[Result]) -> Result:
        """A stage's one result, from those of its combinations. `call` is the first one's."""

    def move_alias(self, run: Run, uri: str, version: int | None) -> None:
        """Point an alias that the run has set at another of its versions, or delete it."""

    def cancel(self) -> None:
        """End the processes of all attempts, which then raise `Stopped`."""
