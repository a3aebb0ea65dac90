"""Step-response figures, as MATLAB's `stepinfo(y, t, yfinal, yinit)` defines them."""

import itertools
import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from dqn_core.control.trials.signals import TIME, Signals, look_up
from dqn_core.spec.simulation import StepResponse

_TAIL = 0.05  # the last part of a response, which stands for its steady state
_MIN_HOLD = 3  # samples for which a reference must stay put. A sine can repeat a value once
_LATEST_SETTLING = 2 / 3  # of the time up to a disturbance. A later entry into the band may yet lead out of it
_MIN_FIRST_STEP = 0.1  # as a part of the later steps. Below it, the start is only a scattered initial state


class StepInfo(NamedTuple):
    """The figures of one step. Times count from the step, and a figure that the response never reaches is None."""

    time: float
    initial: float
    final: float
    rise_time: float | None = None
    settling_time: float | None = None
    transient_time: float | None = None
    settling_min: float | None = None
    settling_max: float | None = None
    overshoot: float | None = None
    undershoot: float | None = None
    peak: float | None = None
    peak_time: float | None = None
    steady_state_error: float | None = None


def stepinfo(
    time: np.ndarray, y: np.ndarray, final: float, threshold: float = 0.02, limits: tuple[float, float] = (0.1, 0.9)
) -> StepInfo:
    """Measure a step at `time[0]`, from `y[0]` to `final`. Crossings are interpolated between samples.

    A response that never rises has no overshoot, undershoot or peak time: their zeros would pass any gate.
    """
    step = float(time[0]), float(y[0]), final
    if not np.isfinite(y).all():
        return StepInfo(*step)
    time, progress = time - time[0], (y - y[0]) / (final - y[0])
    (low, _), (high, risen) = (_first_crossing(time, progress, limit) for limit in limits)
    peak, least, most = int(np.abs(progress).argmax()), float(progress.min()), float(progress.max())
    has_risen, error = most >= min(limits[1], 1 - threshold), progress - 1
    return StepInfo(
        *step,
        rise_time=None if low is None or high is None else high - low,
        settling_time=_last_crossing(time, error, threshold),
        transient_time=_last_crossing(time, error, threshold * max(most - 1, 1 - least)),
        settling_min=None if high is None else float(y[risen:].min()),
        settling_max=None if high is None else float(y[risen:].max()),
        overshoot=100 * max(0.0, most - 1) if has_risen else None,
        undershoot=100 * max(0.0, -least) if has_risen else None,
        peak=float(abs(y[peak] - y[0])),
        peak_time=float(time[peak]) if has_risen else None,
        steady_state_error=_mean_absolute((final - y)[-_tail_length(y) :]),
    )


def final_error(y: np.ndarray, reference: np.ndarray, disturbances: Iterable[np.ndarray] = ()) -> float | None:
    """The steady-state error at the end of an episode, under a reference or disturbances that may still be moving.

    The last few samples of a swing may lie where any response crosses the reference, so a whole swing is taken.
    """
    swing = max(_last_swing(each) for each in (reference, *disturbances))
    return _mean_absolute((reference - y)[-max(_tail_length(y), min(swing, len(y) // 2)) :])


def onsets(signal: np.ndarray) -> list[int]:
    """The samples at which a signal that stood still begins to move."""
    moves = _moves(signal)
    return [at for at, before in zip(moves, [-1, *moves], strict=False) if at > before + 1]


def _moves(signal: np.ndarray) -> list[int]:
    """The samples that differ from the one before."""
    return [at + 1 for at in (signal[1:] != signal[:-1]).nonzero()[0].tolist()]


def settled_before(step: StepInfo, time: np.ndarray, y: np.ndarray, starts: list[int], threshold: float) -> StepInfo:
    """The step with its own settling, if it had settled before a disturbance at one of the samples `starts`.

    The rest is that disturbance's recovery time. A response that never returns to the band has not settled.
    """
    first = int(np.searchsorted(time, step.time))
    for start in starts:
        if start < first + _MIN_HOLD or (span := time[start] - step.time) >= (step.settling_time or 0):
            continue
        early = stepinfo(time[first:start], y[first:start], step.final, threshold)
        if early.settling_time is not None and early.settling_time <= _LATEST_SETTLING * span:
            return step._replace(settling_time=early.settling_time, transient_time=early.transient_time)
    return step


def recovery_times(
    time: np.ndarray, y: np.ndarray, reference: np.ndarray, starts: list[int], steps: list[StepInfo], threshold: float
) -> list[float | None]:
    """For a disturbance at each of the samples `starts`, how long it takes the error to stay within the settling band.

    The band is that of the last step before, or else a part of the greatest error that follows. The error must stay
    there until the reference or a disturbance next moves, or else its time runs on through that.
    """
    error, ends, found = reference - y, sorted({*starts, *onsets(reference), len(time)}), list[float | None]()
    for start in starts:
        size = next((abs(step.final - step.initial) for step in reversed(steps) if step.time <= time[start]), None)
        parts = (slice(start, end) for end in ends if end >= start + _MIN_HOLD)
        times = (_time_to_enter(time[part] - time[start], error[part], threshold, size) for part in parts)
        found.append(next((each for each in times if each is not None), None))
    return found


def _time_to_enter(time: np.ndarray, error: np.ndarray, threshold: float, size: float | None) -> float | None:
    if not np.isfinite(peak := np.abs(error).max()):
        return None
    band = threshold * (size or peak)
    return _last_crossing(time, error, band) if peak > band else 0.0


def _last_swing(signal: np.ndarray) -> int:
    """The samples in a signal's last period, or 0 if it ends on a level or a ramp."""
    moving = signal[max((level.stop for level in _levels(signal)), default=0) :]
    if len(moving) < _MIN_HOLD:
        return 0
    moves = np.flatnonzero(np.diff(moving))
    turns = moves[1:][np.diff(np.sign(np.diff(moving)[moves])) != 0]
    if len(turns) < 2:
        return len(moving) if len(turns) else 0
    return min(int(2 * (turns[-1] - turns[-2])), len(moving))


def _mean_absolute(error: np.ndarray) -> float | None:
    found = float(np.abs(error).sum() / len(error))
    return found if math.isfinite(found) else None


def _tail_length(samples: np.ndarray) -> int:
    return max(2, round(_TAIL * len(samples)))


def _first_crossing(time: np.ndarray, progress: np.ndarray, level: float) -> tuple[float | None, int]:
    """When `progress` first reaches `level`, and the first sample at or above it."""
    index = int((progress >= level).argmax())
    if progress[index] < level:
        return None, index
    pair = slice(max(0, index - 1), index + 1)
    return float(np.interp(level, progress[pair], time[pair])), index


def _last_crossing(time: np.ndarray, error: np.ndarray, band: float) -> float | None:
    """When `error` enters the band for good. An oscillation that is only passing through at the end has not."""
    last = int((np.abs(error) > band).nonzero()[0][-1])
    if last >= len(error) - _tail_length(error):
        return None
    outside, inside = error[last : last + 2] * np.sign(error[last])
    return float(np.interp(band, (inside, outside), (time[last + 1], time[last])))


def measured_part(signals: Signals, options: StepResponse) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The time, the response and the reference, from where both are reported and within `start` and `end`."""
    time, y = signals[TIME], np.asarray(look_up(signals, options.signal, "step_response.signal"))
    reference = np.broadcast_to(look_up(signals, options.reference, "step_response.reference"), y.shape)
    keep = np.logical_or.accumulate(~np.isnan(y + reference))
    slack = 1e-9 * np.abs(time).max()  # sums of sample times are not exact
    if options.start is not None:
        keep &= time >= options.start - slack
    if options.end is not None:
        keep &= time <= options.end + slack
    return time[keep], y[keep], reference[keep]


def was_held_before(signals: Signals, options: StepResponse) -> bool:
    """Whether `start` falls within a level of the reference. What is left of the error then is no step."""
    time, _, reference = measured_part(signals, options.model_copy(update={"start": None}))
    first = len(time) - len(measured_part(signals, options)[0])
    return bool(0 < first < len(time) and reference[first - 1] == reference[first])


def step_responses(time: np.ndarray, y: np.ndarray, reference: np.ndarray, options: StepResponse) -> list[StepInfo]:
    """Measure a step for each level that the reference moves to and holds."""
    steps = [(part, float(reference[part.stop - 1])) for part in _levels(reference)]
    later = [abs(final - reference[part.start - 1]) for part, final in steps if part.start]
    return [
        stepinfo(time[part], y[part], final, options.settling_threshold, options.rise_limits)
        for part, final in steps
        if not _is_no_step(y[part.start], final, reference[part.start - 1] if part.start else None, later)
    ]


def _is_no_step(initial: float, final: float, level_before: float | None, later: list[float]) -> bool:
    if level_before is None:
        return bool(abs(final - initial) <= _MIN_FIRST_STEP * min(filter(None, later), default=0.0))
    return final in (initial, level_before)


def _levels(reference: np.ndarray) -> Iterator[slice]:
    """The span of each step: from where the reference leaves a level, through any ramp, to where it leaves the next."""
    start = 0
    for before, end in itertools.pairwise([0, *_moves(reference), len(reference)]):
        if end - before >= _MIN_HOLD:
            yield slice(start, end)
            start = end
