"""Trying a simulator with random actions, before a long run depends on it."""

import time
from dataclasses import dataclass, field

import numpy as np
from gymnasium.spaces import Box

from dqn_core.control.plants.checks import check_new_plant
from dqn_core.diagnostics.watches import memory_growth, training_memory_mb
from dqn_core.envs.actions import random_action
from dqn_core.envs.factory import EnvFactory
from dqn_core.envs.history import ACTION_HISTORY_BYTES
from dqn_core.envs.pool import EnvPool
from dqn_core.envs.simulator import Step
from dqn_core.envs.spaces import Observation, Part, Spaces, as_array
from dqn_core.replay import Outcome
from dqn_core.spec.env import EnvSpec

_MAX_TWIN_STEPS = 1000
_MAX_MEMORY_SAMPLES = 200
_LEAK_MB = 2.0


@dataclass
class EnvCheck:
    spaces: Spaces
    steps: int = 0
    steps_per_s: float = 0.0
    episodes: int = 0
    terminated: int = 0
    """How many of the episodes ended by themselves, not at a time limit."""
    reward_range: tuple[float, float] = (np.inf, -np.inf)
    out_of_bounds: list[str] = field(default_factory=list)
    """The parts of the observation that left their Box."""
    first_out_of_bounds: list[str] = field(default_factory=list)
    """For each part in `out_of_bounds`, the first element that left the Box, and its value."""
    notices: list[str] = field(default_factory=list)
    memory_growth_mb: float = 0.0
    leaks: bool = False
    deterministic: bool = True
    render_problem: str | None = None

    @property
    def warnings(self) -> list[str]:
        found = list(self.notices)
        if not self.deterministic:
            found.append(
                "The simulator is not deterministic: two copies with the same seed and actions went different "
                "ways. It can be trained on, but a resumed run may cut its episodes and differ from an unbroken "
                "one. If it takes its seed at construction, every copy and every evaluation plays the same episodes. "
                "Draw random numbers from the generator that reset seeds, and share no state between copies."
            )
        if self.leaks:
            found.append(
                f"The simulator leaks memory: it grew steadily, by {self.memory_growth_mb:,.1f} MB in {self.steps:,} "
                "steps. Look for a list, a log or a figure that grows at each step or reset."
            )
        if self.out_of_bounds:
            found.append(
                f"The values of {', '.join(self.out_of_bounds)} left the declared bounds "
                f"({'; '.join(self.first_out_of_bounds)}). They are used as they are, but `network.normalize: true` "
                "scales by those bounds."
            )
        if not self.episodes:
            found.append(f"No episode ended in {self.steps:,} steps. If none ever does, set env.max_episode_steps.")
        return found


def check_env(spec: EnvSpec, steps: int, seconds: float = np.inf) -> EnvCheck:
    """Play for `steps` steps, or fewer if `seconds` run out. A simulator that fails raises as in training."""
    check_new_plant(spec)
    factory = EnvFactory(spec.model_copy(update={"on_error": "fail"}))
    with EnvPool(factory, [0], make_env=factory) as used:
        found = EnvCheck(used.spaces, notices=used.notices())
        _play(used, found, steps, seconds)
        found.deterministic = _is_deterministic(used, factory, min(max(found.steps // 4, 1), _MAX_TWIN_STEPS))
    found.render_problem = _render_problem(factory)
    return found


def _play(pool: EnvPool, found: EnvCheck, steps: int, seconds: float) -> None:
    rng, spaces = np.random.default_rng(0), found.spaces
    memory: list[float] = []
    spacing, busy, deadline = 1, 0.0, time.monotonic() + seconds
    (observation,) = pool.start()
    _check_bounds(observation, found)
    while found.steps < steps and (not found.steps or time.monotonic() < deadline):
        action = random_action(spaces, observation, rng)
        mark = time.perf_counter()
        result = pool.step({0: action})[0]
        busy += time.perf_counter() - mark
        assert isinstance(result, Step)
        observation = result.observation
        found.steps += 1
        found.reward_range = (min(found.reward_range[0], result.reward), max(found.reward_range[1], result.reward))
        _check_bounds(result.observation, found)
        if result.last_observation is not None:
            _check_bounds(result.last_observation, found)
            found.episodes += 1
            found.terminated += result.outcome == Outcome.TERMINATED
        if found.steps % spacing == 0:
            memory.append(training_memory_mb())
            if len(memory) == _MAX_MEMORY_SAMPLES:
                memory, spacing = memory[1::2], spacing * 2
    found.steps_per_s = found.steps / max(busy, 1e-9)
    journal_mb = min(found.steps * (spaces.action_field.nbytes + 2), ACTION_HISTORY_BYTES) / 2**20
    found.memory_growth_mb, steady = memory_growth(memory, 1 / 8)
    found.leaks = steady and found.memory_growth_mb > _LEAK_MB + journal_mb


def _check_bounds(observation: Observation, found: EnvCheck) -> None:
    for name, part in found.spaces.parts.items():
        space, values = part.space, observation[name]
        if isinstance(space, Box) and name not in found.out_of_bounds:
            outside = (values < space.low) | (values > space.high)
            if outside.any():
                low, high = (bound.flat[np.argmax(outside)] for bound in (space.low, space.high))
                found.out_of_bounds.append(name)
                found.first_out_of_bounds.append(f"{Part.first_of(values, outside)}, outside {low:g} to {high:g}")


def _is_deterministic(used: EnvPool, factory: EnvFactory, steps: int) -> bool:
    """Whether a new simulator repeats what a used one does, as a resume needs.

    The two take turns, as in training, so state that they share shows too.
    """
    rng, start = np.random.default_rng(1), used.state() | {"lengths": np.array([-1])}
    with EnvPool(factory, [0], make_env=factory) as fresh:
        observations = [pool.restore(start)[0] for pool in (used, fresh)]  # both begin from the same, new seed
        for _ in range(steps):
            if used.state()["digests"] != fresh.state()["digests"]:
                break
            assert observations[0]
            action = random_action(used.spaces, observations[0], rng)
            observations = [pool.step({0: action})[0].observation for pool in (used, fresh)]
        return bool(used.state()["digests"] == fresh.state()["digests"])


def _render_problem(factory: EnvFactory) -> str | None:
    if not factory.can_render():
        return "'rgb_array' is not among its render modes"
    try:
        with factory.opened(render=True) as env:
            env.reset(seed=0)
            frame = as_array(env.render())
    except Exception as error:
        return f"its render failed with {type(error).__name__}: {error}"
    return None if frame.ndim in (2, 3) else "its render method returns no image"
