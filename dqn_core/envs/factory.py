"""From the `env` section of a spec to Gymnasium environments."""

import dataclasses
import functools
import inspect
import logging
import os
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, cast

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec as Registration
from gymnasium.envs.registration import load_env_creator
from gymnasium.vector import VectorEnv, VectorWrapper

from dqn_core.control.plants.env import plant_builder
from dqn_core.envs import atari
from dqn_core.envs.functions import FunctionEnv
from dqn_core.envs.leave_out import LeaveOut
from dqn_core.envs.masks import ActionMask
from dqn_core.envs.pixels import PixelObservation
from dqn_core.envs.silence import SilenceWatch
from dqn_core.envs.simulator import Simulator, close_simulator, describe
from dqn_core.envs.spaces import Env, Spaces, space_from_json
from dqn_core.envs.stateful import SCALE_OBSERVATIONS
from dqn_core.envs.vector import FirstOfVector, Vector
from dqn_core.errors import DqnflowError, InputError, Stopped, suggest
from dqn_core.extras import install_hint
from dqn_core.own_code.pins import PINS
from dqn_core.own_code.references import import_module, resolve
from dqn_core.spec.env import EnvSpec, Functions
from dqn_core.spec.tuples import with_tuples

__all__ = ["Env", "EnvFactory"]

logger = logging.getLogger(__name__)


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
        """False where copies are known to be independent, or are one vector."""
        self._build: Callable[[bool], Env | Vector]
        if spec.plant:
            self._build = plant_builder(spec.plant, spec.kwargs)
        elif spec.functions:
            self._build = _from_functions(spec.functions, spec.kwargs)
        elif spec.id:
            self._build = self._from_id(spec.id)
        else:
            raise InputError("This run has no simulator: its spec sets none of env.id, env.functions and env.plant.")

    @property
    def has_time_limit(self) -> bool:
        return bool(self._limit or self.frame_skip or self.spec.plant)

    def fixed_size(self) -> int | None:
        """The number of environments of a `VectorEnv` that cannot be asked for another."""
        if not (self._make_vector or self._may_be_vector):
            return None
        with self.opened() as env:
            size = env.unwrapped.size if isinstance(env.unwrapped, FirstOfVector) else None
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
        """With the user's wrappers. `count` is the size to ask of a `VectorEnv`."""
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

    def checked(self, env: Env) -> Simulator:
        return Simulator(env, self.spec.name, masked=self.spec.action_mask, log_info=self.spec.log_info)

    @contextmanager
    def opened(self, **options: Any) -> Iterator[Env]:
        """A new environment for a moment's use."""
        with SilenceWatch(self.spec.name) as watch:
            with watch.calling("construction"):
                env = self(**options)
            try:
                yield env
            finally:
                with watch.calling("close"):
                    close_simulator(env, self.spec.name)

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
        """Once in each process, since a simulator may look up other ids of its package."""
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
        frame_skip = 4
        if env_id not in gym.registry and (replacement := atari.replace_removed_id(env_id)):
            _notice_once(
                f"ale-py no longer has {env_id}. Running {replacement[0]} with a frame skip of "
                f"{spec.atari.frame_skip or replacement[1]}, which is the same game."
            )
            env_id, frame_skip = replacement
        if env_id not in gym.registry:
            raise InputError(f"env.id: unknown environment '{env_id}'.{_registration_hint(module, env_id)}")
        registration, kwargs = gym.registry[env_id], spec.kwargs
        if spec.vector or not registration.entry_point:
            self._make_vector = self._from_vector_entry_point(registration)
        self._limit = self._limit or registration.max_episode_steps
        is_known = str(registration.entry_point).startswith(("gymnasium.", "ale_py", "dqn_core."))
        self.may_share_state = not (self._make_vector or (is_known and not spec.wrappers))
        if atari.is_atari(registration):
            self.frame_skip = spec.atari.frame_skip or frame_skip
            grayscale = bool(spec.pixels and spec.pixels.grayscale and not spec.wrappers)
            kwargs = atari.emulator_kwargs(spec.atari, kwargs, grayscale)
        if str(registration.entry_point).startswith("__main__:"):
            registration = dataclasses.replace(registration, entry_point=_creator(registration.entry_point))
        if not self._make_vector:
            with self._building():
                creator = _creator(registration.entry_point)
            self._may_be_vector = not (isinstance(creator, type) and issubclass(creator, gym.Env))
        return functools.partial(_make, registration, full_id, kwargs)

    def _from_vector_entry_point(self, registration: Registration) -> Callable[[bool, int], Vector]:
        if not registration.vector_entry_point or atari.is_atari(registration):
            raise InputError(f"env.vector: '{self.spec.name}' has no vector_entry_point that can be used.")
        with self._building():
            create = _creator(registration.vector_entry_point)
        kwargs = {**registration.kwargs, **self.spec.kwargs}
        if limit := self.spec.max_episode_steps or registration.max_episode_steps:
            parameters = inspect.signature(create).parameters.values()
            if not any(each.name == "max_episode_steps" or each.kind is each.VAR_KEYWORD for each in parameters):
                raise InputError(_NO_LIMIT.format(self.spec.name))
            kwargs["max_episode_steps"] = limit
        return lambda render, count: create(**_arguments(kwargs, render) | {"num_envs": count})


_REGISTERED: set[str | None] = set()
_NO_LIMIT = (
    "env.max_episode_steps: '{}' is a VectorEnv, whose episodes cannot be cut from outside. Its vector_entry_point "
    "must take max_episode_steps, or it must truncate them itself."
)


def _wrapper_class(name: str) -> Any:
    found = resolve(name, "env.wrappers")
    _refuse_vec_env(found, f"env.wrappers: '{name}'")
    is_for_vectors = isinstance(found, type) and issubclass(found, VectorWrapper)
    return found if is_for_vectors else resolve(name, "env.wrappers", gym.Wrapper)


def _refuse_vec_env(kind: object, subject: str) -> None:
    if any(base.__name__ == "VecEnv" for base in getattr(kind, "__mro__", ())):
        raise InputError(
            f"{subject} belongs to Stable-Baselines3's VecEnv, not to Gymnasium. Give one gymnasium.Env, and set "
            f"env.count for several. {SCALE_OBSERVATIONS} It takes the place of VecNormalize."
        )


def _creator(entry_point: Any) -> Any:
    return entry_point if callable(entry_point) else load_env_creator(entry_point)


def _registration_hint(module: str, env_id: str) -> str:
    """A close id of another package is no help where the spec names a module."""
    package = module.partition(".")[0]
    if not package:
        return (
            f"{suggest(env_id, gym.registry)} If it is another package's, write 'module:{env_id}', or name the "
            "function that registers it in env.register."
        )

    def is_theirs(registration: Registration) -> bool:
        entry_point = registration.entry_point or registration.vector_entry_point
        return str(getattr(entry_point, "__module__", entry_point)).replace(":", ".").partition(".")[0] == package

    members = vars(sys.modules[module]).items()
    functions = [n for n, f in members if n.startswith("register") and getattr(f, "__module__", "").startswith(package)]
    return (
        f"{suggest(env_id, [name for name, found in gym.registry.items() if is_theirs(found)])} If '{module}' "
        "registers its ids only when a function is called, name that function: "
        f'`env: {{register: "{module}:{next(iter(functions), "FUNCTION")}"}}`.'
    )


@functools.cache
def _notice_once(message: str) -> None:
    logger.warning(message)


def _arguments(kwargs: dict[str, Any], render: bool) -> dict[str, Any]:
    if render:
        # No window opens. Under the driver `dummy`, some simulators, such as highway-env, would draw nothing.
        os.environ.setdefault("SDL_VIDEODRIVER", "offscreen")
        os.environ.setdefault("SDL_AUDIODRIVER", "dummy")
        os.environ.setdefault("PYGAME_HIDE_SUPPORT_PROMPT", "1")
    return dict(with_tuples(kwargs), **{"render_mode": "rgb_array"} if render else {})


class _IsVector(Exception):
    """Takes a `VectorEnv` past `gym.make`, which would refuse it."""


def _make(registration: Registration, name: str, kwargs: dict[str, Any], render: bool) -> Env | Vector:
    creator = _creator(registration.entry_point)

    def create(**arguments: Any) -> Env:
        if isinstance(env := creator(**arguments), VectorEnv):
            raise _IsVector(env)
        _refuse_vec_env(type(env), f"'{name}', a {type(env).__name__},")
        if not isinstance(env, gym.Env):
            raise InputError(
                f"'{name}' is a {type(env).__name__}, not a gymnasium.Env. If it has the old Gym API, subclass "
                "gymnasium.Env, return (observation, info) from reset, and terminated and truncated from step."
            )
        return env

    # The time limit goes on later, so that it counts steps, not Atari frames.
    bare = dataclasses.replace(registration, entry_point=create, max_episode_steps=None, order_enforce=False)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*(out of date|render_mode)")
        try:
            env = gym.make(bare, disable_env_checker=True, **_arguments(kwargs, render))
        except _IsVector as found:
            return cast(Vector, found.args[0])
    if made := env.unwrapped.spec:
        made.entry_point = registration.entry_point  # or the simulator could not be pickled
    return env


def _from_functions(functions: Functions, kwargs: dict[str, Any]) -> Callable[[bool], Env]:
    reset, step = (resolve(getattr(functions, name), f"env.functions.{name}") for name in ("reset", "step"))
    render = resolve(functions.render, "env.functions.render") if functions.render else None
    spaces = (
        space_from_json(functions.observation_space, "env.functions.observation_space"),
        space_from_json(functions.action_space, "env.functions.action_space"),
    )
    return lambda _: FunctionEnv(reset, step, render, spaces, with_tuples(kwargs))
