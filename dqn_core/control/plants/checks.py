"""The checks of a plant that is about to be trained on or played for the first time. Stored runs skip them."""

from contextlib import closing

import numpy as np

from dqn_core.control.plants.env import PlantBuilder
from dqn_core.control.plants.parameters import Parameters
from dqn_core.control.plants.unused import names_read_by_functions, refuse_unused_parameters
from dqn_core.errors import InputError
from dqn_core.spec.env import HUGE_BOUND, EnvSpec
from dqn_core.spec.plant import Plant


def check_new_plant(env: EnvSpec, before: EnvSpec | None = None) -> None:
    """Refuse a plant that would not be what its spec says. `before` is the spec of which `env` is a variant."""
    if not env.plant or (before and (env.plant, env.kwargs) == (before.plant, before.kwargs)):
        return
    plant, signals = env.plant.with_parameters(env.kwargs), {}
    _check_input_ranges(plant)
    try:
        with closing(PlantBuilder(env.plant, env.kwargs)(False)) as simulator:
            signals = simulator.reset(seed=0)[1]["signals"]  # an FMU's start values are read back here
    except InputError:
        raise
    except Exception:
        pass  # the first episode meets it too, and says where
    if before and before.plant:
        earlier = before.plant.with_parameters(before.kwargs).parameters
        names = {name for name, value in plant.parameters.items() if value != earlier.get(name)}
    else:  # an ode has nothing but its functions, so a constant that they leave aside misleads nobody
        p = Parameters(plant.parameters)
        names = {name for name in plant.parameters if not plant.ode or p.is_drawn(name) or name in env.kwargs}
    if names := names - env.plant.named_parameters:
        refuse_unused_parameters(plant, names - names_read_by_functions(plant, signals))


def _check_input_ranges(plant: Plant) -> None:
    for name, actuator in plant.inputs.items():
        low, high = actuator.min, actuator.max
        if max(-low, high) >= HUGE_BOUND:
            raise InputError(
                f"env.plant.inputs.{name}: actions are spread over all of {low:g} to {high:g}, so min and max must be "
                f"the actuator's real limits, under {HUGE_BOUND:g} in size. State larger ones in a larger unit."
            )
        if np.float32(low) == np.float32(high):
            raise InputError(f"env.plant.inputs.{name}: min and max are one number in float32, the type of actions.")
