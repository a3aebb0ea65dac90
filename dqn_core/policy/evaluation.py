"""Scoring a policy on whole episodes, in environments and with random streams of its own."""

import functools
from collections.abc import Callable, Generator
from dataclasses import dataclass
from statistics import fmean, pstdev
from typing import NamedTuple

import numpy as np

from dqn_core.algorithms.exploration import epsilon_greedy
from dqn_core.config.spec import EvalSpec
from dqn_core.documents import Json
from dqn_core.envs.factory import Env
from dqn_core.envs.pool import EnvPool
from dqn_core.envs.resumable import Step
from dqn_core.envs.spaces import Observation
from dqn_core.envs.stacks import Stacks
from dqn_core.policy.policy import Policy
from dqn_core.replay import Outcome
from dqn_core.seeds import derive_seed


class Transition(NamedTuple):
    episode: int
    observation: Observation
    """Valid until the next transition is asked for."""
    action: np.ndarray
    result: Step


@dataclass(frozen=True)
class Evaluation:
    returns: list[float]
    lengths: list[int]
    truncated: list[bool]

    @property
    def return_mean(self) -> float:
        return fmean(self.returns)

    @property
    def count(self) -> str:
        return "1 episode" if len(self.returns) == 1 else f"{len(self.returns)} episodes"

    def metrics(self) -> dict[str, float]:
        return {
            "return_mean": self.return_mean,
            "return_std": pstdev(self.returns),
            "return_min": min(self.returns),
            "return_max": max(self.returns),
            "length_mean": fmean(self.lengths),
        }

    def to_json(self) -> Json:
        return {**self.metrics(), **vars(self)}


def play(
    policy: Policy, make_env: Callable[[], Env], options: EvalSpec, seed: int, *, count: int, workers: int = 0
) -> Generator[Transition, None, None]:
    """Play in `count` environments. Each has its share of the episodes, so short ones get no extra weight."""
    rng = np.random.default_rng(derive_seed(seed, "actions"))
    stacks = Stacks(policy.spaces.fields, count, policy.spec.env.stack)
    episodes = dict(enumerate(range(count)))  # by environment, for those that still play
    steps, choose = 0, policy.captured_greedy()
    with EnvPool(make_env, [derive_seed(seed, "env", index) for index in range(count)], workers, joins=True) as pool:
        for index, observation in enumerate(pool.start()):
            stacks.push(index, observation, first=True)
        while episodes and not (options.steps and steps >= options.steps):
            batch = {name: frames[list(episodes)] for name, frames in stacks.batch().items()}
            greedy = functools.partial(choose, batch)
            chosen = epsilon_greedy(greedy, policy.spaces.action, len(episodes), options.epsilon, rng)
            actions = dict(zip(episodes, chosen, strict=True))
            steps += len(actions)
            for index, result in pool.step(actions).items():
                yield Transition(episodes[index], stacks.newest(index), actions[index], result)
                stacks.push(index, result.observation, first=result.last_observation is not None)
                if result.last_observation is not None:
                    episodes[index] += count
                    if not options.steps and episodes[index] >= options.episodes:
                        del episodes[index]


def evaluate(
    policy: Policy, options: EvalSpec, seed: int, watch: Callable[[Transition], None] = lambda _: None
) -> Evaluation:
    """Returns are the simulator's own, unclipped, and a lost life ends nothing. `watch` sees every step."""
    env = policy.spec.env
    make_env = functools.partial(policy.env_factory, max_episode_steps=options.max_episode_steps)
    # A budget of steps spread over many environments would end before their episodes do.
    count = 1 if options.steps else min(options.episodes, env.count)
    totals: dict[int, tuple[float, int]] = {}
    truncated: dict[int, bool] = {}
    for transition in play(policy, make_env, options, seed, count=count, workers=env.workers):
        watch(transition)
        result = transition.result
        total, length = totals.get(transition.episode, (0.0, 0))
        totals[transition.episode] = (total + result.reward, length + 1)
        if result.last_observation is not None:
            truncated[transition.episode] = result.outcome != Outcome.TERMINATED
    scored = sorted(truncated or totals)  # an unfinished episode counts only if it is the only one
    return Evaluation(
        [totals[episode][0] for episode in scored],
        [totals[episode][1] for episode in scored],
        [truncated.get(episode, True) for episode in scored],
    )
