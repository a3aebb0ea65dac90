"""Writing a function in LLVM's assembly language: loops of fixed length, and arithmetic on vectors.

Vectors are explicit, and no flag lets LLVM reorder arithmetic, so the text alone decides how results are rounded.
"""

import struct
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

TYPES = {
    torch.float32: "float",
    torch.float64: "double",
    torch.int64: "i64",
    torch.int32: "i32",
    torch.int16: "i16",
    torch.int8: "i8",
    torch.uint8: "i8",
    torch.bool: "i1",
}
_UNSIGNED = (torch.uint8, torch.bool)

Index = int | str
"""A number, or the name of an `i64`."""


class Function:
    """A function under construction, which takes pointers and returns nothing."""

    def __init__(self, dtypes: Sequence[torch.dtype]) -> None:
        self.pointers = [Pointer(self, dtype, f"%p{number}") for number, dtype in enumerate(dtypes)]
        self._variables: list[str] = []
        self._lines: list[str] = []

    def text(self) -> str:
        """What follows the function's name."""
        parameters = ", ".join(f"ptr {pointer.name}" for pointer in self.pointers)
        return "\n".join([f"({parameters}) noinline nounwind {{", *self._variables, *self._lines, "ret void", "}"])

    def do(self, instruction: str) -> None:
        self._lines.append(instruction)

    def let(self, instruction: str) -> str:
        name = f"%v{len(self._lines)}"
        self._lines.append(f"{name} = {instruction}")
        return name

    def allocate(self, llvm_type: str) -> str:
        name = f"%s{len(self._variables)}"
        self._variables.append(f"{name} = alloca {llvm_type}")
        return name

    def loop(self, count: int, step: int = 1) -> Iterator[Index]:
        """The body of a Python `for` over it is written once, and runs for 0, `step`, and so on, `count` times."""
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
        """The start and width of each: a loop over the full ones, and then the rest."""
        for start in self.loop(size // width, width):
            yield start, width
        if size % width:
            yield size - size % width, size % width

    def constant(self, number: float, dtype: torch.dtype, lanes: int) -> "Vector":
        if dtype.is_floating_point:
            literal = "0x" + struct.pack(">d", torch.tensor(number, dtype=dtype).item()).hex()
        else:
            literal = str(int(torch.tensor(number).to(dtype)))  # it wraps, as torch's scalars do
        return Vector(self, dtype, lanes, f"splat ({TYPES[dtype]} {literal})")


class Vector:
    def __init__(self, function: Function, dtype: torch.dtype, lanes: int, name: str) -> None:
        self.function, self.dtype, self.lanes, self.name = function, dtype, lanes, name
        self.type = f"<{lanes} x {TYPES[dtype]}>"

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    def derived(self, instruction: str, dtype: torch.dtype | None = None, lanes: int | None = None) -> "Vector":
        return Vector(self.function, dtype or self.dtype, lanes or self.lanes, self.function.let(instruction))

    def like(self, value: "Vector | float") -> "Vector":
        if isinstance(value, Vector):
            return value.to(self.dtype)
        return self.function.constant(value, self.dtype, self.lanes)

    def to(self, dtype: torch.dtype) -> "Vector":
        source = self.dtype
        if TYPES[dtype] == TYPES[source]:
            return Vector(self.function, dtype, self.lanes, self.name)
        if dtype == torch.bool:
            return self.differs(0)
        grows = source == torch.bool or dtype.itemsize > source.itemsize
        if source.is_floating_point and dtype.is_floating_point:
            cast = "fpext" if grows else "fptrunc"
        elif source.is_floating_point:
            # LLVM leaves NaN and numbers out of range undefined. torch's are those of x86: the lowest, then wrapped.
            wide = torch.int64 if dtype in (torch.int64, torch.uint8) else torch.int32
            lowest = torch.iinfo(wide).min
            return (abs(self) < -lowest).choose(self.truncated(wide), lowest).to(dtype)
        elif dtype.is_floating_point:
            cast = "uitofp" if source in _UNSIGNED else "sitofp"
        else:
            cast = "trunc" if not grows else "zext" if source in _UNSIGNED else "sext"
        return self.derived(f"{cast} {self} to <{self.lanes} x {TYPES[dtype]}>", dtype)

    def truncated(self, dtype: torch.dtype) -> "Vector":
        """Convert floats to signed integers. Each must be within the range of `dtype`."""
        return self.derived(f"fptosi {self} to <{self.lanes} x {TYPES[dtype]}>", dtype)

    def call(self, intrinsic: str, *others: "Vector | float") -> "Vector":
        arguments = ", ".join(str(self.like(value)) for value in (self, *others))
        suffix = f"v{self.lanes}f{8 * self.dtype.itemsize}"
        return self.derived(f"call {self.type} @llvm.{intrinsic}.{suffix}({arguments})")

    def shuffle(self, lanes: Sequence[int], other: "Vector | None" = None) -> "Vector":
        """Pick lanes from two vectors by index, as LLVM's `shufflevector` does."""
        mask = f"<{len(lanes)} x i32> <{', '.join(f'i32 {lane}' for lane in lanes)}>"
        return self.derived(f"shufflevector {self}, {other or f'{self.type} poison'}, {mask}", lanes=len(lanes))

    def choose(self, if_true: "Vector | float", if_false: "Vector | float") -> "Vector":
        """For a vector of bool. At least one of the two is a vector."""
        model = if_true if isinstance(if_true, Vector) else if_false
        assert isinstance(model, Vector)
        return model.derived(f"select {self}, {model.like(if_true)}, {model.like(if_false)}")

    def binary(self, instruction: str, other: "Vector | float") -> "Vector":
        return self.derived(f"{'f' * self.dtype.is_floating_point}{instruction} {self}, {self.like(other).name}")

    def _compare(self, relation: str, other: "Vector | float") -> "Vector":
        if self.dtype.is_floating_point:
            test = f"fcmp {'u' if relation == 'ne' else 'o'}{relation}"
        else:
            test = f"icmp {'' if relation in ('eq', 'ne') else 'u' if self.dtype in _UNSIGNED else 's'}{relation}"
        return self.derived(f"{test} {self}, {self.like(other).name}", torch.bool)

    def equals(self, other: "Vector | float") -> "Vector":
        return self._compare("eq", other)

    def differs(self, other: "Vector | float") -> "Vector":
        return self._compare("ne", other)

    def __lt__(self, other: "Vector | float") -> "Vector":
        return self._compare("lt", other)

    def __le__(self, other: "Vector | float") -> "Vector":
        return self._compare("le", other)

    def __gt__(self, other: "Vector | float") -> "Vector":
        return self._compare("gt", other)

    def __ge__(self, other: "Vector | float") -> "Vector":
        return self._compare("ge", other)

    def __add__(self, other: "Vector | float") -> "Vector":
        return self.binary("or" if self.dtype == torch.bool else "add", other)

    def __sub__(self, other: "Vector | float") -> "Vector":
        return self.binary("sub", other)

    def __rsub__(self, other: float) -> "Vector":
        return self.like(other) - self

    def __mul__(self, other: "Vector | float") -> "Vector":
        return self.binary("mul", other)

    def __truediv__(self, other: "Vector | float") -> "Vector":
        return self.binary("div", other)

    def __rtruediv__(self, other: float) -> "Vector":
        return self.like(other) / self

    def __neg__(self) -> "Vector":
        return self * -1

    def __abs__(self) -> "Vector":
        return self.call("fabs") if self.dtype.is_floating_point else (self < 0).choose(-self, self)

    def __and__(self, other: "Vector") -> "Vector":
        return self.binary("and", other)

    def __or__(self, other: "Vector") -> "Vector":
        return self.binary("or", other)

    def __invert__(self) -> "Vector":
        return self.binary("xor", -1)


class Variable:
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
    name: str

    @property
    def _stored(self) -> torch.dtype:
        return torch.uint8 if self.dtype == torch.bool else self.dtype

    def moved(self, index: Index, stride: int = 1) -> "Pointer":
        if not index or not stride:
            return self
        element = f"[{stride} x {TYPES[self._stored]}]"
        return self._replace(name=self.function.let(f"getelementptr {element}, ptr {self.name}, i64 {index}"))

    def load(self, lanes: int, stride: int = 1) -> Vector:
        """Elements that lie `stride` apart."""
        vector = Vector(self.function, self._stored, lanes, "poison")
        if stride == 1:
            return vector.derived(f"load {vector.type}, ptr {self.name}, align 1").to(self.dtype)
        scalar = TYPES[self._stored]
        for lane in range(lanes if stride else 1):
            element = self.function.let(f"load {scalar}, ptr {self.moved(lane, stride).name}, align 1")
            vector = vector.derived(f"insertelement {vector}, {scalar} {element}, i32 {lane}")
        return (vector if stride else vector.shuffle([0] * lanes)).to(self.dtype)

    def store(self, value: Vector, stride: int = 1) -> None:
        value = value.to(self.dtype).to(self._stored)
        if stride == 1 or value.lanes == 1:
            return self.function.do(f"store {value}, ptr {self.name}, align 1")
        for lane in range(value.lanes):
            self.moved(lane, stride).store(value.shuffle([lane]))
