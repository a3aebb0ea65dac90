"""Finding copies of a simulator that drive one engine, as those around a C library may."""

from contextlib import suppress

import numpy as np

from dqn_core.envs.actions import random_action
from dqn_core.envs.factory import EnvFactory
from dqn_core.envs.pool import EnvPool
from dqn_core.errors import InputError, SimulatorError
from dqn_core.spec.env import EnvSpec

_STEPS = 4


def refuse_shared_state(spec: EnvSpec) -> None:
    """Refuse a spec that puts several copies into one process, if stepping one moves another."""
    if spec.count > max(1, spec.workers) and shares_state(spec):
        raise InputError(
            f"Copies of '{spec.name}' in one process share their state: stepping one moved another. Set env.count "
            f"to 1, or give each a process with env.workers: {spec.count}."
        )


def shares_state(spec: EnvSpec) -> bool:
    """Whether stepping one copy in this process moves another."""
    factory = EnvFactory(spec.model_copy(update={"on_error": "fail"}))
    if not factory.may_share_state:
        return False
    with suppress(SimulatorError), EnvPool(factory, [0, 1], make_env=factory) as pool:  # the run reports its errors
        first = pool.start()
        start = pool.state()

        def trace(moving: list[int]) -> object:
            """Step these copies from the start, and return the digest of what the first one has given."""
            observations, rngs = dict(enumerate(first)), [np.random.default_rng(index) for index in range(2)]
            if any(pool.restore(start)):
                return None
            for _ in range(_STEPS):
                actions = {index: random_action(pool.spaces, observations[index], rngs[index]) for index in moving}
                observations |= {index: result.observation for index, result in pool.step(actions).items()}
            return pool.state()["digests"][0]

        return bool((alone := trace([0])) and trace([0, 1]) != alone == trace([0]))
    return False
