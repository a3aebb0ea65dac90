"""The unfilled end of a buffer that was saved whole."""

from collections.abc import Iterable, Iterator
from itertools import groupby

import numpy as np

from dqn_core.datasets.table import Rows, Table, is_filled
from dqn_core.errors import InputError

_MAX_ZERO_ROWS = 9  # of whole numbers: a few rows of zeros are common enough in a grid world


def refusing_unfilled_end(table: Table, blocks: Iterable[Rows]) -> Iterator[Rows]:
    """The blocks as they are. Rows of zeros that end an environment's are refused, unless they could be real."""
    for stream, own in groupby(blocks, lambda rows: rows.stream):
        count = zeros = tail = 0
        has_fractions = False
        for rows in own:
            filled = np.flatnonzero(is_filled(rows))
            count, zeros = count + len(rows.numbers), zeros + len(rows.numbers) - len(filled)
            tail = len(rows.numbers) + (-1 - int(filled[-1]) if filled.size else tail)
            has_fractions = has_fractions or any(
                values.dtype.kind == "f" and (values != values.round()).any() for values in rows.columns.values()
            )
            yield rows
        could_be_real = tail <= _MAX_ZERO_ROWS and (zeros > tail or not has_fractions)
        if tail and not could_be_real and not table.states_its_length:
            remedy = (
                "Delete them. If they are real, add a 'step' column"
                if table.is_flat
                else f"Cut them off, or store the number of filled rows as 'size': {count - tail}, or {count} if they "
                "are real"
            )
            raise InputError(
                f"{table.label}{f', environment {stream},' * bool(stream)} ends in {tail:,} row{'s' * (tail > 1)} of "
                f"zeros, like a buffer that was not filled. {remedy}."
            )
