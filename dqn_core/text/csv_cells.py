"""Writing CSV in which a user's text, such as a signal named `=1+1`, is never a spreadsheet's formula."""

import csv
import io
import re
from collections.abc import Iterable
from typing import BinaryIO

_NUMBER = re.compile(r"[+-]?(\d+(\.\d*)?([eE][+-]?\d+)?|\.\d+([eE][+-]?\d+)?|inf)", re.ASCII)
# A spreadsheet that splits at semicolons or tabs does not see our quotes, so a cell may also begin inside one of ours.
_CELL_START = r"(?:^|(?<=[;\t\r\n]))"
_FORMULA = r"""(?=[\s'"]*[-+=@\t\r\uff0d\uff0b\uff1d\uff20])"""  # the last four are their full-width forms
_UNMARKED = re.compile(_CELL_START + _FORMULA)
_MARKED = re.compile(f"{_CELL_START}'{_FORMULA}")


def write_csv_rows(file: BinaryIO, rows: Iterable[Iterable[object]], *, quote_text: bool = False) -> None:
    """Append rows to a CSV in UTF-8. Text that would be a formula gets an apostrophe, a spreadsheet's mark for text.

    Numbers are written as they are, also those that are given as strings.
    """
    text = io.TextIOWrapper(file, "utf-8", errors="replace", newline="")
    try:
        writer = csv.writer(text, quoting=csv.QUOTE_NONNUMERIC if quote_text else csv.QUOTE_MINIMAL)
        writer.writerows([_marked(cell) if isinstance(cell, str) else cell for cell in row] for row in rows)
    finally:
        text.detach()


def original_text(cell: str) -> str:
    """The text that `write_csv_rows` was given for a cell that it wrote."""
    return _MARKED.sub("", cell)


def _marked(cell: str) -> str:
    return cell if _NUMBER.fullmatch(cell) else _UNMARKED.sub("'", cell)
