"""Standing between a user's class and the training loop: optional methods, seeds, checks, and errors by name."""

import logging
import traceback
import zlib
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from gymnasium.spaces import Discrete
from torch import Tensor

from dqn_core.algorithms.base import BaseAlgorithm, evaluation_mode
from dqn_core.algorithms.optimizer import Optimizer
from dqn_core.algorithms.protocol import AlgorithmClass, Setup, Transitions, Update
from dqn_core.algorithms.user_state import decode_state, encode_state
from dqn_core.capture.recording import TorchOptimizerError
from dqn_core.envs.actions import within_bounds
from dqn_core.envs.masks import require_legal
from dqn_core.envs.spaces import MASK, Part, Space
from dqn_core.errors import DqnflowError, InputError, RunError, Stopped
from dqn_core.networks.base import PolicyNetwork
from dqn_core.networks.preprocess import Tensors
from dqn_core.networks.tensors import seed_torch, to_array
from dqn_core.own_code.references import OBJECT
from dqn_core.own_code.values import SCRIPT
from dqn_core.seeds import derive_seed
from dqn_core.spec.metric_names import check_metric_name, joined_metrics

logger = logging.getLogger(__name__)

_REQUIRED = ("build_network", "act", "update", "state", "load_state")
_TRUSTED_GUARD_PERIOD = 31  # a prime, so that it keeps in step with no schedule
_INEXACT = "the class declares exact_results, so it must return "
_NO_PRIORITIES = "'%s' returned no Update.priorities at step %s, so that batch gets equal ones."


def require_methods(found: Any, name: str) -> None:
    if not isinstance(found, type):
        raise InputError(f"agent.kind: '{name}' must be a class, but is a {type(found).__name__}.")
    abstract = getattr(found, "__abstractmethods__", ())
    missing = [method for method in _REQUIRED if not callable(getattr(found, method, None))] + sorted(abstract)
    if missing:
        raise InputError(
            f"agent.kind: '{name}' lacks the method{'s' * (len(missing) > 1)} {', '.join(missing)}. "
            f"An algorithm needs {', '.join(_REQUIRED)}; a subclass of dqn_core.algorithms.DQN inherits them."
        )


@contextmanager
def blaming(name: str, method: str, kind: type[DqnflowError] = RunError) -> Iterator[None]:
    """Turn any error into one that names the class, the method, and the last line of the user's that ran."""
    try:
        yield
    except (DqnflowError, Stopped):
        raise
    except Exception as error:
        package = name.partition(":")[0].partition(".")[0].replace(OBJECT, SCRIPT)
        places = [
            f" (line {line} of {frame.f_code.co_filename}, in {frame.f_code.co_name})"
            for frame, line in traceback.walk_tb(error.__traceback__)
            if frame.f_globals.get("__name__", "").partition(".")[0] == package
        ]
        cause = f"{type(error).__name__}: {str(error).rstrip('.')}{''.join(places[-1:])}"
        raise kind(f"agent.kind: {method} of '{name}' failed with {cause}.{_hint(error)}") from error


def _hint(error: Exception) -> str:
    """The remedy, if one of torch's optimisers was captured, or was asked for a method of ours."""
    lacks = error.name if isinstance(error, AttributeError) and isinstance(error.obj, torch.optim.Optimizer) else None
    if isinstance(error, TorchOptimizerError) or hasattr(Optimizer, lacks or ""):
        return " Use dqn_core.algorithms.Optimizer(parameters, setup.spec.optimizer), and its minimize(loss)."
    return ""


class UserAlgorithm:
    """A user's class as a whole `Algorithm`, with its results checked. Before each call, torch's global generator is
    seeded, so that a user's `torch.rand` resumes exactly."""

    def __init__(self, found: AlgorithmClass, network: PolicyNetwork, setup: Setup, *, is_trial: bool = False) -> None:
        self._name, self._network, self._setup = setup.spec.agent.kind, network, setup
        self._episodes, self._is_exact = 0, setup.capabilities.exact_results
        self._warns = not is_trial
        self.has_given_priorities = False
        self._of_updates: dict[str, None] = {}
        self._seed("__init__")
        is_trusted = self._is_exact and not is_trial
        with blaming(self._name, "__init__"):
            self.wrapped: Any = found(network, replace(setup, guard_period=_TRUSTED_GUARD_PERIOD if is_trusted else 1))
        if is_trusted:  # the checks take a quarter of a small network's step
            self.act, self.update = self.wrapped.act, self.wrapped.update  # type: ignore[method-assign]

    @torch.no_grad()
    def act(self, inputs: Tensors, step: int, rng: np.random.Generator) -> np.ndarray:
        with self._calling("act", step):
            given = self.wrapped.act(inputs, step, rng)
            actions = checked_actions(given, self._setup, inputs)
            if self._is_exact and not (isinstance(given, np.ndarray) and (given == actions).all()):
                raise TypeError(_INEXACT + "a NumPy array of actions within their bounds")
            return actions

    @torch.no_grad()
    def value(self, inputs: Tensors, step: int) -> np.ndarray:
        with self._calling("value", step):
            if hasattr(self.wrapped, "value"):
                values = self.wrapped.value(inputs, step)
            else:
                was_training = self._network.training
                values = self._network.eval().value(inputs)
                self._network.train(was_training)
            return checked_values(values, len(next(iter(inputs.values()))))

    @torch.no_grad()
    def recurrent_states(self, inputs: Tensors) -> np.ndarray:
        with blaming(self._name, "recurrent_states"):
            if hasattr(self.wrapped, "recurrent_states"):
                return _array(self.wrapped.recurrent_states(inputs))
            with evaluation_mode(self._network):
                return to_array(self._network.recurrent_states(inputs))

    def end_episode(self, index: int) -> None:
        self._episodes += 1
        if hasattr(self.wrapped, "end_episode"):
            with self._calling("end_episode", self._episodes):
                self.wrapped.end_episode(index)

    def begin_round(self, step: int) -> None:
        if hasattr(self.wrapped, "begin_round"):
            self._seed("begin_round", step)
            with blaming(self._name, "begin_round"):
                self.wrapped.begin_round(step)

    @torch.no_grad()
    def prepare(self, batch: Transitions) -> Transitions:
        if not hasattr(self.wrapped, "prepare"):
            return batch
        with self._calling("prepare", zlib.crc32(batch.replay_steps.tobytes())):
            prepared = self.wrapped.prepare(batch)
            if not isinstance(prepared, Transitions):
                raise TypeError(f"it must return the batch, but returned {type(prepared).__name__}")
            for key, values in prepared.extra.items():
                if not isinstance(values, Tensor) or values.shape[:1] != prepared.reward.shape:
                    raise TypeError(f"batch.extra['{key}'] must be a tensor with one row for each transition")
            return prepared

    def update(self, batch: Transitions, step: int) -> Update:
        """Learn from one batch. The learner has seeded torch for the whole round."""
        with blaming(self._name, "update"):
            update = self.wrapped.update(batch, step)
            if not isinstance(update, Update | None):
                raise TypeError(f"it must return an Update or None, but returned a {type(update).__name__}")
            priorities, metrics = update or Update()
            if isinstance(self.wrapped, BaseAlgorithm):
                metrics = joined_metrics(metrics, self.wrapped.take_logged())
            if self._is_exact and not (update and _is_exact(update, batch) and len(metrics) == len(update.metrics)):
                raise TypeError(_INEXACT + "an Update of detached tensors, with all metrics, and priorities ≥ 0")
            if priorities is not None:
                self.has_given_priorities = True
                priorities = self._tensor(priorities).flatten()
                if priorities.shape != batch.reward.shape:
                    raise ValueError(f"it returned {len(priorities)} priorities for {len(batch.reward)} transitions")
            elif self._setup.spec.replay.prioritized:  # the trial refuses a class that learns and gives none
                priorities = torch.ones_like(batch.reward)
                if self._warns:
                    logger.warning(_NO_PRIORITIES, self._name, f"{step:,}")
                    self._warns = False
            means = {check_metric_name(name, "train/"): self._tensor(values).mean() for name, values in metrics.items()}
            self._of_updates |= dict.fromkeys(means)
            return Update(None if priorities is None else priorities.abs(), means)

    def metrics(self, step: int) -> Mapping[str, float]:
        with blaming(self._name, "metrics"):
            found = self.wrapped.metrics(step) if hasattr(self.wrapped, "metrics") else {}
            joined_metrics(self._of_updates, found)  # the two kinds are logged side by side
            return {check_metric_name(name, "train/"): float(value) for name, value in found.items()}

    def state(self) -> dict[str, Any]:
        with blaming(self._name, "state"):
            return {"user": encode_state(self.wrapped.state()), "episodes": self._episodes}

    def load_state(self, state: dict[str, Any]) -> None:
        self._episodes = state["episodes"]
        with blaming(self._name, "load_state"):
            self.wrapped.load_state(decode_state(state["user"], self._setup.device))

    def _calling(self, method: str, number: int) -> AbstractContextManager[None]:
        if not self._setup.capabilities.overlap:  # or a seed would disturb the updates on the other thread
            self._seed(method, number)
        return blaming(self._name, method)

    def _seed(self, *purpose: str | int) -> None:
        seed_torch(derive_seed(self._setup.spec.seed, "user", *purpose), self._setup.device)

    def _tensor(self, values: Any) -> Tensor:
        return torch.as_tensor(values, device=self._setup.device).detach().float()


def _is_exact(update: Update, batch: Transitions) -> bool:
    errors = batch.reward.abs() if update.priorities is None else update.priorities
    tensors = (errors, *update.metrics.values())
    are_plain = all(isinstance(x, Tensor) and x.is_floating_point() and not x.requires_grad for x in tensors)
    return are_plain and errors.ndim == 1 and not (errors < 0).any()


def _array(values: Any) -> np.ndarray:
    return to_array(values) if isinstance(values, Tensor) else np.asarray(values)


def checked_actions(actions: Any, setup: Setup, inputs: Tensors) -> np.ndarray:
    array, spaces, space = _array(actions), setup.spaces, setup.spaces.action
    if array.shape != (wanted := (len(next(iter(inputs.values()))), *spaces.action_field.shape)):
        raise ValueError(f"it returned actions of the shape {array.shape}, but must return {wanted}")
    if not spaces.discrete:
        return within_bounds(space, array)
    if array.dtype.kind not in "iu" or not _are_in(space, array):
        raise ValueError(f"it returned the actions {array.tolist()!s:.60}, which are not all integers in {space}")
    if spaces.masked:
        require_legal(array, to_array(inputs[MASK]), space)
    return array.astype(np.int64)


def _are_in(space: Space, actions: np.ndarray) -> bool:
    if isinstance(space, Discrete):  # this runs at every step, and Python is quicker than NumPy on a few numbers
        return all(0 <= action - int(space.start) < int(space.n) for action in actions.tolist())
    return not Part((), space).problem(actions)


def checked_values(values: Any, count: int) -> np.ndarray:
    if (array := _array(values)).shape != (count,):
        raise ValueError(f"it returned values of the shape {array.shape}, but must return ({count},)")
    return array
