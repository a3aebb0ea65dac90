"""Finding a simulator in Gymnasium's registry, and making it from its registration."""

import dataclasses
import functools
import inspect
import logging
import os
import sys
import warnings
from collections.abc import Callable
from typing import Any, cast
from weakref import WeakValueDictionary

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec as Registration
from gymnasium.envs.registration import load_env_creator
from gymnasium.vector import VectorEnv

from dqn_core.envs.atari import replace_removed_id
from dqn_core.envs.spaces import Env
from dqn_core.envs.stateful import SCALE_OBSERVATIONS
from dqn_core.envs.vector import Vector
from dqn_core.errors import InputError, suggest
from dqn_core.spec.reading.merging import with_tuples

logger = logging.getLogger(__name__)

_MADE = WeakValueDictionary[int, object]()
"""The simulators that an `env.make` has returned, by their ids."""


def find_registration(module: str, env_id: str, frame_skip: int | None) -> tuple[Registration, int]:
    """Look an id up. Return its registration, and its frame skip if it is an Atari game: the given one, or its own."""
    own_skip = 4
    if env_id not in gym.registry and (replacement := replace_removed_id(env_id)):
        _notice_once(
            f"ale-py no longer has {env_id}. Running {replacement[0]} with a frame skip of "
            f"{frame_skip or replacement[1]}, which is the same game."
        )
        env_id, own_skip = replacement
    if env_id not in gym.registry:
        raise InputError(f"env.id: unknown environment '{env_id}'.{_registration_hint(module, env_id)}")
    return gym.registry[env_id], frame_skip or own_skip


def refuse_vec_env(kind: object, subject: str) -> None:
    if any(base.__name__ == "VecEnv" for base in getattr(kind, "__mro__", ())):
        raise InputError(
            f"{subject} belongs to Stable-Baselines3's VecEnv, not to Gymnasium. Give one gymnasium.Env, and set "
            f"env.count for several. {SCALE_OBSERVATIONS} It takes the place of VecNormalize."
        )


def creator_of(entry_point: Any) -> Any:
    return entry_point if callable(entry_point) else load_env_creator(entry_point)


def _registration_hint(module: str, env_id: str) -> str:
    """Advice on an unknown id. Where the spec names a module, only that package's ids are suggested."""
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


def constructor_arguments(kwargs: dict[str, Any], render: bool) -> dict[str, Any]:
    if render:
        # No window opens. Under the driver `dummy`, some simulators, such as highway-env, would draw nothing.
        os.environ.setdefault("SDL_VIDEODRIVER", "offscreen")
        os.environ.setdefault("SDL_AUDIODRIVER", "dummy")
        os.environ.setdefault("PYGAME_HIDE_SUPPORT_PROMPT", "1")
    return dict(with_tuples(kwargs), **{"render_mode": "rgb_array"} if render else {})


def _checked(env: object, name: str) -> Env:
    refuse_vec_env(type(env), f"'{name}', a {type(env).__name__},")
    if not isinstance(env, gym.Env):
        raise InputError(
            f"'{name}' is a {type(env).__name__}, not a gymnasium.Env. If it has the old Gym API, subclass "
            "gymnasium.Env, return (observation, info) from reset, and terminated and truncated from step."
        )
    return env


def call_maker(maker: Callable[..., Any], name: str, kwargs: dict[str, Any], render: bool) -> Env | Vector:
    """Call `env.make`. If it takes no `render_mode`, that is set on what it returns."""
    arguments, parameters = constructor_arguments(kwargs, render), inspect.signature(maker).parameters.values()
    takes_mode = any(each.name == "render_mode" or each.kind is each.VAR_KEYWORD for each in parameters)
    mode = arguments.pop("render_mode") if render and not takes_mode else None
    if (env := maker(**arguments)) is None or inspect.isfunction(env):
        returned = "None" if env is None else "a function. Give env.make that inner function"
        raise InputError(f"env.make: '{name}' must return a Gymnasium environment, but returned {returned}.")
    env = env if isinstance(env, VectorEnv) else _checked(env, name)
    if id(env.unwrapped) in _MADE:
        raise InputError(
            f"env.make: '{name}' returns the same simulator each time, but training and evaluation each need their "
            "own. Build it inside the function, as in `lambda: MyEnv()`."
        )
    _MADE[id(env.unwrapped)] = env.unwrapped
    if mode:
        env.unwrapped.render_mode = mode
    return env


class _IsVector(Exception):
    """Carries a `VectorEnv` out of `gym.make`, which would refuse it."""


def make_registered(registration: Registration, name: str, kwargs: dict[str, Any], render: bool) -> Env | Vector:
    creator = creator_of(registration.entry_point)

    def create(**arguments: Any) -> Env:
        if isinstance(env := creator(**arguments), VectorEnv):
            raise _IsVector(env)
        return _checked(env, name)

    # The time limit goes on later, so that it counts steps, not Atari frames.
    bare = dataclasses.replace(registration, entry_point=create, max_episode_steps=None, order_enforce=False)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*(out of date|render_mode)")
        try:
            env = gym.make(bare, disable_env_checker=True, **constructor_arguments(kwargs, render))
        except _IsVector as found:
            return cast(Vector, found.args[0])
    if made := env.unwrapped.spec:
        made.entry_point = registration.entry_point  # or the simulator could not be pickled
    return env
