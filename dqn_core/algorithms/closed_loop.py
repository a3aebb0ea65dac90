"""The experience of `bptt`: a plant under the controller that is being trained, which can be gone back through."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import torch

from dqn_core.algorithms.prefetcher import Prefetcher
from dqn_core.algorithms.protocol import Algorithm, Experience, Setup
from dqn_core.algorithms.sequences import Sequences
from dqn_core.algorithms.unrolled import UnrolledController
from dqn_core.control.plants.columns import Status
from dqn_core.control.plants.probing import reaches_later_rewards, tape_of
from dqn_core.envs.actor import Actor
from dqn_core.networks.preprocess import Preprocess, Tensors
from dqn_core.replay import ReplayLog
from dqn_core.seeds import derive_seed

_STEPS_BETWEEN_LOOKS = 8  # for whether every episode is over


class PlayedSteps(NamedTuple):
    """Some steps of every episode. The arrays are shaped (steps, episodes, ...), or (episodes,)."""

    rewards: np.ndarray
    margins: np.ndarray
    """How far inside each bound of `fail.limits` its signal was."""
    first_steps: np.ndarray
    """How many steps each episode had taken before."""
    lengths: np.ndarray
    """How many steps each episode took. One that is over stands still."""
    status: np.ndarray


class ClosedLoop(Experience):
    """Plays `env.count` episodes of the plant itself, so nothing is collected or stored. It is its own only batch.

    An episode that is longer than `spec.env.horizon` goes on in the next stretch, where its gradient ends. An offline
    phase gets its batches from replay.
    """

    has_sequences = True

    def __init__(
        self, algorithm: Algorithm, preprocess: Preprocess, setup: Setup, log: ReplayLog, actor: Actor
    ) -> None:
        self._spec = spec = setup.spec
        self.plays_rounds = spec.simulates
        self._replay = (Sequences if spec.network.recurrent else Prefetcher)(algorithm, preprocess, setup, log, actor)
        self._episode_steps, count = spec.env.episode_steps, spec.env.count
        self.tape = tape_of(spec.env, count, spec.env.horizon)
        self.inputs: Tensors = {}
        """The network's inputs at some steps of the last stretch, for diagnostics."""
        self._stretches = 0
        self._rows = np.zeros((count, 0), np.float32)
        """The controller's rows, at which the episodes that are not over go on."""
        self._returns, self._lengths = np.zeros(count), np.zeros(count, np.int64)
        self._cuts = np.zeros(count, np.int64)
        """The length at which each episode is dropped, unless it ends by itself."""
        self._ended = np.zeros((0, 2))
        self._has_begun = False

    def play(self, controller: UnrolledController, *, cut: int = 0, dither: np.ndarray | float = 0.0) -> PlayedSteps:
        """Play the next stretch. With `cut`, play that many steps of new episodes, which are not scored, and add
        `dither` to their actions."""
        tape, steps = self.tape, cut or self._spec.env.horizon
        self._start(controller, cut)
        rewards, margins = np.zeros((steps, len(self._rows))), []
        for step in range(steps):
            actions = controller.act(step)
            observations, rewards[step], _, margin = tape.step(actions + dither if cut else actions)
            controller.observe(step, observations)
            margins.append(margin)
            if step % _STEPS_BETWEEN_LOOKS == _STEPS_BETWEEN_LOOKS - 1 and tape.status.all():
                break
        steps, first_steps, status = len(margins), self._lengths, tape.status
        self._rows, self._lengths = controller.rows[steps].copy(), tape.lengths
        self._returns = self._returns + rewards.sum(0)
        if not cut:
            ended = (status == Status.FINISHED) | (status == Status.FAILED)
            self._ended = np.vstack([self._ended, np.column_stack([self._returns, self._lengths])[ended]])
        if self._spec.diagnostics.every:
            self.inputs = controller.inputs(torch.tensor(controller.rows[: steps : -(-steps // 8)]).flatten(0, 1))
        return PlayedSteps(rewards[:steps], np.stack(margins), first_steps, self._lengths - first_steps, status)

    def _start(self, controller: UnrolledController, cut: int) -> None:
        """Begin new episodes in the place of those that are over."""
        horizon, count = self._spec.env.horizon, len(self._rows)
        goes_on = self._has_begun and not cut
        new = (self.tape.status != Status.RUNNING) | (self._lengths >= self._cuts) if goes_on else np.ones(count, bool)
        rows = controller.first_rows(self.tape.reset(derive_seed(self._spec.seed, "stretch", self._stretches), new))
        controller.start(np.where(new[:, None], rows, self._rows) if goes_on else rows)
        # The first episodes end at different stretches, so that each later stretch has every part of an episode.
        staggered = horizon * (1 + np.arange(count) % -(-self._episode_steps // horizon))
        self._cuts = np.where(new, self._episode_steps if goes_on else staggered, self._cuts)
        self._returns, self._lengths = self._returns * ~new, self._lengths * ~new
        self._stretches, self._has_begun = self._stretches + 1, not cut

    def go_back(self, controller: UnrolledController, by_rewards: np.ndarray, by_margins: np.ndarray) -> None:
        """From a loss's gradients by the last stretch's rewards and margins, find those by its actions."""
        by_observation = controller.by_observation
        with np.errstate(over="ignore"):  # such an episode is left out later
            for step in reversed(range(len(by_rewards))):
                controller.back(step, self.tape.back(by_observation, by_rewards[step], by_margins[step]))

    def responds(self, controller: UnrolledController) -> bool:
        """Play a stretch, and find whether a small change of any of its actions would change a later reward."""
        steps, *margins = self.play(controller).margins.shape
        return reaches_later_rewards(self.tape, steps, controller.by_observation.shape, tuple(margins))

    def take_episodes(self) -> list[tuple[float, int]]:
        ended, self._ended = self._ended, self._ended[:0]
        return [(total, int(length)) for total, length in ended.tolist()]

    def draw(self, count: int, step: int) -> None:
        self._replay.draw(count if self._spec.init.offline else 0, step)

    def prefetch(self, share: float) -> None:
        self._replay.prefetch(share)

    def batches(self) -> Iterable[Any]:
        return self._replay.batches() if self._spec.init.offline else [self]

    def state(self) -> dict[str, Any]:
        episodes = {"rows": self._rows, "returns": self._returns, "lengths": self._lengths, "cuts": self._cuts}
        return {
            "replay": self._replay.state(),
            "stretches": self._stretches,
            "ended": self._ended,
            "env": self._spec.env.model_dump_json(),
            "episodes": episodes | {"tape": self.tape.state()} if self._has_begun else None,
        }

    def load_state(self, state: dict[str, Any]) -> None:
        self._replay.load_state(state["replay"])
        self._stretches, self._ended = state["stretches"], state["ended"]
        if (episodes := state["episodes"]) and state["env"] == self._spec.env.model_dump_json():  # or a phase's is new
            self.tape.load_state(episodes["tape"])
            self._rows, self._returns, self._lengths = episodes["rows"], episodes["returns"], episodes["lengths"]
            self._cuts, self._has_begun = episodes["cuts"], True
