"""What the training loop asks of an algorithm and of its experience, and what passes between them."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, NamedTuple, Protocol, Self

import numpy as np
import torch
from torch import Tensor

from dqn_core.capture.capture import Kernels
from dqn_core.envs.actor import Actor
from dqn_core.envs.goals import GoalRules
from dqn_core.envs.spaces import Observation, Spaces
from dqn_core.networks.base import PolicyNetwork
from dqn_core.networks.preprocess import Preprocess, Tensors
from dqn_core.networks.tensors import observation_to_device, to_device
from dqn_core.replay import Batch, ReplayLog
from dqn_core.spec.metric_names import joined_metrics
from dqn_core.spec.model import Spec
from dqn_core.spec.section import Section

CPU = torch.device("cpu")


class Options(Section):
    """The base of an algorithm's `Options`: a pydantic model of `agent.options`, which refuses unknown keys."""


@dataclass(frozen=True)
class Capabilities:
    """The fast paths that an algorithm's code is fit for, which its class states as `capabilities`.

    They are promises about that class's own code, so a subclass inherits only `overlap`, and that only while it
    overrides nothing that takes part in it.
    """

    capture: bool = False
    """Updates may be recorded once and replayed, which freezes the Python values that they read."""
    overlap: bool = False
    """Acting and `prepare` read nothing that `update` writes, and draw nothing from torch's global generator."""
    raw_pixels: bool = False
    """Only towers read a batch's images, so these may stay bytes. As floats, they outgrow the CPU's cache."""
    early_targets: bool = False
    """Only `td_target` reads a batch's next observations, so `prepare` may put the targets in their place."""
    exact_results: bool = False
    """`act` and `update` return just what `Algorithm` states, so only the trial needs to check them."""
    reused_inputs: bool = False
    """`act` keeps none of its inputs' tensors, so the next step may overwrite them."""
    grouped_updates: bool = False
    """`update` can take the batches of `batch.updates` updates at once: it only counts them, draws with `_random`,
    and calls `run_update` once. It needs `capture` and `exact_results`."""

    @property
    def can_group_updates(self) -> bool:
        return self.grouped_updates and self.capture and self.exact_results


@dataclass(frozen=True)
class Setup:
    """What an algorithm is built for."""

    spec: Spec
    spaces: Spaces
    options: Any
    """`agent.options`: an instance of the class's `Options`, or a dict if it has none."""
    device: torch.device = CPU
    dtype: torch.dtype = torch.float32
    """The dtype of the network's inputs."""
    prefill: int = 0
    """The step up to which the loop takes random actions, without asking the algorithm."""
    kernels: Kernels | None = "torch"
    """What captured functions run on. With None, nothing is captured."""
    capabilities: Capabilities = Capabilities()
    guard_period: int | None = None
    """Captured functions check at every this many calls that the attributes which they froze are unchanged."""
    goal_rules: GoalRules | None = None
    """The simulator's rules for goals, with `replay.hindsight`."""

    @property
    def groups_updates(self) -> bool:
        """Whether several updates run in one call, with the same results as one by one."""
        return self.capabilities.can_group_updates and self.kernels == "native"

    def inputs(self, preprocess: Preprocess, observation: Observation) -> Tensors:
        """Turn stacks of observations into the tensors that the network takes."""
        return preprocess.forward(observation_to_device(observation, self.device), self.dtype)


@dataclass
class Transitions:
    """A batch from replay, preprocessed and on the device. Every tensor has one row for each transition.

    With `network.recurrent`, both kinds of inputs also hold the histories that recurrent towers read.
    """

    inputs: Tensors
    action: Tensor
    reward: Tensor
    """The discounted sum of up to `agent.n_step` rewards, divided by `Preprocess.reward_unit`."""
    discount: Tensor
    """γⁿ, or 0 where the episode terminated."""
    next_inputs: Tensors
    weight: Tensor | None
    """Importance weights, if replay is prioritised."""
    replay_steps: np.ndarray
    """The transitions' step numbers in replay."""
    extra: Tensors = field(default_factory=dict)
    """Whatever the algorithm adds."""
    target: Tensor | None = None
    """The TD targets, if `prepare` has already worked them out."""
    updates: int = 1
    """The number of updates whose batches lie end to end in it. It is 1 unless `Setup.groups_updates`."""

    @classmethod
    def of(
        cls, batch: Batch, steps: np.ndarray, weight: np.ndarray | None, preprocess: Preprocess, setup: Setup
    ) -> Self:
        scale = preprocess.reward_scale
        return cls(
            batch_inputs(batch.observation, preprocess, setup),
            to_device(batch.action, setup.device),
            to_device(batch.reward if scale is None else scale.scaled(batch.reward), setup.device),
            to_device(batch.discount, setup.device),
            batch_inputs(batch.next_observation, preprocess, setup),
            None if weight is None else to_device(weight, setup.device),
            steps,
        )

    def taken(self, outputs: Tensor) -> Tensor:
        """Pick from a Q-network's outputs those of the actions that were taken."""
        return of_actions(outputs, self.action)

    def mean(self, losses: Tensor) -> Tensor:
        """The mean of one loss for each transition, weighted as prioritised replay requires."""
        return (losses if self.weight is None else losses.flatten() * self.weight).mean()

    def split(self, size: int, *, grouped: bool = False) -> list["Transitions"]:
        """Cut it into batches of `size` rows. With `grouped` they stay together, and are only counted."""
        count = len(self.reward) // size
        if grouped:
            return [replace(self, updates=count)]

        def pieces(value: Any) -> Any:
            if isinstance(value, dict):
                columns = {name: pieces(column) for name, column in value.items()}
                return [{name: column[index] for name, column in columns.items()} for index in range(count)]
            if isinstance(value, np.ndarray):
                return value.reshape(count, size)
            return [None] * count if value is None else value.chunk(count)

        return [Transitions(*fields) for fields in zip(*map(pieces, self.columns()), strict=True)]

    def columns(self) -> list[Any]:
        """The values of the fields that have rows, in order."""
        return [value for name, value in vars(self).items() if name != "updates"]


def batch_inputs(stacks: Observation, preprocess: Preprocess, setup: Setup) -> Tensors:
    """Turn stacks from replay into a batch's inputs. Images stay bytes where native kernels can scale them."""
    only_pixels = preprocess.only_pixels and not preprocess.masked
    if only_pixels and setup.capabilities.raw_pixels and setup.kernels == "native":
        return observation_to_device(stacks, setup.device)
    return setup.inputs(preprocess, stacks)


def of_actions(outputs: Tensor, actions: Tensor) -> Tensor:
    """Pick one action's outputs in each row: from (batch, actions, ...) to (batch, ...)."""
    index = actions.view(-1, *[1] * (outputs.ndim - 1))
    return outputs.gather(1, index if outputs.ndim == 2 else index.expand(-1, 1, outputs.shape[2])).squeeze(1)


class Update(NamedTuple):
    """What one update reports. Tensors stay on the device, so that a GPU is not waited for."""

    priorities: Tensor | None = None
    """Each transition's error, for prioritised replay."""
    metrics: Mapping[str, Tensor] = {}
    """Each metric is averaged, over its elements and over updates, and logged as `train/NAME`."""

    def adding(self, metrics: Mapping[str, Tensor]) -> "Update":
        return Update(self.priorities, joined_metrics(self.metrics, metrics))


class Algorithm(Protocol):
    """How an agent acts and learns. The training loop calls these methods, in rounds."""

    def act(self, inputs: Tensors, step: int, rng: np.random.Generator) -> np.ndarray:
        """An action for each training environment, exploration included."""

    def value(self, inputs: Tensors, step: int) -> np.ndarray:
        """The expected return of each observation, for `episode/q0`."""

    def recurrent_states(self, inputs: Tensors) -> np.ndarray:
        """With `network.recurrent`: the acting network's states after these inputs, which the `Actor` keeps."""

    def end_episode(self, index: int) -> None:
        """Take note that the episode in environment `index` has ended."""

    def begin_round(self, step: int) -> None:
        """Refresh the copies that act and bootstrap. No other method runs meanwhile."""

    def prepare(self, batch: Transitions) -> Transitions:
        """Do work for several of the next round's updates at once. A resume repeats it, so it changes no state."""

    def update(self, batch: Transitions, step: int) -> Update:
        """Learn from one batch."""

    def metrics(self, step: int) -> Mapping[str, float]:
        """Present values, such as ε, which are logged as `train/NAME`."""

    def state(self) -> dict[str, Any]:
        """All that a resume needs, apart from the network's weights."""

    def load_state(self, state: dict[str, Any]) -> None: ...


class Experience(Protocol):
    """Where a round's batches come from. An algorithm's class names its kind as `experience_class`.

    A round learns from `batches()`, then calls `draw` for the next round, and collects its own steps into `log`.
    A subclass writes `draw`, `batches`, `state` and `load_state`, and inherits the rest.
    """

    has_sequences: ClassVar[bool] = False
    """Whether its batches come from `load_sequences`, as `network.recurrent` needs."""
    is_on_policy: ClassVar[bool] = False
    """Whether its batches hold the round just collected, so that the running statistics must count that first."""
    plays_rounds: bool = False
    """Whether it plays a whole round's steps by itself during the updates, so that the loop collects none."""

    def __init__(
        self, algorithm: Algorithm, preprocess: Preprocess, setup: Setup, log: ReplayLog, actor: Actor
    ) -> None:
        """`actor` holds the observations that follow the newest steps of `log`."""

    def draw(self, count: int, step: int) -> None:
        """Decide on the next round's batches. `train.steps_per_update` asks for `count`; with 0, there are none."""

    def prefetch(self, share: float) -> None:
        """Get this share of the batches ready, if they need no step of the present round. It rises from 0 to 1."""

    def batches(self) -> Iterable[Transitions]:
        """Return the batches that were drawn, after the algorithm's `prepare`. A resume repeats it."""

    def reprioritize(self, steps: np.ndarray, errors: Tensor) -> None:
        """Take note of the `Update.priorities` of the transitions with these step numbers."""

    def take_episodes(self) -> list[tuple[float, int]]:
        """The return and the length of each episode since the last call, if this experience plays them itself."""
        return []

    def bounded_bytes(self) -> float:
        """The RAM that grows with replay until that is full, which the warning about leaks leaves out."""
        return 0

    @classmethod
    def example(cls, batch: Transitions) -> Transitions:
        """Give random transitions the form of this experience's own, for the trial of a class."""
        return batch

    def state(self) -> dict[str, Any]:
        """All that a resume needs, as JSON values and arrays."""

    def load_state(self, state: dict[str, Any]) -> None: ...


class AlgorithmClass(Protocol):
    """What `agent.kind` names."""

    def build_network(self, setup: Setup) -> PolicyNetwork:
        """A class method: the module that is saved, evaluated and exported. It is built on the CPU."""

    def __call__(self, network: Any, setup: Setup) -> Algorithm:
        """`network` is on the device by now, with the weights to go on from. Updates change it in place."""
