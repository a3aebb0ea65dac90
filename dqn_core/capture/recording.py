"""What every way of capturing needs: seeing torch's operations, and finding the tensors in an argument."""

import functools
import logging
import threading
from collections.abc import Callable, Iterator
from typing import Any, Self

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode
from torch.utils.weak import WeakIdKeyDictionary

_recording = threading.Lock()  # torch notes in global variables that a dispatch mode is active
_READERS = (Tensor.numpy, Tensor.tolist, Tensor.__array__)
_MEASURES = (Tensor.__len__, Tensor.size, Tensor.numel, Tensor.shape.__get__)  # type: ignore[attr-defined]


class TorchOptimizerError(RuntimeError):
    """A recorded function stepped one of torch.optim's optimisers, whose Python state a recording cannot follow."""


class _RefusingReads(TorchFunctionMode):
    """Refuses the ways to read a tensor's values without an operation, since a recording would keep the first ones."""

    def __init__(self) -> None:
        self.selections = WeakIdKeyDictionary()
        """Tensors such as `x[mask]`, whose size depends on values."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _READERS:
            raise RuntimeError(f"A captured function cannot read a tensor's value, as {func.__name__} does.")
        if func in _MEASURES and args[0] in self.selections:
            raise RuntimeError("A captured function cannot read the size of a tensor that was selected by values.")
        return func(*args, **(kwargs or {}))


def _selects_by_value(func: OpOverload, args: Any) -> bool:
    if func is torch.ops.aten.index.Tensor:
        return any(index.dtype == torch.bool for index in tensors_in(args[1]))
    return torch.Tag.dynamic_output_shape in func.tags


class BaseRecorder(TorchDispatchMode):
    """A context in which each operation of this thread goes to `record`, autograd's backward pass included."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._reads = _RefusingReads()

    def record(self, func: OpOverload, args: Any, kwargs: dict[str, Any]) -> Any:
        """Call `func`, and return its result."""
        raise NotImplementedError

    def __enter__(self) -> Self:
        _recording.acquire()
        super().__enter__()  # type: ignore[no-untyped-call]
        self._reads.__enter__()  # type: ignore[no-untyped-call]
        return self

    def __exit__(self, *error: Any) -> None:
        self._reads.__exit__(*error)  # type: ignore[no-untyped-call]
        super().__exit__(*error)  # type: ignore[no-untyped-call]
        _recording.release()

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or torch would import its compiler, which takes seconds

    def __torch_dispatch__(self, func: OpOverload, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.Tag.data_dependent_output in func.tags:
            raise RuntimeError(f"A captured function cannot read a tensor's value, as {func} does.")
        if func.namespace == "profiler":
            if str(args[0]).startswith("Optimizer."):  # torch.optim's classes label their methods so
                raise TorchOptimizerError("A captured function cannot step a torch.optim optimiser.")
            return func(*args, **(kwargs or {}))
        # Each call needs its own `torch.tensor(...)`, which it may change. NumPy's memory, not resizable, stays shared.
        if func is torch.ops.aten.lift_fresh.default and args[0].untyped_storage().resizable():
            func = torch.ops.aten.clone.default
        result = self.record(func, args, kwargs or {})
        for tensor in tensors_in(result) if _selects_by_value(func, args) else ():
            self._reads.selections[tensor] = True
        return result


@functools.cache
def say_once(message: str) -> None:
    logging.getLogger(__name__).info(message)


def is_recording() -> bool:
    """Whether this thread is being recorded."""
    return isinstance(_get_current_dispatch_mode(), BaseRecorder)


def tensors_in(nest: Any) -> list[Tensor]:
    """The tensors in dicts, lists, tuples and dataclasses, in order."""
    if isinstance(nest, Tensor):
        return [nest]
    if isinstance(nest, dict):
        nest = nest.values()
    elif not isinstance(nest, (tuple, list)):
        nest = vars(nest).values() if hasattr(nest, "__dataclass_fields__") else ()
    found = []
    for item in nest:
        if isinstance(item, Tensor):
            found.append(item)
        elif item is not None:
            found += tensors_in(item)
    return found


def empty_twin(tensor: Tensor) -> Tensor:
    """An empty tensor with the very same strides, which `empty_like` does not promise."""
    return tensor.new_empty_strided(tensor.shape, tensor.stride())


def refiller(nest: Any) -> Callable[[Iterator[Tensor]], Any]:
    """Return a function that rebuilds `nest` around other tensors, given in the order of `tensors_in`."""
    if isinstance(nest, Tensor):
        return next
    if isinstance(nest, dict):
        values = {key: refiller(value) for key, value in nest.items()}
        return lambda tensors: {key: fill(tensors) for key, fill in values.items()}
    if isinstance(nest, tuple | list):
        items, build = list(map(refiller, nest)), getattr(type(nest), "_make", type(nest))
        return lambda tensors: build([fill(tensors) for fill in items])
    if hasattr(nest, "__dataclass_fields__"):
        fields, kind = refiller(vars(nest)), type(nest)
        return lambda tensors: kind(**fields(tensors))
    return lambda _: nest
