"""Which row of a sheet names its columns, which rows give their units, and where the data begins."""

import re
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from dqn_core.datasets.sheets.cells import SPACES, Sheet, in_blocks
from dqn_core.datasets.sheets.decimals import is_missing, is_number
from dqn_core.datasets.sheets.timestamps import is_timestamp
from dqn_core.datasets.units import BRACKETED, is_remark, is_same_unit, is_unit, unit_in_name
from dqn_core.errors import InputError
from dqn_core.text.csv_cells import original_text

_HEAD_ROWS = 200
_HEAD_BYTES = 32 << 20
_HEAD_CELLS = 50  # of each row, which is enough to tell numbers from text
_COMMENT = re.compile(r"^(#|%(?=\s*\w)|//)[#%/\s]*")  # as numpy.savetxt, MATLAB and C mark a line

_Row = list[str]


@dataclass(frozen=True)
class Header:
    sheet: Sheet
    names: list[str]
    units: dict[str, list[str]]
    """The units that the rows above and below state for each name."""
    first_values: dict[str, str]
    """Each column's first number or date, or else its first text."""
    row: int
    first_row: int
    """The number of the first row of data. `row` is that of the names."""
    needed: int
    """How many of the names are those of columns that would be read."""
    numbers: int
    """How many numbers stand in the first rows below."""

    def contradicted_by(self, row: _Row) -> str | None:
        """The cell of a later row of text that moves a name or changes a unit, as where two logs were joined."""
        cells, known = _names(row, self.sheet), {BRACKETED.sub("", name) for name in self.names if name}
        bare = [BRACKETED.sub("", cell) for cell in cells]
        if 2 * len(known.intersection(bare)) > len(known):
            for cell, text, name in zip(cells, bare, self.names, strict=False):
                if text in known and text != BRACKETED.sub("", name):
                    return cell
        for cell, unit, name in zip(cells, _units_in(cells, is_below=False), self.names, strict=False):
            stated = [*filter(None, [unit_in_name(name)]), *self.units.get(name, ())]
            if unit and is_unit(unit) and stated and not any(is_same_unit(unit, each) for each in stated):
                return cell
        return None


def find_header(path: Path, sheets: Sequence[Sheet], is_needed: Callable[[str], bool]) -> Header:
    """Find the row that has the most of the needed names, in whichever sheet has numbers below it."""
    headers: list[Header] = []
    errors = []
    for sheet in sheets:
        try:
            headers += filter(None, [_header_of(sheet, is_needed)])
        except InputError as error:  # a wrong delimiter may see a quote where the right one sees none
            errors.append(error)
    if errors and not any(header.needed for header in headers):
        raise errors[0]
    if not headers:
        raise InputError(
            f"{path} needs a row of column names within its first {_HEAD_ROWS} rows, and rows of numbers below it."
        )
    if not sheets[0].title:
        # Spaces come last, since they also split dates, names and notes.
        return max(headers, key=lambda h: (min(h.needed, 2), h.sheet.delimiter != SPACES, h.numbers))
    best = max(headers, key=lambda header: (header.needed, header.numbers))
    if len(alike := [header.sheet.title for header in headers if header.needed == best.needed > 0]) > 1:
        raise InputError(
            f"{path} has a log in both '{alike[0]}' and '{alike[1]}'. Hide the sheets that are not meant, or put the "
            "logs below one another in one sheet."
        )
    return best


def _header_of(sheet: Sheet, is_needed: Callable[[str], bool]) -> Header | None:
    numbered: dict[int, _Row] = {}
    with closing(sheet.rows()) as all_rows:
        for numbers, head in islice(in_blocks(islice(all_rows, _HEAD_ROWS), _HEAD_BYTES), 1):
            numbered = {n: row for n, row in zip(numbers.tolist(), head.tolist(), strict=True) if _filled(row)}
    rows = list(numbered.values())
    counts = [sum(map(is_number, _filled(row))) for row in rows]
    is_data = [count > 0 and 2 * count >= len(_filled(row)) for count, row in zip(counts, rows, strict=True)]
    last = max((at for at, count in enumerate(counts) if count), default=0)
    named = {at: _names(rows[at], sheet) for at in range(last) if not is_data[at]}
    if not named:
        return None
    scores = {at: len({name for name in names if name and is_needed(name)}) for at, names in named.items()}
    # Of equal rows, the last before the data is the header. One further down only repeats it.
    at = max(scores, key=lambda at: (scores[at], 0 if scores[at] else len(_filled(rows[at])) - counts[at]))
    for later in range(at + 1, last):
        if is_data[later]:
            break
        if scores[later] == scores[at] > 0:
            at = later
    names = named[at]
    if (start := _first_data_row(rows, at, names)) is None:
        return None
    units: dict[str, list[str]] = {}
    for beside in (*range(max(at - 2, 0), at), *range(at + 1, start)):
        for name, unit in zip(names, _units_in(_names(rows[beside], sheet, merge=False), beside > at), strict=False):
            units.setdefault(name, []).extend(filter(None, [unit]))
    data = [row for row, count in zip(rows[start:], counts[start:], strict=True) if count]
    first_values = {name: _first_value([row[column] for row in data]) for column, name in enumerate(names) if name}
    return Header(
        sheet, names, units, first_values, list(numbered)[at], list(numbered)[start], scores[at], sum(counts[start:])
    )


def _filled(row: _Row) -> _Row:
    return [cell for cell in row[:_HEAD_CELLS] if cell.strip()] or [cell for cell in row if cell.strip()][:_HEAD_CELLS]


def _first_value(column: list[str]) -> str:
    values = (cell.strip() for cell in column if is_number(cell) or is_timestamp(cell))
    return next(values, "") or next((cell.strip() for cell in column if not is_missing(cell)), "")


def _names(row: _Row, sheet: Sheet, *, merge: bool = True) -> _Row:
    names = [" ".join(original_text(cell).split()) for cell in row]
    names[0] = _COMMENT.sub("", names[0])
    if sheet.delimiter != SPACES:
        return names
    joined: _Row = []
    for name in filter(None, names):  # the spaces have also parted a unit from its name
        if merge and joined and BRACKETED.match(name):
            joined[-1] += f" {name}"
        else:
            joined.append(name)
    return joined


def _first_data_row(rows: list[_Row], header: int, names: _Row) -> int | None:
    """The index of the first row of data. Rows of units or descriptions have words where later rows have numbers, and
    no number but the unit 1."""
    columns = [column for column, name in enumerate(names) if name][:_HEAD_CELLS]
    for at in range(header + 1, len(rows)):
        cells = {column: rows[at][column].strip() for column in columns}
        numbers = {cell for cell in cells.values() if is_number(cell)}
        words = [at for at, cell in cells.items() if not (is_number(cell) or is_missing(cell) or is_timestamp(cell))]
        if numbers - {"1"} or (numbers and not any(is_number(row[c]) for row in rows[at + 1 :] for c in words)):
            return at
    return None


def _units_in(row: _Row, is_below: bool) -> list[str | None]:
    """The unit that each cell of a row beside the header states.

    In a row of units every cell is one. Other rows only have units in brackets, and below the names known ones.
    """
    bare = [match[1] if (match := BRACKETED.match(cell)) else cell for cell in row]
    stated = [cell for cell in bare if not is_remark(cell)]
    is_labelled = bool(row) and row[0].lower().rstrip("s:") == "unit"
    is_all_units = is_labelled or 2 * sum(map(is_unit, stated)) > len(stated)
    found: list[str | None] = []
    for cell, text in zip(row, bare, strict=True):
        if is_remark(text) or is_number(text):
            found.append(None)
        elif is_all_units or text != cell or (is_below and is_unit(text)):
            found.append(text)
        else:
            found.append(unit if (unit := unit_in_name(cell)) and is_unit(unit) else None)
    return found
