"""Refusing simulators on which a new run would end well with a wrong result. A stored run is not held to these."""

from contextlib import suppress

import numpy as np
from gymnasium.spaces import Box

from dqn_core.envs.actions import refuse_huge_bounds
from dqn_core.envs.factory import EnvFactory
from dqn_core.envs.pool import EnvPool
from dqn_core.envs.spaces import Spaces
from dqn_core.errors import InputError, SimulatorError
from dqn_core.networks.preprocess import UNBOUNDED
from dqn_core.spec.env import HUGE_BOUND, EnvSpec
from dqn_core.spec.model import Spec
from dqn_core.spec.stage_specs import phase_specs, stage_spec


def check_simulators(spec: Spec, spaces: Spaces) -> None:
    """Try the simulators that phases and stages set. The plan's own trial covers that of `env`."""
    refuse_huge_bounds(spaces.action)
    if spec.network.normalize is True:
        _refuse_huge_observation_bounds(spaces)
    checked = [spec.env]
    for name, env in _simulators_of_stages(spec):
        if env.name and env not in checked and (env.wrappers or not env.plant):
            checked.append(env)
            factory = EnvFactory(env.model_copy(update={"on_error": "fail"}))
            try:
                with suppress(SimulatorError), EnvPool(factory, [0], make_env=factory) as pool:  # the run reports it
                    pool.notices()
            except InputError as error:
                raise InputError(f"pipeline.{name}: {error}") from None


def _refuse_huge_observation_bounds(spaces: Spaces) -> None:
    for name, part in spaces.observation_parts.items():
        if isinstance(part.space, Box):
            bound = np.maximum(*np.abs(np.array([part.space.low, part.space.high], np.float64)))
            if (is_huge := (bound >= HUGE_BOUND) & (bound < UNBOUNDED)).any():
                raise InputError(
                    f"network.normalize: true would divide the {name} by a bound of {bound[is_huge].max():g}, which "
                    "leaves the network almost nothing to see. Set it to running, or state the real bounds."
                )


def _simulators_of_stages(spec: Spec) -> list[tuple[str, EnvSpec]]:
    last_phase = spec.graph.phases[-1]
    return [(name, phase.env) for name, phase in phase_specs(spec).items()] + [
        (name, stage_spec(spec, last_phase, name, combination).env)
        for name, stage in spec.pipeline.items()
        if not stage.is_phase and (stage.settings or stage.for_each)
        for combination in stage.combinations
    ]
