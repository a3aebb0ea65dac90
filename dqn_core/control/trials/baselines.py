"""From a built-in baseline's options to its `Controller`."""

import logging
from contextlib import closing
from typing import TypeGuard

from dqn_core.control.plants.batch import PlantBatch
from dqn_core.control.plants.env import PlantEnv
from dqn_core.control.trials.controllers import as_known
from dqn_core.control.trials.lqr import lqr_controller
from dqn_core.control.trials.pairing import Target
from dqn_core.control.trials.pid import NEEDS_GAINS, pid_controller, pid_on_signals, single_loop
from dqn_core.control.trials.pid_tuning import PidTuner
from dqn_core.envs.spaces import Env
from dqn_core.errors import InputError
from dqn_core.policy.controller import Controller
from dqn_core.policy.network_law import bare_plant
from dqn_core.spec.controller import loops_as_written, wire_loops
from dqn_core.spec.env import EnvSpec
from dqn_core.spec.loop import Loop
from dqn_core.spec.plant import Plant
from dqn_core.spec.simulation import Baseline, Lqr, Pid

logger = logging.getLogger(__name__)


def built_in_controller(options: Pid | Lqr, nominal: EnvSpec, env: Env, key: str) -> Controller:
    """The baseline's controller for `env`, which is a variant of the run's own simulator, `nominal`."""
    if isinstance(options, Lqr):
        return lqr_controller(options, nominal, env, key)
    plant = env.unwrapped.plant if isinstance(env.unwrapped, PlantEnv) else None
    if not plant or env.action_space != env.unwrapped.action_space:
        return pid_on_signals(options, env.action_space, key)
    loops = stated_loops(with_tuned_gains(options, nominal, key), plant, key)
    return pid_controller(as_known(plant, nominal), loops, options.limits)


def tunes_itself(options: Baseline) -> TypeGuard[Pid]:
    if not isinstance(options, Pid) or options.has_gains:
        return False
    entries = (entry if isinstance(entry, list) else [entry] for entry in (options.loops or {}).values())
    loops = [loop for entry in entries for loop in entry if loop]
    return not loops or not all(loop.has_gains for loop in loops)


def with_tuned_gains(options: Pid, nominal: EnvSpec, key: str) -> Pid:
    """The baseline with gains for the loops that have none. It is tuned on the run's own plant, since no controller
    is told what a scenario changes."""
    if not tunes_itself(options):
        return options
    plant, loops, targets = tuning_problem(options, nominal, key)
    logger.info("Tuning %s for the plant's reward.", key)
    with closing(PlantBatch(plant.with_loops(()))) as batch:
        tuner = PidTuner(batch, options.limits)
        tuned = tuner.tune(loops) if loops else tuner.pair_and_tune(targets)
    return Pid.model_validate({"loops": loops_as_written(tuple(tuned), plant.errors), "limits": options.limits})


def tuning_problem(options: Pid, nominal: EnvSpec, key: str) -> tuple[Plant, list[Loop], list[Target]]:
    """The plant to tune on, and the loops to tune or else the signals to pair inputs with. Nothing is played."""
    if not (plant := bare_plant(nominal)):
        raise InputError(f"{key}: {NEEDS_GAINS}")
    loops = stated_loops(options, plant, key) or [Loop(*loop[:3]) for loop in plant.loops]
    targets: dict[str, float | str] = {error.output: error.reference for error in plant.errors.values()}
    reference = options.reference or 0.0
    if options.signal in plant.measured and (reference in plant.measured or not isinstance(reference, str)):
        targets.setdefault(options.signal, reference)
    targets = targets or {name: 0.0 for name in plant.sensors if plant.reward.weights.get(name)}
    if not (loops or targets):
        raise InputError(f"{key} has nothing to control. Give it a measured signal and a reference, or `loops`.")
    return plant, list(loops), list(targets.items())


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
