"""Recording a function as kernel calls, and calling the compiled result."""

import ctypes
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload

from dqn_core.capture.native.builder import Builder, Unsupported, memory_of
from dqn_core.capture.native.jit import compiled, has_wide_vectors
from dqn_core.capture.native.linking import link
from dqn_core.capture.native.operations import can_lower, lower, secretly_written
from dqn_core.capture.recording import Recording, empty_twin, refiller, tensors_in
from dqn_core.errors import Stopped


class NativeProgram:
    """A compiled function of tensors that are laid out like the recorded ones. Only one thread may call it."""

    def __init__(self, function: Callable[[Any], Any], argument: Any) -> None:
        """Recording changes no tensor, also when it raises `Unsupported`."""
        has_gradients = torch.is_grad_enabled()
        # In inference mode, operations reach a recorder before they are broken down.
        with torch.inference_mode(False), torch.set_grad_enabled(has_gradients):
            inputs = [empty_twin(tensor).copy_(tensor) for tensor in tensors_in(argument)]
            recorder = _Recorder()
            try:
                with recorder:
                    result = function(refiller(argument)(iter(inputs)))
            finally:
                recorder.undo()
        with _or_unsupported("one of its operations"):
            outputs = _own_memory(recorder.builder, tensors_in(result))
            source, scratch_bytes, self._fixed, self._checks = link(recorder.builder, [*inputs, *outputs])
            self._run, self._refill = compiled(source), refiller(result)
        self._allocators = list(map(_allocator, outputs))
        self._scratch = torch.empty(scratch_bytes, dtype=torch.uint8)
        self._passed = slice(1, 1 + len(inputs) + len(outputs))
        addresses = [tensor.untyped_storage().data_ptr() for tensor in (self._scratch, *inputs, *outputs, *self._fixed)]
        self._table = (ctypes.c_uint64 * len(addresses))(*addresses)

    def __call__(self, *inputs: Tensor) -> Any:
        outputs = [allocate() for allocate in self._allocators]
        self._table[self._passed] = list(map(Tensor.data_ptr, (*inputs, *outputs)))
        if number := self._run(self._table):
            check = self._checks[number - 1]
            assert check.fail
            check.fail(int(check.tensors[0].flatten()[0]))
        return self._refill(iter(outputs))


@contextmanager
def _or_unsupported(what: str) -> Iterator[None]:
    """torch's operations have more forms than our kernels, and what torch has just run is no fault of the user's."""
    try:
        yield
    except (Unsupported, Stopped):
        raise
    except Exception as error:
        raise Unsupported(what) from error


def _allocator(like: Tensor) -> Callable[[], Tensor]:
    shape, strides, dtype = tuple(like.shape), like.stride(), like.dtype
    return lambda: torch.empty_strided(shape, strides, dtype=dtype)


def _own_memory(builder: Builder, results: Sequence[Tensor]) -> list[Tensor]:
    """Each result, or a copy of it unless it alone fills a temporary."""
    free, outputs = set(builder.temporaries), []
    for result in results:
        is_dense = torch.empty_like(result).stride() == result.stride()
        if not (memory_of(result) in free and is_dense and result.nbytes == result.untyped_storage().nbytes()):
            result = builder.copy(builder.temporary(torch.empty_like(result)), result)
        free.discard(memory_of(result))
        outputs.append(result)
    return outputs


class _Recorder(Recording):
    def __init__(self) -> None:
        super().__init__()
        self.builder = Builder(has_wide_vectors())
        self._overwritten: list[tuple[Tensor, Tensor]] = []

    def record(self, func: OpOverload, args: Any, kwargs: dict[str, Any]) -> Any:
        schema, builder, name = func._schema, self.builder, func.overloadpacket.__name__.rstrip("_")
        is_view = func.is_view or name == "_unsafe_view"
        if torch.Tag.inplace_view in func.tags:
            return func(*args, **kwargs)
        if not (is_view or can_lower(name)) or any(each.is_out for each in schema.arguments):
            raise Unsupported(func)  # before it runs, since not every operation declares what it changes
        given = [*args, *(kwargs.get(each.name, each.default_value) for each in schema.arguments[len(args) :])]
        written = [value for value, each in zip(given, schema.arguments, strict=True) if each.is_write]
        for tensor in tensors_in([written, secretly_written(name, given)]):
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
        """Recording has run torch's kernels, which round otherwise than ours."""
        for tensor, before in reversed(self._overwritten):
            tensor.copy_(before)
