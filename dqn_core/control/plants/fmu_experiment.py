"""How an FMU is stepped, which follows from the times and the tolerance that it declares, as in FMPy's own runs."""

import math
from typing import Any, NamedTuple

from dqn_core.errors import InputError
from dqn_core.spec.plant import Plant

_MAX_SUBSTEPS = 1000  # for a step that is only preferred. FMPy takes no more in a whole simulation


class Experiment(NamedTuple):
    start: float
    """The FMU's own time at which an episode's time is 0."""
    stop: float
    tolerance: float | None
    substeps: int
    """The communication steps in a sample."""
    fixed_step: float | None
    """The step of an FMU that declares that it takes no other."""
    preferred_step: float | None


def experiment_of(plant: Plant, description: Any) -> Experiment:
    def declared(part: Any, key: str) -> float | None:
        return float(getattr(part, key, None) or 0) or None

    default, interface = description.defaultExperiment, description.coSimulation
    preferred, is_flexible = declared(default, "stepSize"), interface.canHandleVariableCommunicationStepSize
    fixed = declared(interface, "fixedInternalStepSize") or (None if is_flexible else preferred)
    if fixed and not is_multiple(plant.sample_time, fixed):
        raise fixed_step_error(plant, fixed)
    if fixed and plant.substeps and not is_multiple(plant.sample_time / plant.substeps, fixed):
        raise InputError(
            f"env.plant.substeps: {plant.name} takes fixed steps of {fixed:g} s, so it cannot divide a sample of "
            f"{plant.sample_time:g} s into {plant.substeps}. Leave substeps out."
        )
    if plant.substeps:
        substeps = plant.substeps
    elif fixed:  # a flexible one takes the steps of a whole sample by itself, but shows none of them to a limit
        substeps = 1 if is_flexible and not plant.is_watched else round(plant.sample_time / fixed)
    else:
        substeps = min(math.ceil(plant.sample_time / preferred * (1 - 1e-6)), _MAX_SUBSTEPS) if preferred else 1
    start = declared(default, "startTime") or 0.0
    stop = start + plant.steps * plant.sample_time
    stop += 4 * math.ulp(abs(start) + abs(stop))  # the last step's rounding must not pass it
    return Experiment(start, stop, plant.tolerance or declared(default, "tolerance"), substeps, fixed, preferred)


def is_multiple(seconds: float, step: float) -> bool:
    return math.isclose(seconds / step, round(seconds / step), rel_tol=1e-6)


def fixed_step_error(plant: Plant, step: float) -> InputError:
    return InputError(
        f"env.plant.sample_time: {plant.name} takes fixed steps of {step:g} s, so actions {plant.sample_time:g} s "
        "apart would be lost or late. Make sample_time a whole multiple of that step, or export it with a smaller one."
    )
