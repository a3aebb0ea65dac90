"""A recorded program as a CUDA graph, which launches all its kernels in one call, once it has passed a check."""

import gc
import logging
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload

from dqn_core.capture.recording import empty_twin, refiller, tensors_in
from dqn_core.capture.torch_program import TorchRecorder

logger = logging.getLogger(__name__)

Program = Callable[..., Any]

one_at_a_time = threading.Lock()
"""Held while a program is launched. During a capture, torch lets no other thread begin one or draw random numbers."""

_CHECKED_CALLS = 2  # memory that a graph fails to clear shows only in the second


@dataclass(frozen=True)
class ProgramState:
    """All that a program may change, such as weights, an optimiser's moments and random number generators."""

    tensors: list[Tensor]
    generators: list[torch.Generator]

    def save(self) -> list[Tensor]:
        return [*(memory.clone() for memory in self._memory()), *(each.get_state() for each in self.generators)]

    def restore(self, saved: list[Tensor]) -> None:
        values = iter(saved)
        for memory in self._memory():
            memory.copy_(next(values))
        for generator in self.generators:
            generator.set_state(next(values))

    def _memory(self) -> list[Tensor]:
        """The bytes under the tensors, once for all views of them. Autograd does not see writes to these."""
        sharing = {tensor.untyped_storage().data_ptr(): tensor for tensor in self.tensors}
        return [
            torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())
            for tensor in sharing.values()
        ]


class GraphRecorder(TorchRecorder):
    """A recorder that also finds the program's `ProgramState`."""

    _draws = False

    def record(self, func: OpOverload, args: Any, kwargs: dict[str, Any]) -> Any:
        self._draws |= torch.Tag.nondeterministic_seeded in func.tags
        return super().record(func, args, kwargs)

    def state(self) -> ProgramState:
        """Return all that the program may change. Each tensor counts, since batch norm does not declare its writes."""
        held = list(self.constants.values())
        generators = [value for value in held if isinstance(value, torch.Generator)]
        if self._draws:  # or else another thread may be seeding it
            generators += map(_default_generator, self.devices)
        return ProgramState(tensors_in(held), generators)


class GraphProgram:
    """Runs a program as a CUDA graph, which its first call captures and checks. cuBLAS and cuDNN must have run before.

    The graph must match the program bit for bit, because the first call of a new process runs without one.
    """

    def __init__(self, program: Program, state: ProgramState) -> None:
        self._program, self._state = program, state
        self._run: Program | None = None

    def __call__(self, *inputs: Tensor) -> Any:
        if self._run is None:
            with one_at_a_time, torch.inference_mode(False), torch.no_grad():
                graph = self._checked_graph(inputs)
            self._run = partial(_locked, graph) if graph else partial(run_eagerly, self._program)
        return self._run(*inputs)

    def _checked_graph(self, inputs: Sequence[Tensor]) -> Program | None:
        """Capture a graph and compare it with the program, leaving the state as it was. None if it fails."""
        try:
            graph = _as_graph(self._program, inputs)
            if all(map(torch.equal, self._effects(self._program, inputs), self._effects(graph, inputs))):
                return graph
            problem = "gave other results than its kernels do on their own"
        except RuntimeError as error:
            problem = f"could not be captured and run ({''.join(str(error).splitlines()[:1])})"
        logger.warning("A CUDA graph %s. It is not used: its kernels are launched one by one, more slowly.", problem)
        return None

    def _effects(self, program: Program, inputs: Sequence[Tensor]) -> list[Tensor]:
        """The bytes of a few calls' results, and of the state after them. The calls are then undone."""
        before = self._state.save()
        try:
            results: list[Tensor] = []
            for _ in range(_CHECKED_CALLS):
                results += map(_bytes, tensors_in(program(*fresh_copies(inputs))))
            return results + self._state.save()
        finally:
            self._state.restore(before)


def fresh_copies(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Copies that are aligned as a graph's inputs are. cuBLAS may pick other kernels for a slice of a larger tensor."""
    return [empty_twin(tensor).copy_(tensor) for tensor in tensors]


def run_eagerly(program: Program, *inputs: Tensor) -> Any:
    """Launch the kernels one by one, beside programs that are graphs."""
    return _locked(program, *fresh_copies(inputs))


def _locked(program: Program, *inputs: Tensor) -> Any:
    with one_at_a_time:
        return program(*inputs)


def _as_graph(program: Program, inputs: Sequence[Tensor]) -> Program:
    places = fresh_copies(inputs)
    replay, result = capture_graph(program, places)
    outputs, refill = tensors_in(result), refiller(result)

    def run(*inputs: Tensor) -> Any:
        for place, tensor in zip(places, inputs, strict=True):
            place.copy_(tensor)
        replay()
        return refill(output.clone() for output in outputs)  # the next call writes over them

    return run


def capture_graph(program: Program, places: list[Tensor]) -> tuple[Callable[[], None], Any]:
    """Return a function that replays the program on `places`, and the result that it fills in. No kernel runs yet."""
    with torch.cuda.device(places[0].device):
        graph = torch.cuda.CUDAGraph()
        # cuBLAS has a workspace for each stream, which graphs that run side by side must not share. torch hands out
        # the same 32 streams of a priority in turn, so this one takes another priority than the caller's.
        stream = torch.cuda.Stream(priority=-1)
        # If the capture fails, `graph` leaves this thread on its stream, so the outer context restores the old one.
        with (
            _without_garbage(),
            torch.cuda.stream(stream),
            torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"),
        ):
            result = program(*places)
    return graph.replay, result


@contextmanager
def _without_garbage() -> Iterator[None]:
    """Collect garbage now, and none within: destroying a graph spoils a capture, or frees a later one's workspace."""
    was_enabled = gc.isenabled()
    gc.collect()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _default_generator(device: torch.device) -> torch.Generator:
    return torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator


def _bytes(tensor: Tensor) -> Tensor:
    """A copy that can be compared bit for bit, NaN included."""
    return tensor.clone(memory_format=torch.contiguous_format).view(-1).view(torch.uint8)
