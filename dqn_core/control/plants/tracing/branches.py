"""Recording a function of the user's along every one of its branches."""

import dis
import linecache
import math
import traceback
from collections.abc import Callable
from pathlib import PurePath
from typing import Any

from dqn_core.control.plants.tracing.adapting import Adapter
from dqn_core.control.plants.tracing.symbols import Symbol, Untraceable, apply, decide

_MAX_PATHS = 1024
_MAX_CONDITIONS = 200  # on one path

Results = list[Any] | None
"""The numbers that a path returns, or None for one that raises an error or cannot be reached."""


class NotCompiled(Exception):
    """A plant runs in Python. The message says why, and where."""


def record(function: Any, name: str, call: Callable[[Any], Results]) -> list[Any]:
    """The results of `call(function)` for all values of its symbols. They are NaN where it raises an error."""
    adapter = Adapter(function)
    try:
        results = _Paths(call, adapter.adapt(function)).follow([])
        if results is None:
            raise Untraceable("it returns nothing")
    except (Untraceable, Exception) as error:
        raise NotCompiled(_explanation(error, name, adapter.files)) from None
    return results


class _Paths:
    def __init__(self, call: Callable[[Any], Results], function: Any) -> None:
        self._call, self._function, self._count = call, function, 0

    def follow(self, answers: list[bool]) -> Results:
        """The results on all paths whose first conditions get these answers."""
        met: dict[int, tuple[Symbol, bool]] = {}
        self._count += 1

        def answer(condition: Symbol) -> bool:
            if len(met) > _MAX_CONDITIONS:
                raise Untraceable("the length of a loop depends on a number that changes")
            if self._count > _MAX_PATHS:
                raise Untraceable(f"its conditions make over {_MAX_PATHS:,} paths. max, min and np.where make none")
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
        token = decide.set(answer)
        try:
            return self._call(self._function)
        except Exception as error:
            if isinstance(error, UnboundLocalError | ZeroDivisionError) or _is_raised_on_purpose(error):
                return None
            raise
        finally:
            decide.reset(token)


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
