"""Recording the operations that a function runs, its backward pass included, to run them again without the function.

On a batch of 32, Python, modules and autograd take longer than a small network's arithmetic.
"""

import functools
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any, Generic, Literal, NamedTuple, TypeVar

import torch
from torch import Tensor

from dqn_core.capture.cuda_graph import GraphProgram, GraphRecorder, fresh_copies, one_at_a_time, run_eagerly
from dqn_core.capture.native.builder import Unsupported
from dqn_core.capture.native.program import NativeProgram
from dqn_core.capture.recording import is_recording, refiller, say_once, tensors_in
from dqn_core.capture.torch_program import TorchRecorder

Argument = TypeVar("Argument")
Result = TypeVar("Result")

Kernels = Literal["torch", "cuda_graphs", "native"]
"""`torch` and `cuda_graphs` run the function's own kernels. `native` compiles for the CPU, and rounds otherwise."""


class BoundCall(NamedTuple):
    """A captured function that is tied to one argument, whose tensors change in place."""

    run: Callable[[], None]
    result: Any
    """What each call of `run` overwrites."""


class Captured(Generic[Argument, Result]):
    """`function`, recorded once for each layout of its argument, a nest of dicts, tuples and dataclasses of tensors.

    Python values, and so branches, are frozen as they were in the recording. Other tensors that the function reads,
    such as weights, are followed as long as they change in place. A function with an operation that has no native
    kernel runs on torch's alone.
    """

    def __init__(self, function: Callable[[Argument], Result], kernels: Kernels = "torch") -> None:
        self._function, self._kernels = function, kernels
        self.programs: dict[tuple[Any, ...], Callable[..., Result]] = {}
        self.fell_back = False
        """Whether native kernels were asked for, and a program runs on torch's."""

    def __call__(self, argument: Argument) -> Result:
        if is_recording():  # it becomes a part of the function that calls it
            return self._function(argument)
        tensors = tensors_in(argument)
        layout = _layout_of(tensors)
        if program := self.programs.get(layout):
            return program(*tensors)
        device = next((tensor.device for tensor in tensors if not tensor.is_cpu), torch.device("cpu"))
        if all(tensor.device == device and not _is_expanded(tensor) for tensor in tensors):
            self.programs[layout], result = self._capture(argument)
            return result

        def copies(*tensors: Tensor) -> Iterator[Tensor]:
            """Put all on one device, unexpanded. A CUDA graph would keep the first value of a number on the CPU."""
            return (tensor.to(device).contiguous() if _is_expanded(tensor) else tensor.to(device) for tensor in tensors)

        inner, result = self._capture(refiller(argument)(copies(*tensors)))
        self.programs[layout] = lambda *tensors: inner(*copies(*tensors))
        return result

    def bound(self, argument: Argument) -> BoundCall | None:
        """Tie the function, without gradients, to `argument`. None unless it runs on native kernels."""
        with torch.no_grad():
            native = self._native_program(argument)
        return BoundCall(*native.bound(*tensors_in(argument))) if native else None

    def each(self, argument: Argument, count: int) -> Result:
        """Cut the argument's tensors into `count` equal chunks, call the function on each in turn, and stack the
        results' tensors. On native kernels it is one call."""
        tensors, refill = tensors_in(argument), refiller(argument)
        if native := self._native_program(refill(tensor[: len(tensor) // count] for tensor in tensors)):
            stacked: Result = native.each(count, *tensors)
            return stacked
        results = [self(refill(iter(chunks))) for chunks in zip(*(x.chunk(count) for x in tensors), strict=True)]
        stacked = refiller(results[0])(map(torch.stack, zip(*map(tensors_in, results), strict=True)))
        return stacked

    def _native_program(self, argument: Argument) -> NativeProgram | None:
        """The native program for this layout, which is not run. If there is none, an ordinary call says why."""
        tensors = tensors_in(argument)
        layout = _layout_of(tensors)
        if self._kernels == "native" and layout not in self.programs and not any(map(_is_expanded, tensors)):
            with suppress(Unsupported):
                self.programs[layout] = NativeProgram(self._function, argument)
        return program if isinstance(program := self.programs.get(layout), NativeProgram) else None

    def _capture(self, argument: Argument) -> tuple[Callable[..., Result], Result]:
        if self._kernels == "cuda_graphs":
            return self._capture_for_graph(argument)
        tensors = tensors_in(argument)
        if self._kernels == "native":
            try:
                native = NativeProgram(self._function, argument)
            except Unsupported as missing:
                self.fell_back = True
                say_once(f"There is no native kernel for {missing}, so what uses it runs on torch's slower ones.")
            else:
                return native, native(*tensors)
        with TorchRecorder(tensors) as recorder:
            result = self._function(argument)
        return recorder.program(result), result

    def _capture_for_graph(self, argument: Argument) -> tuple[Callable[..., Result], Result]:
        tensors = fresh_copies(tensors_in(argument))
        with one_at_a_time, GraphRecorder(tensors) as recorder:
            result = self._function(refiller(argument)(iter(tensors)))
        program = recorder.program(result)
        if len(recorder.devices) > 1:
            say_once("A captured function uses a tensor on the CPU, so it cannot be a CUDA graph, and is slower.")
            return functools.partial(run_eagerly, program), result
        return GraphProgram(program, recorder.state()), result


def _layout_of(tensors: list[Tensor]) -> tuple[Any, ...]:
    return tuple([(tensor.shape, tensor.stride(), tensor.dtype) for tensor in tensors])


def _is_expanded(tensor: Tensor) -> bool:
    return any(stride == 0 and size > 1 for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
