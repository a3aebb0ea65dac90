"""Which of a file's columns hold what. Roles have replay's names: `observation.speed`, `action`, `next_observation`."""

import math
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence

import numpy as np

from dqn_core.datasets.table import NEXT, DataTable, Selection, names_in
from dqn_core.datasets.units import BRACKETED, seconds_in
from dqn_core.envs.spaces import MASK
from dqn_core.errors import InputError, suggest
from dqn_core.replay.log import OBSERVATION

SIGNAL = "signal:"  # the prefix of a role that is one of a plant's signals
_OBSERVATIONS = ("observations", "observation", "obs", "states", "state")
_MASKS = ("action_masks", "action_mask")
_SPELLINGS = {
    OBSERVATION: _OBSERVATIONS,
    NEXT + OBSERVATION: tuple(NEXT + spelling for spelling in _OBSERVATIONS),
    "action": ("actions", "action"),
    "reward": ("rewards", "reward"),
    "terminated": ("terminated", "terminations", "terminals", "terminal", "is_terminal", "dones", "done", "is_done"),
    "truncated": ("truncated", "truncations", "timeouts"),
    "episode": ("episode", "episodes", "episode_id", "episode_ids", "episode_index"),
    "step": ("step", "steps"),
    "time": ("time", "tout", "time_s", "time_sec"),
    MASK: _MASKS,
    NEXT + MASK: tuple(NEXT + spelling for spelling in _MASKS),
}
_BY_SPELLING = {spelling.replace("_", ""): role for role, spellings in _SPELLINGS.items() for spelling in spellings}
_OTHER_TIMES = ("timems", "tms", "timeus", "timens", "timemin", "elapsed", "elapsedtime", "timestamp", "datetime")
"""Further names of a time column, without underscores and best first, for a file that has none of those above."""
_INDEXED = re.compile(r"(\D+?)[_ \[(]?(\d+(?:_\d+)*)[\])]?")
_INDICES = re.compile(r"(_\d+)+$")

_Element = tuple[tuple[int, ...], str]
"""An index, and the name of the column that holds it."""


class Columns:
    """The columns of each role: those that the user's `mapping` names, or else those that have a usual name.

    `key` is where the spec gives `mapping`. `parts` and `signals` are the names that the run's simulator has.
    """

    def __init__(
        self,
        table: DataTable,
        mapping: Mapping[str, str | list[str] | None],
        key: str,
        parts: Collection[str] = (),
        signals: Sequence[str] = (),
    ) -> None:
        self._table, self._key = table, key
        self._mapped: dict[str, Selection | None] = {}
        for word, value in mapping.items():
            if not (role := SIGNAL + word if word in signals else _role(word)):
                known = [*(spellings[0] for spellings in _SPELLINGS.values()), *signals]
                raise InputError(f"{key}.{word}: unknown key.{suggest(word, known)}")
            if role in self._mapped:
                raise InputError(f"{key}.{word}: another key already says which column that is.")
            names = [value] if isinstance(value, str) else value or []
            self._mapped[role] = Selection(tuple(self._column_named(name, word) for name in names)) if names else None
        self._found: dict[str, list[_Element]] = defaultdict(list)
        taken = {name for selection in self._mapped.values() if selection for name in selection.names}
        for signal in signals:
            self._found[SIGNAL + signal] = [((), name) for name in _matches(signal, table.dtypes, [*signals, "t"])]
        # A plant may call a signal `state` or `step`.
        taken |= {name for signal in signals for _, name in self._found[SIGNAL + signal]}
        for name in table.dtypes:
            if name not in taken and (element := self._element(name, parts)):
                self._found[element[0]].append((element[1], name))
        others = [name for name in table.dtypes if name not in taken and _normalized(name) in _OTHER_TIMES]
        others.sort(key=lambda name: _OTHER_TIMES.index(_normalized(name)))
        if signals:  # a plant's log needs its times, whatever they are called
            others += [name for name, dtype in table.dtypes.items() if dtype.kind == "M" and dtype != "datetime64[D]"]
            others += [name for name in list(table.dtypes)[:1] if name not in taken and _is_in_time_units(name, table)]
        if others and not self._found["time"]:
            self._found["time"] = [((), others[0])]
        for role in self._mapped:
            self._check_order(role)

    @property
    def roles(self) -> list[str]:
        return [role for role in self._found | self._mapped if role in self]

    def is_mapped(self, role: str) -> bool:
        return bool(self._mapped.get(role))

    def is_part(self, role: str) -> bool:
        """Whether the file itself names a role as a part of the observation, as in `observations.action_mask`."""
        return any("." in name for _, name in self._found.get(role, ()))

    def is_mentioned(self, role: str) -> bool:
        return role in self._mapped or role in self

    def __contains__(self, role: str) -> bool:
        return bool(self._mapped.get(role, self._found.get(role)))

    def __getitem__(self, role: str) -> Selection:
        if role not in self:
            raise self._missing(role)
        if mapped := self._mapped.get(role):
            return mapped
        indices, names = zip(*sorted(self._found[role], key=lambda element: element[0]), strict=True)
        for at in range(1, len(names)):
            if indices[at] == indices[at - 1] or len(indices[at]) != len(indices[0]):
                raise InputError(
                    f"{self._table.label} has both '{names[at - 1]}' and '{names[at]}'. Keep one, or choose with "
                    f"{self._key}.{_usual_name(role)}."
                )
        if not indices[0]:
            return Selection(names)
        first, last = np.min(indices, 0), np.max(indices, 0)
        shape = tuple(map(int, last - first + 1))
        if first.max() > 1 or math.prod(shape) != len(names):
            raise InputError(
                f"{self._table.label}: the columns from '{names[0]}' to '{names[-1]}' must be numbered from 0 or 1, "
                f"with no gap. Or list them in {self._key}.{_usual_name(role)}."
            )
        return Selection(names, shape)

    def select(self, roles: Iterable[str]) -> dict[str, Selection]:
        table, selected = self._table, {role: self[role] for role in roles}
        for name in () if table.is_flat else names_in(selected):  # a CSV's cells are refused one by one
            is_time = "time" in selected and name in selected["time"].names
            if (dtype := table.dtypes[name]).kind not in ("iufmM" if is_time else "biuf"):
                raise InputError(f"{table.label}: '{name}' holds {dtype} values, not numbers.{table.hint}")
        return selected

    def _check_order(self, part: str) -> None:
        """Refuse a list of an observation's columns without one for the next, whose order might then differ."""
        listed = self._mapped.get(part)
        if listed and len(listed.names) > 1 and NEXT + part in self and not self.is_mapped(NEXT + part):
            raise InputError(
                f"{self._key}.{part} is a list, so the order of '{self[NEXT + part].names[0]}' is in doubt. "
                f"List {self._key}.{NEXT}{part} too, or set it to null."
            )

    def _column_named(self, name: str, word: str) -> str:
        table, matches = self._table, _matches(name, self._table.dtypes)
        if len(matches) != 1:
            hint = suggest(name, table.dtypes) + table.hint
            raise InputError(f"{self._key}.{word}: {table.label} has no {table.noun} '{name}'.{hint}")
        return matches[0]

    def _element(self, name: str, parts: Collection[str]) -> tuple[str, tuple[int, ...]] | None:
        """The role of a column, and its index if it is one number of several, as `obs_2` is."""
        bare = BRACKETED.sub("", name)
        role, digits = _role(bare), ""
        if self._table.is_flat and not role and (match := _INDEXED.fullmatch(bare)):
            role, digits = _role(match[1]), match[2]
            role = role if role and (role == "action" or OBSERVATION in role) else None
        elif self._table.is_flat and role and role.removeprefix(NEXT) not in parts and (end := _INDICES.search(role)):
            # The name of a part may itself end in a number: `observations.joint_1_0`.
            cuts = [at for at in range(end.start(), len(role)) if role[at] == "_"]
            known = [at for at in cuts if role[:at].removeprefix(NEXT) in parts]
            if known or _INDICES.sub("_0" * len(cuts), bare) in self._table.dtypes:
                cut = max(known, default=cuts[0])
                role, digits = role[:cut], role[cut + 1 :]
        return (role, tuple(map(int, digits.split("_"))) if digits else ()) if role else None

    def _missing(self, role: str) -> InputError:
        table, names = self._table, list(self._table.dtypes)
        listed = ", ".join([*names[:24], "..."] if len(names) > 24 else names) or "nothing"
        why = ", a signal of env.plant" if role.startswith(SIGNAL) else ""
        why = ", which env.action_mask needs" if role == MASK else why
        return InputError(
            f"{table.label} has no '{_usual_name(role)}' {table.noun}{why}. It has: {listed}. "
            f"If one of those is it, say which in {self._key}.{table.hint}"
        )


def name_test(mapping: Mapping[str, str | list[str] | None], signals: Iterable[str]) -> Callable[[str], bool]:
    """A test of whether a cell names a column that would be read, which tells a header from the text around it."""
    mapped = [name for value in mapping.values() for name in ([value] if isinstance(value, str) else value or [])]
    wanted = {*map(_normalized, [*mapped, *(signal for signal in signals if signal not in mapping)])}
    if "time" not in mapping:
        wanted.update(_OTHER_TIMES)
    replaced = set(map(_role, mapping))

    def is_needed(name: str) -> bool:
        bare = BRACKETED.sub("", name)
        role = _role(bare) or ((match := _INDEXED.fullmatch(bare)) and _role(match[1]))
        return _normalized(name) in wanted or bool(role and role not in replaced)

    return is_needed


def _is_in_time_units(name: str, table: DataTable) -> bool:
    """Whether a sheet's column states a unit of time, as `Zeit [s]` does, or is named for one, as `millis` is."""
    return table.is_flat and (any(map(seconds_in, table.units_of(name))) or bool(len(name) > 3 and seconds_in(name)))


def _usual_name(role: str) -> str:
    return _SPELLINGS[role][0] if role in _SPELLINGS else role.removeprefix(SIGNAL)


def _normalized(name: str) -> str:
    return re.sub(r"[\s_-]", "", unicodedata.normalize("NFKC", BRACKETED.sub("", name))).lower()


def _role(name: str) -> str | None:
    stem, dot, part = name.partition(".")
    role = "time" if stem == "t" else _BY_SPELLING.get(_normalized(stem))  # `T` is a temperature or a torque
    return role + dot + part if role and (not dot or role.endswith(OBSERVATION)) else None


def _matches(wanted: str, names: Collection[str], others: Iterable[str] = ()) -> list[str]:
    """The exact name, or else those that differ from it in case, spaces or a unit in brackets.

    Case counts if one of `others` differs in nothing else, as a speed `v` and a voltage `V` do.
    """
    if wanted in names:
        return [wanted]
    if any(other != wanted and _normalized(other) == _normalized(wanted) for other in others):
        return [name for name in names if BRACKETED.sub("", name) == wanted]
    return [name for name in names if _normalized(name) == _normalized(wanted)]
