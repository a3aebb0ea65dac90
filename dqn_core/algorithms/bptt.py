"""Backpropagation through time: the controller descends the gradient of its episodes' cost, through the plant.

Each step of the optimiser plays new episodes, goes back through them, and follows the gradient's direction. A warm-up
plays only their beginnings, since the gradient through a loop that is not yet stable grows without bound.
"""

import logging
import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dqn_core.algorithms.base import BaseAlgorithm
from dqn_core.algorithms.closed_loop import ClosedLoop, PlayedSteps
from dqn_core.algorithms.optimizer import Optimizer
from dqn_core.algorithms.protocol import Capabilities, Setup, Transitions, Update
from dqn_core.algorithms.unrolled import UnrolledController
from dqn_core.control.plants.columns import Status
from dqn_core.control.plants.parameters import Parameters
from dqn_core.control.plants.probing import dead_time, no_effect, plant_of, useful_sizes
from dqn_core.networks.feedback import FeedbackNetwork
from dqn_core.networks.preprocess import Tensors
from dqn_core.networks.tensors import to_array
from dqn_core.replay.log import OBSERVATION
from dqn_core.seeds import derive_seed
from dqn_core.spec.kinds import KINDS

logger = logging.getLogger(__name__)

_FIRST_HORIZON = 8  # steps, beside the dead time
_WARM_UP_SHARE, _WARM_UP_ROUNDS = 0.1, 40  # it takes the shorter of the two
_CLONING_WARM_UP = 40  # updates
_SCALES_FREEZE = 2.5  # warm-ups
_SCALES_RATE = 0.1
_DITHER = 1.5  # of an input's useful size, at the start of the warm-up
_TAIL_SHARE, _TAIL_WEIGHT = 0.1, 10.0
_BARRIER_BAND = 0.05  # of the range that a limited signal covers
_LONGEST_GRADIENT, _LONGEST_NEAR_A_LIMIT = 3.0, 100.0  # times the median episode's
_GAINS_PACE = 8.0  # times the learning rate. Guessed gains may be out by a factor of ten or more
_WATCH_PERIOD = 40  # updates


def cost_weights(stretch: PlayedSteps, episode_steps: int) -> np.ndarray:
    """How much each step's cost counts, shaped (steps, episodes).

    An episode's last steps stand for the time after it too, through which a steady-state error would last. An episode
    that has failed goes on paying the cost of its last step, or an early failure would look cheap.
    """
    steps = np.arange(len(stretch.rewards))[:, None]
    weights = np.where(stretch.first_steps + steps >= (1 - _TAIL_SHARE) * episode_steps, _TAIL_WEIGHT, 1.0)
    has_failed = (steps == stretch.lengths - 1) & (stretch.status >= Status.FAILED)
    return np.where(has_failed, np.cumsum(weights[::-1], 0)[::-1], weights) * (steps < stretch.lengths)


def barrier_gradient(margins: np.ndarray, stake: float) -> np.ndarray:
    """The gradient by `margins`, shaped (steps, episodes, bounds), of a smooth stand-in for the cost of failing.

    That is `stake` × depth², where the depth of an episode's closest approach rises from 0 to 1 over a narrow band
    inside the bound. An episode that begins within the band pays only for coming closer.
    """
    gradient = np.zeros_like(margins)
    band = np.maximum(_BARRIER_BAND * np.ptp(margins, (0, 1)), 1e-100)
    depth = np.clip((np.clip(margins[0], 0, band) - margins.min(0)) / band, 0, 1)
    np.put_along_axis(gradient, margins.argmin(0)[None], (-2 * stake * depth / band)[None], 0)
    return gradient


def episode_weights(lengths: np.ndarray, is_near_a_limit: np.ndarray) -> np.ndarray:
    """Factors of up to 1 on the episodes' gradients, so that no single one decides the direction unless it may fail."""
    is_usable = np.isfinite(lengths) & (lengths > 0)
    median, ninth_decile = np.quantile(lengths[is_usable], (0.5, 0.9)) if is_usable.any() else (1.0, 1.0)
    longest = np.fmax(median * np.where(is_near_a_limit, _LONGEST_NEAR_A_LIMIT, _LONGEST_GRADIENT), ninth_decile)
    return np.where(is_usable, longest / np.fmax(lengths, longest), 0.0)


class BPTT(BaseAlgorithm[FeedbackNetwork]):
    agent_kind = KINDS["bptt"]
    capabilities = Capabilities(capture=True, exact_results=True)
    experience_class = ClosedLoop

    @classmethod
    def build_network(cls, setup: Setup) -> FeedbackNetwork:
        return FeedbackNetwork(setup.spec, setup.spaces)

    def __init__(self, network: FeedbackNetwork, setup: Setup) -> None:
        super().__init__(network, setup)
        spec = self.spec
        self._plant = plant = plant_of(spec.env)
        self._controller = UnrolledController(network, spec.env.count, spec.env.horizon, self.captured)
        self.optimizers["controller"] = Optimizer([*network.tower.parameters(), network.linear.weight], spec.optimizer)
        if network.pid is not None and network.pid.log_factors is not None:
            faster = spec.optimizer.model_copy(update={"lr": _GAINS_PACE * spec.optimizer.lr})
            self.optimizers["gains"] = Optimizer(network.pid.parameters(), faster)
        self._parameters = [each for optimizer in self.optimizers.values() for each in optimizer.parameters]
        self._failure_cost = abs(Parameters(plant.parameters)[plant.fail.reward]) if plant.fail else 0.0
        self._first_horizon = min(_FIRST_HORIZON + dead_time(plant), spec.env.horizon)
        rounds = (spec.max_steps or math.inf) / spec.round_steps
        self._warm_up_rounds = min(_WARM_UP_SHARE * rounds, _WARM_UP_ROUNDS)
        self._has_warned = False

    # Learning from the plant

    def update(self, batch: Transitions | ClosedLoop, step: int) -> Update:
        """Learn from a round of `spec.env.horizon` steps. The warm-up cuts it up, and learns from each piece."""
        if isinstance(batch, Transitions):
            return self._update_from_log(batch, step)
        network, horizon, maturity = self.online, self.spec.env.horizon, float(self.online.maturity)
        if not network.sizes.any():
            network.scale_actions(useful_sizes(batch.tape, self._plant, self._first_horizon, horizon))
        pieces = round((horizon / self._first_horizon) ** max(1 - maturity, 0))
        for _ in range(pieces):
            self.updates += 1
            if maturity < 1:
                stretch = batch.play(self._controller, cut=horizon // pieces, dither=(1 - maturity) * self._dither())
            else:
                stretch = batch.play(self._controller)
            gradients, lengths = self.gradients(batch, stretch)
            self._descend(gradients, step)
            self._scale_features(stretch, maturity)
        network.maturity += 1 / self._warm_up_rounds
        if maturity >= 1 and self.updates % _WATCH_PERIOD == 0 and not self._has_warned:
            self._watch(batch, stretch, lengths)
        figures = {
            "horizon": horizon // pieces,
            "failed": np.mean(stretch.status >= Status.FAILED),
            "with_gradient": np.mean(np.isfinite(lengths) & (lengths > 0)),
        }
        return Update(metrics={name: torch.tensor(float(value)) for name, value in figures.items()})

    def gradients(self, loop: ClosedLoop, stretch: PlayedSteps) -> tuple[list[Tensor], np.ndarray]:
        """Go back through a stretch. Return its cost's gradient by the weights, up to a factor, and the length of each
        episode's gradient by its actions."""
        controller, steps = self._controller, len(stretch.rewards)
        totals = np.abs(stretch.rewards).sum(0)
        by_margins = barrier_gradient(stretch.margins, self._failure_cost + float(np.median(totals)))
        units = np.where(totals > 0, totals, 1.0)  # in these, a cost of any size suits the controller's float32
        loop.go_back(controller, -cost_weights(stretch, self._plant.steps) / units, by_margins / units[:, None])
        by_actions = controller.by_actions(steps) * to_array(self.online.sizes).astype(np.float64)
        lengths = units * np.sqrt(np.square(by_actions).sum((0, 2)))
        weights = episode_weights(lengths, by_margins.sum((0, 2)) < 0)
        weights *= units / (lengths[weights > 0] @ weights[weights > 0] or 1.0)
        return controller.gradients(steps, weights, self._parameters), lengths

    def _descend(self, gradients: list[Tensor], step: int) -> None:
        """Step along the gradient's direction. Its length says little, since it spans many orders of magnitude."""
        length = math.sqrt(sum(float(gradient.double().square().sum()) for gradient in gradients))
        if 0 < length < math.inf:
            directions = iter(torch._foreach_div(gradients, length))
            for optimizer in self.optimizers.values():
                optimizer.descend([next(directions) for _ in optimizer.parameters], step)

    def _dither(self) -> np.ndarray:
        """An offset for each episode's inputs. It makes every signal vary, and gets an input out of a dead band."""
        rng, sizes = np.random.default_rng(derive_seed(self.spec.seed, "dither", self.updates)), self.online.sizes
        shape = self.spec.env.count, len(sizes)
        return np.asarray(_DITHER * to_array(sizes) * rng.standard_normal(shape) * 16 ** -rng.random(shape))

    def _scale_features(self, stretch: PlayedSteps, maturity: float) -> None:
        """Follow the signals' scales until they freeze. After that, look now and then for a constant that varies."""
        if (is_early := maturity < _SCALES_FREEZE) or self.updates % 10 == 0:
            steps = np.arange(len(stretch.rewards))[:, None]
            stacks = self._controller.stacks(len(steps))[steps < np.maximum(stretch.lengths, 1)]
            self.online.scale_features(stacks, _SCALES_RATE if is_early else 0.0)

    def _watch(self, loop: ClosedLoop, stretch: PlayedSteps, lengths: np.ndarray) -> None:
        """Say so, once, if whole episodes give nothing to learn from."""
        if np.mean((stretch.status == Status.BROKEN) | ~np.isfinite(lengths)) > 0.5:
            logger.warning(
                "The controller cannot learn: in most episodes the plant runs away, or the reward's gradient is not "
                "finite. End such episodes with env.plant.fail, start them closer to rest, or give a controller.pid "
                "that holds the plant."
            )
        elif stretch.rewards.any() and not loop.responds(self._controller):
            logger.warning(
                "The controller cannot learn: in its episodes, %s. The reward may be flat there, or an input held by "
                "a dead band or a rate limit. Add a smooth term to the reward, or set agent.kind to sac.",
                no_effect(self._plant),
            )
        else:
            return
        self._has_warned = True

    # Learning from a log

    def cloning_loss(self, batch: Transitions) -> Tensor:
        """The squared distance from the logged actions. One that was at a limit is met by any demand beyond it."""
        network, logged = self.online, batch.action.float()
        errors = network.demand(batch.inputs) - logged
        is_met = ((logged >= network.high) & (errors > 0)) | ((logged <= network.low) & (errors < 0))
        return batch.mean(torch.where(is_met, 0.0, errors / network.sizes).square().mean(1))

    def _update_from_log(self, batch: Transitions, step: int) -> Update:
        """Clone the log's controller, which takes the place of the warm-up."""
        network = self.online
        self.updates += 1
        if not network.sizes.any():
            network.scale_actions(to_array(batch.action).std(0, dtype=np.float64))
        if network.maturity < _SCALES_FREEZE:
            network.scale_features(to_array(batch.inputs[OBSERVATION]), _SCALES_RATE)
        network.maturity += 1 / _CLONING_WARM_UP
        return self.run_update(self._clone, batch, step)

    def _clone(self, batch: Transitions) -> Update:
        loss = self.cloning_loss(batch)
        return self._minimize("controller", loss, loss=loss)

    # Acting

    @torch.no_grad()
    def act(self, inputs: Tensors, step: int, rng: np.random.Generator) -> np.ndarray:
        return to_array(self.online.act(inputs))

    def state(self) -> dict[str, Any]:
        return {**super().state(), "has_warned": self._has_warned}

    def load_state(self, state: dict[str, Any]) -> None:
        super().load_state(state)
        self._has_warned = state["has_warned"]
