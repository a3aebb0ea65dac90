"""Numbers as a spreadsheet writes them, with a decimal point or a decimal comma."""

import re
from collections.abc import Callable
from contextlib import suppress

import numpy as np

_TRUE = ("true", "yes", "wahr", "vrai", "verdadero", "vero", "waar", "verdadeiro")
_FALSE = ("false", "no", "falsch", "faux", "falso", "onwaar")
_MISSING = ("", "-", "--", "nan", "-nan", "na", "n/a", "#n/a", "#nv", "<na>", "nat", "null", "none")
_WORDS = dict.fromkeys(_TRUE, 1.0) | dict.fromkeys(_FALSE, 0.0) | dict.fromkeys(_MISSING, np.nan)
_OTHER_MARK = {".": ",", ",": "."}
_MARK_NAMES = {".": "point", ",": "comma"}
_SPACED = re.compile(r"[-+]?[1-9]\d{0,2}(?:[ \u00a0\u202f'\u2019]\d{3})+(?:[.,]\d*)?")
_GROUPED = {
    mark: re.compile(rf"[-+]?[1-9]\d{{0,2}}(?:[{_OTHER_MARK[mark]}]\d{{3}})+(?:[{mark}]\d*)?") for mark in _OTHER_MARK
}
_PLAIN = re.compile(r"-?\d+(\.\d+)?(e[-+]?\d+)?")
_AMBIGUOUS = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")


def parse_cell(cell: str, mark: str, *, has_grouping: Callable[[], bool]) -> float:
    """The number in a cell, or NaN. `1.234` among decimal commas is refused, unless the file groups thousands."""
    text = cell.strip().lower().replace("\u2212", "-")
    if text in _WORDS:
        return _WORDS[text]
    if _SPACED.fullmatch(text):
        text = re.sub(r"[^-+\d.,]", "", text)
    elif _GROUPED[mark].fullmatch(text):
        if _AMBIGUOUS.fullmatch(text) and not has_grouping():
            raise ValueError(
                f"holds '{cell.strip()}', which could be {re.sub('[.,]', '', text)} or {text.replace(',', '.')}. "
                "Set `decimal` to the file's decimal mark, '.' or ','"
            )
        text = text.replace(_OTHER_MARK[mark], "")
    try:
        number = float(text.replace(",", ".").replace("_", "?"))
    except ValueError:
        raise ValueError(f"holds {cell.strip()!r:.60}, which is not a number") from None
    if _OTHER_MARK[mark] in text:
        raise ValueError(f"holds '{cell.strip()}', but the file's decimal mark is a {_MARK_NAMES[mark]}")
    return number


def parse_plain(cells: np.ndarray, mark: str) -> np.ndarray | None:
    """Parse all the cells at once, which is far faster. Return None if any of them needs `parse_cell`."""
    text = "\0".join(cells)
    if _OTHER_MARK[mark] in text or "_" in text:
        return None
    try:
        return np.array(text.replace(",", ".").split("\0"), float)
    except ValueError:
        return None


def shows_grouping(cell: str, mark: str) -> bool:
    """Whether a cell has a thousands separator that can be nothing else, as `1.234,5` has."""
    return bool(_GROUPED[mark].fullmatch(cell.strip())) and not _AMBIGUOUS.fullmatch(cell.strip())


def marks_that_fit(cell: str) -> str:
    """The decimal marks with which the cell is a number: none, one, or both."""
    marks = ""
    for mark in () if is_missing(cell) else _OTHER_MARK:
        with suppress(ValueError):
            parse_cell(cell, mark, has_grouping=lambda: True)
            marks += mark
    return marks


def is_missing(cell: str) -> bool:
    return cell.strip().lower() in _MISSING


def is_number(cell: str) -> bool:
    return bool(_PLAIN.fullmatch(cell) or marks_that_fit(cell))
