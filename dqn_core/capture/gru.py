"""A GRU (Cho et al. 2014) over whole sequences, as one operation and one more for its gradient.

Step by step, a recording would hold thousands of operations, and take seconds to compile. The formulas of a step are
torch's, and serve for tensors and for the expressions of native kernels alike.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def gru_cell(sigmoid: Callable[[Any], Any], tanh: Callable[[Any], Any], *terms: Any) -> list[Any]:
    """One step: the new state, the reset gate, the update gate and the candidate state.

    `terms` are the input's three projections, the state's three, and the state.
    """
    x_reset, x_update, x_candidate, h_reset, h_update, h_candidate, state = terms
    reset, update = sigmoid(x_reset + h_reset), sigmoid(x_update + h_update)
    candidate = tanh(x_candidate + reset * h_candidate)
    return [candidate + update * (state - candidate), reset, update, candidate]


def gru_cell_backward(*terms: Any) -> list[Any]:
    """The gradients of a step's seven terms, from two that reach its new state, what it saved, and its old state."""
    from_output, from_later, reset, update, h_candidate, candidate, state = terms
    gradient = from_output + from_later
    to_candidate = gradient * (1 - update) * (1 - candidate * candidate)
    to_reset = to_candidate * h_candidate * reset * (1 - reset)
    to_update = gradient * (state - candidate) * update * (1 - update)
    return [to_reset, to_update, to_candidate, to_reset, to_update, to_candidate * reset, gradient * update]


def _forward(projected: Tensor, weight: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
    """Return the states, with the first one of zeros, and the four values that each step saves for the gradient."""
    states, saved = [projected.new_zeros(projected.shape[1], weight.shape[1])], []
    for step in projected:
        recurrent = torch.addmm(bias, states[-1], weight.t()).chunk(3, 1)
        state, reset, update, candidate = gru_cell(torch.sigmoid, torch.tanh, *step.chunk(3, 1), *recurrent, states[-1])
        states.append(state)
        saved.append(torch.cat([reset, update, recurrent[2], candidate], 1))
    return torch.stack(states), torch.stack(saved)


def _backward(gradient: Tensor, states: Tensor, saved: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    """Return the gradients of the input's projections and of the state's."""
    to_projected, to_recurrent, to_state = [], [], torch.zeros_like(states[0])
    for time in reversed(range(len(saved))):
        *terms, to_state = gru_cell_backward(gradient[time], to_state, *saved[time].chunk(4, 1), states[time])
        to_projected.append(torch.cat(terms[:3], 1))
        to_recurrent.append(torch.cat(terms[3:], 1))
        to_state = torch.addmm(to_state, to_recurrent[-1], weight)
    return torch.stack(to_projected[::-1]), torch.stack(to_recurrent[::-1])


# `torch.library.custom_op` would import the compiler stack, which takes seconds.
_LIBRARY: Any = torch.library.Library("dqnflow", "DEF")
_LIBRARY.define("gru_sequence(Tensor projected, Tensor weight, Tensor bias) -> (Tensor, Tensor)")
_LIBRARY.define(
    "gru_sequence_backward(Tensor gradient, Tensor states, Tensor saved, Tensor weight) -> (Tensor, Tensor)"
)
_LIBRARY.impl("gru_sequence", _forward, "CompositeExplicitAutograd")
_LIBRARY.impl("gru_sequence_backward", _backward, "CompositeExplicitAutograd")


class _Unrolled(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, projected: Tensor, weight: Tensor, bias: Tensor) -> Any:
        states, saved = torch.ops.dqnflow.gru_sequence(projected, weight, bias)
        context.save_for_backward(states, saved, weight)
        return states[1:]

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        states, saved, weight = context.saved_tensors
        to_projected, to_recurrent = torch.ops.dqnflow.gru_sequence_backward(gradient, states, saved, weight)
        rows = to_recurrent.flatten(0, 1)
        return to_projected, rows.t().mm(states[:-1].flatten(0, 1)), rows.sum(0)


def gru_sequence(projected: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """The state after each step, shaped (time, batch, size), from a first state of zeros.

    `projected` is the input's projection, shaped (time, batch, 3 × size). `weight` and `bias` project the state.
    """
    states: Tensor = _Unrolled.apply(projected, weight, bias)  # type: ignore[no-untyped-call]
    return states
