"""A controller's steps through time and back again, for many episodes at once."""

from collections.abc import Callable
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dqn_core.envs.actor import MEMORY
from dqn_core.networks.feedback import FeedbackNetwork
from dqn_core.networks.preprocess import Tensors
from dqn_core.replay.log import OBSERVATION

Capture = Callable[[Callable[[Any], None]], Callable[[Any], None]]

_ROWS_AT_ONCE = 4096  # of the pass for the weights, whose activations then stay in the CPU's cache


class UnrolledController:
    """Keeps a row for each step and episode, which holds what an `Actor` would: the stack, then the recurrent memory.

    Going back works out only the gradients by these rows, a step at a time. The weights' gradient follows from them
    in one pass over all steps, in which each episode can get a weight of its own.
    """

    def __init__(self, network: FeedbackNetwork, count: int, length: int, capture: Capture) -> None:
        self._network, self._signals, self._actions = network, len(network.centre), len(network.rest)
        self._frames = network.stack * self._signals
        self._newest = slice(self._frames - self._signals, self._frames)
        memory = network.memory_size
        self._rows = torch.zeros(length + 1, count, self._frames + memory)
        self._by_outputs = torch.zeros(length, count, self._actions + memory)
        """The gradients by the action and the memory that each row led to."""
        self._action, self._by_row = torch.zeros(count, self._actions), torch.zeros_like(self._rows[0])
        self._action_array, self._by_actions = self._action.numpy(), self._by_outputs.numpy()[:, :, : self._actions]
        self.rows = self._rows.numpy()
        """The rows, by step and episode."""
        self.by_observation = self._by_row.numpy()[:, self._newest]
        """The gradient by the observation of the step that `back` has come to."""
        rows = self._rows.unbind()
        self._pairs = list(pairwise(rows))
        self._pairs_back = list(zip(rows, self._by_outputs.unbind(), strict=False))
        self._forward, self._back = capture(self._step), capture(self._step_back)

    def first_rows(self, observations: np.ndarray) -> np.ndarray:
        """The rows of episodes that begin with these observations."""
        memory = np.zeros((len(observations), self._network.memory_size))
        return np.hstack([*[observations] * self._network.stack, memory], dtype=np.float32)

    def start(self, rows: np.ndarray) -> None:
        self.rows[0] = rows
        self._by_row.zero_()

    def act(self, step: int) -> np.ndarray:
        """The actions of a step, in an array that the next call overwrites."""
        self._forward(self._pairs[step])
        return self._action_array

    def observe(self, step: int, observations: np.ndarray) -> None:
        """Take in the observations that follow a step."""
        self.rows[step + 1, :, self._newest] = observations

    def back(self, step: int, by_action: np.ndarray) -> None:
        """Go back through a step, from the gradient by its action. The later steps have been gone through."""
        self._by_actions[step] = by_action
        self._back(self._pairs_back[step])

    def by_actions(self, steps: int) -> np.ndarray:
        return self._by_actions[:steps]

    def stacks(self, steps: int) -> np.ndarray:
        return self.rows[:steps, :, : self._frames]

    def inputs(self, rows: Tensor) -> Tensors:
        stacks = {OBSERVATION: rows[:, : self._frames].reshape(-1, self._network.stack, self._signals)}
        memory = {MEMORY: rows[:, self._frames :]} if self._network.memory_size else {}
        return self._network.preprocess.forward(stacks | memory)

    def gradients(self, steps: int, weights: np.ndarray, parameters: list[Tensor]) -> list[Tensor]:
        """The gradients by `parameters`, summed over the steps gone back through, and over episodes by `weights`.

        An action past its limit has none. It gets the gradient of the limit itself if that would bring it back.
        """
        total = [torch.zeros_like(parameter) for parameter in parameters]
        factors = torch.from_numpy(weights[:, None])
        weighted = torch.where(factors > 0, self._by_outputs[:steps] * factors, 0.0).float()
        all_steps = (tensor.flatten(0, 1).split(_ROWS_AT_ONCE) for tensor in (self._rows[:steps], weighted))
        for rows, by_outputs in zip(*all_steps, strict=True):
            outputs, excess = self._outputs(rows)
            loss = (by_outputs * outputs).sum() + (by_outputs[:, : self._actions] * excess).relu().sum()
            torch._foreach_add_(total, torch.autograd.grad(loss, parameters, materialize_grads=True))
        return total

    def _outputs(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """The action beside the next memory, and how far the action was past its limits."""
        network, inputs = self._network, self.inputs(rows)
        action = network.limited(demand := network.demand(inputs))
        if not network.memory_size:
            return action, demand - action
        memory = [torch.ones_like(action[:, :1]), action, network.recurrent_states(inputs)]
        return torch.cat([action, *memory], 1), demand - action

    @torch.no_grad()
    def _step(self, pair: tuple[Tensor, Tensor]) -> None:
        rows, after = pair
        outputs = self._outputs(rows)[0]
        self._action.copy_(outputs[:, : self._actions])
        if self._network.stack > 1:
            after[:, : self._newest.start] = rows[:, self._signals : self._frames]
        if self._network.memory_size:
            after[:, self._frames :] = outputs[:, self._actions :]

    def _step_back(self, pair: tuple[Tensor, Tensor]) -> None:
        rows, by_outputs = pair[0].detach().requires_grad_(), pair[1]
        if self._network.memory_size:
            by_outputs[:, self._actions :] = self._by_row[:, self._frames :]
        # Given `by_outputs` as an argument, torch would take half a second to import SymPy.
        (by_row,) = torch.autograd.grad((self._outputs(rows)[0] * by_outputs).sum(), rows)
        if self._network.stack > 1:
            by_row[:, self._signals : self._frames] += self._by_row[:, : self._newest.start]
        self._by_row.copy_(by_row)
