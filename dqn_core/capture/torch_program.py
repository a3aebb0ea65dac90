"""Recording torch's own kernels as a Python function that calls them again, in the same order."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils.weak import WeakIdKeyDictionary

from dqn_core.capture.recording import BaseRecorder, tensors_in


def _memory(tensor: Tensor) -> StorageWeakRef:
    return StorageWeakRef(tensor.untyped_storage())


class _Line(NamedTuple):
    """One kernel call, as Python source."""

    outputs: list[str]
    inputs: set[str]
    source: str
    mutates: bool


class TorchRecorder(BaseRecorder):
    def __init__(self, arguments: Sequence[Tensor]) -> None:
        super().__init__()
        self.devices: set[torch.device] = set()
        """The devices of all tensors that the operations take or give."""
        self._lines: list[_Line] = []
        self.constants: dict[str, Any] = {}
        """The tensors and other values that the program refers to, by their names in its source."""
        self._names = WeakIdKeyDictionary()
        self._variables = 0
        self._variable_memory: set[StorageWeakRef] = set()
        self._arguments = [self._variable(tensor) for tensor in arguments]
        if len(self._names) < len(arguments):
            raise RuntimeError("The argument of a captured function cannot hold one tensor twice.")

    def record(self, func: OpOverload, args: Any, kwargs: dict[str, Any]) -> Any:
        result = func(*args, **kwargs)
        self.devices.update(tensor.device for tensor in tensors_in((args, kwargs, result)))
        inputs: set[str] = set()
        sources = [self._source(value, inputs) for value in args]
        sources += [f"{key}={self._source(value, inputs)}" for key, value in kwargs.items()]
        if func is torch.ops.aten.detach.default or (func.is_view and result is args[0]):
            self._names[result] = sources[0]
        elif func.is_view and not inputs and isinstance(result, Tensor) and _memory(result) == _memory(args[0]):
            self._names[result] = self._constant(result.detach())  # a view of a weight follows it
        elif func._schema.is_mutable and (result is None or result is args[0]):
            self._lines.append(_Line([], inputs, f"{self._constant(func._op)}({', '.join(sources)})", True))
        else:
            several = isinstance(result, tuple | list)
            outputs = [self._variable(value) for value in (result if several else [result])]
            targets = f"[{', '.join(outputs)}]" if several else outputs[0]
            source = f"{targets} = {self._constant(func._op)}({', '.join(sources)})"
            self._lines.append(_Line(outputs, inputs, source, func._schema.is_mutable))
        return result

    def program(self, result: Any) -> Callable[..., Any]:
        """A function of the argument's tensors. It leaves out what `result` does not need, and frees the rest early."""
        needed: set[str] = set()
        body = [f"return {self._source(result, needed)}"]
        for line in reversed(self._lines):
            if line.mutates or needed.intersection(line.outputs):
                if done := sorted(line.inputs - needed):
                    body.append(f"del {', '.join(done)}")
                body.append(line.source)
                needed |= line.inputs
        scope = dict(self.constants)
        exec("\n    ".join([f"def program({', '.join(self._arguments)}):", *reversed(body)]), scope)
        program: Callable[..., Any] = scope["program"]
        return program

    def _variable(self, tensor: Tensor | None) -> str:
        self._variables += 1
        name = f"t{self._variables}"
        if tensor is not None:
            self._names[tensor] = name
            self._variable_memory.add(_memory(tensor))
        return name

    def _constant(self, value: Any) -> str:
        name = f"c{len(self.constants)}"
        self.constants[name] = value
        return name

    def _source(self, value: Any, inputs: set[str]) -> str:
        """An expression for `value`. The variables in it are added to `inputs`."""
        if isinstance(value, Tensor):
            if value not in self._names:
                if _memory(value) in self._variable_memory:  # as a constant, it would silently keep its first value
                    raise RuntimeError("A captured function derived a tensor by other means than torch's operations.")
                self._names[value] = self._constant(value.detach())
            name: str = self._names[value]
            if name not in self.constants:
                inputs.add(name)
            return name
        if not tensors_in(value):
            return self._constant(value)
        if isinstance(value, dict):
            return f"{{{', '.join(f'{key!r}: {self._source(item, inputs)}' for key, item in value.items())}}}"
        items = f"[{', '.join(self._source(item, inputs) for item in value)}]"
        return f"{self._constant(type(value)._make)}({items})" if hasattr(value, "_make") else items
