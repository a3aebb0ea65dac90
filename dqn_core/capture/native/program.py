"""A function as machine code: it is recorded, described as kernels, rendered as LLVM's text, and compiled."""

import ctypes
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch._ops import OpOverload

from dqn_core.capture.native.builder import Builder, Unsupported, memory_of
from dqn_core.capture.native.jit import compiled, has_wide_vectors
from dqn_core.capture.native.linking import render
from dqn_core.capture.native.operations import LOWERED, lower
from dqn_core.capture.native.passes import optimize
from dqn_core.capture.native.repeat import run_on_each
from dqn_core.capture.recording import BaseRecorder, empty_twin, refiller, tensors_in
from dqn_core.errors import Stopped


class NativeProgram:
    """A compiled function of tensors that are laid out like the recorded ones. Only one thread may call it."""

    def __init__(self, function: Callable[[Any], Any], argument: Any) -> None:
        """Record and compile `function`. No tensor is left changed, even if this raises `Unsupported`."""
        has_gradients = torch.is_grad_enabled()
        # In inference mode, operations reach a recorder before they are broken down.
        with torch.inference_mode(False), torch.set_grad_enabled(has_gradients):
            inputs = [empty_twin(tensor).copy_(tensor) for tensor in tensors_in(argument)]
            recorder = _NativeRecorder()
            try:
                with recorder:
                    result = function(refiller(argument)(iter(inputs)))
            finally:
                recorder.undo()
        with _or_unsupported("one of its operations"):
            outputs = _own_memory(recorder.builder, tensors_in(result))
            kernels, buffers = recorder.builder.describe([*inputs, *outputs])
            self.kernels = optimize(kernels)
            source, scratch_bytes = render(self.kernels)
            self._run, self._refill = compiled(source), refiller(result)
        self._output_layouts = layouts = [(tuple(x.shape), x.stride(), x.dtype) for x in outputs]
        self._allocators = [
            partial(torch.empty_strided, shape, stride, dtype=dtype) for shape, stride, dtype in layouts
        ]
        self._scratch = torch.empty(scratch_bytes, dtype=torch.uint8)
        addresses = [tensor.untyped_storage().data_ptr() for tensor in (self._scratch, *buffers)]
        self._table = (ctypes.c_uint64 * len(addresses))(*addresses)
        self._passed = slice(1, 1 + len(inputs) + len(outputs))
        self._kept_alive = buffers[len(inputs) + len(outputs) :]

    def __call__(self, *inputs: Tensor) -> Any:
        outputs = [allocate() for allocate in self._allocators]
        self._table[self._passed] = list(map(Tensor.data_ptr, (*inputs, *outputs)))
        if position := self._run(self._table):
            self._raise_index_error(position, self._table)
        return self._refill(iter(outputs))

    def bound(self, *inputs: Tensor) -> tuple[Callable[[], None], Any]:
        """Return a function that runs on whatever these tensors then hold, and the result that it overwrites."""
        outputs = [allocate() for allocate in self._allocators]
        passed, table, run = (*inputs, *outputs), type(self._table).from_buffer_copy(self._table), self._run
        table[self._passed] = list(map(Tensor.data_ptr, passed))

        def call(_kept_alive: object = passed) -> None:
            if position := run(table):
                self._raise_index_error(position, table)

        return call, self._refill(iter(outputs))

    def each(self, count: int, *inputs: Tensor) -> Any:
        """Run on each of `count` equal chunks of the tensors in turn. The results gain a first axis of that size."""
        outputs = [
            torch.empty_strided((count, *shape), (math.prod(shape), *stride), dtype=dtype)
            for shape, stride, dtype in self._output_layouts
        ]
        passed = (*inputs, *outputs)
        strides = [len(tensor) // count * tensor.stride(0) * tensor.itemsize for tensor in passed]
        tables = np.tile(np.frombuffer(memoryview(self._table), np.int64), (count, 1))
        tables[:, self._passed] = np.arange(count)[:, None] * strides + list(map(Tensor.data_ptr, passed))
        position, done = run_on_each(self._run, tables)
        if position:
            self._raise_index_error(position, tables[done].tolist())
        return self._refill(iter(outputs))

    def _raise_index_error(self, position: int, table: Any) -> None:
        """Give torch the index that a check has found out of range, so that the error is torch's own."""
        failed = self.kernels[position - 1]
        assert failed.check
        found = failed.outputs[0]
        index = ctypes.c_int64.from_address(table[1 + found.buffer.number]).value
        torch.zeros(()).expand(failed.check.shape).gather(failed.check.dim, torch.full(found.layout.shape, index))


@contextmanager
def _or_unsupported(what: str) -> Iterator[None]:
    """Turn any error into `Unsupported`: torch has just run the operation, so our kernels lack this form of it."""
    try:
        yield
    except (Unsupported, Stopped):
        raise
    except Exception as error:
        raise Unsupported(what) from error


def _own_memory(builder: Builder, results: Sequence[Tensor]) -> list[Tensor]:
    """Give each result a buffer of its own, by copying those that do not fill a temporary alone."""
    free, outputs = set(builder.temporaries), []
    for result in results:
        is_dense = torch.empty_like(result).stride() == result.stride()
        if not (memory_of(result) in free and is_dense and result.nbytes == result.untyped_storage().nbytes()):
            result = builder.copy(builder.temporary(torch.empty_like(result)), result)
        free.discard(memory_of(result))
        outputs.append(result)
    return outputs


class _NativeRecorder(BaseRecorder):
    def __init__(self) -> None:
        super().__init__()
        self.builder = Builder(has_wide_vectors())
        self._overwritten: list[tuple[Tensor, Tensor]] = []

    def record(self, func: OpOverload, args: Any, kwargs: dict[str, Any]) -> Any:
        schema, builder, name = func._schema, self.builder, func.overloadpacket.__name__.rstrip("_")
        is_view = func.is_view or name == "_unsafe_view"
        if torch.Tag.inplace_view in func.tags:
            return func(*args, **kwargs)
        if not (is_view or name.removeprefix("_foreach_") in LOWERED) or any(each.is_out for each in schema.arguments):
            raise Unsupported(func)  # before it runs, since not every operation declares what it changes
        given = [*args, *(kwargs.get(each.name, each.default_value) for each in schema.arguments[len(args) :])]
        written = [value for value, each in zip(given, schema.arguments, strict=True) if each.is_write]
        statistics = given[3:5] if name == "native_batch_norm" else []  # it writes them, but its schema does not say so
        for tensor in tensors_in([written, statistics]):
            if memory_of(tensor) not in builder.temporaries:
                self._overwritten.append((tensor.detach(), tensor.detach().clone()))
        result = func(*args, **kwargs)
        known = set(map(memory_of, tensors_in(given)))
        made = [builder.temporary(tensor) for tensor in tensors_in(result) if memory_of(tensor) not in known]
        if made or written:
            with torch.no_grad(), _or_unsupported(f"this form of {func}"):
                lower(builder, name, given[0] if written else result, given)
        return result

    def undo(self) -> None:
        """Restore what the recording has changed, since it ran torch's kernels, which round otherwise than ours."""
        for tensor, before in reversed(self._overwritten):
            tensor.copy_(before)
