"""Finding the states that are tiny in their units, as a piezo's travel is in metres, for the solver's error control."""

import numpy as np

from dqn_core.control.plants.columns import PlantColumns
from dqn_core.control.plants.compiled import CompiledStep

_STEPS = 100
_ROUNDS = 6  # the solver's own error hides a state that is far below its floor, so a floor may fall several times
_LOWEST_FLOOR = 1e-18
_NUDGE = 1 + 1e-9


def lower_floors(compiled: CompiledStep, columns: PlantColumns, rows: np.ndarray, actions: np.ndarray) -> None:
    """Lower each state's floor to its size in short episodes, which start from `rows` and hold `actions`.

    A state that only gathers rounding errors keeps its floor, since no step would be short enough for it.
    """
    inverses, noise = compiled.inverse_floors, np.zeros_like(rows[:, columns.noise])

    def states(factor: float) -> np.ndarray:
        played, found = rows.copy(), []
        compiled.start(played)
        played[:, columns.model] *= factor
        for _ in range(_STEPS):
            compiled.step(played, factor * actions, noise)
            found.append(played[:, columns.model].copy())
        return np.array(found)

    def size_of(values: np.ndarray) -> np.ndarray:
        return np.asarray(np.median(np.abs(values).max(0), 0))

    for _ in range(_ROUNDS):
        sizes = size_of(values := states(1.0))
        wanted = 10 ** -np.ceil(np.log10(np.maximum(sizes, _LOWEST_FLOOR)))
        if (is_small := (sizes > 0) & (wanted > inverses)).any():
            is_small &= size_of(states(_NUDGE) - values) < 0.01 * sizes
        if not is_small.any():
            return
        inverses[is_small] = np.rint(wanted[is_small])
