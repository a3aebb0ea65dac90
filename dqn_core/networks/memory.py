"""A tower's memory: a GRU over its features and the previous action, and the inputs that carry an episode's past."""

import numpy as np
import torch
from gymnasium.spaces import Box
from torch import Tensor, nn
from torch.nn import functional as F

from dqn_core.capture.gru import gru_cell, gru_sequence
from dqn_core.envs.spaces import Space, action_elements

PREVIOUS_ACTION = "previous_action"
"""The input that holds the previous action's code."""
STATES = "states"
"""While acting, the input that holds the GRUs' states from before this observation, side by side."""
HISTORY = "history."
"""While learning, the prefix of the inputs of whole sequences, whose first axes are (sequences, positions)."""
SELECTION = "selection"
"""While learning, the input that marks each row's position in its history, shaped (sequences, length, positions)."""


class PreviousAction(nn.Module):
    """Codes the previous action: one-hot if it is discrete, or else in −1..1 with a 1 before it.

    It takes rows of a 1 and the action's elements. At an episode's first step these are zeros, and so is the code.
    """

    elements: Tensor
    """The column that each number of the code is taken from."""
    centre: Tensor
    """What is subtracted from that column. A discrete code is 1 where this leaves nothing."""
    radius: Tensor | None

    def __init__(self, space: Space) -> None:
        super().__init__()
        radius = None
        if isinstance(space, Box):
            low, high = (np.append(x, bound).astype(np.float64) for x, bound in ((-1, space.low), (1, space.high)))
            elements, centre = np.arange(len(low)), (high + low) / 2
            radius = torch.tensor(np.where(high > low, (high - low) / 2, 1), dtype=torch.float32)
        else:
            firsts, counts = action_elements(space)
            elements = np.repeat(np.arange(len(counts)) + 1, counts)
            centre = np.concatenate([first + np.arange(count) for first, count in zip(firsts, counts, strict=True)])
        self.columns, self.width = int(elements[-1]) + 1, len(elements)
        self.register_buffer("elements", torch.tensor(elements), persistent=False)
        self.register_buffer("centre", torch.tensor(centre, dtype=torch.float32), persistent=False)
        self.register_buffer("radius", radius, persistent=False)

    def forward(self, rows: Tensor) -> Tensor:
        shifted = rows.index_select(1, self.elements) - self.centre
        return rows[:, :1] * ((shifted == 0).float() if self.radius is None else shifted / self.radius)


class GRU(nn.GRUCell):
    """A GRU in fp32. Its units start with time scales from one step to tens of steps (Tallec and Ollivier 2018)."""

    def __init__(self, inputs: int, size: int) -> None:
        super().__init__(inputs, size)
        with torch.no_grad():
            nn.init.uniform_(self.weight_ih, -(inputs**-0.5), inputs**-0.5)
            self.bias_hh[size : 2 * size] = torch.linspace(-1, 3, size)

    def forward(self, inputs: Tensor, state: Tensor) -> Tensor:  # type: ignore[override]
        """The next state, in plain operations that can be exported."""
        projections = (F.linear(inputs, self.weight_ih, self.bias_ih), F.linear(state, self.weight_hh, self.bias_hh))
        terms = [term for projection in projections for term in projection.chunk(3, 1)]
        new_state: Tensor = gru_cell(torch.sigmoid, torch.tanh, *terms, state)[0]
        return new_state

    def unroll(self, inputs: Tensor, selection: Tensor) -> Tensor:
        """Run over histories from a state of zeros, and return the state at each position of `selection`."""
        sequences, _, positions = selection.shape
        by_time = inputs.view(sequences, positions, -1).transpose(0, 1).flatten(0, 1)
        projected = F.linear(by_time, self.weight_ih, self.bias_ih).view(positions, sequences, -1)
        states = gru_sequence(projected, self.weight_hh, self.bias_hh)
        # Unlike a gather's, a product's gradient is added up in a fixed order on a GPU too.
        return torch.bmm(selection, states.transpose(0, 1)).flatten(0, 1)
