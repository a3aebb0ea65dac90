"""Blocks of rows by role, which stream through the steps that turn a file into transitions."""

from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple, NoReturn

import numpy as np

from dqn_core.datasets.table import Block, DataTable, Selection, rows_of
from dqn_core.errors import InputError

# The roles that the steps add to those of replay, such as `action`.
FIRST = "first"  # whether a row begins an episode
IDLE = "idle"  # whether a row lacks an action, as one that only holds an episode's last observation does
GAP = "gap"  # whether a row does not follow the one before, though it may be of the same episode
SKIPPED = "skipped"  # how many samples are missing before a row
ROW, STREAM = "row", "stream"  # where in the file a row is
ENDS = "ends"  # whether a transition is its episode's last


class Locator(NamedTuple):
    """Says where in the file a value of a block came from: row `index`, and `element` of the role's numbers."""

    table: DataTable
    roles: Mapping[str, Selection]

    def place(self, block: Block, index: int, role: str, element: int = 0) -> str:
        names, width = self.roles.get(role, Selection((role,))).names, np.size(block[role][index])
        name = names[element] if len(names) == width else "', '".join(names)
        return self.table.place(block[ROW][index], block[STREAM][index], name)

    def refuse(self, block: Block, index: int, role: str, problem: str, element: int = 0) -> NoReturn:
        raise InputError(f"{self.table.label}: {self.place(block, index, role, element)} {problem}.")


def with_previous(blocks: Iterable[Block]) -> Iterator[tuple[Block, Block]]:
    """Each block, and the row before each of its rows. The very first row stands in for its own."""
    last: Block = {}
    for block in blocks:
        if len(block[ROW]):
            last = last or rows_of(block, slice(1))
            previous = {role: np.concatenate([last[role], values[:-1]]) for role, values in block.items()}
            last = {role: values[-1:].copy() for role, values in block.items()}
            yield block, previous


def with_following(blocks: Iterable[Block]) -> Iterator[tuple[Block, Block]]:
    """The rows, and the row after each. After the very last comes a copy of it, which begins an episode."""
    held: Block = {}
    for block in blocks:
        joined = {role: np.concatenate([held[role], values]) for role, values in block.items()} if held else block
        if len(joined[ROW]):
            held = {role: values[-1:].copy() for role, values in joined.items()}
        if len(joined[ROW]) > 1:
            yield rows_of(joined, slice(-1)), rows_of(joined, slice(1, None))
    if held:
        yield held, held | {FIRST: np.ones(1, bool)}
