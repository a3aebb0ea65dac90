"""What chooses the actions of a simulation: a `Controller`, or a user's own class or function."""

import inspect
import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
from gymnasium.spaces import Box, Discrete

from dqn_core.control.plants.conditioning import conditioning_of
from dqn_core.control.plants.env import PlantEnv
from dqn_core.control.trials.signals import look_up, sample_time
from dqn_core.envs.spaces import Env, Space, as_array
from dqn_core.errors import DqnflowError, InputError, RunError
from dqn_core.own_code.references import resolve
from dqn_core.policy.controller import Controller
from dqn_core.policy.network_law import bare_plant, network_controller
from dqn_core.policy.policy import Policy
from dqn_core.spec.env import EnvSpec
from dqn_core.spec.plant import Plant
from dqn_core.spec.simulation import OwnController


class ControllerError(RunError):
    """A user's baseline raised, or returned something that is not an action."""


class Reading(NamedTuple):
    """What a controller knows at one step. A user's own asks for these fields by the names of its parameters."""

    observation: Any
    measured: Mapping[str, Any]
    """The simulator's `info["measured"]`, or else its signals."""
    time: float
    mask: Any
    info: Mapping[str, Any]


ChooseAction = Callable[[Reading], Any]
StartController = Callable[[], ChooseAction]
"""Makes a controller after each reset, so that no episode sees what a controller kept from another."""


def as_known(plant: Plant, nominal: EnvSpec) -> Plant:
    """A scenario's plant as its controllers know it: with the rate limits of the run's own, which they ship with."""
    if not nominal.plant:
        return plant
    own = nominal.plant.with_parameters(nominal.kwargs)
    changes = {
        name: limits.largest_change for name, limits in zip(own.inputs, conditioning_of(own).inputs, strict=True)
    }
    rates = {name: change / own.sample_time for name, change in changes.items() if math.isfinite(change)}
    inputs = {name: actuator.model_copy(update={"rate": rates.get(name)}) for name, actuator in plant.inputs.items()}
    return plant.model_copy(update={"inputs": inputs})


def policy_controller(policy: Policy, nominal: EnvSpec) -> Controller:
    """The controller of a policy whose spec has a scenario's simulator."""
    plant = bare_plant(policy.spec.env)
    return network_controller(policy, plant and as_known(plant, nominal))


def observing(controller: Controller, masked: bool) -> StartController:
    """Play a `Controller` that takes observations."""

    def start() -> ChooseAction:
        controller.reset()
        return lambda reading: controller.step(reading.observation, reading.mask if masked else None)

    return start


def stepping(controller: Controller, env: Env, key: str) -> StartController:
    """Play a `Controller` on the signals that `env` reports as measured, at the times that it reports."""
    space, names, plant = env.action_space, controller.measured_names, env.unwrapped
    is_plant = isinstance(plant, PlantEnv) and plant.action_space == space
    conditioning = controller.conditioning
    assert conditioning

    def start() -> ChooseAction:
        controller.reset(inputs=plant.asked_inputs() if is_plant and isinstance(plant, PlantEnv) else None)
        calls, then = itertools.count(), math.nan

        def choose(reading: Reading) -> np.ndarray:
            nonlocal then
            if not (next(calls) or names[0] in reading.measured):  # a simulator may report no signals at its reset
                return np.full(space.shape or (), conditioning.inputs[0].initial, space.dtype)
            if not is_plant and reading.time > then:
                controller.conditioning = conditioning._replace(sample_time=reading.time - then)
            then, measured = reading.time, [look_up(reading.measured, name, key) for name in names]
            return np.asarray(controller.step(measured), space.dtype).reshape(space.shape or ())

        return choose

    return start


def own_controller(baseline: OwnController, env: Env, key: str) -> StartController:
    """A user's baseline: a class is made anew with the options for each episode, and a function gets them each call."""
    target, fixed = resolve(baseline.kind, key), {"env": env, "sample_time": sample_time(env)}

    @_blaming_baseline(key)
    def start() -> ChooseAction:
        function, options = target, baseline.options
        if isinstance(target, type):
            wanted = inspect.signature(target).parameters
            instance = target(**{name: value for name, value in fixed.items() if name in wanted} | options)
            if hasattr(instance, "reset"):
                instance.reset()
            function, options = getattr(instance, "act", instance), {}
            if not callable(function):
                raise InputError(f"{key}: '{baseline.kind}' needs a method act(observation), or __call__.")
        call = _by_parameter_names(function, fixed, options)
        return _blaming_baseline(key)(lambda reading: _as_action(call(reading), env.action_space))

    return start


@contextmanager
def _blaming_baseline(key: str) -> Iterator[None]:
    try:
        yield
    except DqnflowError:
        raise
    except Exception as error:
        raise ControllerError(f"{key} failed with {type(error).__name__}: {error}") from error


def _by_parameter_names(function: Callable[..., Any], fixed: dict[str, Any], options: dict[str, Any]) -> ChooseAction:
    """Call `function` with what its parameters name. A first one of another name, such as `obs`, is the observation."""
    names = list(inspect.signature(function).parameters)
    is_positional = bool(names) and names[0] not in (*Reading._fields, *fixed, *options)
    wanted = [name for name in names if name in Reading._fields]
    constants = {name: value for name, value in fixed.items() if name in names} | options

    def call(reading: Reading) -> Any:
        arguments = {name: getattr(reading, name) for name in wanted} | constants
        return function(reading.observation, **arguments) if is_positional else function(**arguments)

    return call


def _as_action(returned: Any, space: Space) -> Any:
    """What a baseline returned, as an action. A continuous one is clipped, and a number will do for one element."""
    values = as_array(returned)
    if values.dtype.kind in "biuf" and values.size == np.prod(space.shape or ()) and not np.isnan(values).any():
        values = values.reshape(space.shape or ())
        if isinstance(space, Box):
            return values.clip(space.low, space.high).astype(space.dtype)
        if (values == (action := values.astype(space.dtype))).all() and space.contains(action):
            return int(action) if isinstance(space, Discrete) else action
    raise ValueError(f"it returned {returned!r:.60}, which is not an action of {space}")
