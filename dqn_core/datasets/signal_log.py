"""A log of a plant's inputs and outputs over time, read whole, for fitting a model to it."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from dqn_core.datasets.blocks import FIRST, ROW, STREAM, Locator
from dqn_core.datasets.columns import SIGNAL, Columns
from dqn_core.datasets.episodes import with_episode_starts
from dqn_core.datasets.layout import check_units, time_unit
from dqn_core.datasets.sources import open_table
from dqn_core.datasets.table import Block, DataTable, gather, rows_of
from dqn_core.errors import InputError
from dqn_core.spec.init import ImportData
from dqn_core.spec.plant import Plant

_MAX_ROWS = 100_000
_MIN_STRETCH_ROWS = 4
_GAP = 3.5  # times the interval that nine in ten keep within
_INPUT_NOISE = 0.01  # of an input's range
_FLAGS = ("terminated", "truncated")


class Stretch(NamedTuple):
    """Rows of one episode, throughout which the inputs are known."""

    times: np.ndarray
    """The seconds since the first row. A time may come twice, before and after a step."""
    inputs: dict[str, np.ndarray]
    """The inputs and the logged disturbances, each of which holds from its row to the next."""
    outputs: np.ndarray
    """A column for each logged output, with NaN where a reading is missing."""


class SignalLog(NamedTuple):
    label: str
    output_names: list[str]
    stretches: list[Stretch]
    notices: list[str]
    """What was assumed or left out."""

    @property
    def readings(self) -> np.ndarray:
        """The outputs of all stretches, one after another."""
        return np.vstack([stretch.outputs for stretch in self.stretches])

    @property
    def interval(self) -> float:
        """The usual time from one row to the next."""
        intervals = np.concatenate([np.diff(stretch.times) for stretch in self.stretches])
        return float(np.median(intervals[intervals > 0]))


def read_signal_log(given: ImportData, plant: Plant, key: str) -> SignalLog:
    """Read the plant's inputs, and those of its outputs and disturbances that are logged. `key` names `columns`."""
    signals = [name for name in plant.signal_names if name != "time"]
    table = open_table(Path(given.file).expanduser(), given, [*plant.inputs, *plant.disturbances, *plant.sensors])
    columns = Columns(table, given.columns, key, signals=signals)
    inputs = [*plant.inputs, *(name for name in plant.disturbances if SIGNAL + name in columns)]
    outputs = [name for name in plant.sensors if SIGNAL + name in columns] or list(plant.sensors)
    others = [role for role in ("time", "step", "episode", *_FLAGS) if role in columns]
    roles = columns.select([*(SIGNAL + name for name in inputs + outputs), *others])
    check_units(table, plant, roles)
    locator = Locator(table, roles)
    blocks = list(with_episode_starts(_blocks(table, locator), locator))
    if not blocks:
        raise InputError(f"{table.label} has no rows.")
    rows = {role: np.concatenate([block[role] for block in blocks]) for role in blocks[0] if role != "episode"}
    notices = []
    if "time" not in rows and not columns.is_mentioned("time"):
        notices.append(
            f"it has no 'time' {table.noun}, so its rows are taken to be {plant.sample_time:g} s apart. Name it in "
            f"{key}.time, or set that to null if there is none."
        )
    rows = _with_seconds(rows, locator, plant)
    _check_limits(rows, locator, plant)
    for name in outputs:
        _blank_spikes(rows, locator, SIGNAL + name, notices)
    stretches = [
        Stretch(
            part["time"] - part["time"][0],
            {name: part[SIGNAL + name] for name in inputs},
            np.column_stack([part[SIGNAL + name] for name in outputs]),
        )
        for part in _split_at_gaps(rows, locator, [SIGNAL + name for name in inputs], notices)
    ]
    if 2 * sum(len(stretch.times) for stretch in stretches) < len(rows[ROW]):
        raise InputError(
            f"{table.label}: most rows lack an input, or are in episodes of under {_MIN_STRETCH_ROWS} rows. Rows must "
            "be in the order of time, oldest first."
        )
    return SignalLog(table.label, outputs, stretches, notices)


def _blocks(table: DataTable, locator: Locator) -> Iterator[Block]:
    count = 0
    for rows in table.read(locator.roles):
        if (count := count + len(rows.numbers)) > _MAX_ROWS:
            raise InputError(f"{table.label} has over {_MAX_ROWS:,} rows. Keep the part in which the plant moves.")
        block = {ROW: rows.numbers, STREAM: np.full(len(rows.numbers), rows.stream)}
        for role, selection in locator.roles.items():
            values = gather(rows, selection)
            if values.size != len(values):
                raise InputError(f"{table.label}: '{selection.names[0]}' must have one number in each row.")
            if role == "time" and table.dtypes[selection.names[0]].kind not in "iufmM":
                raise InputError(f"{table.label}: '{selection.names[0]}' must hold numbers, dates or times of day.")
            block[role] = values.ravel() if role == "episode" else values.ravel().astype(float)
            if role != "episode" and (infinite := np.isinf(block[role])).any():
                locator.refuse(block, int(infinite.argmax()), role, "is infinite")
        yield block | {flag: block.get(flag, np.zeros(len(rows.numbers))) == 1 for flag in _FLAGS}


def _with_seconds(rows: Block, locator: Locator, plant: Plant) -> Block:
    """Keep the rows that have a time, in seconds, and begin an episode wherever it falls."""
    table, episodes = locator.table, np.cumsum(rows[FIRST])
    if "time" in rows:
        times = rows["time"] * (time_unit(table, locator.roles["time"].names[0], rows["time"]) or 1)
    else:
        times = rows.get("step", np.arange(len(episodes))) * plant.sample_time
    rows, episodes = rows_of(rows | {"time": times}, np.isfinite(times)), episodes[np.isfinite(times)]
    intervals = np.diff(rows["time"], prepend=np.inf)
    rows[FIRST] = (np.diff(episodes, prepend=0) > 0) | (intervals < 0)
    if (repeated := (intervals == 0) & ~rows[FIRST]).sum() > 3 + len(repeated) / 4:
        cause = f"repeats the time before it, as {repeated.sum():,} rows do. Save the times with all their digits"
        locator.refuse(rows, int(repeated.argmax()), "time", cause)
    return rows


def _check_limits(rows: Block, locator: Locator, plant: Plant) -> None:
    for name, actuator in plant.inputs.items():
        values, slack = rows[SIGNAL + name], _INPUT_NOISE * (actuator.max - actuator.min)
        if len(values) and np.isnan(values).all():
            locator.refuse(rows, 0, SIGNAL + name, "is empty, and so is the rest of that column")
        if (outside := (values < actuator.min - slack) | (values > actuator.max + slack)).any():
            cause = (
                f"is {values[outside][0]:g}, outside the {actuator.min:g} to {actuator.max:g} of env.plant.inputs."
                f"{name}. Check its unit, and widen the limits or log what the actuator could do"
            )
            locator.refuse(rows, int(outside.argmax()), SIGNAL + name, cause)


def _blank_spikes(rows: Block, locator: Locator, role: str, notices: list[str]) -> None:
    """Blank the readings, such as a logger's −999, that are further from their neighbours than all others spread."""
    from scipy.ndimage import median_filter

    known = np.flatnonzero(np.isfinite(rows[role]))
    if len(known) < 5:
        return
    smooth = median_filter(rows[role][known], 5, mode="mirror")
    distances = np.abs(rows[role][known] - smooth)
    spikes = known[distances > max(np.ptp(smooth) or np.inf, 10 * np.quantile(distances, 0.9))]
    if spikes.size:
        first = f"{locator.place(rows, spikes[0], role)}, which is {rows[role][spikes[0]]:g}"
        notices.append(f"spikes are left out, {spikes.size} in all (first: {first}).")
        rows[role][spikes] = np.nan


def _split_at_gaps(rows: Block, locator: Locator, inputs: list[str], notices: list[str]) -> Iterator[Block]:
    """Hold each input over its empty cells, and begin a stretch where one has been unknown for long."""
    times, numbers, first = rows["time"], np.arange(len(rows[ROW])), rows[FIRST]
    episode_starts = np.maximum.accumulate(numbers * first)
    is_known, gaps = np.ones(len(numbers), bool), np.zeros(len(numbers), bool)
    for role in inputs:
        logged = np.isfinite(rows[role])
        latest = np.maximum.accumulate(np.where(logged, numbers, -1))
        intervals = np.diff(times[logged])[np.diff(episode_starts[logged]) == 0]
        longest = _GAP * np.quantile(intervals[intervals > 0], 0.9) if intervals.any() else np.inf
        gaps[1:] |= (times[1:] - times[latest[:-1]] > longest) & (latest[:-1] >= episode_starts[1:])
        is_known &= (latest >= episode_starts) & (times - times[latest] <= longest)
        rows[role] = rows[role][latest]
    if (resumed := gaps & is_known).any():
        place = locator.place(rows, int(resumed.argmax()), "time")
        notices.append(f"the model starts afresh after each gap, {resumed.sum()} in all (first: before {place}).")
    for part in np.split(numbers, np.flatnonzero(first | gaps)):
        if len(np.unique(times[kept := part[is_known[part]]])) >= _MIN_STRETCH_ROWS:
            yield rows_of(rows, kept)
