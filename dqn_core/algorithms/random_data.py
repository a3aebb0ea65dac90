"""Made-up observations and transitions, on which an algorithm is tried before a run begins."""

import copy
import functools
import math
import os
import pdb
import sys
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

from dqn_core.algorithms.build import experience_class, learns_from_rollouts
from dqn_core.algorithms.protocol import Setup, Transitions
from dqn_core.algorithms.sequences import with_history
from dqn_core.envs.actions import newest_masks, random_actions
from dqn_core.envs.masks import flags_of
from dqn_core.envs.spaces import MASK, Observation
from dqn_core.errors import InputError, RunError
from dqn_core.networks.base import PolicyNetwork
from dqn_core.replay import Batch
from dqn_core.replay.sequences import Histories
from dqn_core.spec.model import Spec

_AT_A_BREAKPOINT = "This is a trial of '{}' on random transitions, not your run. Training has not begun."


@contextmanager
def in_trial(name: str) -> Iterator[None]:
    """Leave torch's generator as it was, and make errors and breakpoints say that they are in a trial."""
    hook = sys.breakpointhook
    if hook is sys.__breakpointhook__ and not os.environ.get("PYTHONBREAKPOINT"):
        # A partial adds no frame, so the debugger still stops in the user's code.
        sys.breakpointhook = functools.partial(pdb.set_trace, header=_AT_A_BREAKPOINT.format(name))
    try:
        with torch.random.fork_rng(devices=[]):
            yield
    except RunError as error:
        raise InputError(f"{error} This happened in a trial on random transitions.") from error
    finally:
        sys.breakpointhook = hook


def with_trial_batches(spec: Spec, most: float = math.inf) -> Spec:
    """The spec with batches of about `most` rows at most. Those of a `Rollout` hold every environment alike."""
    multiple = spec.env.count if learns_from_rollouts(spec) else 1
    size = multiple * math.ceil(min(spec.train.batch_size, most) / multiple)
    return spec.model_copy(update={"train": spec.train.model_copy(update={"batch_size": size})})


def random_observations(setup: Setup, count: int, rng: np.random.Generator) -> Observation:
    stack, stacks = setup.spec.env.stack, {}
    for name, part in setup.spaces.parts.items():
        space = copy.deepcopy(part.space)
        space.seed(int(rng.integers(2**31)))
        frames = np.array([space.sample() for _ in range(count * stack)], part.field.dtype)
        if frames.dtype.kind == "f":  # simulators write the largest float for "no bound", and never come near it
            frames = np.where(np.abs(frames) < 1e6, frames, rng.standard_normal(frames.shape)).astype(frames.dtype)
        stacks[name] = frames.reshape(count, stack, *part.field.shape)
    if setup.spaces.masked:
        legal = flags_of(random_actions(setup.spaces.action, count, rng), setup.spaces.action)
        np.put_along_axis(stacks[MASK][:, -1], legal, 1, 1)
    return stacks


def random_transitions(setup: Setup, network: PolicyNetwork, batches: int, rng: np.random.Generator) -> Transitions:
    spec, count = setup.spec, batches * setup.spec.train.batch_size
    batch = Batch(
        observations := random_observations(setup, count, rng),
        random_actions(setup.spaces.action, count, rng, newest_masks(setup.spaces, observations)),
        rng.standard_normal(count, np.float32),
        np.float32(spec.agent.gamma) * (rng.random(count) > 0.1).astype(np.float32),
        random_observations(setup, count, rng),
    )
    weights = rng.random(count, np.float32) if spec.replay.prioritized else None
    steps = rng.integers(spec.replay.capacity, size=count)
    transitions = Transitions.of(batch, steps, weights, network.preprocess, setup)
    if spec.network.recurrent:
        transitions = with_history(transitions, _random_history(setup, count, rng), network.preprocess, setup)
    return experience_class(spec).example(transitions)


def _random_history(setup: Setup, transitions: int, rng: np.random.Generator) -> Histories:
    spec, length = setup.spec, setup.spec.sequence_length
    shape = (transitions // length, spec.history_length)
    stacks = random_observations(setup, math.prod(shape), rng)
    actions = random_actions(setup.spaces.action, math.prod(shape), rng)
    positions = np.tile(spec.train.burn_in + np.arange(length), (shape[0], 1))
    return Histories(
        {name: values.reshape(*shape, *values.shape[1:]) for name, values in stacks.items()},
        actions.reshape(*shape, *actions.shape[1:]),
        np.zeros(shape, bool),
        positions,
        positions + spec.agent.n_step,
    )
