"""The cells of a text file or a workbook, as text, a row at a time."""

import csv
import math
import re
import zipfile
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from dqn_core.datasets.table import refusing_damage
from dqn_core.errors import InputError

SPACES = " "
_DELIMITERS = (";", "\t", "|", ",", SPACES)  # the last two also split numbers and names
_SAMPLE_BYTES = 128 << 10
_CELL_BYTES = 100  # as a Python string in an array
_MAX_LINE = 16 << 20
_MAX_WORKBOOK_TEXT = 64 << 20


class SheetRow(NamedTuple):
    number: int
    """The row's number as a spreadsheet shows it."""
    cells: list[str]
    is_unterminated: bool = False
    """Whether the file ends in this row with no line break, so that its last cell may be cut off."""


@dataclass(frozen=True)
class Sheet:
    """One way to see a file as rows of cells: a delimiter of a text file, or a worksheet."""

    rows: Callable[[], Generator[SheetRow]]
    delimiter: str | None = None
    title: str | None = None
    percentages: Callable[[int], set[int]] = lambda row: set()
    """The columns that are formatted as percentages in the row of this number."""


def in_blocks(rows: Iterable[SheetRow], max_bytes: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """The numbers of some rows at a time, and their cells by row and column. Short rows are filled with empty cells."""
    rows = iter(rows)
    while True:
        block, width, size = [], 1, 0
        for row in rows:
            block.append(row)
            width, size = max(width, len(row.cells)), size + sum(map(len, row.cells))
            if 4 * size + _CELL_BYTES * width * len(block) >= max_bytes:
                break
        if not block:
            return
        cells = [row.cells + [""] * (width - len(row.cells)) for row in block]
        yield np.array([row.number for row in block]), np.array(cells, object)


def text_sheets(path: Path) -> list[Sheet]:
    """A sheet for each delimiter that the file could have. `find_header` chooses among them."""
    import ftfy  # only now, since every run would wait for it

    with refusing_damage(path), path.open("rb") as file:
        # The file's start holds its names and units, and stands for the rest, which may not fit in memory.
        sample = file.read(_SAMPLE_BYTES)
        end = len(sample) // 2 * 2
        while not sample[max(end - 2, 0) : end].isascii():  # never within a character
            end -= 2
        text, encoding = ftfy.guess_bytes(sample[:end])
    if not text.strip() or "\0" in text[:8]:
        raise InputError(f"{path} is empty, or is not text. In a spreadsheet, save it as 'CSV UTF-8'.")
    found = [delimiter for delimiter in _DELIMITERS if delimiter in text or delimiter == ","]
    return [Sheet(partial(_text_rows, path, encoding, delimiter), delimiter) for delimiter in found]


def _text_rows(path: Path, encoding: str, delimiter: str) -> Generator[SheetRow]:
    line, is_exhausted = "", False

    def lines() -> Iterator[str]:
        nonlocal line, is_exhausted
        for line in iter(partial(file.readline, _MAX_LINE), ""):
            if len(line) == _MAX_LINE:
                raise ValueError(f"a line is longer than {_MAX_LINE >> 20} MiB")
            # A crash leaves zeros at a file's end, and DOS a ^Z. Joined files have a byte-order mark each.
            text = line.rstrip("\0\x1a").replace("\ufeff", "").replace("\0", "\ufffd")
            yield re.sub(r" +$", "", re.sub(r"[ \t]+", " ", text)) if delimiter == SPACES else text
        is_exhausted = True

    with refusing_damage(path), path.open(encoding=encoding, errors="backslashreplace") as file:
        try:
            for number, cells in enumerate(csv.reader(lines(), delimiter=delimiter, skipinitialspace=True), 1):
                if is_exhausted:  # only an open quote makes the reader look past the last line
                    if "\n" in cells[-1]:
                        raise ValueError(f"a quote is left open in row {number}")
                    cells[-1] += "..."  # the file was cut off within this cell, so it must not pass for a number
                yield SheetRow(number, cells, not line.endswith("\n"))
        except csv.Error:
            raise ValueError(
                f"a quote is left open, or a cell has over {csv.field_size_limit():,} characters"
            ) from None


def workbook_sheets(path: Path) -> list[Sheet]:
    """A sheet for each visible worksheet."""
    with refusing_damage(path), zipfile.ZipFile(path) as archive:
        # Worksheets are streamed, but the other parts, such as the cells' text, are read whole.
        whole = [part for part in archive.infolist() if part.filename.endswith(("sharedStrings.xml", "styles.xml"))]
        if sum(part.file_size for part in whole) > _MAX_WORKBOOK_TEXT:
            raise InputError(f"{path} has more than {_MAX_WORKBOOK_TEXT >> 20} MiB of text. Save it as CSV.")
    with _workbook(path) as workbook:
        titles = [sheet.title for sheet in workbook.worksheets if sheet.sheet_state == "visible"]
    return [
        Sheet(partial(_workbook_rows, path, each), None, each, partial(_percentages, path, each)) for each in titles
    ]


def _percentages(path: Path, title: str, row: int) -> set[int]:
    with _workbook(path) as workbook:
        workbook[title].reset_dimensions()
        cells = next(workbook[title].iter_rows(row, row), ())
        # A sign that is quoted or escaped is only text after the number.
        return {at for at, cell in enumerate(cells) if "%" in re.sub(r'".*?"|\\.', "", cell.number_format or "")}


def _workbook_rows(path: Path, title: str) -> Generator[SheetRow]:
    with _workbook(path) as workbook:
        workbook[title].reset_dimensions()  # some programs state them wrongly, which would cut rows off
        for number, values in enumerate(workbook[title].iter_rows(values_only=True), 1):
            yield SheetRow(number, [_as_text(value) for value in values])


def _as_text(value: object) -> str:
    """A cell as text. 1.25 becomes `125e-2`, which is right whichever decimal mark the sheet's other text has."""
    if not isinstance(value, float) or not math.isfinite(value):
        return "" if value is None else str(value)
    mantissa, _, exponent = repr(value).partition("e")
    whole, _, fraction = mantissa.partition(".")
    return f"{whole}{fraction}e{int(exponent or 0) - len(fraction)}"


@contextmanager
def _workbook(path: Path) -> Iterator[Any]:
    """Open a workbook for streaming. pandas uses openpyxl too, but reads only a whole sheet at a time."""
    import openpyxl

    with refusing_damage(path), closing(openpyxl.load_workbook(path, read_only=True, data_only=True)) as workbook:
        yield workbook
