"""The supported Gymnasium spaces: checking them, storing them, and splitting observations into arrays."""

import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from dqn_core.errors import InputError, SimulatorError, suggest
from dqn_core.replay import Field
from dqn_core.replay.log import OBSERVATION
from dqn_core.runs.documents import Json

Env = gymnasium.Env[Any, Any]
Space = spaces.Space[Any]
Observation = dict[str, np.ndarray]
"""An observation as arrays, by the name of their replay column."""

MASK_KEY = "action_mask"
MASK = f"{OBSERVATION}.{MASK_KEY}"
"""The part that says which actions are legal. Replay stores it like any other, but no network learns from it."""
MAX_COMBINATIONS = 4096
"""A Q-network's limit on the combinations of MultiDiscrete or MultiBinary actions, since each is an output."""

_ARRAY_SPACES = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)
_DECLARED_KEYS = {
    "box": ("low", "high", "shape", "dtype"),
    "discrete": ("n", "start", "dtype"),
    "multi_discrete": ("nvec", "start", "dtype"),
    "multi_binary": ("n",),
    "dict": ("spaces",),
    "tuple": ("spaces",),
}


@dataclass(frozen=True)
class Part:
    """One array inside an observation."""

    path: tuple[str | int, ...]
    space: Space

    @cached_property
    def field(self) -> Field:
        return Field(tuple(map(int, self.space.shape or ())), np.dtype(self.space.dtype).name)

    @cached_property
    def categories(self) -> tuple[np.ndarray, np.ndarray] | None:
        """The first value and the number of values of each element, if the space is categorical."""
        if isinstance(self.space, spaces.Discrete):
            return np.asarray(self.space.start), np.asarray(self.space.n)
        if isinstance(self.space, spaces.MultiDiscrete):
            return self.space.start, self.space.nvec
        return None

    def pick(self, observation: Any) -> Any:
        for key in self.path:
            observation = observation[key]
        return observation

    def problem(self, values: np.ndarray) -> str | None:
        """Why `values`, one element of the space or a batch of them, cannot be learned from."""
        if values.dtype.kind not in "biuf":
            return f"holds {values.dtype} values, not numbers"
        if values.dtype.kind == "f" and not (finite := np.isfinite(values)).all():
            return f"holds NaN or infinity: {self.first_of(values, ~finite)}"
        outside = None
        if self.categories is not None:
            first, count = self.categories
            outside = (values < first) | (values > first + (count - 1))
        elif isinstance(self.space, spaces.MultiBinary):
            outside = (values != 0) & (values != 1)
        if outside is not None and outside.any():
            return f"holds a value outside {one_line(self.space)}: {self.first_of(values, outside)}"
        if values.dtype != self.space.dtype:
            with np.errstate(all="ignore"):
                stored = values.astype(self.field.dtype)
            if not (fits := np.isfinite(stored) if stored.dtype.kind == "f" else stored == values).all():
                where = self.first_of(values, ~fits)
                return f"holds {values.dtype} values that the declared {stored.dtype} cannot store: {where}"
        return None

    @staticmethod
    def first_of(values: np.ndarray, wrong: np.ndarray) -> str:
        """The place and the value of the first wrong element."""
        index = tuple(map(int, np.unravel_index(np.argmax(wrong), np.shape(wrong))))
        return f"element {list(index)} is {values[index]}" if index else f"it is {values}"


def one_line(space: object) -> str:
    text = " ".join(str(space).split())
    return text if len(text) <= 160 else f"{text[:110]} ... {text[-45:]}"


def as_array(value: Any) -> np.ndarray:
    """Convert a value to an array, even a tensor that has a gradient, lies on a GPU or is bf16, which NumPy refuses."""
    if type(value) is np.ndarray:
        return value
    if hasattr(value, "detach"):
        value = value.detach().cpu()
        return np.asarray(value.double() if value.is_floating_point() and value.element_size() < 4 else value)
    if isinstance(value, list | tuple) and any(hasattr(item, "detach") for item in value):
        return np.array([as_array(item) for item in value])
    return np.asarray(value)


def action_elements(space: Space) -> tuple[list[int], list[int]]:
    """The first value and the number of values of each element of a discrete action."""
    if isinstance(space, spaces.MultiBinary):
        return [0] * math.prod(space.shape), [2] * math.prod(space.shape)
    categories = Part((), space).categories
    assert categories
    return categories[0].ravel().tolist(), categories[1].ravel().tolist()


@dataclass(frozen=True)
class Spaces:
    """What an agent sees and does. Building one refuses unsupported spaces by name."""

    observation: Space
    action: Space
    masked: bool = False
    """Whether each observation comes with a mask of the legal actions."""
    logged: tuple[tuple[int, ...], ...] | None = None
    """The discrete actions that a wholly offline run may pick, each as its elements, if its data lacks others."""

    def __post_init__(self) -> None:
        if not self.observation_parts or not all(part.field.nbytes for part in self.observation_parts.values()):
            raise InputError(f"The observation space {self.observation} is empty, or has an empty part.")
        action = self.action
        if not isinstance(action, _ARRAY_SPACES):
            raise InputError(
                f"{type(action).__name__} actions are not supported. Use Discrete, MultiDiscrete, MultiBinary or Box."
            )
        if isinstance(action, spaces.Box):
            if not (np.dtype(action.dtype).kind == "f" and action.is_bounded()):
                raise InputError(f"Box actions must be floats with finite bounds, but the space is {action}.")
            if self.masked:
                raise InputError(f"env.action_mask is for discrete actions, but the space is {one_line(action)}.")

    @property
    def discrete(self) -> bool:
        return not isinstance(self.action, spaces.Box)

    @property
    def logged_outputs(self) -> tuple[tuple[int, ...], ...] | None:
        """The logged actions, if a Q-network has outputs for them alone because the space is large.

        In a small space it keeps one for every action, so that its weights suit an online run too.
        """
        is_large = self.logged and math.prod(action_elements(self.action)[1]) > MAX_COMBINATIONS
        return self.logged if is_large and not self.masked else None

    @property
    def outputs(self) -> int:
        """The number of discrete actions that a Q-network has outputs for."""
        return len(self.logged_outputs or ()) or math.prod(action_elements(self.action)[1])

    def suit(self, simulator: "Spaces") -> bool:
        """Whether these spaces of a run or a policy are exactly those of a simulator."""
        return self.to_json() | {"logged": None} == simulator.to_json() | {"logged": None}

    @cached_property
    def observation_parts(self) -> dict[str, Part]:
        return dict(_parts(self.observation, OBSERVATION, ()))

    @cached_property
    def parts(self) -> dict[str, Part]:
        """The observation's parts and the mask, if any, which has a flag for each value of each action element."""
        if not self.masked:
            return self.observation_parts
        return self.observation_parts | {MASK: Part((), spaces.MultiBinary(sum(action_elements(self.action)[1])))}

    @property
    def fields(self) -> dict[str, Field]:
        return {name: part.field for name, part in self.parts.items()}

    @property
    def action_field(self) -> Field:
        return Part((), self.action).field

    def split(self, observation: Any) -> Observation:
        """Check an observation and copy it, since simulators reuse their buffers."""
        arrays = {}
        for name, part in self.observation_parts.items():
            try:
                values = as_array(part.pick(observation))
            except (LookupError, TypeError, ValueError) as error:
                raise SimulatorError(f"The simulator's {name} does not fit its space: {error!r}.") from None
            if values.shape != part.field.shape:
                raise SimulatorError(
                    f"The simulator's {name} has shape {values.shape}, but its space declares {part.field.shape}."
                )
            if problem := part.problem(values):
                raise SimulatorError(f"The simulator's {name} {problem}.")
            arrays[name] = values.astype(part.field.dtype, order="C")
        return arrays

    def to_json(self) -> Json:
        declared: Json = {"observation": space_to_json(self.observation), "action": space_to_json(self.action)}
        if self.masked:
            declared["masked"] = True
        if self.logged:
            declared["logged"] = list(map(list, self.logged))
        return declared

    @classmethod
    def from_json(cls, stored: Json) -> "Spaces":
        observation, action = (space_from_json(stored[key], key) for key in ("observation", "action"))
        logged = tuple(map(tuple, stored.get("logged", ()))) or None
        return cls(observation, action, stored.get("masked", False), logged)


def _parts(space: Space, name: str, path: tuple[str | int, ...]) -> Iterator[tuple[str, Part]]:
    if isinstance(space, _ARRAY_SPACES):
        yield name, Part(path, space)
    elif isinstance(space, spaces.Tuple):
        for index, inner in enumerate(space.spaces):
            yield from _parts(inner, f"{name}.{index}", (*path, index))
    elif isinstance(space, spaces.Dict):
        for key in space.spaces:
            if not isinstance(key, str):  # a stored space is JSON, which would turn the key into another
                raise InputError(f"The keys of Dict observations must be strings, but '{name}' has the key {key!r}.")
        # Column names become folder names, so keys that are no safe file names are numbered instead.
        safe = {key.lower() for key in space.spaces if re.fullmatch(r"\w{1,40}", key, re.ASCII)}
        for index, (key, inner) in enumerate(space.spaces.items()):
            yield from _parts(inner, f"{name}.{key if len(safe) == len(space) else index}", (*path, key))
    else:
        in_dict = path and all(isinstance(key, str) for key in path)
        remedy = f" To do without this part, add `env: {{leave_out: [{'.'.join(map(str, path))}]}}`." if in_dict else ""
        raise InputError(
            f"{type(space).__name__} observations (at '{name}') are not supported. "
            f"Use Box, Discrete, MultiDiscrete, MultiBinary, Dict or Tuple.{remedy}"
        )


def _bound_to_json(bound: np.ndarray) -> Any:
    values = bound.astype(object)
    if bound.dtype.kind == "f":  # JSON has no infinity
        values[np.isposinf(bound)], values[np.isneginf(bound)] = "inf", "-inf"
    return values.flat[0] if (bound == bound.flat[0]).all() else values.tolist()


def space_to_json(space: Space) -> Json:
    """The declaration of a space, in the form that specs use."""
    if isinstance(space, spaces.Box):
        bounds = {"low": _bound_to_json(space.low), "high": _bound_to_json(space.high)}
        return {"type": "box", **bounds, "shape": list(space.shape), "dtype": np.dtype(space.dtype).name}
    dtype = {} if space.dtype in (None, np.int64) else {"dtype": np.dtype(space.dtype).name}
    if isinstance(space, spaces.Discrete):
        return {"type": "discrete", "n": int(space.n), "start": int(space.start), **dtype}
    if isinstance(space, spaces.MultiDiscrete):
        return {"type": "multi_discrete", "nvec": space.nvec.tolist(), "start": space.start.tolist(), **dtype}
    if isinstance(space, spaces.MultiBinary):
        return {"type": "multi_binary", "n": np.asarray(space.n).tolist()}
    if isinstance(space, spaces.Tuple):
        return {"type": "tuple", "spaces": [space_to_json(inner) for inner in space.spaces]}
    assert isinstance(space, spaces.Dict)
    return {"type": "dict", "spaces": {key: space_to_json(inner) for key, inner in space.spaces.items()}}


def space_from_json(declared: Mapping[str, Any], key: str) -> Space:
    """Build a declared space. `key` says where it was declared, for error messages."""
    kind = str(declared.get("type")).lower() if isinstance(declared, Mapping) else str(declared)
    if not isinstance(declared, Mapping) or kind not in _DECLARED_KEYS:
        raise InputError(f"{key}: a space needs a 'type', and '{kind}' is none.{suggest(kind, _DECLARED_KEYS)}")
    for name in declared.keys() - {"type", *_DECLARED_KEYS[kind]}:
        raise InputError(f"{key}.{name}: unknown key.{suggest(name, _DECLARED_KEYS[kind])}")
    try:
        return _build(kind, declared, key)
    except InputError:
        raise
    except KeyError as error:
        raise InputError(f"{key}: a {kind} space needs {error}.") from None
    except (AssertionError, AttributeError, OverflowError, TypeError, ValueError) as error:
        raise InputError(f"{key}: not a valid {kind} space: {error}") from None


def _build(kind: str, declared: Mapping[str, Any], key: str) -> Space:
    dtype = np.dtype(declared.get("dtype", "float32" if kind == "box" else "int64"))
    if kind == "box":
        if dtype.kind != "f" and not declared.keys() >= {"low", "high"}:
            raise InputError(f"{key}: a box of {dtype} needs 'low' and 'high'.")
        low, high = (np.array(declared.get(k, v), dtype) for k, v in (("low", "-inf"), ("high", "inf")))
        shape = declared["shape"] if "shape" in declared or low.ndim == high.ndim == 0 else max(low.shape, high.shape)
        return spaces.Box(np.full(shape, low), np.full(shape, high), dtype=dtype.type)
    if kind == "discrete":
        return spaces.Discrete(declared["n"], start=declared.get("start", 0), dtype=dtype.type)
    if kind == "multi_discrete":
        return spaces.MultiDiscrete(declared["nvec"], start=declared.get("start"), dtype=dtype.type)
    if kind == "multi_binary":
        return spaces.MultiBinary(declared["n"])
    if kind == "tuple":
        return spaces.Tuple(space_from_json(inner, key) for inner in declared["spaces"])
    return spaces.Dict([(name, space_from_json(s, f"{key}.{name}")) for name, s in declared["spaces"].items()])
