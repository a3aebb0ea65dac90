"""Building and trying the simulators that a spec names: the run's own, and those that its stages set."""

import time
from collections.abc import Iterator
from contextlib import suppress
from functools import partial

import numpy as np
from gymnasium.spaces import Box

from dqn_core.algorithms.build import experience_class, make_setup
from dqn_core.algorithms.hindsight import HindsightReplay
from dqn_core.control.plants.checks import check_new_plant
from dqn_core.envs.actions import random_action, refuse_huge_bounds
from dqn_core.envs.factory import EnvFactory
from dqn_core.envs.goal_trial import try_goals
from dqn_core.envs.pool import EnvPool
from dqn_core.envs.spaces import Observation, Spaces
from dqn_core.errors import InputError, SimulatorError
from dqn_core.networks.preprocess import UNBOUNDED
from dqn_core.spec.env import HUGE_BOUND
from dqn_core.spec.model import Spec
from dqn_core.spec.stage_specs import about_stage, distinct_specs, phase_specs

_TRIAL_STEPS = 256
_TRIAL_SECONDS = 1.0


def check_simulators(spec: Spec, spaces: Spaces, before: Spec | None = None) -> None:
    """Every `set` and every combination of `for_each` must make a valid spec, whose simulator has the run's spaces.

    `before` is the spec that a resumed run has had so far. Its plants are not refused now, and only a new run is
    refused for a simulator on which it would end well with a wrong result.
    """
    check_new_plant(spec.env, before.env if before else None)
    checked = [spec.env]  # `random_play` tries this one
    known = [found.env for _, found in distinct_specs(before)] if before else []
    for name, found in distinct_specs(spec):
        with about_stage(name):
            if spec.pipeline[name].is_phase:
                make_setup(found, spaces)
            if (env := found.env) in checked:
                continue
            checked.append(env)
            if env not in known:
                check_new_plant(env, spec.env)
            if not spaces.suit(theirs := EnvFactory(env).spaces()):
                raise InputError(
                    f"its simulator has the spaces {theirs.observation} and {theirs.action}, but all stages share "
                    f"the run's: {spaces.observation} and {spaces.action}."
                )
            if not before and (env.wrappers or not env.plant):
                factory = EnvFactory(env.model_copy(update={"on_error": "fail"}))
                with suppress(SimulatorError), EnvPool(factory, [0], make_env=factory) as pool:  # the run reports it
                    pool.notices()
    if not before:
        refuse_huge_bounds(spaces.action)
        if spec.network.normalize is True:
            _refuse_huge_observation_bounds(spaces)


def check_hindsight(spec: Spec) -> list[str]:
    """Refuse `replay.hindsight` where the algorithm or a phase's simulator cannot have it, and return any warnings."""
    if not spec.replay.hindsight:
        return []
    if spec.network.recurrent:
        raise InputError("replay.hindsight relabels single transitions, but network.recurrent learns from sequences.")
    if experience_class(spec) is not HindsightReplay:
        raise InputError(
            f"replay.hindsight relabels transitions that are drawn from replay, but '{spec.agent.kind}' learns from "
            "other experience. Set it to null, or use dqn, ddpg, td3 or sac."
        )
    if not spec.env.name:
        raise InputError("replay.hindsight needs a simulator, whose compute_reward scores the new goals. Set env.id.")
    simulators = {repr(phase.env): phase.env for phase in phase_specs(spec).values()}
    return [
        f"The compute_reward of '{env.name}' takes one pair of goals at a time. Hindsight replay is several times "
        "faster if it also takes arrays of them, with the batch as the first axis."
        for env in simulators.values()
        if not try_goals(EnvFactory(env)).compute_reward.is_vectorized
    ]


def _refuse_huge_observation_bounds(spaces: Spaces) -> None:
    for name, part in spaces.observation_parts.items():
        if isinstance(part.space, Box):
            bound = np.maximum(*np.abs(np.array([part.space.low, part.space.high], np.float64)))
            if (is_huge := (bound >= HUGE_BOUND) & (bound < UNBOUNDED)).any():
                raise InputError(
                    f"network.normalize: true would divide the {name} by a bound of {bound[is_huge].max():g}, which "
                    "leaves the network almost nothing to see. Set it to running, or state the real bounds."
                )


def random_play(spec: Spec, spaces: Spaces, warnings: list[str]) -> Iterator[Observation]:
    """Yield the observations of a moment of random play, and append to `warnings` what that shows."""
    if not spec.env.name:
        return
    rng, factory = np.random.default_rng(0), EnvFactory(spec.env.model_copy(update={"on_error": "fail"}))
    try:
        with EnvPool(factory, [0], make_env=partial(factory, max_episode_steps=spec.eval.max_episode_steps)) as pool:
            warnings += pool.notices()
            (observation,) = pool.start()
            deadline = time.monotonic() + _TRIAL_SECONDS  # only now, since starting can take longer than that
            for _ in range(_TRIAL_STEPS):
                observation = pool.step({0: random_action(spaces, observation, rng)})[0].observation
                yield observation
                if time.monotonic() > deadline:
                    return
    except SimulatorError as error:
        warnings.append(f"{error} This happened in a trial with random actions.")
