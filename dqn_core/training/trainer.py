"""The one training loop."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

from dqn_core.algorithms.build import experience_class
from dqn_core.algorithms.protocol import Algorithm, Setup
from dqn_core.envs.actor import Actor
from dqn_core.envs.pool import Environments
from dqn_core.networks.base import PolicyNetwork
from dqn_core.replay import ReplayLog
from dqn_core.training.clock import Clock
from dqn_core.training.collector import Collector, EndedEpisode
from dqn_core.training.learner import Errors, Learner
from dqn_core.training.normalizer import Normalizer
from dqn_core.training.overlap import Overlap


class Event(NamedTuple):
    """What the loop yields after one or more steps of every environment."""

    step: int
    episodes: Sequence[EndedEpisode]
    """The episodes that the last of those steps ended."""
    ends_round: bool


class Trainer:
    """Training goes in rounds of `train.round_steps` steps. A round makes the updates whose batches the previous
    one drew from the `Experience`, draws the next round's, and collects its steps.

    All of a round's decisions are made at its start. So the results are bit-identical wherever a round is paused,
    and whether its updates run beside its steps (`parallel`) or before them.
    """

    def __init__(
        self,
        algorithm: Algorithm,
        network: PolicyNetwork,
        setup: Setup,
        environments: Environments | None,
        log: ReplayLog,
        clock: Clock,
        *,
        seed: int,
        parallel: bool,
    ) -> None:
        """Without `environments`, the trainer collects nothing. `seed` seeds exploration."""
        self.algorithm, self.network, self.log = algorithm, network, log
        self.spec, self.prefill = setup.spec, setup.prefill
        self.step = 0
        self.clock = clock
        actor = Actor(setup.spaces, self.spec.env.count, self.spec.env.stack, network.memory_size)
        self.experience = experience_class(self.spec)(algorithm, network.preprocess, setup, log, actor)
        self.learner = Learner(algorithm, network, setup)
        self.collector = (
            Collector(algorithm, actor, network.preprocess, setup, environments, log, clock, seed)
            if environments
            else None
        )
        self._normalizer = Normalizer(network.preprocess, log, self.spec.agent, setup.goal_rules)
        self._round_steps = self.spec.round_steps
        self._round_begun_at = -1
        """The step at which the last round began. It keeps a retried first step from beginning the round twice."""
        self._overlap: Overlap[Errors | None] = Overlap(setup.device, parallel=parallel)

    def run(self, until: int, interrupt: Callable[[], bool] = lambda: True) -> Iterator[Event]:
        """Train to step `until`. A caller may leave at any event, and call again to go on.

        A step that ends no episode and no round may go without an event, unless `interrupt` asks for one.
        """
        while self.step < until:
            if self.step % self._round_steps == 0 and self._round_begun_at != self.step:
                if self.experience.is_on_policy:  # its steps are new, and the first have no scale yet
                    self._normalizer.catch_up()
                batches = self.clock.timed("sampling", self.experience.batches)
                unit = self.network.preprocess.reward_unit  # that of these batches
                learn = partial(self.clock.timed, "update", self.learner.learn, batches, self.step, unit)
                self._normalizer.catch_up()
                if self.spec.train.overlap:  # act with the weights from before this round's updates
                    self._begin_round()
                    self._overlap.start(learn)
                else:
                    self._reprioritize(learn())
                    self._begin_round()
                self.clock.timed("sampling", self.experience.prefetch, 0.0)
            episodes = self._advance(until, interrupt)
            if ends_round := self.step % self._round_steps == 0:
                episodes += [EndedEpisode(self.step, *each, math.nan, {}) for each in self.experience.take_episodes()]
                self._write_backlog()
                self.clock.timed("sampling", self.experience.prefetch, 1.0)
                self.finish_updates()
            yield Event(self.step, episodes, ends_round)

    def _advance(self, until: int, interrupt: Callable[[], bool]) -> list[EndedEpisode]:
        """Take one step in every environment, or several within the round. Return the episodes that ended."""
        count, left_in_round = self.spec.env.count, self._round_steps - self.step % self._round_steps
        end = self.step + min(left_in_round, -(-(until - self.step) // count) * count)
        if not self.collector:
            self.step = end if self.experience.plays_rounds else self.step + count
            return []
        try:
            return self.collector.collect(self.step, end, self._load_a_share, interrupt)
        finally:  # the steps before a simulator's failure count
            self.step = self.collector.step

    def finish_updates(self) -> None:
        """Wait for overlapped updates, and store the newest steps. Call it between two events, before reading the
        weights, their averages or the log."""
        self._write_backlog()
        self._reprioritize(self.clock.timed("update_wait", self._overlap.result))

    def _write_backlog(self) -> None:
        if self.collector:
            self.collector.write_backlog()

    def _begin_round(self) -> None:
        self._round_begun_at, end = self.step, self.step + self._round_steps
        if end > self.prefill or self.network.memory_size:  # a memory follows the random steps too
            self.clock.timed("update", self.algorithm.begin_round, self.step)
        count = self._updates_due(end) - self._updates_due(self.step)
        self.clock.timed("sampling", self.experience.draw, count, self.step)

    def _updates_due(self, step: int) -> int:
        return int(max(0, step - self.prefill) / self.spec.train.steps_per_update)

    def _reprioritize(self, errors: Errors | None) -> None:
        if errors:
            self.clock.timed("sampling", self.experience.reprioritize, *errors)

    def _load_a_share(self) -> None:
        """Spread the loading over the round's waits for its workers. Without workers, the disk gets the time."""
        if self.spec.env.workers:
            share = (self.step % self._round_steps + self.spec.env.count) / self._round_steps
            self.clock.timed("sampling", self.experience.prefetch, share)

    def state(self) -> dict[str, Any]:
        self.finish_updates()
        return {
            "step": self.step,
            "prefill": self.prefill,
            "round_begun_at": self._round_begun_at,
            "normalizer": self._normalizer.state(),
            "algorithm": self.algorithm.state(),
            "learner": self.learner.state(),
            "prefetcher": self.experience.state(),
            "collector": self.collector and self.collector.state(),
        }

    def start(self, state: dict[str, Any] | None = None) -> None:
        """Start the first episodes, or go back to `state`."""
        if state:
            self.step, self._round_begun_at = state["step"], state["round_begun_at"]
            self._normalizer.load_state(state["normalizer"])
            self.algorithm.load_state(state["algorithm"])
            self.learner.load_state(state["learner"])
            self.experience.load_state(state["prefetcher"])
        if self.collector and state and state["collector"]:
            self.collector.load_state(state["collector"])
        elif self.collector:
            self.collector.start()

    def close(self) -> None:
        self._overlap.close()
