"""From the `env` section of a spec to Gymnasium environments."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, cast

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec as Registration
from gymnasium.vector import VectorEnv, VectorWrapper

from dqn_core.control.plants.env import PlantBuilder
from dqn_core.envs import atari
from dqn_core.envs.functions import function_env_builder
from dqn_core.envs.leave_out import LeaveOut
from dqn_core.envs.masks import ActionMask
from dqn_core.envs.pixels import PixelObservation
from dqn_core.envs.registry import (
    call_maker,
    constructor_arguments,
    creator_of,
    find_registration,
    make_registered,
    refuse_vec_env,
)
from dqn_core.envs.silence import SilenceWatch
from dqn_core.envs.simulator import close_simulator, describe
from dqn_core.envs.spaces import Env, Spaces
from dqn_core.envs.vector import FirstOfVector, Vector
from dqn_core.errors import DqnflowError, InputError, Stopped
from dqn_core.extras import install_hint
from dqn_core.own_code.pins import PINS
from dqn_core.own_code.references import import_module, resolve
from dqn_core.spec.env import EnvSpec
from dqn_core.spec.reading.merging import with_tuples


class EnvFactory:
    """Builds environments. All names are resolved up front, so the factory can be sent to a worker
    process and still finds an env that was registered in a script or a notebook."""

    def __init__(self, spec: EnvSpec) -> None:
        PINS.require_unchanged()
        self.spec = spec
        self.frame_skip: int | None = None
        """The frames of one step, if the simulator is an Atari game."""
        self._limit = spec.max_episode_steps
        self._wrappers = [(_wrapper_class(wrapper.name), wrapper.kwargs) for wrapper in spec.wrappers]
        self._register = resolve(spec.registration, "env.register") if spec.registration else None
        self._make_vector: Callable[[bool, int], Vector] | None = None
        self._may_be_vector = False
        self.may_share_state = not spec.plant or bool(spec.plant.fmu)
        """Whether copies may drive one engine. False where they are known to be independent, or are one vector."""
        self._build: Callable[[bool], Env | Vector]
        if spec.plant:
            self._build = PlantBuilder(spec.plant, spec.kwargs)
        elif spec.functions:
            self._build = function_env_builder(spec.functions, spec.kwargs)
        elif spec.make:
            self._may_be_vector = True
            self._build = functools.partial(call_maker, resolve(spec.make, "env.make"), spec.make, spec.kwargs)
        elif spec.id:
            self._build = self._from_id(spec.id)
        else:
            raise InputError("This run has no simulator: its spec sets none of env.id, make, functions and plant.")

    @property
    def has_time_limit(self) -> bool:
        return bool(self._limit or self.frame_skip or self.spec.plant)

    @property
    def has_independent_copies(self) -> bool:
        """Whether the simulator is known to run in any number of copies."""
        return not (self.may_share_state or self._make_vector)

    def fixed_size(self) -> int | None:
        """The number of environments of a `VectorEnv` that cannot be asked for another."""
        if not (self._make_vector or self._may_be_vector):
            return None
        with self.opened() as env:
            size = env.unwrapped.vector.num_envs if isinstance(env.unwrapped, FirstOfVector) else None
        return None if self._make_vector and size == 1 else size

    def check_count(self) -> None:
        spec, size = self.spec, self.fixed_size()
        if size and size != spec.count:
            raise InputError(f"'{spec.name}' is a VectorEnv of {size} environments. Set env.count to {size}.")
        if (size or self._make_vector) and spec.workers > 1:
            raise InputError(f"'{spec.name}' is one VectorEnv, so env.workers must be 0 or 1.")

    def __call__(self, *, render: bool = False, max_episode_steps: int | None = None, raw: bool = False) -> Env:
        """A new environment. `max_episode_steps` can only shorten episodes; `raw` leaves `env.pixels` out."""
        env = self.build(render=render, max_episode_steps=max_episode_steps)
        if isinstance(env, VectorEnv):
            env = FirstOfVector(env)
            env = gym.wrappers.TimeLimit(env, max_episode_steps) if max_episode_steps else env
        return self.wrap(env, raw=raw)

    def build(self, *, render: bool = False, count: int = 1, max_episode_steps: int | None = None) -> Env | Vector:
        """Build the simulator inside the user's wrappers. `count` is the size to ask of a `VectorEnv`."""
        PINS.require_unchanged()
        with self._building():
            self._call_register()
            env: Any = self._make_vector(render, count) if self._make_vector else self._build(render)
            if is_vector := isinstance(env, VectorEnv):
                if self.spec.max_episode_steps and not self._make_vector:
                    raise InputError(_NO_LIMIT.format(self.spec.name))
            else:
                env.observation_space, env.action_space  # noqa: B018  a missing one is told here, by name
                if self.frame_skip:
                    env = atari.AtariGame(env, self.spec.atari, self.frame_skip)
                if limit := min(filter(None, (self._limit, max_episode_steps)), default=None):
                    env = gym.wrappers.TimeLimit(env, limit)
            for wrapper, kwargs in self._wrappers:
                if issubclass(wrapper, VectorWrapper) != is_vector:
                    kind = "gymnasium.vector.VectorWrapper" if is_vector else "gymnasium.Wrapper"
                    raise InputError(f"env.wrappers: '{wrapper.__name__}' must be a {kind} for '{self.spec.name}'.")
                env = wrapper(env, **with_tuples(kwargs))
        return cast(Env | Vector, env)

    def wrap(self, env: Env, *, raw: bool = False) -> Env:
        """Add our own wrappers, none of which changes an action."""
        spec = self.spec
        if spec.action_mask:
            env = ActionMask(env)
        if spec.leave_out:
            env = LeaveOut(env, spec.leave_out)
        return PixelObservation(env, spec.pixels) if spec.pixels and not raw else env

    @contextmanager
    def opened(self, **options: Any) -> Iterator[Env]:
        """Yield a new environment for a moment's use, and close it afterwards."""
        with SilenceWatch(self.spec.name) as watch:
            with watch.calling("construction"):
                env = self(**options)
            try:
                yield env
            finally:
                with watch.calling("close"):
                    close_simulator(env, self.spec.name)

    def can_render(self) -> bool:
        with self.opened() as env:
            return "rgb_array" in env.metadata.get("render_modes", ())

    def spaces(self) -> Spaces:
        with self.opened() as env:
            return Spaces(env.observation_space, env.action_space, self.spec.action_mask)

    @contextmanager
    def _building(self) -> Iterator[None]:
        try:
            yield
        except (DqnflowError, Stopped):
            raise
        except (Exception, SystemExit) as error:
            hint = f" {install_hint('box2d')}" if "Box2D is not installed" in str(error) else ""
            if "unexpected keyword" in str(error) and self.spec.kwargs:
                hint = " `--set env.kwargs=null` clears the arguments that were inherited."
            raise InputError(f"Cannot build '{self.spec.name}': {describe(error)}.{hint}") from error

    def _call_register(self) -> None:
        """Call `env.register` once in each process, since a simulator may look up other ids of its package."""
        if self._register and self.spec.registration not in _REGISTERED:
            self._register()
            _REGISTERED.add(self.spec.registration)

    def _from_id(self, full_id: str) -> Callable[[bool], Env | Vector]:
        spec = self.spec
        module, _, env_id = full_id.rpartition(":")
        if module:
            import_module(module, "env.id")
        with self._building():
            self._call_register()
        registration, frame_skip = find_registration(module, env_id, spec.atari.frame_skip)
        kwargs = spec.kwargs
        if spec.vector or not registration.entry_point:
            self._make_vector = self._from_vector_entry_point(registration)
        self._limit = self._limit or registration.max_episode_steps
        is_known = str(registration.entry_point).startswith(("gymnasium.", "ale_py", "dqn_core."))
        self.may_share_state = not (self._make_vector or (is_known and not spec.wrappers))
        if atari.is_atari(registration):
            self.frame_skip = frame_skip
            grayscale = bool(spec.pixels and spec.pixels.grayscale and not spec.wrappers)
            kwargs = atari.emulator_kwargs(spec.atari, kwargs, grayscale)
        if str(registration.entry_point).startswith("__main__:"):
            registration = dataclasses.replace(registration, entry_point=creator_of(registration.entry_point))
        if not self._make_vector:
            with self._building():
                creator = creator_of(registration.entry_point)
            self._may_be_vector = not (isinstance(creator, type) and issubclass(creator, gym.Env))
        return functools.partial(make_registered, registration, full_id, kwargs)

    def _from_vector_entry_point(self, registration: Registration) -> Callable[[bool, int], Vector]:
        if not registration.vector_entry_point or atari.is_atari(registration):
            raise InputError(f"env.vector: '{self.spec.name}' has no vector_entry_point that can be used.")
        with self._building():
            create = creator_of(registration.vector_entry_point)
        kwargs = {**registration.kwargs, **self.spec.kwargs}
        if limit := self.spec.max_episode_steps or registration.max_episode_steps:
            parameters = inspect.signature(create).parameters.values()
            if not any(each.name == "max_episode_steps" or each.kind is each.VAR_KEYWORD for each in parameters):
                raise InputError(_NO_LIMIT.format(self.spec.name))
            kwargs["max_episode_steps"] = limit
        return lambda render, count: create(**constructor_arguments(kwargs, render) | {"num_envs": count})


_REGISTERED: set[str | None] = set()
_NO_LIMIT = (
    "env.max_episode_steps: '{}' is a VectorEnv, whose episodes cannot be cut from outside. Its vector_entry_point "
    "must take max_episode_steps, or it must truncate them itself."
)


def _wrapper_class(name: str) -> Any:
    found = resolve(name, "env.wrappers")
    refuse_vec_env(found, f"env.wrappers: '{name}'")
    is_for_vectors = isinstance(found, type) and issubclass(found, VectorWrapper)
    return found if is_for_vectors else resolve(name, "env.wrappers", gym.Wrapper)
