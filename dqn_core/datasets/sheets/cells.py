"""The cells of a text file or a workbook, a block of rows at a time. pandas splits text, and openpyxl workbooks."""

import io
import math
import re
import zipfile
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO, Any, NamedTuple

import ftfy
import numpy as np

from dqn_core.datasets.table import refusing_damage
from dqn_core.errors import InputError

SPACES = " "
_DELIMITERS = (";", "\t", "|", ",", SPACES)  # the last two also split numbers and names
_END = "\x03"  # a cell that is added to each row, to show where it ended
_SAMPLE_BYTES = 128 << 10
_CELL_BYTES = 100  # as a Python string in an array
_MAX_LINE = 16 << 20
_MAX_QUOTED = 128 << 10
_MAX_WORKBOOK_TEXT = 64 << 20


class Cells(NamedTuple):
    text: np.ndarray
    """Strings, by row and column. Short rows are filled with empty ones."""
    numbers: np.ndarray
    """Each row's number, as a spreadsheet shows it."""
    widths: np.ndarray | None = None
    """How many cells each row has, in a format that writes the empty ones too."""
    is_unterminated: bool = False
    """Whether the file ends in the last of these rows, with no line break."""


@dataclass(frozen=True)
class Sheet:
    """One way to see a file as rows of cells: a delimiter of a text file, or a worksheet."""

    read: Callable[[int, int], Generator[Cells]]
    """Reads the cells in blocks, given a block's limits in bytes and in rows."""
    delimiter: str | None = None
    title: str | None = None
    percentages: Callable[[int], set[int]] = lambda row: set()
    """The columns that are formatted as percentages in the row of this number."""


def text_sheets(path: Path) -> list[Sheet]:
    """A sheet for each delimiter that the file could have. `find_header` chooses among them."""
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
    return [Sheet(partial(_text_cells, path, encoding, delimiter), delimiter) for delimiter in found]


def _text_cells(path: Path, encoding: str, delimiter: str, max_bytes: int, max_rows: int) -> Generator[Cells]:
    import pandas as pd

    done = 0
    with refusing_damage(path), path.open(encoding=encoding, errors="backslashreplace") as file:
        for lines, width in _line_blocks(file, delimiter, max_bytes, max_rows):
            is_unterminated = not lines[-1].endswith("\n")
            if is_unterminated:
                last = lines[-1].rstrip("\0\x1a")  # a crash leaves zeros, and DOS a ^Z
                lines[-1] = last + '..."' * _leaves_quote_open(last, delimiter) + "\n"
            # pandas fills a short row with empty cells, so a cell of ours shows where each row ended.
            text = "".join(lines).replace("\ufeff", "").replace("\0", "\ufffd").replace(_END, "\ufffd")
            frame = pd.read_csv(
                io.BytesIO(text.replace("\n", f"{delimiter}{_END}\n").encode(errors="replace")),
                sep=r"\s+" if delimiter == SPACES else delimiter,
                header=None,
                names=range(width + 1),
                dtype=object,
                na_filter=False,
                skipinitialspace=True,
                low_memory=False,
            )
            cells = frame.to_numpy(copy=True)
            widths = (cells == _END).argmax(1)
            cells[np.arange(len(cells)), widths] = ""
            if len(cells) < len(lines):  # a quoted cell has a line break
                cells = np.frompyfunc(lambda cell: cell.replace(delimiter + _END, ""), 1, 1)(cells)
            yield Cells(cells, done + 1 + np.arange(len(cells)), widths, is_unterminated)
            done += len(cells)


def _line_blocks(file: IO[str], delimiter: str, max_bytes: int, max_rows: int) -> Iterator[tuple[list[str], int]]:
    """Blocks of lines that end outside quotes, each with a bound on the number of cells in a row."""
    lines: list[str] = []
    width = size = row_width = quoted = 0
    for line in iter(partial(file.readline, _MAX_LINE), ""):
        if len(line) == _MAX_LINE:
            raise ValueError(f"a line is longer than {_MAX_LINE >> 20} MiB")
        lines.append(line)
        row_width = row_width * bool(quoted) + 1 + (len(line.split()) if delimiter == SPACES else line.count(delimiter))
        width, size = max(width, row_width), size + len(line)
        if quoted:
            quoted = 0 if line.count('"') % 2 or quoted > _MAX_QUOTED else quoted + len(line)
        elif _leaves_quote_open(line, delimiter):
            quoted = len(line)
        if not quoted and (len(lines) >= max_rows or 4 * size + _CELL_BYTES * width * len(lines) >= max_bytes):
            yield lines, width
            lines, width, size = [], 0, 0
    if lines:
        yield lines, width


def _leaves_quote_open(line: str, delimiter: str) -> bool:
    """Whether the line ends within a quoted cell. A quote that begins no cell is an inch mark."""
    if line.count('"') % 2 == 0:
        return False
    before = line.replace('""', "").rpartition('"')[0]
    return not before or before.endswith(delimiter) or before.rstrip(" ").endswith(delimiter)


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
        Sheet(partial(_workbook_cells, path, each), None, each, partial(_percentages, path, each)) for each in titles
    ]


def _percentages(path: Path, title: str, row: int) -> set[int]:
    with _workbook(path) as workbook:
        workbook[title].reset_dimensions()
        cells = next(workbook[title].iter_rows(row, row), ())
        # A sign that is quoted or escaped is only text after the number.
        return {at for at, cell in enumerate(cells) if "%" in re.sub(r'".*?"|\\.', "", cell.number_format or "")}


def _workbook_cells(path: Path, title: str, max_bytes: int, max_rows: int) -> Generator[Cells]:
    def block() -> Cells:
        text = np.array([row + [""] * (width - len(row)) for row in rows], object)
        return Cells(text, np.arange(number - len(rows), number) + 1)

    rows: list[list[str]] = []
    width, number = 1, 0
    with _workbook(path) as workbook:
        workbook[title].reset_dimensions()  # some programs state them wrongly, which would cut rows off
        for values in workbook[title].iter_rows(values_only=True):
            rows.append([_as_text(value) for value in values])
            width, number = max(width, len(values)), number + 1
            if len(rows) >= max_rows or _CELL_BYTES * width * len(rows) >= max_bytes:
                yield block()
                rows, width = [], 1
    if rows:
        yield block()


def _as_text(value: object) -> str:
    """A cell as text. 1.25 is `125e-2`, which holds whatever decimal mark the numbers that are stored as text have."""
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
