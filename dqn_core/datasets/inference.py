"""The spaces that recorded data itself implies, for when there is no simulator to declare them."""

import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete

from dqn_core.datasets.columns import Columns
from dqn_core.datasets.table import NEXT, DataTable, Selection, gather
from dqn_core.envs.spaces import MASK, Space, Spaces
from dqn_core.errors import InputError
from dqn_core.replay.log import OBSERVATION

_MAX_INFERRED_ACTIONS = 1 << 16


def infer_spaces(
    table: DataTable, columns: Columns, *, discrete: bool | None, action: Space | None, masked: bool
) -> Spaces:
    """The spaces of a table's columns. If `discrete` is None, actions that are stored as integers are discrete."""
    parts = sorted(role for role in columns.roles if role.startswith(OBSERVATION))
    # Beside an observation of one array, as `eval -o` writes it, the mask can be no part of a Dict.
    masked |= parts == [OBSERVATION, MASK] and columns.is_part(MASK)
    parts = [part for part in parts if part != MASK or (not masked and columns.is_part(MASK))] or [OBSERVATION]
    others = [role for role in ("reward", "terminated", "truncated", *(NEXT + p for p in parts)) if role in columns]
    roles = columns.select([*parts, "action", *([MASK] if masked else []), *others])
    rows = next(table.read(roles), None)
    if rows is None:
        raise InputError(f"{table.label} has no filled rows.")
    values = {role: gather(rows, selection) for role, selection in roles.items()}
    boxes: dict[str, Box] = {
        part: Box(0, 255, v.shape[1:], np.uint8) if v.dtype == np.uint8 else Box(-np.inf, np.inf, v.shape[1:])
        for part, v in values.items()
        if part in parts
    }
    logged = None
    if not action:
        action, logged = _actions(table, roles, values["action"].dtype.kind != "f" if discrete is None else discrete)
        if masked and isinstance(action, Discrete):  # it also counts the actions that were never taken
            count = values[MASK][0].size
            action = Discrete(count, start=0 if 0 <= action.start <= count - action.n else action.start)
    spaces = Spaces(_nest(boxes, OBSERVATION), action, masked, logged)
    for part in boxes.keys() - spaces.parts.keys():
        raise InputError(
            f"{table.label}: '{roles[part].names[0]}' cannot be a part of the observation. Name every part "
            "'observations.NAME', with names of letters, digits and _ that differ by more than their case."
        )
    return spaces


def _actions(
    table: DataTable, roles: dict[str, Selection], discrete: bool
) -> tuple[Space, tuple[tuple[int, ...], ...] | None]:
    """The range of the actions, and the discrete ones that occur. Values that are not finite are passed over."""
    low, high, whole = np.array(np.nan), np.array(np.nan), True
    taken: set[tuple[int, ...]] = set()
    for rows in table.read(roles):
        actions = gather(rows, roles["action"]).astype(float)
        actions[np.isinf(actions)] = np.nan
        whole = whole and not (actions % 1 > 0).any()
        low, high = np.fmin(low, np.fmin.reduce(actions)), np.fmax(high, np.fmax.reduce(actions))
        if discrete and len(taken) <= _MAX_INFERRED_ACTIONS:
            flat = actions.reshape(len(actions), -1)
            taken.update(tuple(map(int, row)) for row in np.unique(flat[~np.isnan(flat).any(1)], axis=0))
    low, high = np.nan_to_num(low), np.nan_to_num(high)
    if not discrete:
        return Box(np.atleast_1d(np.float32(low)), np.atleast_1d(np.float32(high))), None
    if not whole:
        raise InputError(
            f"{table.label} has actions that are no integers. For those, set agent.kind to sac, td3 or ddpg."
        )
    first, last = int(np.min(low)), int(np.max(high))
    if len(taken) > _MAX_INFERRED_ACTIONS or max(-first, last) > 1 << 53:
        raise InputError(
            f"{table.label} has too many or too large actions, from {first:,} to {last:,}, for each to get an output. "
            "Number them from 0, or set agent.kind to sac, td3 or ddpg."
        )
    logged = tuple(sorted(taken))
    if np.size(low) > 1:
        return MultiDiscrete(np.asarray(high - low + 1, np.int64), start=np.asarray(low, np.int64)), logged
    return Discrete(last - first + 1, start=first), logged


def _nest(boxes: dict[str, Box], name: str) -> Space:
    """The space of the arrays under `name`: `observation.arm.angle` is a Dict inside a Dict."""
    if name in boxes:
        return boxes[name]
    keys = {inner.removeprefix(f"{name}.").partition(".")[0] for inner in boxes if inner.startswith(f"{name}.")}
    return Dict([(key, _nest(boxes, f"{name}.{key}")) for key in sorted(keys)])
