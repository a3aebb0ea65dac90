"""References and disturbances as functions of time."""

import bisect
import math

from dqn_core.control.plants.parameters import Parameters
from dqn_core.spec.plant import Table, Waveform


def value_at(time: float, waveform: Waveform, p: Parameters) -> float:
    value = p[waveform.constant]
    if (step := waveform.step) and time >= p[step.time]:
        value += p[step.size]
    if ramp := waveform.ramp:
        value += p[ramp.slope] * max(min(time, p.get(ramp.until, math.inf)) - p[ramp.time], 0)
    if sine := waveform.sine:
        value += p[sine.amplitude] * math.sin(math.tau * p[sine.frequency] * time + p[sine.phase])
    if waveform.table:
        value += _look_up(time, waveform.table, p)
    return value


def _look_up(time: float, table: Table, p: Parameters) -> float:
    after = bisect.bisect_right(table.times, time)
    value = p[table.values[max(after - 1, 0)]]
    if table.interpolation == "hold" or after in (0, len(table.times)):
        return value
    start, end = table.times[after - 1 : after + 1]
    return value + (p[table.values[after]] - value) * (time - start) / (end - start)
