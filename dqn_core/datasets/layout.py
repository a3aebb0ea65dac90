"""What is read from a table for a run's spaces, and what has to be worked out from the rest."""

import math

import numpy as np
from gymnasium.spaces import Box, Discrete

from dqn_core.control.plants.logs import fixed_references, loggable_names, required_names
from dqn_core.datasets.clocks import LogClock
from dqn_core.datasets.columns import SIGNAL, Columns
from dqn_core.datasets.table import NEXT, DataTable, Rows, Selection, gather, names_in
from dqn_core.datasets.units import is_same_unit, seconds_in
from dqn_core.envs.spaces import MASK, Part, Spaces
from dqn_core.errors import InputError
from dqn_core.replay.log import OBSERVATION
from dqn_core.spec.init import ColumnNames
from dqn_core.spec.plant import Plant

FLAG = Part((), Discrete(2))
REWARD = Part((), Box(-np.inf, np.inf, (), np.float32))
_NUMBER = Part((), Box(-np.inf, np.inf, (), np.float64))


class ColumnLayout:
    """The columns to read: `roles` has those of each role, and `parts` the space that its values must be in.

    `implied` names the parts of the next observation that come from the following row. `signals` are the roles from
    which a plant's observation is worked out, and `unobserved` those that only its reward or its failure reads.
    """

    def __init__(self, table: DataTable, mapping: ColumnNames, key: str, plant: Plant | None, spaces: Spaces) -> None:
        self.table, self.plant, self._key = table, plant, key
        self.warnings: list[str] = []
        signals, inputs = (loggable_names(plant), list(plant.inputs)) if plant else ([], [])
        columns = Columns(table, mapping, key, spaces.parts, signals)

        def signals_for(role: str, names: list[str]) -> list[str]:
            """The signals that stand for a role, or none if the file or the mapping has only the role itself."""
            are_there = role not in columns or all(SIGNAL + name in columns for name in names)
            return [SIGNAL + name for name in names] if are_there and not columns.is_mapped(role) else []

        self.signals = signals_for(OBSERVATION, required_names(plant) if plant else [])
        self.unobserved: list[str] = []
        if plant and self.signals:
            self._add_optional_signals(plant, columns)
        self.logged_signals = [role.removeprefix(SIGNAL) for role in self.signals + self.unobserved] + inputs
        self.parts = dict.fromkeys(self.signals, _NUMBER) or dict(spaces.parts)
        self.implied = list(spaces.parts)
        if not self.signals and any(NEXT + name in columns for name in spaces.parts):
            self.implied = [MASK] if spaces.masked and NEXT + MASK not in columns else []
            self.parts |= {NEXT + name: part for name, part in spaces.parts.items() if name not in self.implied}
        if "reward" in columns or not plant:
            self.parts["reward"] = REWARD
        self.parts |= {flag: FLAG for flag in ("terminated", "truncated") if flag in columns}
        self.clocks = self._clocks_in(columns) if self.implied else {}
        self.parts |= dict.fromkeys(self.clocks, _NUMBER)
        self.may_fail = bool(plant and plant.fail and "terminated" not in columns)
        episode = ["episode"] if "episode" in columns and (self.implied or "terminated" not in columns) else []
        self.roles = columns.select([*self.parts, *self.unobserved, *episode])
        actions = columns.select(signals_for("action", inputs) or ["action"])
        check_units(table, plant, self.roles | actions)
        self.roles["action"] = actions.get("action") or Selection(tuple(names_in(actions)))
        self.parts["action"] = Part((), spaces.action)
        if not plant and not columns.is_mentioned("terminated"):
            self.warnings.append(
                f"{self.table.label} has no 'terminated' {self.table.noun}, so no state counts as terminal. Name it "
                f"in {self._key}.terminated, or set that to null if there is none."
            )

    def _add_optional_signals(self, plant: Plant, columns: Columns) -> None:
        """Add the fixed references that the log has, and the signals that only the reward or the failure reads."""
        for name in loggable_names(plant):
            if (role := SIGNAL + name) in columns and role not in self.signals and name not in plant.inputs:
                if name in fixed_references(plant):
                    self.signals.append(role)
                elif self.table.dtypes[columns[role].names[0]].kind in "biuf":
                    self.unobserved.append(role)

    def _clocks_in(self, columns: Columns) -> dict[str, LogClock]:
        """The columns that show where episodes end, where samples are missing, and whether the rate is the plant's."""
        table, key, plant = self.table, self._key, self.plant
        kinds = {role: table.dtypes[columns[role].names[0]].kind for role in ("step", "time") if role in columns}
        clocks = {"step": LogClock("step", key, 1)} if kinds.get("step", "U") in "iuf" else {}
        has_other_sign = any(role in columns for role in ("episode", "step", "terminated", "truncated"))
        if kinds.get("time", "U") in "iufmM":
            if plant or not clocks:
                clocks["time"] = LogClock("time", key, plant.sample_time if plant else None, kinds["time"] in "mM")
        elif "time" in kinds and (plant or not has_other_sign):
            raise InputError(
                f"{table.label}: '{columns['time'].names[0]}' must hold numbers, dates or times of day. Or set "
                f"{key}.time to null, if each row follows the one before wherever no other column ends an episode."
            )
        elif plant and self.signals and not columns.is_mentioned("time"):
            self.warnings.append(
                f"{table.label} has no 'time' {table.noun}, so its rows are taken to be {plant.sample_time:g} s "
                f"apart. Name it in {key}.time, or set that to null if there is none."
            )
        return clocks

    def values(self, rows: Rows, role: str) -> np.ndarray:
        """A role's values in these rows, in the shape of its space."""
        values, wanted = gather(rows, self.roles[role]), self.parts.get(role, _NUMBER).field.shape
        names, stated = self.roles[role]
        fits = [side for side in values.shape[1:] if side != 1] == [side for side in wanted if side != 1]
        is_listed = len(names) > 1 and len(stated or ()) < 2
        if not fits and not (is_listed and values[0].size == math.prod(wanted)):
            shown = f"'{names[0]}' to '{names[-1]}'" if len(names) > 1 else f"'{names[0]}'"
            raise InputError(
                f"{self.table.label}: each row of {shown} has shape {values.shape[1:]}, but must have {wanted}."
            )
        return values.reshape(-1, *wanted)


def check_units(table: DataTable, plant: Plant | None, roles: dict[str, Selection]) -> None:
    """Refuse a column that states another unit than `env.plant.units` has for its signal."""
    for role, selection in roles.items():
        signal, name = role.removeprefix(SIGNAL), selection.names[0]
        if plant and role.startswith(SIGNAL) and (wanted := plant.unit_of(signal)):
            if name in table.percentages and is_same_unit(wanted, "%"):
                raise InputError(
                    f"{table.label}: the column '{name}' is formatted as percentages, so its 50% is 0.5, but "
                    f"env.plant.units has '{signal}' in %. Multiply it by 100, and format it as numbers."
                )
            for unit in table.units_of(name):
                if not is_same_unit(unit, wanted):
                    raise InputError(
                        f"{table.label}: the {table.noun} '{name}' is in {unit}, but env.plant.units "
                        f"has '{signal}' in {wanted}. Convert the {table.noun}. If the two are one unit, "
                        "spell them alike."
                    )


def time_unit(table: DataTable, name: str, times: np.ndarray) -> float | None:
    """The seconds in one unit of the time column `name`, or None until one of its `times` shows it."""
    if table.dtypes[name].kind in "mM":
        return 1.0
    if stated := next(filter(None, map(seconds_in, [*table.units_of(name), name])), None):
        return stated
    for time in times[np.isfinite(times)][:1]:
        # Nothing but a time since 1970 is this large, so its size shows its unit.
        return next((unit for unit in (1e-3, 1e-6, 1e-9) if 1e9 <= time * unit < 4e9), 1.0)
    return None
