"""The arguments of the Python API: refusing those of the wrong kind, and naming the objects among them."""

import functools
import inspect
import os
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from numbers import Integral, Real
from typing import TYPE_CHECKING, Any, ParamSpec, TypeAlias, TypeVar

from dqn_core.errors import InputError
from dqn_core.runs.run import Run
from dqn_core.runs.workspace import Workspace
from dqn_core.spec.reading.python_values import is_code, name_of, plain
from dqn_core.text.foreign import described, how_to_name, is_simulator
from dqnflow.api.result import RunResult
from dqnflow.display import showing_notices

if TYPE_CHECKING:
    from dqn_core.spec.reading.load import SpecSource

P = ParamSpec("P")
T = TypeVar("T")

PathLike: TypeAlias = str | os.PathLike[str]
SpecLike: TypeAlias = PathLike | Mapping[str, Any] | Callable[..., Any]
"""A preset, a YAML file, a mapping, a Gymnasium id, or a function or a class that makes an environment."""
RunLike: TypeAlias = str | RunResult
Overrides: TypeAlias = Mapping[str, Any] | None

_PATH = (str, os.PathLike)
_SPEC = (*_PATH, Mapping, Callable)
_EXPECTED: dict[str, tuple[Any, str]] = {
    "spec": (_SPEC, "a preset's name, a YAML file, a mapping, a Gymnasium id, or a function that makes a simulator"),
    "name": ((str, RunResult), "a run's name"),
    "new name": (str, "a run's name"),
    "run or spec": ((*_SPEC, RunResult), "a run's name or a spec"),
    "policy": ((*_PATH, RunResult), "a run's name, or the path of a policy's .safetensors file"),
    "overrides": (Mapping, "a mapping with dotted keys, such as {'stop.steps': 100_000}"),
    "grid": (Mapping, "a mapping of dotted keys to lists, such as {'seed': [0, 1, 2]}"),
    "ranges": (Mapping, "a mapping of dotted keys to ranges, such as {'optimizer.lr': 'log:1e-4..1e-2'}"),
    "variants": ((list, tuple), "a list of mappings"),
    "columns": (Mapping, "a mapping of signals to columns"),
    "home": (_PATH, "the path of a folder"),
    "output": (_PATH, "a path"),
    "mirror": (_PATH, "a URL, or the path of a folder"),
    "budget_seconds": (Real, "a number of seconds"),
    **dict.fromkeys(("seed", "jobs", "trials", "seeds", "startup_trials", "prune_after"), (Integral, "a whole number")),
}


def checked(**rows: str) -> Callable[[Callable[P, T]], Callable[P, T]]:
    """Make a function of the API check its arguments, each by the row of `_EXPECTED` that has its name or `rows` give
    it, and print dqnflow's notices as a command does."""

    def decorate(function: Callable[P, T]) -> Callable[P, T]:
        signature = inspect.signature(function)

        @functools.wraps(function)
        def call(*arguments: P.args, **keywords: P.kwargs) -> T:
            for name, value in _bound(function.__name__, signature, arguments, keywords).items():
                is_unset = value is None and signature.parameters[name].default is None
                if not is_unset and (row := _EXPECTED.get(rows.get(name, name))):
                    for each in value if name == "names" else [value]:
                        _require(f"dqnflow.{function.__name__}", name, each, *row)
            with showing_notices():
                return function(*arguments, **keywords)

        return call

    return decorate


def _bound(
    function: str, signature: inspect.Signature, arguments: tuple[Any, ...], keywords: Mapping[str, Any]
) -> Mapping[str, Any]:
    try:
        return signature.bind(*arguments, **keywords).arguments
    except TypeError as error:
        message = f"dqnflow.{function}: {error}. It takes {', '.join(signature.parameters)}."
        if "overrides" in signature.parameters and keywords.keys() - signature.parameters.keys():
            message += " A spec's keys go into overrides, as in overrides={'stop.steps': 100_000}."
        raise TypeError(message) from None


def _require(function: str, argument: str, value: Any, types: Any, wanted: str) -> None:
    if not isinstance(value, types) or (callable(value) and not is_code(value)):
        advice = _advice(argument, value)
        raise InputError(f"{function}: {argument} must be {wanted}, but is {described(value)}.{advice}")


def _advice(argument: str, value: Any) -> str:
    if isinstance(value, RunResult):
        return " To go on with that run, pass it to dqnflow.resume." if argument == "spec" else ""
    if argument == "name" and isinstance(value, Mapping):
        return " Pass a mapping of settings as overrides=."
    if argument == "names" and isinstance(value, Mapping | list | tuple):
        return " Pass its ['name']." if isinstance(value, Mapping) else " Pass each as an argument, as in *names."
    if argument == "spec" and hasattr(value, "to_json"):
        return " Pass its to_json()."
    if argument == "spec" or is_simulator(value):
        return how_to_name(value, as_simulator=True)
    return ""


@contextmanager
def running_own_code() -> Iterator[None]:
    """Let a function of the API run the objects that it was given, and leave torch's threads as the caller had them."""
    from dqn_core.own_code.objects import OBJECTS

    threads = (torch := sys.modules.get("torch")) and torch.get_num_threads()
    try:
        with OBJECTS.in_use():
            yield
    finally:
        if torch:
            torch.set_num_threads(threads)


def source_of(spec: SpecLike) -> "SpecSource":
    """A spec of plain values, or the text that names one."""
    if isinstance(spec, Mapping):
        return dict(plain(spec))
    return os.fspath(spec) if isinstance(spec, _PATH) else name_of(spec)


def settings(overrides: Overrides, options: Overrides = None) -> dict[str, Any]:
    """`overrides` as plain values, and on top of them the `options` that were given, by their spec keys."""
    return dict(
        plain({**(overrides or {}), **{key: each for key, each in (options or {}).items() if each is not None}})
    )


def grid_of(grid: Overrides) -> dict[str, list[Any]]:
    """A grid with a list of plain values for each key."""
    found = {
        key: list(values) if isinstance(values, range | tuple) else values for key, values in settings(grid).items()
    }
    for key, values in found.items():
        if not isinstance(values, list):
            raise InputError(f"The grid needs a list of values for {key}, but has {described(values)}.")
    return found


def locate(name: RunLike, home: PathLike | None) -> tuple[Workspace, str]:
    """A run's workspace and name. A `RunResult` knows its own workspace."""
    if isinstance(name, RunResult):
        return Workspace(home or name.path.parent.parent), name.name
    return Workspace(home), name


def open_run(name: RunLike, home: PathLike | None) -> Run:
    workspace, found = locate(name, home)
    return workspace.run(found)
