"""Rows that cannot be used, and the gaps in a log at which an episode has to end."""

from collections.abc import Collection, Iterable, Iterator
from itertools import groupby

import numpy as np

from dqn_core.datasets.blocks import FIRST, GAP, ROW, SKIPPED, STREAM, Locator, with_following, with_previous
from dqn_core.datasets.table import Block, DataTable, Rows, is_filled, rows_of
from dqn_core.errors import InputError

_MAX_ZERO_ROWS = 9  # of whole numbers: a few rows of zeros are common enough in a grid world


class Gaps:
    """The steps of one pass over a log that leave rows out or end episodes. They keep counts for `notice`."""

    def __init__(self, locator: Locator) -> None:
        self._label, self._place = locator.table.label, locator.place
        self._incomplete = self._repeated = self._gaps = self._skipped = 0
        self._first_incomplete = self._first_gap = ""

    def without_repeated_times(self, blocks: Iterable[Block]) -> Iterator[Block]:
        """Keep the last of the rows that share a time: a logger writes the moment of a step before and after it."""
        rows = 0
        for block, following in with_following(blocks):
            repeated = (block["time"] == following["time"]) & (block[ROW] != following[ROW])
            repeated &= (block["terminated"] != 1) & (block["truncated"] != 1)
            for role in block.keys() & {"episode", STREAM}:
                repeated &= block[role] == following[role]
            rows, self._repeated = rows + len(repeated), self._repeated + int(repeated.sum())
            if self._repeated > 3 + rows / 4:
                raise InputError(
                    f"{self._label}: {self._place(block, int(repeated.argmax()), 'time')} has the next row's time, "
                    f"as {self._repeated:,} of the first {rows:,} rows have. Log one row for each sample, and save the "
                    "times with all their digits."
                )
            if not repeated.all():
                yield rows_of(block, ~repeated)

    def without_incomplete_rows(self, blocks: Iterable[Block], roles: Collection[str]) -> Iterator[Block]:
        """Leave out the rows that lack a value of `roles`, and set `GAP` and `SKIPPED` in the rows after them.

        A terminal row stays, to be refused: without it, nothing would be learned of how episodes end.
        """
        rows = pending = 0
        for block in blocks:
            missing = {role: np.isnan(block[role]).reshape(len(block[ROW]), -1) for role in roles}
            incomplete = np.zeros(len(block[ROW]), bool)
            for values in missing.values():
                incomplete |= values.any(1) & (block["terminated"] != 1)
            self._note_first_incomplete(block, incomplete, missing)
            kept = np.flatnonzero(~incomplete)
            skipped = np.diff(kept, prepend=-1 - pending) - 1
            pending = len(incomplete) + (-1 - int(kept[-1]) if kept.size else pending)
            rows, self._incomplete = rows + len(incomplete), self._incomplete + len(incomplete) - len(kept)
            if kept.size:
                yield (rows_of(block, kept) if incomplete.any() else block) | {GAP: skipped > 0, SKIPPED: skipped}
        self._refuse_if_most_lack_values(self._incomplete, rows)

    def after_missing_actions(self, blocks: Iterable[Block]) -> Iterator[Block]:
        """Set `GAP` after a row that lacks its action or reward. The row itself still ends the step before it."""
        rows = lacking = 0
        for block, previous in with_previous(blocks):
            lacks: Block = {role: np.isnan(previous[role]) for role in ("action", "reward") if role in block}
            gap = np.any([values.reshape(len(values), -1).any(1) for values in lacks.values()], 0) & ~block[FIRST]
            if "reward" in block:
                # A first row without them may mean that each row has those that led to it, so it is left to be refused.
                gap &= ~previous[FIRST]
            self._note_first_incomplete(previous, gap, lacks)
            rows, lacking = rows + len(gap), lacking + int(gap.sum())
            yield block | {GAP: block[GAP] | gap}
        self._incomplete += lacking
        self._refuse_if_most_lack_values(lacking, rows)

    def ending_episodes(self, blocks: Iterable[Block], role: str) -> Iterator[Block]:
        """Begin an episode after each gap. `GAP` and `SKIPPED` stay set only where nothing else began one."""
        for block in blocks:
            gap = block[GAP] & ~block[FIRST]
            if gap.any() and not self._first_gap:
                self._first_gap = self._place(block, int(gap.argmax()), role)
            skipped = block[SKIPPED] * gap
            self._gaps, self._skipped = self._gaps + int(gap.sum()), self._skipped + int(skipped.clip(0).sum())
            yield block | {FIRST: block[FIRST] | gap, GAP: gap, SKIPPED: skipped}

    def notice(self) -> str | None:
        sentences = []
        if self._incomplete:
            sentences.append(
                f"Left out {_count(self._incomplete, 'row')} with a value that is missing or cut off "
                f"(first: {self._first_incomplete})."
            )
        if self._repeated:
            sentences.append(f"Left out {_count(self._repeated, 'row')} whose time the next row repeats.")
        if self._gaps:
            missing = f", with {_count(self._skipped, 'sample')} missing" if self._skipped else ""
            sentences.append(
                f"An episode ends at {_count(self._gaps, 'gap')}{missing} (first: before {self._first_gap})."
            )
        return f"{self._label}: {' '.join(sentences)}" if sentences else None

    def _note_first_incomplete(self, block: Block, incomplete: np.ndarray, missing: Block) -> None:
        if incomplete.any() and not self._first_incomplete:
            index = int(incomplete.argmax())
            role = next(role for role, values in missing.items() if values[index].any())
            self._first_incomplete = self._place(block, index, role, int(missing[role][index].argmax()))

    def _refuse_if_most_lack_values(self, count: int, rows: int) -> None:
        if 2 * count >= rows > 0:
            raise InputError(
                f"{self._label}: {self._first_incomplete} is empty, or NaN, and {count:,} of {rows:,} rows lack a "
                "value. Give every column a value in every row, such as the last one that was measured."
            )


def refusing_unfilled_end(table: DataTable, blocks: Iterable[Rows]) -> Iterator[Rows]:
    """Pass the blocks on, and refuse rows of zeros at the end of an environment, unless they could be real."""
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
                f"{table.label}{f', environment {stream},' if stream else ''} ends in {_count(tail, 'row')} of zeros, "
                f"like a buffer that was not filled. {remedy}."
            )


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}" + ("" if number == 1 else "s")
