"""The compiled loops over episodes. They serve every plant, and call its routines by the addresses in its program."""

from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from dqn_core.control.plants.columns import BROKEN, RUNNING
from dqn_core.control.plants.tracing.routines import inner

# A program is an array of integers. It has the addresses of a plant's routines and of their derivatives, or 0,
START, ACTUATE, SUBSTEP, RATES, SOLVE, WATCH, SENSE = range(7)
ACTUATE_BACK, SUBSTEP_BACK, RATES_BACK, SOLVE_BACK, SENSE_BACK = range(7, 12)
# and then the sizes of a row and of the model's state, and places in a row.
WIDTH, ORDER, ACTION, NOISE, STATUS, STEPS, REWARD, MARGINS, MODEL, DXDT = range(12, 22)
TIME, POINT, NUMBER, SUBSTEPS, SOLVER, PROGRAM_SIZE = range(22, 28)

_LARGEST = float(np.finfo(np.float32).max)
_kernel = numba.njit(cache=True, nogil=True, error_model="numpy")


def _call(typing: Any, program: Any, slot: Any, row: Any, gradient: Any) -> Any:
    """Call the routine whose address is `program[slot]`."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        table, *rows = (context.make_array(signature.args[n])(context, builder, values[n]).data for n in (0, 2, 3))
        kind = ir.FunctionType(ir.VoidType(), [each.type for each in (*rows, table)])
        address = builder.load(builder.gep(table, [values[1]]))
        builder.call(builder.inttoptr(address, kind.as_pointer()), [*rows, table])
        return context.get_dummy_value()

    return types.void(program, types.int64, row, gradient), generate


call: Any = intrinsic(_call)


@inner
def copy(source: np.ndarray, target: np.ndarray, offset: int) -> None:
    """`target[offset:] = source`, which Numba takes far longer to compile."""
    for at in range(len(source)):
        target[offset + at] = source[at]


@_kernel
def run(program: np.ndarray, slot: int, rows: np.ndarray) -> None:
    """Call one routine on each row."""
    for number in range(len(rows)):
        call(program, slot, rows[number], rows[number])


@_kernel
def step(program: np.ndarray, rows: np.ndarray, actions: np.ndarray, noise: np.ndarray) -> int:
    """Take a step in each running episode, as `PlantStep.step` does. Return how many of them it broke."""
    before, broken = np.empty(rows.shape[1]), 0
    for number in range(len(rows)):
        row = rows[number]
        if row[program[STATUS]] != RUNNING:
            continue
        copy(actions[number], row, program[ACTION])
        copy(noise[number], row, program[NOISE])
        copy(row, before, 0)
        call(program, ACTUATE, row, row)
        if program[SOLVE]:
            call(program, SOLVE, row, row)
        for substep in range(int(row[program[SUBSTEPS]])):
            if substep and program[WATCH]:
                call(program, WATCH, row, row)
            row[program[NUMBER]] = substep
            call(program, SUBSTEP, row, row)
        call(program, SENSE, row, row)
        if row[program[STATUS]] == BROKEN:
            copy(before, row, 0)
            row[program[STATUS]] = BROKEN
            broken += 1
    return broken


@_kernel
def step_plainly(
    program: np.ndarray,
    observed: np.ndarray,
    reward: int,
    rows: np.ndarray,
    actions: np.ndarray,
    noise: np.ndarray,
    observations: np.ndarray,
    rewards: np.ndarray,
    is_left: np.ndarray,
    time: int,
) -> bool:
    """Take step `time` of the arrays, which are shaped (steps, episodes, ...). Return whether any episode `is_left`
    as it was, because the step would end it, or give a number that float32 cannot hold."""
    before, wide, any_left = np.empty(rows.shape), np.empty(actions[time].shape), False
    for number in range(len(rows)):
        copy(rows[number], before[number], 0)
        for at in range(len(wide[number])):
            wide[number, at] = actions[time, number, at]
    step(program, rows, wide, noise[time])
    for number in range(len(rows)):
        row = rows[number]
        rewards[time, number], size = row[reward], abs(row[reward])
        for at in range(len(observed)):
            observations[time, number, at] = row[observed[at]]
            size += abs(row[observed[at]])
        is_left[number] = row[program[STATUS]] != RUNNING or not size <= _LARGEST
        if is_left[number]:
            copy(before[number], row, 0)
            any_left = True
    return any_left


@_kernel
def step_back(
    program: np.ndarray,
    before: np.ndarray,
    after: np.ndarray,
    gradients: np.ndarray,
    observed: np.ndarray,
    by_observation: np.ndarray,
    by_reward: np.ndarray,
    by_margin: np.ndarray,
    by_action: np.ndarray,
) -> None:
    """Turn the gradients by the rows `after` a step into those by the rows `before` it, and write `by_action`.

    The gradients by the step's observation, reward and margins are added first.
    """
    stages = np.empty((0, before.shape[1]))
    for number in range(len(before)):
        gradient, count = gradients[number], int(before[number, program[SUBSTEPS]])
        for at in range(len(observed)):
            gradient[observed[at]] += by_observation[number, at]
        for at in range(by_margin.shape[1]):
            gradient[program[MARGINS] + at] += by_margin[number, at]
        if after[number, program[STEPS]] > before[number, program[STEPS]]:
            gradient[program[REWARD]] += by_reward[number]
            if len(stages) < count + 3:
                stages = np.empty((count + 3, before.shape[1]))
            first, held, last = stages[count + 1], stages[0], stages[count + 2]
            copy(before[number], first, 0)
            for at in range(by_action.shape[1]):
                first[program[ACTION] + at] = after[number, program[ACTION] + at]
            for at in range(program[NOISE], program[TIME]):
                first[at] = after[number, at]
            copy(first, held, 0)
            call(program, ACTUATE, held, held)
            for substep in range(count):
                stages[substep, program[NUMBER]] = substep
                copy(stages[substep], stages[substep + 1], 0)
                if substep + 1 < count:
                    call(program, SUBSTEP, stages[substep + 1], gradient)
            copy(held, last, 0)
            for at in range(program[MODEL], program[MODEL] + program[ORDER]):
                last[at] = after[number, at]
            call(program, SENSE_BACK, last, gradient)
            if program[SOLVE]:
                call(program, SOLVE_BACK, held, gradient)
            for substep in range(count - 1, -1, -1):
                call(program, SUBSTEP_BACK, stages[substep], gradient)
            call(program, ACTUATE_BACK, first, gradient)
        for at in range(by_action.shape[1]):
            by_action[number, at] = gradient[program[ACTION] + at]
            gradient[program[ACTION] + at] = 0.0
