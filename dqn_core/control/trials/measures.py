"""Every figure of one episode that a requirement may name: those of each signal, and of each response."""

import functools
import math
from collections.abc import Collection, Mapping
from typing import NamedTuple

import numpy as np

from dqn_core.control.plants.columns import Peaks
from dqn_core.control.plants.parameters import Parameters
from dqn_core.control.trials.signals import TIME, Signals, look_up
from dqn_core.control.trials.step_response import (
    StepInfo,
    final_error,
    measured_part,
    onsets,
    recovery_times,
    settled_before,
    step_responses,
    was_held_before,
)
from dqn_core.errors import InputError, suggest
from dqn_core.spec.plant import Plant
from dqn_core.spec.requirements import (
    MARGIN_UNITS,
    MARGINS,
    PERCENT_FIGURES,
    RESPONSE_FIGURES,
    SIGNAL_FIGURES,
    TIME_FIGURES,
    Requirement,
)
from dqn_core.spec.simulation import StepResponse
from dqn_core.spec.task_arguments import Simulate

Measures = dict[str, list[float]]
"""By `SIGNAL.FIGURE`, its value, or one for each step or disturbance. A figure that does not exist is left out."""


class Response(NamedTuple):
    """How a signal followed its reference in one episode. A figure that was never reached is None."""

    steps: list[StepInfo]
    steady_state_error: float | None
    recovery_times: dict[float, float | None]
    """By the time of each disturbance."""

    def values(self, figure: str) -> list[float | None]:
        if figure == "steady_state_error":
            return [self.steady_state_error]
        if figure == "recovery_time":
            return list(self.recovery_times.values())
        return [getattr(step, figure) for step in self.steps]


def responses_of(options: Simulate, plant: Plant | None) -> dict[str, StepResponse]:
    """By signal, how to measure its response: that of `step_response`, and each output with an entry in `errors`."""
    found = {options.step_response.signal: options.step_response} if options.step_response else {}
    for error in plant.errors.values() if plant else ():
        found.setdefault(error.output, _default_response(error.output, error.reference))
    return found


@functools.lru_cache(64)
def _default_response(signal: str, reference: str | float) -> StepResponse:
    return StepResponse(signal=signal, reference=reference)


def response_figures(plant: Plant | None) -> list[str]:
    """The figures that a response can have. A recovery time needs a disturbance that changes within an episode."""
    is_disturbed = plant and any(w.step or w.ramp or w.sine or w.table for w in plant.disturbances.values())
    return [figure for figure in RESPONSE_FIGURES if is_disturbed or figure != "recovery_time"]


def measure_response(
    signals: Signals, options: StepResponse, plant: Plant | None, p: Parameters, *, is_stated: bool
) -> Response:
    """A response that `step_response` states settles over all its span, and any other apart from disturbances."""
    time, y, reference = measured_part(signals, options)
    steps = step_responses(time, y, reference, options)
    if steps and steps[0].time == time[0] and options.start is not None and was_held_before(signals, options):
        del steps[0]
    if not len(y):
        return Response(steps, None, {})
    since = time >= (steps[-1].time if steps and (reference[-2:] == steps[-1].final).all() else time[0])
    rows = np.searchsorted(signals[TIME], time[since])
    disturbances = [signals[name][rows] for name in (plant.disturbances if plant else ())]
    last = final_error(y[since], reference[since], disturbances)
    errors = [*(step.steady_state_error for step in steps), last]
    error = None if None in errors else max(filter(None, errors), default=0.0)
    starts = _disturbed_samples(signals, plant, p) if plant else []
    if not is_stated:
        whole = signals[TIME], signals[options.signal]
        steps = [settled_before(step, *whole, starts, options.settling_threshold) for step in steps]
    return Response(steps, error, _recoveries(signals, options, starts, steps) if starts else {})


def _disturbed_samples(signals: Signals, plant: Plant, p: Parameters) -> list[int]:
    """The samples at which a disturbance begins to move. A step of size 0 counts as one."""
    time, starts = signals[TIME], set[int]()
    for name, waveform in plant.disturbances.items():
        starts.update(onsets(signals[name]))
        if waveform.step and (row := int(np.searchsorted(time, p[waveform.step.time]))) < len(time):
            starts.add(row)
    return sorted(starts)


def _recoveries(
    signals: Signals, options: StepResponse, starts: list[int], steps: list[StepInfo]
) -> dict[float, float | None]:
    """The recovery time after each disturbance, whatever `start` and `end` are."""
    time = signals[TIME]
    reference = np.broadcast_to(look_up(signals, options.reference, "step_response.reference"), time.shape)
    found = recovery_times(time, signals[options.signal], reference, starts, steps, options.settling_threshold)
    return dict(zip(time[starts].tolist(), found, strict=True))


def input_changes(signals: Signals, plant: Plant | None, p: Parameters) -> Signals:
    """Each input's change since the sample before, as the reward names it. The last row has none."""
    found = {}
    for name, actuator in plant.inputs.items() if plant else ():
        asked = np.concatenate([[min(max(p[actuator.initial], actuator.min), actuator.max)], signals[name]])
        found[f"{name}_change"] = change = asked[1:] - asked[:-1]
        change[-1] = np.nan
    return found


def bounded_signals(options: Simulate, plant: Plant) -> tuple[str, ...]:
    """The states, outputs and errors whose `min` or `max` is required. They may peak between two samples."""
    inputs = (*plant.inputs, *plant.changes, *(f"{name}_applied" for name in plant.inputs))
    sampled = {*inputs, *plant.reference_signals, *plant.disturbances, *plant.integrals, "reward"}
    return tuple(sorted({each.signal for each in options.requirements if each.figure in ("min", "max")} - sampled))


def measure(signals: Signals, changes: Signals, peaks: Peaks, responses: Mapping[str, Response]) -> Measures:
    """The figures of an episode whose plant has not failed."""
    found: Measures = {}
    for name, column in (signals | {name: change[:-1] for name, change in changes.items()}).items():
        known = _reported(name, column)
        if name != TIME and len(known) and math.isfinite(rms := math.sqrt(known @ known / len(known))):
            reached = np.append(known, peaks[name]) if name in peaks else known
            values = reached[reached.argmin()], reached[reached.argmax()], rms, known[-1]  # quicker than min and max
            found |= {f"{name}.{key}": [float(value)] for key, value in zip(SIGNAL_FIGURES, values, strict=True)}
    for name, response in responses.items():
        for figure in RESPONSE_FIGURES:
            if (each := response.values(figure)) and None not in each:
                found[f"{name}.{figure}"] = [float(value) for value in each if value is not None]
    return found


def figure_names(signals: Collection[str], responses: Collection[str], plant: Plant | None) -> list[str]:
    """The names of the figures that episodes with these signals can have."""
    of_responses = (f"{name}.{key}" for name in responses for key in response_figures(plant))
    return [*of_responses, *(f"{name}.{key}" for name in _measurable(signals, plant) for key in SIGNAL_FIGURES)]


def _measurable(signals: Collection[str], plant: Plant | None) -> list[str]:
    return [name for name in (*signals, *(plant.changes if plant else ())) if name != TIME]


def _reported(name: str, column: np.ndarray) -> np.ndarray:
    """A signal from its first report on. The last row has no action, and no reward."""
    if name.partition("_")[0] in ("action", "reward") and len(column) and math.isnan(column[-1]):
        column = column[:-1]
    return column[np.isnan(column).argmin() :] if len(column) and math.isnan(column[0]) else column


def unit_of(signal: str, figure: str, plant: Plant | None) -> str | None:
    """The unit of a figure. Another simulator than a plant may count its time in steps."""
    if figure in MARGIN_UNITS or figure in PERCENT_FIGURES:
        return MARGIN_UNITS.get(figure, "%")
    if not plant:
        return None
    return "s" if figure in TIME_FIGURES else plant.unit_of(signal) or plant.unit_of(signal.removesuffix("_applied"))


def check_requirements(options: Simulate, plant: Plant | None, signals: Collection[str]) -> None:
    """Refuse a requirement whose figure no episode with these signals can have."""
    known = _measurable(signals, plant)
    for requirement in options.requirements:
        if problem := _problem(requirement, responses_of(options, plant), plant, known):
            raise InputError(f"requirements: in '{requirement.text}', {problem}")


def _problem(requirement: Requirement, responses: Collection[str], plant: Plant | None, known: list[str]) -> str | None:
    signal, figure = requirement.signal, requirement.figure
    if requirement.is_on_margins:
        return None if plant else f"{MARGINS} need the model of an env.plant."
    if signal not in known:
        return f"there is no signal '{signal}'.{suggest(signal, known)}"
    if figure in RESPONSE_FIGURES and signal not in responses:
        if plant and signal in plant.errors:
            return f"{figure} is a figure of the output. Write {plant.errors[signal].output}.{figure}."
        return (
            f"'{signal}' follows no reference, so it has only {', '.join(SIGNAL_FIGURES)}. Give it an entry in "
            "env.plant.errors, or name it in step_response."
        )
    if figure in RESPONSE_FIGURES and figure not in response_figures(plant):
        return "there is nothing to recover from. Give env.plant.disturbances a step, a ramp or a table."
    return None
