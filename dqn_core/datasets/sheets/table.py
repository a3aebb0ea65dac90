"""A CSV file or a workbook as a table, as a program or a spreadsheet saves it."""

import functools
import re
from collections import Counter, deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np

from dqn_core.datasets import table
from dqn_core.datasets.sheets.cells import Sheet, SheetRow, in_blocks
from dqn_core.datasets.sheets.decimals import (
    is_missing,
    is_number,
    marks_that_fit,
    parse_cell,
    parse_plain,
    shows_grouping,
)
from dqn_core.datasets.sheets.header import find_header
from dqn_core.datasets.sheets.timestamps import is_day_first, is_timestamp, seconds_since
from dqn_core.datasets.table import DataTable, Rows, Selection, names_in
from dqn_core.errors import InputError

_SUMMARY = re.compile(r"(?i)\s*((grand |sub)?totals?|sum|summe|gesamt|mean|average|avg|median|min|max|std|stdev):?\s*")
_NOTES = re.compile(r"(?i)(comment|note|remark|event|marker|annotation)s?")
_DECIMALS = re.compile(r"\s*[-+]?\d*(?:[.,](\d*))?\s*")
_ROWS_THAT_SHOW_A_FORMAT = 200


class SheetTable(DataTable):
    is_flat = True
    noun = "column"

    def __init__(
        self, path: Path, sheets: Sequence[Sheet], is_needed: Callable[[str], bool], decimal: str | None = None
    ) -> None:
        self._header, self._stated_mark = find_header(path, sheets, is_needed), decimal
        self._names = self._header.names
        self._width = max(at for at, name in enumerate(self._names) if name) + 1
        # LabVIEW, among others, writes no cell for a last column of comments where it has nothing to say.
        self._min_width = self._width - bool(_NOTES.fullmatch(self._names[self._width - 1]))
        super().__init__(str(path), {name: _dtype_of(cell) for name, cell in self._header.first_values.items()})
        self.units = self._header.units
        shown = self._header.sheet.percentages(self._header.first_row)
        self.percentages = {name for column, name in enumerate(self._names) if column in shown}

    def read(self, roles: Mapping[str, Selection]) -> Iterator[Rows]:
        positions = self._positions(names_in(roles))
        labels = roles["episode"].names if "episode" in roles else ()
        times = roles["time"].names if "time" in roles else ()
        dates = {name: self._is_day_first(name) for name in times if self.dtypes[name].kind == "M"}
        numeric = [at for name, at in positions.items() if name not in labels and name not in dates]
        find_mark = functools.cache(lambda: self._stated_mark or self._decimal_mark(numeric))

        @functools.cache
        def has_grouping(name: str) -> bool:
            column = (cell for _, cells in self._data() for cell in cells[:, positions[name]])
            return bool(self._stated_mark) or any(shows_grouping(cell, find_mark()) for cell in column)

        # A line of text may stand where samples are missing. A clock shows whether it does.
        for numbers, cells in self._data(keep_text_lines=not times and "step" not in roles):
            columns = {}
            for name, position in positions.items():
                text = cells[:, position]
                if name in labels:  # episodes may be named by any text
                    columns[name] = np.array([" ".join(cell.split()) for cell in text], object)
                elif name in dates:
                    columns[name] = self._seconds(text, numbers, name, dates[name])
                else:
                    mark = find_mark() if "." in (joined := "".join(text)) or "," in joined else "."
                    columns[name] = self._parse(text, numbers, name, mark, functools.partial(has_grouping, name))
            yield Rows(columns, numbers)

    def place(self, row: int, stream: int, name: str) -> str:
        return f"row {row} of column '{name}'"

    def _positions(self, names: list[str]) -> dict[str, int]:
        counts, where = Counter(self._names), {name: index for index, name in enumerate(self._names)}
        for name in names:
            if counts[name] > 1:
                first = self._names.index(name)
                raise InputError(
                    f"{self.label}: columns {first + 1} and {where[name] + 1} are both named '{name}'. Rename one."
                )
        return {name: where[name] for name in names}

    def _data(self, *, keep_text_lines: bool = False) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        return in_blocks(self._data_rows(keep_text_lines), table.BLOCK_BYTES)

    def _data_rows(self, keep_text_lines: bool) -> Iterator[SheetRow]:
        """The rows below the header, without empty ones and comments. A kept line of text or a cut row is emptied."""
        header, empty, header_width = self._header, [""] * self._width, 0
        last_cells: deque[str] = deque(maxlen=_ROWS_THAT_SHOW_A_FORMAT)
        short: InputError | None = None  # only the last row may be cut off
        for number, cells, is_unterminated in header.sheet.rows():
            header_width = len(cells) if number == header.row else header_width
            if number < header.first_row or not (first := next(filter(None, map(str.strip, cells)), "")):
                continue
            row, has_numbers = cells + empty[len(cells) :], any(map(is_number, cells))
            width = len(cells) if header.sheet.delimiter else self._width  # a workbook stores no empty cells
            # A spreadsheet may have notes or sums beside the log, and then saves its header as wide as those.
            is_long = width != header_width and any(map(str.strip, row[self._width : width]))
            if not has_numbers and (cell := header.contradicted_by(row)):
                raise InputError(
                    f"{self.label}: row {number} has '{cell}', so the columns or units below it differ from those "
                    "above. Give all parts of the log the same ones."
                )
            is_comment = first.startswith("#") and not is_missing(first)
            if is_comment and (is_long or width < self._width or not any(map(is_number, row[1:]))):
                continue
            if not has_numbers or self._is_summary(row, first):
                if keep_text_lines:
                    yield SheetRow(number, empty)
                continue
            if short or is_long:
                raise short or self._wrong_width(number, width)
            if width < self._min_width:
                row, short = empty, self._wrong_width(number, width)
            elif is_unterminated and _is_cut(row[self._min_width - 1], last_cells):
                row = empty
            last_cells.append(row[self._min_width - 1])
            yield SheetRow(number, row[: self._width])

    def _is_summary(self, row: list[str], first: str) -> bool:
        """Whether a row holds a spreadsheet's totals. In a column of text, such a word may be an ordinary value."""
        if not _SUMMARY.fullmatch(first):
            return False
        name = next((name for name, cell in zip(self._names, row, strict=False) if cell.strip()), "")
        return "total" in first.lower() or not name or self.dtypes[name].kind != "U"

    def _wrong_width(self, number: int, width: int) -> InputError:
        may_be_decimals = self._header.sheet.delimiter == "," and width > self._width
        hint = " Decimal commas need quotes, or semicolons between the cells." if may_be_decimals else ""
        return InputError(
            f"{self.label}: row {number} has {width} cells, but the header names {self._width} columns, up to "
            f"'{self._names[self._width - 1]}'.{hint}"
        )

    def _decimal_mark(self, positions: list[int]) -> str:
        """The mark of the first number that can be read in one way only, or else the usual one for the delimiter."""
        for _, cells in self._data():
            for cell in cells[:, positions].flat:
                if ("." in cell or "," in cell) and len(fit := marks_that_fit(cell)) == 1:
                    return fit
        return "," if self._header.sheet.delimiter == ";" else "."

    def _is_day_first(self, name: str) -> bool:
        column = self._names.index(name)
        return is_day_first(self._header.first_values[name], (cells[:, column] for _, cells in self._data()))

    def _seconds(self, cells: np.ndarray, rows: np.ndarray, name: str, day_first: bool) -> np.ndarray:
        seconds = seconds_since(self._header.first_values[name], cells, day_first)
        for index in np.flatnonzero(np.isnan(seconds)):
            if not is_missing(cells[index]):
                raise InputError(
                    f"{self.label}: {self.place(rows[index], 0, name)} holds {cells[index]!r:.60}, which cannot be "
                    "read as a time. Write times as seconds, or as in 2026-03-01T12:00:00.010."
                )
        return seconds

    def _parse(
        self, cells: np.ndarray, rows: np.ndarray, name: str, mark: str, has_grouping: Callable[[], bool]
    ) -> np.ndarray:
        if (values := parse_plain(cells, mark)) is None:
            values = np.empty(len(cells))
            for index, cell in enumerate(cells):
                try:
                    values[index] = parse_cell(cell, mark, has_grouping=has_grouping)
                except ValueError as error:
                    raise InputError(f"{self.label}: {self.place(rows[index], 0, name)} {error}.") from None
        return values


def _dtype_of(cell: str) -> np.dtype:
    if is_timestamp(cell) and not is_number(cell):
        return np.dtype("datetime64[ns]" if ":" in cell else "datetime64[D]")
    return np.dtype(float if not cell or is_number(cell) else str)


def _is_cut(cell: str, above: Sequence[str]) -> bool:
    """Whether the cell that a file ends in is cut off: it is no number, or lacks decimals that all above it have."""
    if not cell.strip() or not above or not all(map(is_number, above)):
        return False
    if not is_number(cell):
        return True
    *before, digits = [len(match[1] or "") if (match := _DECIMALS.fullmatch(c)) else -1 for c in [*above, cell]]
    is_padded = len(set(before)) == 1 and any(c.rstrip().endswith("0") for c in above)
    return is_padded and len(above) >= 8 and 0 <= digits < before[0]
