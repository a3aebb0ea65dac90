"""Where episodes begin, and the next observations that the order of rows implies."""

from collections.abc import Collection, Iterable, Iterator

import numpy as np

from dqn_core.datasets.blocks import FIRST, IDLE, ROW, STREAM, Locator, with_following, with_previous
from dqn_core.datasets.table import NEXT, Block, rows_of

_REMEMBERED_EPISODES = 4096


def with_episode_starts(blocks: Iterable[Block], locator: Locator) -> Iterator[Block]:
    """Set `FIRST` after a flag, at a new episode label, and where a row does not show the last next observation."""
    episodes: dict[object, None] = {}
    for block, previous in with_previous(blocks):
        is_start = (previous[ROW] == block[ROW]) & (previous[STREAM] == block[STREAM])
        first = is_start | (previous["terminated"] | previous["truncated"]).astype(bool)
        first |= previous[STREAM] != block[STREAM]
        following = [role for role in block if role.startswith(NEXT)]
        for role in following:
            first |= (previous[role] != block[role.removeprefix(NEXT)]).reshape(len(first), -1).any(1)
        if "episode" in block:
            changes = is_start | (previous["episode"] != block["episode"])
            if not following:
                _check_episodes(block, np.flatnonzero(changes), episodes, locator)
            first |= changes
        yield block | {FIRST: first}


def _check_episodes(block: Block, starts: Iterable[int], seen: dict[object, None], locator: Locator) -> None:
    for index in starts:
        label = block["episode"][index]
        if label != label or label == "":
            locator.refuse(block, index, "episode", "is empty. Every row needs its episode")
        if (episode := (block[STREAM][index], label)) in seen:
            cause = f"goes back to episode {label}. Keep each episode's rows together, under a name of its own"
            locator.refuse(block, index, "episode", cause)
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
