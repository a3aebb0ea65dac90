"""Recording a function of the user's along every one of its branches."""

import dis
import functools
import linecache
import math
import traceback
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import PurePath
from typing import Any

import numpy as np

from dqn_core.control.plants.tracing.adapting import Adapter
from dqn_core.control.plants.tracing.symbols import Symbol, Untraceable, apply, decide, raising, refuse_change

_MAX_PATHS = 1024
_MAX_CONDITIONS = 200  # on one path

_NUMBERS = (Symbol, int, float, np.number, np.bool_)

Results = list[Any] | None
"""The numbers that a path returns, or None for one that raises an error or cannot be reached."""


class NotCompiled(Exception):
    """A plant runs in Python. The message says why, and where."""


def record(function: Any, name: str, call: Callable[[Any], Results]) -> list[Any]:
    """The results of `call(function)` for all values of its symbols. They are NaN where it raises an error."""
    adapter = Adapter(function, _joining_paths)
    try:
        results = _Paths(call, adapter.adapt(function)).follow([])
        if results is None:
            raise Untraceable("it returns nothing")
    except (Untraceable, Exception) as error:
        raise NotCompiled(_explanation(error, name, adapter.files)) from None
    return results


class _Paths:
    def __init__(self, call: Callable[[Any], Results], function: Any) -> None:
        self._call, self._function, self.count = call, function, 0

    def follow(self, answers: list[bool]) -> Results:
        """The results on all paths whose first conditions get these answers."""
        met: dict[int, tuple[Symbol, bool]] = {}
        self.count += 1

        def answer(condition: Symbol) -> bool:
            if len(met) > _MAX_CONDITIONS:
                raise Untraceable("the length of a loop depends on a number that changes")
            if self.count > _MAX_PATHS:
                raise Untraceable(f"one function has over {_MAX_PATHS:,} paths. Move some conditions into helpers")
            return met.setdefault(id(condition), (condition, len(met) >= len(answers) or answers[len(met)]))[1]

        results = self._run(answer)
        taken = list(met.values())
        for at in reversed(range(len(answers), len(taken))):
            other = self.follow([*(given for _, given in taken[:at]), False])
            if either := results or other:
                undefined = [math.nan] * len(either)
                pairs = zip(results or undefined, other or undefined, strict=True)
                results = [apply("where", taken[at][0], *pair) for pair in pairs]
        return results

    def _run(self, answer: Callable[[Symbol], bool]) -> Results:
        """The results on one path. The last is NaN where Python would have raised an error on the way."""
        tokens = decide.set(answer), raising.set([])
        try:
            if results := self._call(self._function):
                has_raised = functools.reduce(functools.partial(apply, "logical_or"), raising.get(), False)
                results[-1] += apply("where", has_raised, math.nan, 0.0)
            return results
        except Exception as error:
            if isinstance(error, UnboundLocalError | ZeroDivisionError) or _is_raised_on_purpose(error):
                return None
            raise
        finally:
            decide.reset(tokens[0])
            raising.reset(tokens[1])


class _CannotJoin(BaseException):
    """A helper does more than return numbers, so its caller must follow each of its paths."""


def _joining_paths(function: Callable[..., Any]) -> Callable[..., Any]:
    """Join a helper's paths where it returns, so that they add to its caller's and do not multiply them."""

    def joined(*arguments: Any, **options: Any) -> Any:
        returned: list[Any] = []

        def call(function: Callable[..., Any]) -> Results:
            copies = [each.copy() if _is_writable(each) else each for each in arguments]
            returned.append(result := function(*copies, **options))
            if result is None or _form(result) != _form(returned[0]) or _elements(copies) != _elements(arguments):
                raise _CannotJoin
            return [*np.array(result, object).ravel(), 0.0]  # the last is NaN only where the helper raises

        with suppress(_CannotJoin):
            if all(map(_is_known, arguments)) and all(isinstance(each, _NUMBERS) for each in options.values()):
                paths = _Paths(call, function)
                results = paths.follow([])
                if results:
                    raising.get().append(results.pop() != 0)
                if results and paths.count == 1:
                    return returned[0]
                if results and not all(isinstance(each, int) for each in returned):  # those may be indices
                    kind, shape = _form(returned[0])
                    array = np.array(results, object).reshape(shape)
                    return array if kind is np.ndarray else kind(array.tolist()) if shape else array.item()
        return function(*arguments, **options)

    return joined


def _is_writable(value: Any) -> bool:
    return type(value) is list or (isinstance(value, np.ndarray) and value.flags.writeable)


def _is_known(value: Any) -> bool:
    """Whether an argument cannot be changed, or is one whose change would be noticed."""
    if type(value) in (list, tuple):
        return all(isinstance(each, _NUMBERS) for each in value)
    return isinstance(value, (*_NUMBERS, str, np.ndarray)) or type(value).__setattr__ is refuse_change


def _elements(values: Iterable[Any]) -> list[Any]:
    numbers = (each for value in values if _is_writable(value) for each in np.array(value, object).ravel())
    return [id(each) if isinstance(each, Symbol) else each for each in numbers]


def _form(result: Any) -> tuple[Any, tuple[int, ...]]:
    """The type and the shape of a number, an array, or a list or tuple of numbers."""
    if isinstance(result, _NUMBERS):
        return float, ()
    if type(result) not in (list, tuple, np.ndarray) or not _is_known(result):
        raise _CannotJoin
    return type(result), np.shape(result)


def _is_raised_on_purpose(error: Exception) -> bool:
    """Whether an error comes from a `raise` or an `assert` of the user's, whose copied functions have no `__file__`."""
    last = error.__traceback__
    while last and last.tb_next:
        last = last.tb_next
    if not last or "__file__" in last.tb_frame.f_globals:
        return False
    return dis.opname[last.tb_frame.f_code.co_code[last.tb_lasti]] == "RAISE_VARARGS"


def _explanation(error: BaseException, name: str, files: set[str]) -> str:
    frames = [(frame.f_code.co_filename, line) for frame, line in traceback.walk_tb(error.__traceback__)]
    places = [place for place in frames if place[0] in files]
    if isinstance(error, Untraceable):
        cause, *stated = error.args
        places += stated
    elif "read-only" in str(error):
        cause = "it writes into an array that outlasts the call"
    else:
        cause = f"on symbols it fails with {type(error).__name__}: {str(error).rstrip('.'):.120}"
    if not places:
        return f"{name}: {cause}"
    file, line = places[-1]
    text = linecache.getline(file, line).strip()
    return f"{PurePath(file).name}, line {line}{f' (`{text:.80}`)' if text else ''}: {cause}"
