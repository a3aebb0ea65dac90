"""A controller's conditioning as statements of C or MATLAB, found by running its one definition on symbols."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from dqn_core.control.plants.arithmetic import where
from dqn_core.control.plants.conditioning import conditioning_of, state_names
from dqn_core.control.plants.tracing.symbols import Symbol, apply, in_order, inputs
from dqn_core.spec.plant import Plant

_LARGEST = float(np.finfo(np.float32).max)
_INFIX = {"add": "+", "subtract": "-", "multiply": "*", "divide": "/"}
_CONDITIONS = {"less": "<", "less_equal": "<=", "logical_and": "&&", "logical_or": "||"}


class Slot(NamedTuple):
    """One number that the controller keeps between samples."""

    name: str
    meaning: str
    input: int | None
    """The input at whose first value it starts. The others start at 0."""
    is_sum: bool
    """Whether it grows by small steps, which a float alone would round away."""


class Formulas:
    """The values of one sample, as symbols of the readings, the state and the network's action."""

    def __init__(self, plant: Plant) -> None:
        conditioning, names = conditioning_of(plant), state_names(plant)
        self.initial = [float(limits.initial) for limits in conditioning.inputs]
        self.measured, self.demand, before = (inputs(len(each)) for each in (plant.measured, plant.inputs, names))
        (self.started,) = inputs(1)
        self.started_test = self.started != 0

        def sample(first: bool) -> list[Any]:
            state = list(before)
            values = conditioning.sense(state, self.measured, first)
            conditioning.actuate(state, self.demand)
            return [*state, *(values[place] for place in conditioning.observed)]

        pairs = zip(_without_infinities(sample(False)), _without_infinities(sample(True)), strict=True)
        results = [where(self.started_test, later, first) for later, first in pairs]
        after, self.observation = results[: len(names)], results[len(names) :]
        places = range(len(names))
        kept, read = set[int](), set(places[conditioning.positions])
        while read != kept:  # what neither the network nor the actuators depend on is left out
            kept = read
            used = set(map(id, in_order([*self.observation, *(after[place] for place in kept)])))
            read = kept | {place for place in places if id(before[place]) in used}
        starts = {
            place: number
            for part in (conditioning.commands, conditioning.positions)
            for number, place in enumerate(places[part])
        }
        sums = {place: _running_sum(before[place], after[place]) for place in sorted(kept)}
        self.slots = [Slot(*names[place], starts.get(place), bool(found)) for place, found in sums.items()]
        self.before, self.after = ([values[place] for place in sums] for values in (before, after))
        self.sums = set[int]().union(*sums.values())
        """The ids of the symbols that hold a running sum."""
        self.positions = [
            slot for slot, place in zip(self.slots, sums, strict=True) if place in places[conditioning.positions]
        ]
        self.observed = plant.observed


def _without_infinities(results: Sequence[Any]) -> list[Any]:
    """The same results, without the comparisons with limits that the spec leaves open."""
    found: dict[int, Any] = {}

    def new(value: Any) -> Any:
        if isinstance(value, Symbol):
            return found[id(value)]
        return math.copysign(math.inf, value) if abs(value) > _LARGEST else value

    for symbol in in_order(results):
        name, operands = symbol.name, [] if symbol.name == "input" else list(map(new, symbol.operands))
        if not operands:
            found[id(symbol)] = symbol
        elif name in ("add", "subtract", "less_equal") and isinstance(operands[1], float) and operands[1] == math.inf:
            found[id(symbol)] = apply(name, 0.0, math.inf)
        else:
            found[id(symbol)] = apply(name, *operands)
    return list(map(new, results))


def _running_sum(before: Symbol, after: Any) -> set[int]:
    """The ids of the symbols that carry `before` to `after` through sums and choices, or none if it does not grow."""
    carriers, grows = {id(before)}, False
    for symbol in in_order([after]):
        carried = {"add": symbol.operands[:1], "subtract": symbol.operands[:1], "where": symbol.operands[1:]}
        if any(id(each) in carriers for each in carried.get(symbol.name, ())):
            carriers.add(id(symbol))
            grows |= symbol.name != "where"
    return carriers if grows and id(after) in carriers else set()


class Statement(NamedTuple):
    code: str
    remark: str = ""


class StatementWriter:
    """Writes formulas as statements. A value that is used once stands in place, and any other gets a variable."""

    element: str
    """The form of an array's element, with places for its name and its index."""
    first_index: int
    of_state: str
    started: str
    absolute: str
    choice: str

    def __init__(self, formulas: Formulas) -> None:
        self._formulas = f = formulas
        self._names = {id(f.started_test): self.started}
        self._names |= {id(each): self.of_state + slot.name for each, slot in zip(f.before, f.slots, strict=True)}
        for array, symbols in {"measured": f.measured, "demand": f.demand}.items():
            self._names |= {id(each): self._element(array, index) for index, each in enumerate(symbols)}
        results = [*f.observation, *f.after]
        self._uses = Counter(map(id, [*results, *(each for symbol in in_order(results) for each in symbol.operands)]))
        self._variables = 0

    def sections(self) -> Mapping[str, list[Statement]]:
        """The statements that fill `observation`, and those that fill `next` once the network has set `demand`."""
        f, sensing, actuating = self._formulas, list[Statement](), list[Statement]()
        for index, (value, name) in enumerate(zip(f.observation, f.observed, strict=True)):
            sensing += self._shared(value)
            sensing.append(Statement(f"{self._element('observation', index)} = {self._bare(value)};", name))
        for value, slot in zip(f.after, f.slots, strict=True):
            actuating += self._shared(value)
            actuating.append(Statement(f"next.{slot.name} = {self._bare(value, slot.is_sum)};", slot.meaning))
        return {"sensing": sensing, "actuating": actuating}

    def _shared(self, result: Any) -> Iterator[Statement]:
        for symbol in in_order([result]):
            if self._uses[id(symbol)] > 1 and id(symbol) not in self._names and symbol.name != "input":
                code, self._variables = self._bare(symbol, id(symbol) in self._formulas.sums), self._variables + 1
                self._names[id(symbol)] = name = f"value{self._variables}"
                yield Statement(f"{self._declaration(symbol)}{name} = {code};")

    def _element(self, array: str, index: int) -> str:
        return self.element.format(array, index + self.first_index)

    def _bare(self, value: Any, as_sum: bool = False) -> str:
        """An expression that is no operand, and so needs no parentheses around it."""
        code = self._expression(value, as_sum)
        return code[1:-1] if code.startswith("(") and code.endswith(")") else code

    def _expression(self, value: Any, as_sum: bool = False) -> str:
        if not isinstance(value, Symbol):
            return f"({self._literal(value)})" if value < 0 else self._literal(value)
        if id(value) in self._names:
            return self._names[id(value)]
        if value.name == "where":
            condition, *choices = value.operands
            return self.choice.format(self._expression(condition), *(self._expression(c, as_sum) for c in choices))
        if value.name == "absolute":
            return f"{self.absolute}({self._bare(*value.operands)})"
        left, right = map(self._expression, value.operands)
        return f"({left} {(_INFIX | _CONDITIONS)[value.name]} {right})"

    def _literal(self, value: float) -> str:
        raise NotImplementedError

    def _declaration(self, symbol: Symbol) -> str:
        return ""


class MatlabWriter(StatementWriter):
    """Writes MATLAB, which computes in double."""

    element, first_index, of_state, started = "{}({})", 1, "state.", "state.started"
    absolute, choice = "abs", "pick({}, {}, {})"

    def _literal(self, value: float) -> str:
        return repr(float(value))


class CWriter(StatementWriter):
    """Writes C in floats. A running sum is a `policy_sum`, which also keeps what its float has rounded away."""

    element, first_index, of_state, started = "{}[{}]", 0, "state->", "state->network.started"
    absolute, choice = "fabsf", "({} ? {} : {})"

    def _literal(self, value: float) -> str:
        return c_float(value)

    def _declaration(self, symbol: Symbol) -> str:
        kind = "int" if symbol.name in _CONDITIONS else "policy_sum" if id(symbol) in self._formulas.sums else "float"
        return f"const {kind} "

    def _expression(self, value: Any, as_sum: bool = False) -> str:
        is_sum = id(value) in self._formulas.sums
        if as_sum != is_sum:
            return f"sum_of({self._bare(value)})" if as_sum else f"{self._expression(value, True)}.value"
        if is_sum and value.name in ("add", "subtract") and id(value) not in self._names:
            total, step = value.operands
            sign = "-" if value.name == "subtract" else ""
            return f"sum_add({self._bare(total, True)}, {sign}{self._expression(step) if sign else self._bare(step)})"
        return super()._expression(value, as_sum)


def c_float(value: float) -> str:
    """The shortest literal that reads back as the same float."""
    return f"{np.float32(value)!s}f"
