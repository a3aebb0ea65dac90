"""Scoring a policy on whole episodes, in environments and with random streams of its own."""

import functools
import logging
from collections import defaultdict
from collections.abc import Callable, Generator
from contextlib import suppress
from dataclasses import dataclass, field
from statistics import fmean, pstdev
from typing import NamedTuple

import numpy as np

from dqn_core.algorithms.exploration import epsilon_greedy
from dqn_core.envs.actions import newest_masks
from dqn_core.envs.actor import Actor
from dqn_core.envs.goal_trial import try_goals
from dqn_core.envs.goals import goal_parts
from dqn_core.envs.pool import EnvPool
from dqn_core.envs.simulator import Reset, Step
from dqn_core.envs.spaces import Env, Observation
from dqn_core.errors import InputError, SimulatorError
from dqn_core.policy.policy import Policy
from dqn_core.replay import Outcome
from dqn_core.runs.documents import Json
from dqn_core.seeds import derive_seed
from dqn_core.spec.env import EnvSpec
from dqn_core.spec.evaluation import EvalSpec

logger = logging.getLogger(__name__)

LONG_EPISODE_STEPS = 10_000
"""An episode of this length gets a warning, if the simulator has no time limit."""
_MAX_ATTEMPTS = 20  # at one episode, with `env.on_error: restart`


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
    logged: dict[str, float] = field(default_factory=dict)
    """The mean of each key of `env.log_info`, and the `success_rate` if the simulator tells it."""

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
            **self.logged,
        }

    def to_json(self) -> Json:
        return {**self.metrics(), "returns": self.returns, "lengths": self.lengths, "truncated": self.truncated}


def play(
    policy: Policy, make_env: Callable[[], Env], options: EvalSpec, seed: int, *, count: int, workers: int | None = 0
) -> Generator[Transition, None, None]:
    """Play in `count` environments. Each has its share of the episodes, so short ones get no extra weight.

    An episode that a restart of its simulator cuts short never ends, and another takes its place.
    """
    rng = np.random.default_rng(derive_seed(seed, "actions"))
    spaces, seeds = policy.spaces, [derive_seed(seed, "env", index) for index in range(count)]
    actor = Actor(spaces, count, policy.spec.env.stack, policy.network.memory_size)
    episodes = dict(enumerate(range(count)))  # by environment, for those that still play
    left, attempts = [len(range(index, options.episodes, count)) for index in range(count)], [1] * count
    steps, choose = 0, policy.captured_greedy()
    with EnvPool(policy.env_factory, seeds, workers, joins=True, make_env=make_env) as pool:
        first = pool.start()
        if count > 1 and (own := _start_if_seeds_are_ignored(pool, first)):
            logger.warning(
                "Every copy of '%s' plays the same episodes, whatever seed its reset is given. So one copy plays them "
                "all, and they are the same in each evaluation. Seed it in reset to get fresh ones.",
                policy.spec.env.name,
            )
            first, count, episodes, left = [own], 1, {0: 0}, [options.episodes]
        for index, observation in enumerate(first):
            actor.observe(index, observation, first=True)
        while episodes and not (options.steps and steps >= options.steps):
            batch = actor.stacks(list(episodes))
            greedy, masks = functools.partial(choose, batch), newest_masks(spaces, batch)
            chosen = epsilon_greedy(greedy, spaces.action, len(episodes), options.epsilon, rng, masks)
            if policy.network.memory_size:
                actor.remember(chosen, policy.recurrent_states(batch), list(episodes))
            actions = dict(zip(episodes, chosen, strict=True))
            for index, result in pool.step(actions).items():
                if isinstance(result, Reset):
                    attempts[index] += index in episodes
                    if attempts[index] > _MAX_ATTEMPTS:
                        name = policy.spec.env.name
                        raise SimulatorError(f"'{name}' has failed in each of {_MAX_ATTEMPTS} attempts at an episode.")
                else:
                    steps += 1
                    yield Transition(episodes[index], actor.newest(index), actions[index], result)
                    if result.last_observation is not None:
                        left[index], attempts[index] = left[index] - 1, 1
                begins = isinstance(result, Reset) or result.last_observation is not None
                actor.observe(index, result.observation, first=begins)
                if begins and index in episodes:
                    episodes[index] += count
                    if not options.steps and not left[index]:
                        del episodes[index]


def _start_if_seeds_are_ignored(pool: EnvPool, first: list[Observation]) -> Observation | None:
    """A new first observation, if the simulator ignores its seeds. The copies of such a simulator all start alike, but
    unlike those of one with a fixed start, they start elsewhere when they are reset again."""
    is_alike = all(np.array_equal(each[name], first[0][name]) for each in first[1:] for name in each)
    return pool.restore(pool.state())[0] if is_alike else None


def step_limit(env: EnvSpec, options: EvalSpec) -> int:
    """The step at which an episode is truncated. By default, it is never before the end that the spec gives it."""
    if options.max_episode_steps != EvalSpec().max_episode_steps:
        return options.max_episode_steps
    return max(options.max_episode_steps, env.max_episode_steps or (env.plant.steps if env.plant else 0))


def evaluate(
    policy: Policy, options: EvalSpec, seed: int, watch: Callable[[Transition], None] = lambda _: None
) -> Evaluation:
    """Score a policy on the simulator's own, unclipped returns. A lost life ends nothing. `watch` sees every step."""
    env = policy.spec.env
    make_env = functools.partial(policy.env_factory, max_episode_steps=step_limit(env, options))
    # A budget of steps spread over many environments would end before their episodes do.
    count = 1 if options.steps else min(options.episodes, env.count)
    count = 1 if count > 1 and policy.env_factory.fixed_size() else count
    totals: dict[int, tuple[float, int]] = {}
    truncated: dict[int, bool] = {}
    successes: list[bool | None] = []
    last_goals: list[list[np.ndarray]] = []
    goal_names = goal_parts(policy.spaces) if policy.spec.replay.hindsight else ()
    logged: dict[str, list[float]] = defaultdict(list)
    for transition in play(policy, make_env, options, seed, count=count, workers=env.workers):
        watch(transition)
        result = transition.result
        total, length = totals.get(transition.episode, (0.0, 0))
        totals[transition.episode] = (total + result.reward, length + 1)
        if length == LONG_EPISODE_STEPS and not transition.episode and not policy.env_factory.has_time_limit:
            logger.warning(
                "An episode of '%s' has lasted %s steps, and may never end. Set env.max_episode_steps, or each of "
                "an evaluation's episodes takes eval.max_episode_steps, %s.",
                *(env.name, f"{length:,}", f"{options.max_episode_steps:,}"),
            )
        if result.last_observation is not None:
            truncated[transition.episode] = result.outcome != Outcome.TERMINATED
            successes.append(result.success)
            last_goals.append([result.last_observation[name] for name in goal_names])
            for key, value in result.logged.items():
                logged[key].append(value)
    if (rate := _success_rate(policy, successes, last_goals)) is not None:
        logged.setdefault("success_rate", [rate])
    scored = sorted(truncated or totals)  # an unfinished episode counts only if it is the only one
    return Evaluation(
        [totals[episode][0] for episode in scored],
        [totals[episode][1] for episode in scored],
        [truncated.get(episode, True) for episode in scored],
        {key: fmean(values) for key, values in logged.items()},
    )


def _success_rate(policy: Policy, successes: list[bool | None], last_goals: list[list[np.ndarray]]) -> float | None:
    """The share of episodes that ended in success: by the simulator's word, or else by their last goals."""
    if any(success is not None for success in successes):
        return fmean(map(bool, successes))
    if any(last_goals):
        with suppress(InputError):  # a simulator that is only evaluated on need not suit hindsight replay
            return try_goals(policy.env_factory).success_rate(*map(np.array, zip(*last_goals, strict=True)))
    return None
