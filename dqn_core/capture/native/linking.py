"""Rendering a list of kernels as the text of one LLVM function, the last step before it is compiled.

The function takes a table of addresses: its scratch memory's, and then those of the buffers that are not temporary,
by their numbers. It returns 0, or the position of the kernel whose check has ended it, counted from 1.
"""

from collections.abc import Sequence

from dqn_core.capture.native.kernels import Buffer, Kernel, Operand, Strided
from dqn_core.capture.native.loops import Argument, render_kernel

ENTRY = "run"
_ALIGNMENT = 64


def render(kernels: Sequence[Kernel]) -> tuple[str, int]:
    """Return the text, and the bytes of scratch memory that it needs."""
    offsets, scratch_bytes = _place(kernels)
    texts: dict[str, int] = {}
    slots = sorted({0 if buffer.is_temporary else 1 + buffer.number for k in kernels for buffer, *_ in k.operands})
    body = [f"%slot{n} = getelementptr ptr, ptr %table, i64 {n}\n%base{n} = load ptr, ptr %slot{n}" for n in slots]
    for number, kernel in enumerate(kernels, 1):
        passed, arguments = _arguments(kernel)
        names: list[str] = []
        for buffer, offset, layout in passed:
            name, start = ("%base0", offsets[buffer]) if buffer.is_temporary else (f"%base{1 + buffer.number}", 0)
            if start := start + offset * layout.dtype.itemsize:
                body.append(f"%a{number}.{len(names)} = getelementptr i8, ptr {name}, i64 {start}")
            names.append(f"%a{number}.{len(names)}" if start else name)
        text = render_kernel(kernel.kind, *arguments)
        body.append(f"call void @kernel{texts.setdefault(text, len(texts))}({', '.join(f'ptr {x}' for x in names)})")
        if kernel.check:
            body += [
                f"%fault{number} = load i64, ptr {names[0]}",
                f"%fails{number} = icmp ne i64 %fault{number}, 0",
                f"br i1 %fails{number}, label %failed{number}, label %passed{number}",
                f"failed{number}:\nret i32 {number}\npassed{number}:",
            ]
    functions = [f"define internal void @kernel{number}{text}" for text, number in texts.items()]
    entry = [f"define i32 @{ENTRY}(ptr %table) noinline nounwind optnone {{", *body, "ret i32 0", "}"]
    return "\n".join(functions + entry), scratch_bytes


def _arguments(kernel: Kernel) -> tuple[list[Operand], list[Argument]]:
    """The operands whose addresses a kernel is given, and where all lie. Equal layouts in a buffer share an address."""
    firsts: dict[tuple[Buffer, Strided], tuple[int, Operand]] = {}
    arguments = []
    for operand in kernel.operands:
        parameter, first = firsts.setdefault((operand.buffer, operand.layout), (len(firsts), operand))
        arguments.append(Argument(parameter, operand.offset - first.offset, operand.layout))
    return [first for _, first in firsts.values()], arguments


def _place(kernels: Sequence[Kernel]) -> tuple[dict[Buffer, int], int]:
    """Give each temporary the lowest offset that is free while it lives, so that few cache lines are in use."""
    last_use = {operand.buffer: number for number, kernel in enumerate(kernels) for operand in kernel.operands}
    offsets: dict[Buffer, int] = {}
    live: dict[Buffer, tuple[int, int]] = {}
    total = 0
    for number, kernel in enumerate(kernels):
        for buffer, *_ in kernel.operands:
            if buffer.is_temporary and buffer not in offsets:
                size, start = -(-buffer.nbytes // _ALIGNMENT) * _ALIGNMENT, 0
                for begin, end in sorted(live.values()):
                    if begin - start >= size:
                        break
                    start = end
                offsets[buffer], live[buffer], total = start, (start, start + size), max(total, start + size)
        live = {buffer: span for buffer, span in live.items() if last_use[buffer] > number}
    return offsets, total
