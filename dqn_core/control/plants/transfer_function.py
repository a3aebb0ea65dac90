"""A linear plant, from transfer functions with dead times."""

import functools
from collections.abc import Callable

import numpy as np

from dqn_core.control.plants.linear import LinearModel, LinearSystem, SampledSystem, sample_system
from dqn_core.control.plants.model import Matrices, PlantModel
from dqn_core.control.plants.parameters import Parameters
from dqn_core.errors import InputError
from dqn_core.spec.linear_models import TransferFunction, without_leading_zeros
from dqn_core.spec.plant import Plant


def transfer_function_builder(plant: Plant) -> Callable[[], PlantModel]:
    sampled_with = functools.partial(_sampled, plant)
    sampled_with(Parameters(plant.parameters))
    return functools.partial(LinearModel, plant, sampled_with)


def _sampled(plant: Plant, p: Parameters) -> SampledSystem:
    from scipy.linalg import block_diag

    entries, sources, outputs = plant.transfer_functions, [*plant.inputs, *plant.disturbances], list(plant.sensors)
    loads = [name for name in plant.disturbances if all(entry.input != name for entry in entries)]
    parts, rests, delays, offset = [], [], [], np.zeros(len(outputs))
    columns: list[int] = []
    for entry in entries:
        driven_by = [entry.input] if entry.input else [*plant.inputs, *loads]
        row, ones = np.eye(len(outputs))[:, [outputs.index(entry.output or outputs[0])]], np.ones((1, len(driven_by)))
        a, b, c, d = _observable_form(entry, p, plant.sample_time)
        parts.append(Matrices(a, b @ ones, row @ c, row @ d @ ones))
        integrates = len(a) and not a[-1, 0]
        rests.append(np.zeros_like(b @ ones) if integrates else -np.linalg.solve(a, b @ ones))
        columns += map(sources.index, driven_by)
        delays += [p.non_negative(entry.delay, "transfer_function.delay")] * len(driven_by)
        offset += row[:, 0] * p[entry.offset]
    a_parts, b_parts, c_parts, d_parts = zip(*parts, strict=True)
    matrices = Matrices(block_diag(*a_parts), block_diag(*b_parts), np.hstack(c_parts), np.hstack(d_parts))
    return sample_system(
        LinearSystem(*matrices, offset, np.array(columns), np.array(delays), block_diag(*rests)), plant
    )


def _observable_form(entry: TransferFunction, p: Parameters, sample_time: float) -> Matrices:
    """The observable canonical form, whose first state is the output, apart from feedthrough and offset.

    Each further state is multiplied by one more `sample_time`, so that the states of a fast plant stay small.
    """
    num, den = (
        functools.reduce(
            np.convolve, ([p[value] for value in without_leading_zeros(each)] for each in factors), np.ones(1)
        )
        for factors in (entry.num, entry.den)
    )
    if not den[0]:
        raise InputError("env.plant.transfer_function: the first coefficient of den cannot be a parameter that is 0.")
    order = len(den) - 1
    num, den = np.pad(num, (len(den) - len(num), 0)) / den[0], den / den[0]
    scales, first = sample_time ** np.arange(order)[:, None], np.eye(1, order)
    a = np.eye(order, k=1) / sample_time - (scales * den[1:, None]) @ first
    return Matrices(a, scales * (num - num[0] * den)[1:, None], first, num[:1, None])
