"""Writing a function in LLVM's assembly language: loops of fixed length, and arithmetic on vectors.

Vectors are explicit, and no flag lets LLVM reorder arithmetic, so the text alone decides how results are rounded.
"""

import struct
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from dqn_core.capture.native.expressions import DTYPES, Expression, Formula, evaluate, inputs_of
from dqn_core.capture.native.kernels import Axis

TYPES = {dtype: f"i{8 * dtype.itemsize}" for dtype in DTYPES}
TYPES |= {torch.float32: "float", torch.float64: "double", torch.bool: "i1"}
_UNSIGNED = (torch.uint8, torch.bool)
_INTRINSICS = ("fma", "sqrt", "rint", "log", "cos", "fabs")
_RELATIONS = ("eq", "ne", "lt", "le", "gt", "ge")

Index = int | str
"""A number, or the name of an `i64`."""


class Function:
    """A function under construction, which takes pointers and returns nothing."""

    def __init__(self, parameters: int) -> None:
        self.parameters = [f"%p{number}" for number in range(parameters)]
        self._variables: list[str] = []
        self._lines: list[str] = []
        self._addresses: dict[str, str] = {}

    def text(self) -> str:
        """Return the function's definition, from its parameters on."""
        parameters = ", ".join(f"ptr {name}" for name in self.parameters)
        return "\n".join([f"({parameters}) noinline nounwind {{", *self._variables, *self._lines, "ret void", "}"])

    def do(self, instruction: str) -> None:
        self._lines.append(instruction)

    def let(self, instruction: str) -> str:
        name = f"%v{len(self._lines)}"
        self._lines.append(f"{name} = {instruction}")
        return name

    def address(self, base: str, element: str, index: Index) -> str:
        """Name the address of an array's element. Operands that move together share one, and so one register."""
        instruction = f"getelementptr {element}, ptr {base}, i64 {index}"
        if instruction not in self._addresses:
            self._addresses[instruction] = self.let(instruction)
        return self._addresses[instruction]

    def allocate(self, llvm_type: str) -> str:
        name = f"%s{len(self._variables)}"
        self._variables.append(f"{name} = alloca {llvm_type}")
        return name

    def loop(self, count: int, step: int = 1) -> Iterator[Index]:
        """Write a loop over 0, `step` and so on, `count` times, whose body is what the caller's `for` writes."""
        if count <= 1:
            yield from range(count)
            return
        counter, label = self.allocate("i64"), f"loop{len(self._lines)}"
        self.do(f"store i64 0, ptr {counter}\nbr label %{label}\n{label}:")
        index = self.let(f"load i64, ptr {counter}")
        yield index
        following = self.let(f"add nuw nsw i64 {index}, {step}")
        again = self.let(f"icmp ne i64 {following}, {count * step}")
        self.do(f"store i64 {following}, ptr {counter}\nbr i1 {again}, label %{label}, label %{label}end\n{label}end:")

    def chunks(self, size: int, width: int) -> Iterator[tuple[Index, int]]:
        """Yield the start and the width of each chunk of `size` elements: a loop over full ones, and then the rest."""
        for start in self.loop(size // width, width):
            yield start, width
        if size % width:
            yield size - size % width, size % width

    def set_bits(self, bits: "Vector") -> Iterator[Index]:
        """Write a loop over the positions of the bits that are set in one `int64`, from the lowest."""
        place, label, known = self.allocate("i64"), f"bits{len(self._lines)}", dict(self._addresses)

        def continue_with(rest: str) -> None:
            again = self.let(f"icmp ne i64 {rest}, 0")
            self.do(f"store i64 {rest}, ptr {place}\nbr i1 {again}, label %{label}, label %{label}end")

        continue_with(self.let(f"bitcast {bits} to i64"))
        self.do(f"{label}:")
        rest = self.let(f"load i64, ptr {place}")
        yield self.let(f"call i64 @llvm.cttz.i64(i64 {rest}, i1 true)")
        continue_with(self.let(f"and i64 {rest}, {self.let(f'sub i64 {rest}, 1')}"))
        self.do(f"{label}end:")
        self._addresses = known  # the body may never run

    def minimum(self, left: Index, right: Index) -> str:
        return self.let(f"call i64 @llvm.umin.i64(i64 {left}, i64 {right})")

    def constant(self, number: Expression, lanes: int) -> "Vector":
        literal = f"0x{struct.pack('>d', number.value).hex()}" if number.dtype.is_floating_point else int(number.value)
        return Vector(self, number.dtype, lanes, f"splat ({TYPES[number.dtype]} {literal})")

    def compute(self, formulas: Sequence[Expression], inputs: Sequence["Vector"]) -> list["Vector"]:
        """Write the instructions of the formulas, which work on each lane of the inputs."""

        def write(part: Expression, *operands: Vector) -> Vector:
            if part.operation == "constant":
                return self.constant(part, inputs[0].lanes)
            return operands[0].operate(part.operation, *operands[1:], dtype=part.dtype)

        return evaluate(formulas, inputs, write)


class Vector(NamedTuple):
    function: Function
    dtype: torch.dtype
    lanes: int
    name: str

    @property
    def type(self) -> str:
        return f"<{self.lanes} x {TYPES[self.dtype]}>"

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    def derived(self, instruction: str, dtype: torch.dtype | None = None, lanes: int | None = None) -> "Vector":
        return Vector(self.function, dtype or self.dtype, lanes or self.lanes, self.function.let(instruction))

    def apply(self, formula: Formula, *others: "Vector") -> "Vector":
        vectors = (self, *others)
        return self.function.compute([formula(*inputs_of(*(vector.dtype for vector in vectors)))], vectors)[0]

    def to(self, dtype: torch.dtype) -> "Vector":
        return self if dtype == self.dtype else self.apply(lambda x: x.to(dtype))

    def operate(self, operation: str, *others: "Vector", dtype: torch.dtype = torch.float32) -> "Vector":
        """Write one operation of an `Expression`, whose first operand is this vector and whose result has `dtype`."""
        is_float, result = self.dtype.is_floating_point, self._replace(dtype=dtype)
        if operation == "convert" and result.type == self.type:
            return result
        if operation in ("convert", "bitcast"):
            text = f"{_cast(self.dtype, dtype) if operation == 'convert' else operation} {self} to {result.type}"
        elif operation == "select":
            text = f"select {self}, {others[0]}, {others[1]}"
        elif operation in _INTRINSICS:
            arguments = ", ".join(map(str, (self, *others)))
            text = f"call {self.type} @llvm.{operation}.v{self.lanes}f{8 * dtype.itemsize}({arguments})"
        elif operation in _RELATIONS:
            text = f"{_comparison(operation, self.dtype)} {self}, {others[0].name}"
        else:
            text = f"{'f' if is_float else ''}{operation} {self}, {others[0].name}"
        return self.derived(text, dtype)

    def shuffle(self, lanes: Sequence[int], other: "Vector | None" = None) -> "Vector":
        """Pick lanes from two vectors by index, as LLVM's `shufflevector` does."""
        picked = f"<{', '.join(f'i32 {lane}' for lane in lanes)}>" if any(lanes) else "zeroinitializer"
        mask = f"<{len(lanes)} x i32> {picked}"
        return self.derived(f"shufflevector {self}, {other or f'{self.type} poison'}, {mask}", lanes=len(lanes))


def _cast(source: torch.dtype, target: torch.dtype) -> str:
    grows = source == torch.bool or target.itemsize > source.itemsize
    if source.is_floating_point:
        return "fptosi" if not target.is_floating_point else "fpext" if grows else "fptrunc"
    if target.is_floating_point:
        return "uitofp" if source in _UNSIGNED else "sitofp"
    return "trunc" if not grows else "zext" if source in _UNSIGNED else "sext"


def _comparison(relation: str, dtype: torch.dtype) -> str:
    if dtype.is_floating_point:
        return f"fcmp {'u' if relation == 'ne' else 'o'}{relation}"
    return f"icmp {'' if relation in ('eq', 'ne') else 'u' if dtype in _UNSIGNED else 's'}{relation}"


class Accumulator:
    """A vector that a loop carries."""

    def __init__(self, first: Vector) -> None:
        self._first, self._place = first, first.function.allocate(first.type)
        self.set(first)

    def get(self) -> Vector:
        return self._first.derived(f"load {self._first.type}, ptr {self._place}")

    def set(self, value: Vector) -> None:
        value.function.do(f"store {value}, ptr {self._place}")


class Pointer(NamedTuple):
    function: Function
    dtype: torch.dtype
    base: str
    offset: int = 0
    """Elements beyond `base`."""

    @property
    def _stored(self) -> torch.dtype:
        return torch.uint8 if self.dtype == torch.bool else self.dtype

    @property
    def _address(self) -> str:
        return self.function.address(self.base, TYPES[self._stored], self.offset) if self.offset else self.base

    def moved(self, index: Index, stride: int = 1) -> "Pointer":
        if isinstance(index, int):
            return Pointer(self.function, self.dtype, self.base, self.offset + index * stride)
        if not stride:
            return self
        base = self.function.address(self.base, f"[{stride} x {TYPES[self._stored]}]", index)
        return Pointer(self.function, self.dtype, base, self.offset)

    def load(self, lanes: int, stride: int = 1) -> Vector:
        """Load elements that lie `stride` apart."""
        vector = Vector(self.function, self._stored, lanes, "poison")
        if stride == 1:
            return vector.derived(f"load {vector.type}, ptr {self._address}, align 1").to(self.dtype)
        scalar = TYPES[self._stored]
        for lane in range(lanes if stride else 1):
            element = self.function.let(f"load {scalar}, ptr {self.moved(lane, stride)._address}, align 1")
            vector = vector.derived(f"insertelement {vector}, {scalar} {element}, i32 {lane}")
        return (vector if stride else vector.shuffle([0] * lanes)).to(self.dtype)

    def nonzero_bits(self, count: int) -> Vector:
        """One `int64` with a bit for each of up to 64 elements, which is set unless the element is 0."""
        flags = self.load(count).to(torch.bool)
        bits = self.function.let(f"bitcast {flags} to i{count}")
        wide = bits if count == 64 else self.function.let(f"zext i{count} {bits} to i64")
        return flags.derived(f"bitcast i64 {wide} to <1 x i64>", torch.int64, 1)

    def pinned(self) -> "Pointer":
        """The same address, in one register. Intel's processors split an instruction that must add two of them."""
        return Pointer(self.function, self.dtype, self.function.let(f'call ptr asm "", "=r,0"(ptr {self._address})'))

    def store(self, value: Vector, stride: int = 1) -> None:
        value = value.to(self.dtype).to(self._stored)
        if stride == 1 or value.lanes == 1:
            return self.function.do(f"store {value}, ptr {self._address}, align 1")
        for lane in range(value.lanes):
            self.moved(lane, stride).store(value.shuffle([lane]))


def moved(pointers: Sequence[Pointer], index: Index, axis: Axis) -> list[Pointer]:
    return [pointer.moved(index, stride) for pointer, stride in zip(pointers, axis.strides, strict=True)]


def nest(pointers: Sequence[Pointer], axes: Sequence[Axis]) -> Iterator[Sequence[Pointer]]:
    """Write a loop for each axis, the first outermost, and yield the pointers as they stand in the innermost."""
    if not axes:
        yield pointers
        return
    for index in pointers[0].function.loop(axes[0].size):
        yield from nest(moved(pointers, index, axes[0]), axes[1:])
