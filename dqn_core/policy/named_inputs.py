"""Finding an observation's numbers by name, in a DataFrame, a Series, a mapping or a list of records."""

import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium.spaces import Dict, Tuple

from dqn_core.envs.actor import MEMORY
from dqn_core.envs.spaces import MASK_KEY, Part, Spaces, as_array, one_line
from dqn_core.errors import InputError
from dqn_core.replay.log import OBSERVATION
from dqn_core.spec.model import Spec
from dqn_core.text.foreign import described, is_simulator

_STEM = r"(?i:obs|observations?|states?)"  # as a log may spell it

Leading = tuple[int | str, ...]
"""The axes before those of one observation: none, `("batch",)` or `("batch", stack)`."""


def column_names(spec: Spec, spaces: Spaces) -> dict[str, list[str]]:
    """By part of the observation, the signals of a plant or the columns of a log that make it up, in order."""
    parts, names = spaces.observation_parts, dict[str, list[str]]()
    if plant := spec.env.plant:
        fits = OBSERVATION in parts and parts[OBSERVATION].field.shape == (len(plant.observed),)  # wrappers may differ
        return {OBSERVATION: plant.observed} if fits else {}
    imports = [stage.arguments.get("columns") for stage in spec.pipeline.values() if stage.imports]
    for mapping in (spec.init.columns, *imports):
        for role, columns in mapping.items() if isinstance(mapping, Mapping) else ():
            if columns and (part := re.sub(rf"^{_STEM}(?=\.|$)", OBSERVATION, role)) in parts:
                names.setdefault(part, [columns] if isinstance(columns, str) else list(columns))
    return names


class NamedInputs:
    """Splits what a policy is called with into the parts of its observation. Other columns are ignored."""

    def __init__(self, spec: Spec, spaces: Spaces) -> None:
        self._spaces, self._names = spaces, column_names(spec, spaces)
        self._known = {name for names in self._names.values() for name in names}
        self._known |= set(spaces.observation) if isinstance(spaces.observation, Dict) else set()

    def split(self, given: Any, leading: Leading) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
        """The values of each part, and the action mask and the recurrent state if they are among the columns."""
        self._refuse_other_objects(given)
        columns, parts = self._columns(given, leading), {}
        for name, part in self._spaces.observation_parts.items():
            try:
                found = None if columns is None else self._find(name, part, columns, leading)
                parts[name] = as_array(part.pick(given)) if found is None else found
            except InputError:
                raise
            except (LookupError, TypeError, ValueError) as error:
                raise InputError(f"The {name} does not fit {self._spaces.observation}: {error!r}.") from None
        return parts, {key: _cells(columns[key]) for key in (MASK_KEY, MEMORY) if columns and key in columns}

    def _refuse_other_objects(self, given: Any) -> None:
        if given is None or (hasattr(given, "step") and is_simulator(given)):
            raise InputError(f"A policy takes an observation, but got {described(given)}.")
        ends_in_info = isinstance(given, tuple) and len(given) in (2, 5) and isinstance(given[-1], dict)
        if ends_in_info and not isinstance(self._spaces.observation, Tuple):
            raise InputError("This is all that a simulator's reset or step returned. Pass its first item alone.")

    def _columns(self, given: Any, leading: Leading) -> Mapping[Any, Any] | None:
        """The input's columns by name, or None if it has no names, like an array or a table with numbered columns."""
        if isinstance(given, Mapping):
            return given
        if isinstance(given, np.ndarray | np.void):
            return {name: given[name] for name in given.dtype.names} if given.dtype.names else None
        if hasattr(given, "_asdict") and not isinstance(self._spaces.observation, Tuple):
            return dict(given._asdict())
        if leading and _are_records(given) and not isinstance(self._spaces.observation, Tuple):
            return {key: [row[key] for row in given] for key in given[0] if all(key in row for row in given)}
        if not hasattr(given, "columns") and not hasattr(given, "keys"):
            return None
        labels = list(given.columns if hasattr(given, "columns") else given.keys())
        if labels and all(str(label).isdecimal() and label not in self._known for label in labels):
            return None
        if len(set(labels)) < len(labels):
            twice = next(label for label in labels if labels.count(label) > 1)
            raise InputError(f"The input has two columns named '{twice}'.")
        if leading or not hasattr(given, "columns"):
            return {label: given[label] for label in labels}
        if len(given) != 1:
            raise InputError(f"`act` takes one observation, but the table has {len(given)} rows. Use `predict`.")
        return {label: next(iter(given[label])) for label in labels}

    def _find(self, name: str, part: Part, columns: Mapping[Any, Any], leading: Leading) -> np.ndarray | None:
        """One part's values, or None if the policy has no names to look for, so that columns count by position."""
        names = self._names.get(name)
        if names and all(each in columns for each in names):
            return _joined(names, part, columns, leading)
        if part.path and part.path[0] in columns:
            values: Any = columns
            for key in part.path:
                values = _cells(values)
                values = [row[key] for row in values] if leading and _are_records(values) else values[key]
            return _whole(values, part, leading)
        if not any(each in columns for each in names or ()) and (found := _usual_columns(part, columns)):
            return _joined(found, part, columns, leading)
        if not (names or part.path):
            return None
        needed = names or [".".join(map(str, part.path))]
        missing = next(each for each in needed if each not in columns)
        raise InputError(
            f"The input has no '{missing}'. The policy takes {one_line(', '.join(needed))} by name, "
            f"and was given {one_line(', '.join(map(str, columns))) or 'no name that it knows'}."
        )


def _usual_columns(part: Part, columns: Mapping[Any, Any]) -> list[str]:
    """A part's column as a log names it, such as `observations.arm`, or its numbered ones, such as `obs_0`."""
    path = re.escape(".".join(map(str, part.path)))
    pattern = re.compile((rf"(?:{_STEM}\.)?{path}" if path else _STEM) + r"(?:[_ \[(]?(\d+(?:_\d+)*)[\])]?)?")
    matches = [match for label in columns if (match := pattern.fullmatch(str(label)))]
    indices = {match[0]: tuple(map(int, match[1].split("_"))) if match[1] else () for match in matches}
    if len(set(indices.values())) < len(indices) or len(set(map(len, indices.values()))) > 1:
        raise InputError(f"The input has columns that could be the same one, among {', '.join(indices)}.")
    if (numbers := np.array(list(indices.values()))).size and (
        numbers.min(0).max() > 1 or np.prod(np.ptp(numbers, axis=0) + 1) != len(numbers)
    ):
        raise InputError(f"The input's columns {', '.join(indices)} must be numbered from 0 or 1, with no gap.")
    return sorted(indices, key=indices.__getitem__)


def _joined(names: Sequence[str], part: Part, columns: Mapping[Any, Any], leading: Leading) -> np.ndarray:
    if len(names) == 1:
        return _whole(columns[names[0]], part, leading)
    arrays, axes = [as_array(_cells(columns[name])) for name in names], len(leading)
    for name, values in zip(names, arrays, strict=True):
        if values.ndim < axes or values.shape[1:axes] != leading[1:]:
            cell = f"its last {leading[1]} values, oldest first," if axes > 1 else "a value"
            raise InputError(f"'{name}' has shape {values.shape}, but must hold {cell} for each row of the batch.")
    flat = np.concatenate([each.reshape(*each.shape[:axes], math.prod(each.shape[axes:])) for each in arrays], -1)
    return flat.reshape(flat.shape[:-1] + part.field.shape) if flat.shape[-1] == math.prod(part.field.shape) else flat


def _whole(column: Any, part: Part, leading: Leading) -> np.ndarray:
    """The values of a part that is one column. A table holds an array of one element as a plain number."""
    values, shape = as_array(_cells(column)), part.field.shape
    return values.reshape(values.shape + shape) if values.ndim == len(leading) and math.prod(shape) == 1 else values


def _cells(column: Any) -> Any:
    """A column as a list if its cells are objects, such as arrays or mappings, which NumPy does not look into."""
    return list(column) if getattr(column, "dtype", None) == np.dtype(object) else column


def _are_records(rows: Any) -> bool:
    return isinstance(rows, list) and bool(rows) and all(isinstance(row, Mapping) for row in rows)
