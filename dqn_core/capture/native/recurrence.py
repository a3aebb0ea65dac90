"""A GRU over sequences, as two kernels for each step: a product with weights that are packed once, and the gates."""

from functools import cache, partial

from torch import Tensor

from dqn_core.capture.gru import gru_cell, gru_cell_backward
from dqn_core.capture.native.builder import Builder, require_float32
from dqn_core.capture.native.functions import sigmoid, tanh
from dqn_core.capture.native.products import multiply_packed, packed_blocks

# Every step has the same formulas, and building them is most of a step's lowering.
_cell, _cell_backward = cache(partial(gru_cell, sigmoid, tanh)), cache(gru_cell_backward)


def gru_sequence(builder: Builder, results: list[Tensor], projected: Tensor, weight: Tensor, bias: Tensor) -> None:
    require_float32(projected, weight, bias)
    states, saved = results
    blocks = list(packed_blocks(builder, weight.t()))
    builder.fill(states[0], 0)
    for step, state, new_state, kept in zip(projected, states[:-1], states[1:], saved, strict=True):
        recurrent = kept[:, : len(bias)]  # the two gates then take the place of their projections
        multiply_packed(builder, recurrent, state, blocks, bias.expand_as(recurrent))
        reset, update, h_candidate, candidate = kept.chunk(4, 1)
        terms = (*step.chunk(3, 1), reset, update, h_candidate, state)
        builder.map_several([new_state, reset, update, candidate], _cell, *terms)


def gru_sequence_backward(
    builder: Builder, results: list[Tensor], gradient: Tensor, states: Tensor, saved: Tensor, weight: Tensor
) -> None:
    to_projected, to_recurrent = results
    blocks = list(packed_blocks(builder, weight))
    to_state = builder.fill(builder.empty(*states.shape[1:]), 0)
    for time in reversed(range(len(saved))):
        outputs = [*to_projected[time].chunk(3, 1), *to_recurrent[time].chunk(3, 1), to_state]
        builder.map_several(outputs, _cell_backward, gradient[time], to_state, *saved[time].chunk(4, 1), states[time])
        multiply_packed(builder, to_state, to_recurrent[time], blocks, to_state)
