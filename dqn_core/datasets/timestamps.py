"""Dates and times of day as seconds. pandas parses them."""

import re
from collections.abc import Iterable
from typing import Any

import numpy as np

_LOOKS_LIKE_ONE = re.compile(r"\d:\d\d|\d[-/.]\d\d?[-/.]\d|\d[ -][a-z]{3,9}[ -]\d|\d{8}T\d{4}", re.IGNORECASE)
_DURATION = re.compile(r"(\d+ days?,? )?\d+:\d\d(:\d\d)?([.,:]\d+)?")
_ISO = re.compile(r"\d{4}-\d\d-\d\d(?!.*[ap]m)|\d{8}T", re.IGNORECASE)


def is_timestamp(cell: str) -> bool:
    return bool(_LOOKS_LIKE_ONE.search(cell))


class Timestamps:
    """Reads a column whose first cell is `first`. A cell that cannot be read is NaN."""

    def __init__(self, first: str, blocks: Iterable[np.ndarray]) -> None:
        """`blocks` is the column, and is only read as far as is needed to tell days from months."""
        self._first = first
        self._day_first = False
        if not _DURATION.fullmatch(first) and not _ISO.match(first):
            for cells in blocks:
                # The wrong order turns the step from one day to the next into a month.
                month_span, day_span = (np.nansum(np.abs(self._seconds(cells, order))) for order in (False, True))
                if month_span != day_span:
                    self._day_first = bool(day_span < month_span)
                    break

    def seconds(self, cells: np.ndarray) -> np.ndarray:
        """The seconds since the first cell. Those since 1970 would lose their smallest digits."""
        return self._seconds(cells, self._day_first)

    def _seconds(self, cells: np.ndarray, day_first: bool) -> np.ndarray:
        import pandas as pd

        text = pd.Series([self._first, *cells], dtype=object).str.strip()
        text = text.str.replace(r"(\d:\d\d:\d\d):(\d+)$|(\d:\d\d),(\d)", r"\1\3.\2\4", regex=True)
        times: Any
        if _DURATION.fullmatch(self._first):
            # A spreadsheet shows minutes and seconds as 12:30.5, and hours and minutes as 12:30.
            text = text.str.replace(r"^(\d+:\d\d\.\d+)$", r"0:\1", regex=True)
            text = text.str.replace(r"^(\d+:\d\d)$", r"\1:00", regex=True)
            times = pd.to_timedelta(text.where(text.str.contains(":")), errors="coerce")
        elif _ISO.match(self._first):
            times = pd.to_datetime(text, format="ISO8601", utc=True, errors="coerce")
        else:
            times = pd.to_datetime(text, format="mixed", dayfirst=day_first, utc=True, errors="coerce")
        return np.asarray((times - times.iloc[0]).dt.total_seconds(), float)[1:]
