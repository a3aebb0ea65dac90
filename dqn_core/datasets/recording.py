"""Recorded transitions in any format: checked, completed where they are implied, and streamed a block at a time."""

import logging
import math
from bisect import bisect_left
from collections.abc import Iterator
from typing import NoReturn

import numpy as np
from gymnasium.spaces import Box, Dict, Discrete

from dqn_core.control.plants.logs import PlantLog, fixed_references, loggable_names, required_names
from dqn_core.datasets.clocks import Clock
from dqn_core.datasets.columns import SIGNAL, Columns
from dqn_core.datasets.episodes import FIRST, GAP, ROW, SKIPPED, STREAM, with_episode_starts, with_next_observations
from dqn_core.datasets.gaps import Gaps, mark_idle_rows
from dqn_core.datasets.inference import infer_spaces
from dqn_core.datasets.table import NEXT, Block, Rows, Selection, Table, gather, names_in
from dqn_core.datasets.units import is_remark, is_same_unit, seconds_in, unit_in_name
from dqn_core.datasets.zero_rows import refusing_unfilled_end
from dqn_core.envs.masks import flags_of, has_legal_action
from dqn_core.envs.spaces import MASK, MASK_KEY, Part, Space, Spaces, one_line
from dqn_core.errors import InputError
from dqn_core.replay.log import OBSERVATION
from dqn_core.spec.plant import Plant
from dqn_core.spec.recorded import ColumnNames

logger = logging.getLogger(__name__)

_FLAG = Part((), Discrete(2))
_NUMBER = Part((), Box(-np.inf, np.inf, (), np.float64))
_REWARD = Part((), Box(-np.inf, np.inf, (), np.float32))
_INPUT_NOISE = 0.01  # of an input's range
_UNOBSERVED = "unobserved"  # a plant's signals that only its reward or its failure reads


class Recording:
    """`key` is where the spec gives `mapping`. With `plant`, the columns may be its signals."""

    def __init__(self, table: Table, mapping: ColumnNames, key: str, plant: Plant | None = None) -> None:
        self.table, self.mapping, self.key, self.plant = table, mapping, key, plant
        self._rows: int | None = None
        self._actions: set[tuple[int, ...]] = set()

    def infer_spaces(self, *, discrete: bool | None, action: Space | None = None, masked: bool = False) -> Spaces:
        if not (declared := self.table.spaces):
            columns = Columns(self.table, self.mapping, self.key)
            return infer_spaces(self.table, columns, discrete=discrete, action=action, masked=masked)
        observation = declared.observation
        if masked and isinstance(observation, Dict):
            observation = Dict([(key, part) for key, part in observation.items() if key != MASK_KEY])
        return Spaces(observation, action or declared.action, masked)

    def check(self, spaces: Spaces) -> int:
        """Read it all, say what was left out or assumed, and return the number of transitions."""
        rows = self.count(spaces)
        for warning in sorted(self.table.warnings):
            logger.warning("%s", warning)
        return rows

    def count(self, spaces: Spaces) -> int:
        if self._rows is None:
            rows = 0
            for block in self.blocks(spaces):
                rows += len(block[FIRST])
                if spaces.discrete:
                    self._actions.update(map(tuple, block["action"].reshape(len(block[FIRST]), -1).tolist()))
            self._rows = rows
        return self._rows

    def actions(self) -> set[tuple[int, ...]]:
        """The discrete actions that `check` has found, each as its elements."""
        return self._actions

    def blocks(self, spaces: Spaces) -> Iterator[Block]:
        """The transitions by role, in the dtypes of `spaces`. `FIRST` marks those that do not follow the last."""
        return _Reading(self, spaces).transitions()


class _Reading:
    """One pass over a recording."""

    def __init__(self, recording: Recording, spaces: Spaces) -> None:
        self._table, self._key, self._plant, self._spaces = recording.table, recording.key, recording.plant, spaces
        plant = recording.plant
        signals, inputs = (loggable_names(plant), list(plant.inputs)) if plant else ([], [])
        columns = Columns(self._table, recording.mapping, self._key, spaces.parts, signals)

        def signals_for(role: str, names: list[str]) -> list[str]:
            """A plant's signals stand for the role, unless the file or the mapping has only the role itself."""
            are_there = role not in columns or all(SIGNAL + name in columns for name in names)
            return [SIGNAL + name for name in names] if are_there and not columns.is_mapped(role) else []

        self._signals = signals_for(OBSERVATION, required_names(plant) if plant else [])
        self._unobserved: list[str] = []
        if plant and self._signals:
            self._add_optional_signals(plant, columns)
        logged = [role.removeprefix(SIGNAL) for role in self._signals + self._unobserved]
        self._log = PlantLog(plant, logged + inputs) if plant else None
        self._parts = dict.fromkeys(self._signals, _NUMBER) or dict(spaces.parts)
        self._implied = list(spaces.parts)
        if not self._signals and any(NEXT + name in columns for name in spaces.parts):
            self._implied = [MASK] if spaces.masked and NEXT + MASK not in columns else []
            self._parts |= {NEXT + name: part for name, part in spaces.parts.items() if name not in self._implied}
        if "reward" in columns or not plant:
            self._parts["reward"] = _REWARD
        self._parts |= {flag: _FLAG for flag in ("terminated", "truncated") if flag in columns}
        self._clocks = self._clocks_in(columns) if self._implied else {}
        self._parts |= dict.fromkeys(self._clocks, _NUMBER)
        self._may_fail = bool(plant and plant.fail and "terminated" not in columns)
        has_episodes = "episode" in columns and (self._implied or "terminated" not in columns)
        self._roles = columns.select([*self._parts, *self._unobserved, *["episode"] * bool(has_episodes)])
        actions = columns.select(signals_for("action", inputs) or ["action"])
        self._check_units(self._roles | actions)
        self._roles["action"] = actions.get("action") or Selection(tuple(names_in(actions)))
        self._parts["action"] = Part((), spaces.action)
        self._gaps = Gaps(self._table.label, self._place)
        if not plant and not columns.is_mentioned("terminated"):
            self._table.warnings.add(
                f"{self._table.label} has no 'terminated' {self._table.noun}, so no state counts as terminal. Name it "
                f"in {self._key}.terminated, or set that to null if there is none."
            )

    def _add_optional_signals(self, plant: Plant, columns: Columns) -> None:
        """A fixed reference is read where it is logged, and so is what only the reward or the failure reads."""
        for name in loggable_names(plant):
            if (role := SIGNAL + name) in columns and role not in self._signals and name not in plant.inputs:
                if name in fixed_references(plant):
                    self._signals.append(role)
                elif self._table.dtypes[columns[role].names[0]].kind in "biuf":
                    self._unobserved.append(role)

    def _clocks_in(self, columns: Columns) -> dict[str, Clock]:
        """The clocks show where episodes end, where samples are missing, and whether a log has its plant's rate."""
        table, key, plant = self._table, self._key, self._plant
        kinds = {role: table.dtypes[columns[role].names[0]].kind for role in ("step", "time") if role in columns}
        clocks = {"step": Clock("step", key, 1)} if kinds.get("step", "U") in "iuf" else {}
        has_other_sign = any(role in columns for role in ("episode", "step", "terminated", "truncated"))
        if kinds.get("time", "U") in "iufmM":
            if plant or not clocks:
                clocks["time"] = Clock("time", key, plant.sample_time if plant else None, kinds["time"] in "mM")
        elif "time" in kinds and (plant or not has_other_sign):
            raise InputError(
                f"{table.label}: '{columns['time'].names[0]}' must hold numbers, dates or times of day. Or set "
                f"{key}.time to null, if each row follows the one before wherever no other column ends an episode."
            )
        elif plant and self._signals and not columns.is_mentioned("time"):
            table.warnings.add(
                f"{table.label} has no 'time' {table.noun}, so its rows are taken to be {plant.sample_time:g} s "
                f"apart. Name it in {key}.time, or set that to null if there is none."
            )
        return clocks

    def _units_of(self, name: str) -> list[str]:
        return [unit for unit in (unit_in_name(name), *self._table.units.get(name, ())) if unit and not is_remark(unit)]

    def _check_units(self, roles: dict[str, Selection]) -> None:
        for role, selection in roles.items():
            signal, name = role.removeprefix(SIGNAL), selection.names[0]
            if self._plant and role.startswith(SIGNAL) and (wanted := self._plant.unit_of(signal)):
                if name in self._table.percentages and is_same_unit(wanted, "%"):
                    raise InputError(
                        f"{self._table.label}: the column '{name}' is formatted as percentages, so its 50% is 0.5, but "
                        f"env.plant.units has '{signal}' in %. Multiply it by 100, and format it as numbers."
                    )
                for unit in self._units_of(name):
                    if not is_same_unit(unit, wanted):
                        raise InputError(
                            f"{self._table.label}: the {self._table.noun} '{name}' is in {unit}, but env.plant.units "
                            f"has '{signal}' in {wanted}. Convert the {self._table.noun}. If the two are one unit, "
                            "spell them alike."
                        )

    def transitions(self) -> Iterator[Block]:
        blocks, count = self._steps(), 0
        if self._implied:
            blocks = with_next_observations(blocks, self._implied + [_UNOBSERVED] * bool(self._signals))
        for block in blocks:
            if len(block[FIRST]):
                count += len(block[FIRST])
                yield self._completed(block)
        if not count:
            raise InputError(
                f"{self._table.label} has no transition: no row is followed by another of its episode. "
                "Rows must be in the order of time, oldest first."
            )
        self._table.warnings.update(self._notices())

    def _notices(self) -> Iterator[str]:
        label, log = self._table.label, self._log
        if notice := self._gaps.notice():
            yield notice
        if log and self._signals and log.from_spec:
            yield f"{label} has no {self._table.noun} for {', '.join(log.from_spec)}, so env.plant.references gives it."
        if log and log.passed_over:
            keys = "; ".join(f"env.plant.fail.{key}" for key in log.passed_over)
            yield f"{label} lacks a signal for these, so they are passed over: {keys}."

    def _steps(self) -> Iterator[Block]:
        """Every usable row with its observation, and whether it begins an episode."""
        gaps, blocks = self._gaps, self._rows()
        if self._plant and "time" in self._clocks:
            blocks = gaps.without_repeated_times(blocks)
        # An episode's last row needs no action or reward. Whole transitions in arrays are a program's work, where
        # a NaN is a fault and no lost sample.
        if self._implied:
            needed = [role for role in self._parts if role not in ("action", "reward")]
        else:
            needed = list(self._parts) if self._table.is_flat else []
        blocks = with_episode_starts(map(self._checked, gaps.without_incomplete_rows(blocks, needed)), self._refuse)
        for clock in self._clocks.values():
            blocks = clock.follow(blocks, self._refuse)
        if self._implied:
            blocks = gaps.after_missing_actions(blocks)
        for block in gaps.ending_episodes(blocks, next(reversed(self._clocks), "action")):
            if self._plant and self._log and self._signals:
                signals = {role.removeprefix(SIGNAL): block[role] for role in self._signals + self._unobserved}
                signals |= dict(zip(self._plant.inputs, np.nan_to_num(block["action"]).T, strict=True))
                skipped = np.where(block[GAP], block[SKIPPED], -1)
                block[OBSERVATION], block[_UNOBSERVED] = self._log.signals(signals, block[FIRST], skipped)
                self._cast(block, OBSERVATION, self._spaces.parts[OBSERVATION])
            yield block

    def _rows(self) -> Iterator[Block]:
        """The file's rows by role, with times in seconds."""
        blocks, seconds = self._table.read(self._roles), None
        if not self._signals:  # a plant may be at rest
            blocks = refusing_unfilled_end(self._table, blocks)
        for rows in blocks:
            block = {role: self._values(rows, role) for role in self._roles}
            block |= {ROW: rows.numbers, STREAM: np.full(len(rows.numbers), rows.stream)}
            if "time" in self._clocks:
                seconds = seconds or self._time_unit(block["time"])
                block["time"] = block["time"].astype(float) * (seconds or 1)
            yield mark_idle_rows(block)

    def _time_unit(self, times: np.ndarray) -> float | None:
        """The seconds in one unit of the time column, or None until a time shows it."""
        if self._clocks["time"].is_dates:
            return 1.0
        name = self._roles["time"].names[0]
        if stated := next(filter(None, map(seconds_in, [*self._units_of(name), name])), None):
            return stated
        for time in times[np.isfinite(times)][:1]:
            # Nothing but a time since 1970 is this large, so its size shows its unit.
            return next((unit for unit in (1e-3, 1e-6, 1e-9) if 1e9 <= time * unit < 4e9), 1.0)
        return None

    def _checked(self, block: Block) -> Block:
        """Actions and rewards are checked later, once it is known which rows are transitions."""
        for role, part in ({"terminated": _FLAG, "truncated": _FLAG} | self._parts).items():
            if role not in ("action", "reward"):
                self._cast(block, role, part)
        if "terminated" in self._roles and "done" in self._roles["terminated"].names[0].lower():
            block["terminated"] &= 1 - block["truncated"]  # "done" covers time limits too
        return block

    def _completed(self, block: Block) -> Block:
        if self._plant and isinstance(space := self._spaces.action, Box):
            within = block["action"].clip(space.low, space.high)  # a measured input is noisy at its limits too
            is_noise = np.abs(block["action"] - within) <= _INPUT_NOISE * (space.high - space.low)
            block["action"] = np.where(is_noise, within, block["action"])
        self._cast(block, "action", self._parts["action"])
        if self._log and ("reward" not in block or self._may_fail):
            before, after = (
                np.hstack([block[when + role] for role in (OBSERVATION, _UNOBSERVED) if role in block])
                for when in ("", NEXT)
            )
            rewards, failed = self._log.outcomes(before, block["action"], after, with_rewards="reward" not in block)
            block.setdefault("reward", rewards)
            block["terminated"] |= failed
        self._cast(block, "reward", _REWARD)
        if self._spaces.masked:
            self._check_masks(block)
        return block

    def _check_masks(self, block: Block) -> None:
        space = self._spaces.action
        if not (legal := np.take_along_axis(block[MASK], flags_of(block["action"], space), 1).all(1)).all():
            index = int(legal.argmin())
            self._refuse(block, index, "action", f"is {block['action'][index]}, which that row's mask forbids")
        if (stuck := ~has_legal_action(block[NEXT + MASK], space) & (block["terminated"] == 0)).any():
            cause = "leads to a state that has no legal action, but is not terminal"
            self._refuse(block, int(stuck.argmax()), "action", cause)

    def _values(self, rows: Rows, role: str) -> np.ndarray:
        values, wanted = gather(rows, self._roles[role]), self._parts.get(role, _NUMBER).field.shape
        names, stated = self._roles[role]
        fits = [side for side in values.shape[1:] if side != 1] == [side for side in wanted if side != 1]
        is_listed = len(names) > 1 and len(stated or ()) < 2
        if not fits and not (is_listed and values[0].size == math.prod(wanted)):
            shown = f"'{names[0]}'" + f" to '{names[-1]}'" * (len(names) > 1)
            raise InputError(
                f"{self._table.label}: each row of {shown} has shape {values.shape[1:]}, but must have {wanted}."
            )
        return values.reshape(-1, *wanted)

    def _cast(self, block: Block, role: str, part: Part) -> None:
        values = block[role]
        if _problem(role, part, values):
            index = bisect_left(range(len(values)), True, key=lambda at: bool(_problem(role, part, values[: at + 1])))
            row, valid = values[index], np.asarray(part.space.sample())
            position = np.arange(valid.size).reshape(valid.shape)
            element = bisect_left(
                range(valid.size), True, key=lambda at: bool(_problem(role, part, np.where(position <= at, row, valid)))
            )
            problem = str(_problem(role, part, np.asarray(row)))
            if self._table.is_flat and np.isnan(np.ravel(row)[element]):
                problem = "is empty, or NaN"
            self._refuse(block, index, role, problem, element)
        block[role] = values.astype(part.field.dtype, copy=False)

    def _refuse(self, block: Block, index: int, role: str, problem: str, element: int = 0) -> NoReturn:
        raise InputError(f"{self._table.label}: {self._place(block, index, role, element)} {problem}.")

    def _place(self, block: Block, index: int, role: str, element: int) -> str:
        names, width = self._roles.get(role, Selection((role,))).names, np.size(block[role][index])
        name = names[element] if len(names) == width else "', '".join(names)
        return self._table.place(block[ROW][index], block[STREAM][index], name)


def _problem(role: str, part: Part, values: np.ndarray) -> str | None:
    space, problem = part.space, part.problem(values)
    if not problem and role == "action" and isinstance(space, Box):
        slack = 1e-6 * (1 + np.abs(space.low) + np.abs(space.high))  # float64 data beside float32 bounds
        if (outside := (values < space.low - slack) | (values > space.high + slack)).any():
            return f"holds a value outside {one_line(space)}: {part.first_of(values, outside)}"
    return problem
