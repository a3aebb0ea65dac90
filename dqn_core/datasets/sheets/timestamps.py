"""Dates and times of day as seconds. pandas parses them."""

import re
from collections.abc import Iterable
from typing import Any

import numpy as np

_DATE_OR_TIME = re.compile(r"\d:\d\d|\d[-/.]\d\d?[-/.]\d|\d[ -][a-z]{3,9}[ -]\d|\d{8}T\d{4}", re.IGNORECASE)
_DURATION = re.compile(r"(\d+ days?,? )?\d+:\d\d(:\d\d)?([.,:]\d+)?")
_ISO = re.compile(r"\d{4}-\d\d-\d\d(?!.*[ap]m)|\d{8}T", re.IGNORECASE)


def is_timestamp(cell: str) -> bool:
    return bool(_DATE_OR_TIME.search(cell))


def is_day_first(first: str, blocks: Iterable[np.ndarray]) -> bool:
    """Whether a column's dates put the day before the month. `blocks` is only read until that shows."""
    for cells in () if _DURATION.fullmatch(first) or _ISO.match(first) else blocks:
        # The wrong order turns the step from one day to the next into a month.
        month_span, day_span = (np.nansum(np.abs(seconds_since(first, cells, order))) for order in (False, True))
        if month_span != day_span:
            return bool(day_span < month_span)
    return False


def seconds_since(first: str, cells: np.ndarray, day_first: bool) -> np.ndarray:
    """The seconds since the column's first cell, or NaN if unreadable. Those since 1970 would lose small digits."""
    import pandas as pd

    text = pd.Series([first, *cells], dtype=object).str.strip()
    text = text.str.replace(r"(\d:\d\d:\d\d):(\d+)$|(\d:\d\d),(\d)", r"\1\3.\2\4", regex=True)
    times: Any
    if _DURATION.fullmatch(first):
        # A spreadsheet shows minutes and seconds as 12:30.5, and hours and minutes as 12:30.
        text = text.str.replace(r"^(\d+:\d\d\.\d+)$", r"0:\1", regex=True)
        text = text.str.replace(r"^(\d+:\d\d)$", r"\1:00", regex=True)
        times = pd.to_timedelta(text.where(text.str.contains(":")), errors="coerce")
    elif _ISO.match(first):
        times = pd.to_datetime(text, format="ISO8601", utc=True, errors="coerce")
    else:
        times = pd.to_datetime(text, format="mixed", dayfirst=day_first, utc=True, errors="coerce")
    return np.asarray((times - times.iloc[0]).dt.total_seconds(), float)[1:]
