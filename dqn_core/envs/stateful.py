"""Finding wrappers that remember earlier episodes. No checkpoint or policy holds what they remember."""

import copy
import random
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorEnv, VectorWrapper

from dqn_core.envs.actions import random_actions
from dqn_core.envs.masks import as_mask, find_mask
from dqn_core.envs.spaces import Env, as_array
from dqn_core.envs.vector import FirstOfVector
from dqn_core.errors import InputError
from dqn_core.own_code.values import GENERATORS, Description, attributes_of

SCALE_OBSERVATIONS = "To scale observations, set network.normalize to running, which becomes part of the policy."
_SCALE_REWARDS = "To scale rewards, use agent.return_scale, which leaves the reported scores as they are."
_STATISTICS = {"obs_rms": SCALE_OBSERVATIONS, "return_rms": _SCALE_REWARDS, "ret_rms": _SCALE_REWARDS}
"""The attributes in which Gymnasium, Gym, Stable-Baselines3 and their imitators keep running statistics."""
_TRIAL_STEPS = 16
_KNOWN_TO_FORGET = ("dqn_core.", "gymnasium.wrappers.common")


def refuse_running_statistics(env: Env, masked: bool) -> None:
    """Refuse statistics that playing moves, wherever they lie inside `env`. Frozen ones are a fixed scaling."""
    if before := dict(_statistics_in(env)):
        _play(env, masked, 0)
        for (name, attribute, place), digest in _statistics_in(env):
            if digest != before.get((name, attribute, place)):
                raise InputError(_refusal(name, f"Remove it. {_STATISTICS[attribute]}"))


def refuse_memory(env: Env, masked: bool) -> str | None:
    """Refuse a wrapper under which the same seed and actions give another episode after others have been played.

    A wrapper that may only draw unseeded random numbers is not refused, and its name is returned.
    """
    for wrapper in reversed([part for part in parts_of(env, within=False) if _may_remember(part)]):
        outer, inner = (FirstOfVector(each) if isinstance(each, VectorEnv) else each for each in (wrapper, wrapper.env))
        start = _WrapperSnapshot(wrapper)
        first, repeats = _play_twice(outer, masked)
        if repeats:
            continue
        if not _play_twice(inner, masked)[1]:
            return None
        start.restore_generators()
        if first == _play(outer, masked, 0):
            return type(wrapper).__name__
        start.restore_generators()
        if not start.restore_data() or first != _play(outer, masked, 0):
            return type(wrapper).__name__  # what differs does not come from the data that it keeps
        remedy = f"Have it forget in reset, or remove it. {SCALE_OBSERVATIONS} For a curriculum, use phases."
        raise InputError(_refusal(type(wrapper).__name__, remedy))
    return None


def _refusal(wrapper: str, remedy: str) -> str:
    return (
        f"The wrapper {wrapper} remembers earlier episodes, and no checkpoint or policy holds what it remembers. "
        "Evaluation, a resumed run and an export would get other numbers than training did. " + remedy
    )


def _may_remember(part: object) -> bool:
    return isinstance(part, gym.Wrapper | VectorWrapper) and not type(part).__module__.startswith(_KNOWN_TO_FORGET)


def _is_simulator(value: object) -> bool:
    return not isinstance(value, type) and hasattr(type(value), "step") and hasattr(type(value), "reset")


def parts_of(env: object, *, within: bool) -> list[Any]:
    """The layers of `env` from the outside in. `within` adds the simulators that a layer holds in any attribute."""
    found: list[Any] = [env]
    for part in found:
        if within:
            values = attributes_of(part).values()
            inner = [item for value in values for item in (value[:64] if type(value) is list else [value])]
        elif isinstance(part, SyncVectorEnv):
            inner = [part.envs[0]]
        else:
            inner = [part.env] if isinstance(part, gym.Wrapper | VectorWrapper) else [vars(part).get("vector")]
        found += [item for item in inner if _is_simulator(item) and not any(item is known for known in found)]
    return found


def _statistics_in(env: Env) -> Iterator[tuple[tuple[str, str, int], str]]:
    """The digest of each set of running statistics, by its holder's class, its attribute and its holder's place."""
    for place, part in enumerate(parts_of(env, within=True)):
        for attribute in _STATISTICS:
            value: object
            if isinstance(part, AsyncVectorEnv) and part.call("has_wrapper_attr", attribute)[0]:
                name, value = f"with {attribute} inside AsyncVectorEnv", part.get_attr(attribute)
            elif (value := attributes_of(part).get(attribute)) is not None:
                name = type(part).__name__
            else:
                continue
            if not isinstance(value, float | np.number | np.ndarray):  # those are a root mean square
                yield (name, attribute, place), Description(value).digest


class _WrapperSnapshot:
    """A copy of a wrapper's data, and of the random generators that it may draw from."""

    def __init__(self, wrapper: object) -> None:
        self._wrapper, self._globals = wrapper, (random.getstate(), np.random.get_state())
        self._names = set(vars(wrapper))
        held = {name: value for name, value in vars(wrapper).items() if not _is_simulator(value)}
        data = {name: value for name, value in held.items() if not isinstance(value, GENERATORS)}
        self._generators: dict[str, Any] = {}
        self._data: dict[str, Any] | None = None
        with suppress(Exception):  # not all can be copied
            self._generators = copy.deepcopy({name: held[name] for name in held.keys() - data.keys()})
            self._data = None if Description(data).has_resource else copy.deepcopy(data)

    def restore_generators(self) -> None:
        random.setstate(self._globals[0])
        np.random.set_state(self._globals[1])
        vars(self._wrapper).update(copy.deepcopy(self._generators))

    def restore_data(self) -> bool:
        if self._data is None:
            return False
        for name in vars(self._wrapper).keys() - self._names:
            delattr(self._wrapper, name)
        vars(self._wrapper).update(self._data)
        return True


def _play_twice(env: Env, masked: bool) -> tuple[list[object], bool]:
    """An episode, and whether its seed gives it again after another episode."""
    first = _play(env, masked, 0)
    _play(env, masked, 1)  # statistics of one observation alone would be the same again
    return first, first == _play(env, masked, 0)


def _play(env: Env, masked: bool, seed: int) -> list[object]:
    rng, space = np.random.default_rng(seed), env.action_space
    observation, info = env.reset(seed=seed)
    seen = [_hashes(observation)]
    for _ in range(_TRIAL_STEPS):
        if not isinstance(space, gym.spaces.Box) and masked and (mask := find_mask(env, observation, info)) is not None:
            action = random_actions(space, 1, rng, as_mask(mask, space)[None])[0]
        else:
            space.seed(int(rng.integers(2**31)))
            action = space.sample()
        observation, reward, terminated, truncated, info = env.step(action)
        seen.append(_hashes((observation, reward)))
        if terminated or truncated:
            break
    return seen


def _hashes(value: object) -> object:
    if isinstance(value, dict | tuple):
        return [_hashes(item) for item in (value.values() if isinstance(value, dict) else value)]
    array = as_array(value)
    return None if array.dtype.hasobject else hash(array.tobytes())
