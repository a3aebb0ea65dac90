"""Noticing when an attribute changes after a capture has frozen its value."""

import inspect
import itertools
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from dqn_core.capture.capture import Argument, BoundCall, Captured, Kernels, Result
from dqn_core.errors import RunError

_FROZEN = (bool, int, float, str, type(None), np.generic, Tensor)
_WATCHING = threading.RLock()  # watching patches classes, which all threads share


class GuardedCapture(Captured[Argument, Result]):
    """A user's captured function, which fails rather than run with an old value of an attribute that it has read.

    The attributes are those of the algorithm, of modules, and of the user's own objects that these lead to.
    Attributes that the function sets itself are its working variables, and are left to the trial.
    The check is made at every `period`-th call.
    """

    def __init__(self, function: Callable[[Argument], Result], kernels: Kernels, algorithm: Any, period: int) -> None:
        super().__init__(self._watched, kernels)
        self._unwatched, self._algorithm = function, algorithm
        self._countdown = itertools.cycle(range(period))
        self._reads: dict[tuple[int, str], tuple[Any, str, Any]] = {}

    def __call__(self, argument: Argument) -> Result:
        if not next(self._countdown):
            self._check()
        return super().__call__(argument)

    def bound(self, argument: Argument) -> BoundCall | None:
        if not (unguarded := super().bound(argument)):
            return None

        def run() -> None:
            if not next(self._countdown):
                self._check()
            unguarded.run()

        return BoundCall(run, unguarded.result)

    def each(self, argument: Argument, count: int) -> Result:
        self._check()
        return super().each(argument, count)

    def _check(self) -> None:
        for owner, name, frozen in self._reads.values():
            if (value := getattr(owner, name)) is not frozen and not _is_same(value, frozen):
                where = "self" if owner is self._algorithm else type(owner).__name__
                raise RunError(
                    f"agent.kind: '{self._algorithm.spec.agent.kind}' sets capture, but {where}.{name} has changed "
                    "since its captured code read it. Capture freezes Python values: pass this one as a tensor in "
                    "batch.extra, keep it in a tensor that changes in place, or unset capture."
                )

    def _watched(self, argument: Argument) -> Result:
        """Run the function, as only a recording does, and note what it reads."""
        thread, watched = threading.get_ident(), set()
        written: dict[tuple[int, str], Any] = {}  # it holds the owners, so that no id is used twice

        def watch(kind: Any) -> None:
            plain_read, plain_write = kind.__getattribute__, kind.__setattr__

            def read(owner: Any, name: str) -> Any:
                value = plain_read(owner, name)
                if threading.get_ident() != thread or name.startswith("__") or name == "training":
                    return value  # the function itself switches modes
                if isinstance(value, _FROZEN):
                    if inspect.getattr_static(owner, name, self) is value:  # and so no property's
                        self._reads[id(owner), name] = owner, name, value
                elif type(value) not in watched and _may_be_users(value):
                    watch(type(value))
                return value

            def write(owner: Any, name: str, value: Any) -> None:
                plain_write(owner, name, value)
                if threading.get_ident() == thread:
                    written[id(owner), name] = owner

            watched.add(kind)
            with suppress(TypeError):  # a class that is written in C
                restoring.enter_context(_replacing(kind, "__getattribute__", read))
                restoring.enter_context(_replacing(kind, "__setattr__", write))

        with _WATCHING, ExitStack() as restoring:
            watch(type(self._algorithm))
            watch(nn.Module)
            result = self._unwatched(argument)
        self._reads = {key: read for key, read in self._reads.items() if key not in written}
        return result


@contextmanager
def _replacing(kind: type, name: str, method: Any) -> Iterator[None]:
    own = vars(kind).get(name)
    setattr(kind, name, method)
    try:
        yield
    finally:
        if own:
            setattr(kind, name, own)
        else:
            delattr(kind, name)


def _may_be_users(value: Any) -> bool:
    return not isinstance(value, nn.Module | type) and not type(value).__module__.startswith(("dqn_core.", "torch."))


def _is_same(value: Any, frozen: Any) -> bool:
    if isinstance(value, Tensor) or isinstance(frozen, Tensor):
        return isinstance(value, Tensor) and isinstance(frozen, Tensor) and torch.equal(value, frozen)
    return isinstance(value, _FROZEN) and bool(value == frozen)
