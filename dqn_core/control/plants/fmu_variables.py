"""An FMU's numbers by name: scalars, and the elements of FMI 3's arrays as `u[1]` or `A[1,2]`."""

import math
import re
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np

from dqn_core.errors import suggest
from dqn_core.spec.plant import Plant

_REAL = ("Real", "Float32", "Float64")
_WHOLE = {"Integer": "int32", "Enumeration": "int32"}  # FMI 3's other types have NumPy's names


class Element(NamedTuple):
    variable: Any
    """FMPy's description of the scalar, or of the whole array."""
    position: int = 0
    """The place among the array's values, which FMI lists row by row."""

    @property
    def is_real(self) -> bool:
        return self.variable.type in _REAL

    def nearest(self, value: float) -> float:
        """The nearest value that the variable's type can hold."""
        kind = self.variable.type
        if self.is_real:
            return value
        if kind == "Boolean":
            return float(value > 0.5)
        limits = np.iinfo(_WHOLE.get(kind, kind.lower()))
        return float(min(max(round(value), limits.min), limits.max))


class Variables:
    """The numeric variables that an FMU's description declares."""

    def __init__(self, description: Any) -> None:
        variables = description.modelVariables
        self._by_name = {each.name: each for each in variables if each.type not in ("String", "Binary", "Clock")}
        self._sizes = {dimension.valueReference for each in variables for dimension in each.dimensions}

    def find(self, name: str) -> Element | None:
        if (variable := self._by_name.get(name)) and not variable.shape:
            return Element(variable)
        if (parts := re.fullmatch(r"(.+)\[(\d+(?:, ?\d+)*)\]", name)) and (variable := self._by_name.get(parts[1])):
            index, shape = [int(each) - 1 for each in parts[2].split(",")], variable.shape
            if len(index) == len(shape) and all(0 <= each < size for each, size in zip(index, shape, strict=True)):
                return Element(variable, int(np.ravel_multi_index(index, shape)))
        return None

    def __getitem__(self, name: str) -> Element:
        element = self.find(name)
        assert element
        return element

    def has(self, name: str, test: Callable[[Any], bool]) -> bool:
        return bool((element := self.find(name)) and test(element.variable))

    def is_settable(self, variable: Any) -> bool:
        """Whether a variable takes a start value. The size of an array cannot change, since its elements have names."""
        is_fixed = variable.variability == "constant" or variable.valueReference in self._sizes
        return variable.start is not None and variable.causality != "input" and not is_fixed

    def parameters_of(self, plant: Plant) -> list[str]:
        """The plant's parameters that are set in its FMU."""
        signals = plant.signal_names
        return [name for name in plant.parameters if name not in signals and self.has(name, self.is_settable)]

    def hint(self, name: str, test: Callable[[Any], bool]) -> str:
        """A sentence for a name that is not among the variables which pass `test`."""
        fitting = {key: variable for key, variable in self._by_name.items() if test(variable)}
        if (array := fitting.get(name.partition("[")[0])) and array.shape:
            first, last = (",".join(map(str, index)) for index in ([1] * len(array.shape), array.shape))
            return f" Name the array's elements, from '{array.name}[{first}]' to '{array.name}[{last}]'."
        if (element := self.find(name)) and element.variable.initial == "calculated":
            return f" The FMU calculates it.{suggest('', fitting)}"
        return suggest(name, fitting)


class Values:
    """Reads and writes the elements of one instance. FMI sets an array only as a whole, so the rest of it is kept."""

    def __init__(self, fmu: Any, is_fmi2: bool) -> None:
        self._fmu, self._enumeration = fmu, "Integer" if is_fmi2 else "Int64"
        self._arrays: dict[int, list[float]] = {}

    def get(self, elements: Iterable[Element]) -> list[float]:
        found = []
        for variable, position in elements:
            count = [math.prod(variable.shape)] if variable.shape else []
            found.append(float(self._accessor("get", variable)([variable.valueReference], *count)[position]))
        return found

    def set(self, values: Iterable[tuple[Element, float]]) -> None:
        changed = {}
        for element, value in values:
            variable = element.variable
            held = self._array(variable) if variable.shape else [0.0]
            held[element.position] = element.nearest(value)
            changed[variable.type, variable.valueReference] = element, held
        for element, held in changed.values():
            numbers = held if element.is_real else [int(each) for each in held]
            self._accessor("set", element.variable)([element.variable.valueReference], numbers)

    def _array(self, variable: Any) -> list[float]:
        if variable.valueReference not in self._arrays:
            words = (variable.start or "0").replace("true", "1").replace("false", "0").split()
            self._arrays[variable.valueReference] = np.resize(np.array(words, float), variable.shape).ravel().tolist()
        return self._arrays[variable.valueReference]

    def _accessor(self, verb: str, variable: Any) -> Any:
        return getattr(self._fmu, verb + (self._enumeration if variable.type == "Enumeration" else variable.type))
