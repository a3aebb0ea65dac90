"""A plant's step as machine code, and the check of that against the same step in Python."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from dqn_core.control.plants import kernels
from dqn_core.control.plants.adaptive import solver_routine
from dqn_core.control.plants.columns import PlantColumns
from dqn_core.control.plants.model import Numbers
from dqn_core.control.plants.step import PlantStep
from dqn_core.control.plants.tracing.branches import NotCompiled
from dqn_core.control.plants.tracing.routines import compiled, source_of
from dqn_core.control.plants.tracing.symbols import pulled_back

_SLOTS = {
    "start": (kernels.START, None),
    "actuate": (kernels.ACTUATE, kernels.ACTUATE_BACK),
    "substep": (kernels.SUBSTEP, kernels.SUBSTEP_BACK),
    "rates": (kernels.RATES, kernels.RATES_BACK),
    "watch": (kernels.WATCH, None),
    "sense": (kernels.SENSE, kernels.SENSE_BACK),
}
"""By stage of `PlantStep`, the places in a program of its routine and of its derivative."""


class CompiledStep:
    """Compiles `stages`, which has for each stage the row that it makes of the first half of `symbols`."""

    def __init__(self, columns: PlantColumns, symbols: Numbers, stages: dict[str, Numbers]) -> None:
        self._columns, self._symbols, self._stages = c, _, _ = columns, symbols, stages
        self._routines: list[Any] = []
        self.program = np.zeros(kernels.PROGRAM_SIZE + c.model.stop - c.model.start, np.int64)
        self.inverse_floors = self.program[kernels.PROGRAM_SIZE :]
        """For each state, 1 over the size below which the adaptive solver takes its error as absolute."""
        self.inverse_floors[:] = 1000
        places = {
            kernels.WIDTH: c.width,
            kernels.ORDER: c.model.stop - c.model.start,
            kernels.ACTION: c.action.start,
            kernels.NOISE: c.noise.start,
            kernels.STATUS: c.status,
            kernels.STEPS: c.steps,
            kernels.REWARD: c.running_reward,
            kernels.MARGINS: c.margins.start,
            kernels.MODEL: c.model.start,
            kernels.DXDT: c.rates.start,
            kernels.TIME: c.time,
            kernels.POINT: c.point,
            kernels.NUMBER: c.substep,
            kernels.SUBSTEPS: c.substeps,
            kernels.SOLVER: c.solver.start,
        }
        self.program[list(places)] = list(places.values())
        for name, row in stages.items():
            self._link(_SLOTS[name][0], compiled(source_of(symbols[: c.width], row, c.width)))
        if "rates" in stages:
            self._link(kernels.SOLVE, solver_routine(backward=False))

    def start(self, rows: np.ndarray) -> None:
        kernels.run(self.program, kernels.START, rows)

    def step(self, rows: np.ndarray, actions: np.ndarray, noise: np.ndarray) -> int:
        """Take a step in each running episode, and return how many of them it broke."""
        return kernels.step(self.program, rows, actions, noise)

    def plain_stepper(self, *arrays: np.ndarray) -> Callable[[int], bool]:
        """Return `kernels.step_plainly` for these arrays, from `rows` on, as a function of its `time`."""
        step: Callable[..., bool] = kernels.step_plainly
        return partial(step, self.program, self._columns.observation, self._columns.reward, *arrays)

    def differentiate(self) -> Callable[..., None]:
        """Compile the derivatives, and return `kernels.step_back` without its first argument."""
        width, moving = self._columns.width, self._columns.moving
        row, gradient = self._symbols[:width], self._symbols[width:]
        for name, after in self._stages.items():
            if (slot := _SLOTS[name][1]) and not self.program[slot]:
                pulled = list(gradient)
                pulled[moving] = pulled_back(after[moving], gradient[moving], row[moving])
                self._link(slot, compiled(source_of(self._symbols, row + pulled, width)))
        if "rates" in self._stages:
            self._link(kernels.SOLVE_BACK, solver_routine(backward=True))
        return lambda *arrays: kernels.step_back(self.program, *arrays)

    def check(self, rows: np.ndarray, step_of: Callable[[np.ndarray], PlantStep], scatter: Callable[..., None]) -> None:
        """Compare each stage with Python's on `rows`, which have not started, and which `scatter` moves at random."""
        for name in ["start", *3 * [name for name in self._stages if name != "start"]]:
            if name == "actuate":
                scatter(rows)
            found, expected = rows.copy(), rows.copy()
            kernels.run(self.program, _SLOTS[name][0], found)
            for row, wanted, result in zip(rows, expected, found, strict=True):
                try:
                    getattr(step_of(row), name)(numbers := row.tolist())
                    wanted[:] = numbers
                except Exception:  # a plant need not be defined everywhere
                    wanted[:] = result
            is_defined = np.isfinite(expected).all(axis=1)
            rows[is_defined] = expected = expected[is_defined]
            typical = np.median(np.abs(expected), axis=0) if len(expected) else 0
            # A function may round to float32, which the compiled one does not.
            if not np.allclose(found[is_defined], expected, 1e-5, 1e-6 * typical + 1e-12):
                raise NotCompiled("compiled, it gives other numbers than in Python. Its functions may not be pure")

    def _link(self, slot: int, routine: Any) -> None:
        self._routines.append(routine)  # it owns the code
        self.program[slot] = routine.address
