"""Recorded transitions in any format: checked, completed where they are implied, and streamed a block at a time."""

import logging
from bisect import bisect_left
from collections.abc import Iterator

import numpy as np
from gymnasium.spaces import Box, Dict

from dqn_core.control.plants.logs import PlantLog
from dqn_core.datasets.blocks import ENDS, FIRST, GAP, IDLE, ROW, SKIPPED, STREAM, Locator, with_following
from dqn_core.datasets.columns import SIGNAL, Columns
from dqn_core.datasets.episodes import with_episode_starts, with_next_observations
from dqn_core.datasets.gaps import Gaps, refusing_unfilled_end
from dqn_core.datasets.inference import infer_spaces
from dqn_core.datasets.layout import FLAG, REWARD, ColumnLayout, time_unit
from dqn_core.datasets.table import NEXT, Block, DataTable, rows_of
from dqn_core.envs.masks import flags_of, has_legal_action
from dqn_core.envs.spaces import MASK, MASK_KEY, Part, Space, Spaces, one_line
from dqn_core.errors import InputError
from dqn_core.replay.log import OBSERVATION
from dqn_core.spec.init import ColumnNames
from dqn_core.spec.plant import Plant

logger = logging.getLogger(__name__)

_INPUT_NOISE = 0.01  # of an input's range
_UNOBSERVED = "unobserved"  # a plant's signals that only its reward or its failure reads


class RecordedData:
    """The transitions in a table. `key` is where the spec gives `mapping`. With `plant`, columns may be its signals."""

    def __init__(self, table: DataTable, mapping: ColumnNames, key: str, plant: Plant | None = None) -> None:
        self._table, self._mapping, self._key, self._plant = table, mapping, key, plant
        self._rows = 0
        self._warnings: list[str] = []
        self._actions: set[tuple[int, ...]] = set()

    def infer_spaces(self, *, discrete: bool | None, action: Space | None = None, masked: bool = False) -> Spaces:
        if not (declared := self._table.spaces):
            columns = Columns(self._table, self._mapping, self._key)
            return infer_spaces(self._table, columns, discrete=discrete, action=action, masked=masked)
        observation = declared.observation
        if masked and isinstance(observation, Dict):
            observation = Dict([(key, part) for key, part in observation.items() if key != MASK_KEY])
        return Spaces(observation, action or declared.action, masked)

    def check(self, spaces: Spaces) -> int:
        """Count the transitions, and warn of what was left out or assumed."""
        rows = self.count(spaces)
        for warning in self._warnings:
            logger.warning("%s", warning)
        return rows

    def count(self, spaces: Spaces) -> int:
        """The number of transitions. The first call reads them all, and refuses a faulty file."""
        if not self._rows:
            reading, rows = self._start_pass(spaces), 0
            for block in reading.transitions():
                rows += len(block[FIRST])
                if spaces.discrete:
                    self._actions.update(map(tuple, block["action"].reshape(len(block[FIRST]), -1).tolist()))
            self._rows, self._warnings = rows, sorted(reading.warnings())
        return self._rows

    def actions(self) -> set[tuple[int, ...]]:
        """The discrete actions that `check` has found, each as its elements."""
        return self._actions

    def newest(self, count: int, spaces: Spaces) -> Iterator[Block]:
        """The last `count` transitions by role, in the dtypes of `spaces`, with `FIRST` and `ENDS` set."""
        skip = self.count(spaces) - count
        for block, following in with_following(self._start_pass(spaces).transitions()):
            yield rows_of(block | {ENDS: following[FIRST] | (block["terminated"] == 1)}, slice(max(skip, 0), None))
            skip -= len(block[FIRST])

    def _start_pass(self, spaces: Spaces) -> "_Pass":
        return _Pass(ColumnLayout(self._table, self._mapping, self._key, self._plant, spaces), spaces)


class _Pass:
    """One pass over a table, from its rows to checked transitions."""

    def __init__(self, layout: ColumnLayout, spaces: Spaces) -> None:
        self._layout, self._spaces, self._table, self._plant = layout, spaces, layout.table, layout.plant
        self._log = PlantLog(layout.plant, layout.logged_signals) if layout.plant else None
        self._locator = Locator(layout.table, layout.roles)
        self._gaps = Gaps(self._locator)

    def transitions(self) -> Iterator[Block]:
        layout, blocks, count = self._layout, self._steps(), 0
        if layout.implied:
            parts = [*layout.implied, _UNOBSERVED] if layout.signals else layout.implied
            blocks = with_next_observations(blocks, parts)
        for block in blocks:
            if len(block[FIRST]):
                count += len(block[FIRST])
                yield self._complete_transitions(block)
        if not count:
            raise InputError(
                f"{self._table.label} has no transition: no row is followed by another of its episode. "
                "Rows must be in the order of time, oldest first."
            )

    def warnings(self) -> Iterator[str]:
        """What was assumed or left out, once `transitions` has run to its end."""
        layout, label, log = self._layout, self._table.label, self._log
        yield from layout.warnings
        if notice := self._gaps.notice():
            yield notice
        if log and layout.signals and log.from_spec:
            yield f"{label} has no {self._table.noun} for {', '.join(log.from_spec)}, so env.plant.references gives it."
        if log and log.passed_over:
            keys = "; ".join(f"env.plant.fail.{key}" for key in log.passed_over)
            yield f"{label} lacks a signal for these, so they are passed over: {keys}."

    def _steps(self) -> Iterator[Block]:
        """Every usable row with its observation, and whether it begins an episode."""
        layout, gaps, blocks = self._layout, self._gaps, self._rows()
        if self._plant and "time" in layout.clocks:
            blocks = gaps.without_repeated_times(blocks)
        # An episode's last row needs no action or reward. Whole transitions in arrays are a program's work, where
        # a NaN is a fault and no lost sample.
        if layout.implied:
            needed = [role for role in layout.parts if role not in ("action", "reward")]
        else:
            needed = list(layout.parts) if self._table.is_flat else []
        blocks = map(self._cast_observations_and_flags, gaps.without_incomplete_rows(blocks, needed))
        blocks = with_episode_starts(blocks, self._locator)
        for clock in layout.clocks.values():
            blocks = clock.follow(blocks, self._locator)
        if layout.implied:
            blocks = gaps.after_missing_actions(blocks)
        for block in gaps.ending_episodes(blocks, next(reversed(layout.clocks), "action")):
            if self._plant and self._log and layout.signals:
                signals = {role.removeprefix(SIGNAL): block[role] for role in layout.signals + layout.unobserved}
                signals |= dict(zip(self._plant.inputs, np.nan_to_num(block["action"]).T, strict=True))
                skipped = np.where(block[GAP], block[SKIPPED], -1)
                block[OBSERVATION], block[_UNOBSERVED] = self._log.signals(signals, block[FIRST], skipped)
                self._cast(block, OBSERVATION, self._spaces.parts[OBSERVATION])
            yield block

    def _rows(self) -> Iterator[Block]:
        """The file's rows by role, with times in seconds."""
        layout, blocks, seconds = self._layout, self._table.read(self._layout.roles), None
        if not layout.signals:  # a plant may be at rest
            blocks = refusing_unfilled_end(self._table, blocks)
        for rows in blocks:
            block = {role: layout.values(rows, role) for role in layout.roles}
            block |= {ROW: rows.numbers, STREAM: np.full(len(rows.numbers), rows.stream)}
            if "time" in layout.clocks:
                seconds = seconds or time_unit(self._table, layout.roles["time"].names[0], block["time"])
                block["time"] = block["time"].astype(float) * (seconds or 1)
            # An episode's last row may hold nothing but its observation. Its flags are then 0, and not missing.
            block[IDLE] = np.asarray(np.isnan(block["action"]).reshape(len(block[ROW]), -1).all(1))
            for flag in ("terminated", "truncated"):
                values = block.get(flag, 0)
                block[flag] = np.where(block[IDLE] & np.isnan(values), 0, values)
            yield block

    def _cast_observations_and_flags(self, block: Block) -> Block:
        """Check and cast all but actions and rewards, which wait until it is known which rows are transitions."""
        for role, part in ({"terminated": FLAG, "truncated": FLAG} | self._layout.parts).items():
            if role not in ("action", "reward"):
                self._cast(block, role, part)
        if "terminated" in self._layout.roles and "done" in self._layout.roles["terminated"].names[0].lower():
            block["terminated"] &= 1 - block["truncated"]  # "done" covers time limits too
        return block

    def _complete_transitions(self, block: Block) -> Block:
        if self._plant and isinstance(space := self._spaces.action, Box):
            within = block["action"].clip(space.low, space.high)  # a measured input is noisy at its limits too
            is_noise = np.abs(block["action"] - within) <= _INPUT_NOISE * (space.high - space.low)
            block["action"] = np.where(is_noise, within, block["action"])
        self._cast(block, "action", self._layout.parts["action"])
        if self._log and ("reward" not in block or self._layout.may_fail):
            before, after = (
                np.hstack([block[when + role] for role in (OBSERVATION, _UNOBSERVED) if role in block])
                for when in ("", NEXT)
            )
            rewards, failed = self._log.outcomes(before, block["action"], after, with_rewards="reward" not in block)
            block.setdefault("reward", rewards)
            block["terminated"] |= failed
        self._cast(block, "reward", REWARD)
        if self._spaces.masked:
            self._check_masks(block)
        return block

    def _check_masks(self, block: Block) -> None:
        space = self._spaces.action
        if not (legal := np.take_along_axis(block[MASK], flags_of(block["action"], space), 1).all(1)).all():
            index = int(legal.argmin())
            self._locator.refuse(block, index, "action", f"is {block['action'][index]}, which that row's mask forbids")
        if (stuck := ~has_legal_action(block[NEXT + MASK], space) & (block["terminated"] == 0)).any():
            cause = "leads to a state that has no legal action, but is not terminal"
            self._locator.refuse(block, int(stuck.argmax()), "action", cause)

    def _cast(self, block: Block, role: str, part: Part) -> None:
        """Give a role's values the dtype of `part`, or refuse the first that does not belong to its space."""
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
            self._locator.refuse(block, index, role, problem, element)
        block[role] = values.astype(part.field.dtype, copy=False)


def _problem(role: str, part: Part, values: np.ndarray) -> str | None:
    space, problem = part.space, part.problem(values)
    if not problem and role == "action" and isinstance(space, Box):
        slack = 1e-6 * (1 + np.abs(space.low) + np.abs(space.high))  # float64 data beside float32 bounds
        if (outside := (values < space.low - slack) | (values > space.high + slack)).any():
            return f"holds a value outside {one_line(space)}: {part.first_of(values, outside)}"
    return problem
