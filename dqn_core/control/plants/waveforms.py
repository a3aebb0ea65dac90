"""References and disturbances as functions of time."""

import math
from typing import Any

from dqn_core.control.plants.arithmetic import count_up_to, interpolate, maximum, minimum, sin, take, where
from dqn_core.control.plants.parameters import Parameters
from dqn_core.spec.plant import Waveform


def value_at(time: Any, waveform: Waveform, p: Parameters) -> Any:
    value = p[waveform.constant]
    if step := waveform.step:
        value += where(time >= p[step.time], p[step.size], 0.0)
    if ramp := waveform.ramp:
        value += p[ramp.slope] * maximum(minimum(time, p.get(ramp.until, math.inf)) - p[ramp.time], 0)
    if sine := waveform.sine:
        value += p[sine.amplitude] * sin(math.tau * p[sine.frequency] * time + p[sine.phase])
    if (table := waveform.table) and table.interpolation == "hold":
        value += take(table.values, count_up_to(time, table.times) - 1, p.__getitem__)
    elif table:
        value += interpolate(time, table.times, table.values, p.__getitem__)
    return value
