"""From a built-in baseline's options to its `Controller`."""

from dqn_core.control.plants.env import PlantEnv
from dqn_core.control.trials.controllers import as_known
from dqn_core.control.trials.lqr import lqr_controller
from dqn_core.control.trials.pid import pid_controller, pid_on_signals, single_loop
from dqn_core.envs.spaces import Env
from dqn_core.errors import InputError
from dqn_core.policy.controller import Controller
from dqn_core.spec.controller import wire_loops
from dqn_core.spec.env import EnvSpec
from dqn_core.spec.loop import Loop
from dqn_core.spec.plant import Plant
from dqn_core.spec.simulation import Lqr, Pid


def built_in_controller(options: Pid | Lqr, nominal: EnvSpec, env: Env, key: str) -> Controller:
    """The baseline's controller for `env`, which is a variant of the run's own simulator, `nominal`."""
    if isinstance(options, Lqr):
        return lqr_controller(options, nominal, env, key)
    plant = env.unwrapped.plant if isinstance(env.unwrapped, PlantEnv) else None
    if not plant or env.action_space != env.unwrapped.action_space:
        return pid_on_signals(options, env.action_space, key)
    return pid_controller(as_known(plant, nominal), stated_loops(options, plant, key), options.limits)


def stated_loops(options: Pid, plant: Plant, key: str) -> tuple[Loop, ...]:
    """The loops that a baseline names, which may lack gains, or none if it leaves the pairing open."""
    if (options.has_gains or options.limits) and len(plant.inputs) > 1:
        raise InputError(
            f"{key}: gains and limits here are for one input, but the plant has {', '.join(plant.inputs)}. Give each "
            f"input its loop, as in {{loops: {{{next(iter(plant.inputs))}: {{error: NAME, kp: 2, ki: 0.5}}}}}}."
        )
    if options.has_gains and options.signal is None and len(plant.errors) == 1:
        (error,) = plant.errors.values()
        return (options.loop(next(iter(plant.inputs)), error.output, error.reference),)
    if options.has_gains:
        return (single_loop(options, next(iter(plant.inputs)), key),)
    try:
        return wire_loops(options.loops or {}, plant, f"{key}.loops")
    except ValueError as error:
        raise InputError(str(error)) from None
