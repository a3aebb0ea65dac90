"""Where episodes begin, and the next observations that the order of rows implies."""

from collections.abc import Callable, Collection, Iterable, Iterator
from typing import NoReturn

import numpy as np

from dqn_core.datasets.table import NEXT, Block, equal_rows, rows_of

FIRST = "first"  # whether a row begins an episode
IDLE = "idle"  # whether it lacks an action, as a row that only holds an episode's last observation does
GAP = "gap"  # whether it does not follow the row before, though it may be of the same episode
SKIPPED = "skipped"  # how many samples are missing before it
ROW, STREAM = "row", "stream"  # where in the file it is
_REMEMBERED_EPISODES = 4096

Refuse = Callable[[Block, int, str, str], NoReturn]
"""Takes a block, the index of its faulty row, a role, and what is wrong."""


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


def with_episode_starts(blocks: Iterable[Block], refuse: Refuse) -> Iterator[Block]:
    """Set `FIRST` by the flags, the episodes' names and the next observations."""
    episodes: dict[object, None] = {}
    for block, previous in with_previous(blocks):
        is_start = (previous[ROW] == block[ROW]) & (previous[STREAM] == block[STREAM])
        first = is_start | (previous["terminated"] | previous["truncated"]).astype(bool)
        first |= previous[STREAM] != block[STREAM]
        following = [role for role in block if role.startswith(NEXT)]
        for role in following:
            first |= ~equal_rows(previous[role], block[role.removeprefix(NEXT)])
        if "episode" in block:
            changes = is_start | (previous["episode"] != block["episode"])
            if not following:
                _check_episodes(block, np.flatnonzero(changes), episodes, refuse)
            first |= changes
        yield block | {FIRST: first}


def _check_episodes(block: Block, starts: Iterable[int], seen: dict[object, None], refuse: Refuse) -> None:
    for index in starts:
        label = block["episode"][index]
        if label != label or label == "":
            refuse(block, index, "episode", "is empty. Every row needs its episode")
        if (episode := (block[STREAM][index], label)) in seen:
            cause = f"goes back to episode {label}. Keep each episode's rows together, under a name of its own"
            refuse(block, index, "episode", cause)
        seen[episode] = None
        if len(seen) > _REMEMBERED_EPISODES:
            del seen[next(iter(seen))]


def with_next_observations(blocks: Iterable[Block], parts: Collection[str]) -> Iterator[Block]:
    """Take the next value of `parts` from the following row.

    An episode's last row has none. If it is terminal and has its reward, its own stands in, since no value is
    bootstrapped from there. Otherwise it is no transition, and only ends the one before it.
    """
    for block, following in with_following(blocks):
        ends = following[FIRST]
        for part in parts:
            block[NEXT + part] = following[part].copy()
            block[NEXT + part][ends] = block[part][ends]
        block["terminated"] = block["terminated"] | (following["terminated"] & following[IDLE] & ~ends)
        yield rows_of(block, ~ends | ((block["terminated"] == 1) & ~block[IDLE] & ("reward" in block)))
