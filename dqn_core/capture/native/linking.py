"""Joining kernel calls into one function.

The function takes a table of addresses, the first of which is its scratch memory. It returns 0, or the number of the
check that has ended it, counted from 1.
"""

import re
from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from dqn_core.capture.native.builder import Builder, Call, memory_of

ENTRY = "run"
_ALIGNMENT = 64
_INTRINSIC = re.compile(r"call (<\d+ x \w+>) (@llvm\.(\w+)\.\w+)")


class Linked(NamedTuple):
    source: str
    scratch_bytes: int
    fixed: list[Tensor]
    """Weights and constants. Their storages' addresses end the table."""
    checks: list[Call]


def link(builder: Builder, passed: Sequence[Tensor]) -> Linked:
    """`passed` are the arguments and results. Their storages' addresses follow that of the scratch memory."""
    slots = {memory_of(tensor): number for number, tensor in enumerate(passed, 1)}
    scratch = {key: tensor for key, tensor in builder.temporaries.items() if key not in slots}
    calls = _needed(builder.calls, scratch)
    offsets, scratch_bytes = _place(calls, scratch)
    fixed: list[Tensor] = []
    kernels: dict[str, int] = {}
    body, checks = [], []
    for number, call in enumerate(calls):
        for position, tensor in enumerate(call.tensors):
            memory, name = memory_of(tensor), f"%a{number}.{position}"
            if memory not in slots and memory not in scratch:
                fixed.append(tensor)
                slots[memory] = len(passed) + len(fixed)
            offset = offsets.get(memory, 0) + int(tensor.storage_offset()) * tensor.itemsize
            body += [
                f"{name}.slot = getelementptr ptr, ptr %table, i64 {slots.get(memory, 0)}",
                f"{name}.base = load ptr, ptr {name}.slot",
                f"{name} = getelementptr i8, ptr {name}.base, i64 {offset}",
            ]
        pointers = ", ".join(f"ptr %a{number}.{position}" for position in range(len(call.tensors)))
        body.append(f"call void @kernel{kernels.setdefault(call.kernel, len(kernels))}({pointers})")
        if call.fail:
            checks.append(call)
            body += [
                f"%fault{number} = load i64, ptr %a{number}.0",
                f"%fails{number} = icmp ne i64 %fault{number}, 0",
                f"br i1 %fails{number}, label %failed{number}, label %passed{number}",
                f"failed{number}:\nret i32 {len(checks)}\npassed{number}:",
            ]
    functions = "\n".join(f"define internal void @kernel{number}{text}" for text, number in kernels.items())
    declarations = [
        f"declare {vector} {name}({', '.join([vector] * (3 if kind == 'fma' else 1))})"
        for vector, name, kind in sorted(set(_INTRINSIC.findall(functions)))
    ]
    entry = [f"define i32 @{ENTRY}(ptr %table) noinline nounwind optnone {{", *body, "ret i32 0", "}"]
    return Linked("\n".join([*declarations, functions, *entry]), scratch_bytes, fixed, checks)


def _needed(calls: Sequence[Call], scratch: dict[int, Tensor]) -> list[Call]:
    """Leave out the calls whose outputs nothing reads."""
    read: set[int] = set()
    needed = []
    for call in reversed(calls):
        if any(key in read or key not in scratch for key in map(memory_of, call.tensors[: call.outputs])):
            read.update(map(memory_of, call.tensors[call.outputs :]))
            needed.append(call)
    return needed[::-1]


def _place(calls: Sequence[Call], scratch: dict[int, Tensor]) -> tuple[dict[int, int], int]:
    """Each temporary gets the lowest offset that is free while it lives, so that few cache lines are in use."""
    last_use = {memory_of(tensor): number for number, call in enumerate(calls) for tensor in call.tensors}
    offsets: dict[int, int] = {}
    live: dict[int, tuple[int, int]] = {}
    total = 0
    for number, call in enumerate(calls):
        for key in map(memory_of, call.tensors):
            if key in scratch and key not in offsets:
                size, start = -(-scratch[key].untyped_storage().nbytes() // _ALIGNMENT) * _ALIGNMENT, 0
                for begin, end in sorted(live.values()):
                    if begin - start >= size:
                        break
                    start = end
                offsets[key], live[key], total = start, (start, start + size), max(total, start + size)
        live = {key: span for key, span in live.items() if last_use[key] > number}
    return offsets, total
