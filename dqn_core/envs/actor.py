"""What a policy remembers between steps, in training, evaluation and deployment alike."""

import numpy as np

from dqn_core.envs.spaces import Observation, Spaces
from dqn_core.replay.log import OBSERVATION

MEMORY = "recurrent_state"
"""Beside the stacks, a recurrent policy's float32 rows of a 1, the previous action and the states of its GRUs.
At an episode's first step they are all zeros."""
_NEXT_MEMORY = "next_recurrent_state"


def memory_after(actions: np.ndarray, *states: np.ndarray) -> np.ndarray:
    """The rows of `MEMORY` that follow these actions and the GRUs' new states."""
    return np.concatenate([np.ones((len(actions), 1)), actions.reshape(len(actions), -1), *states], 1, dtype=np.float32)


class Actor:
    """Holds the latest observations of `count` environments, stacked as the sampler will stack them later, and the
    memory of a recurrent policy."""

    def __init__(self, spaces: Spaces, count: int, stack: int, memory_size: int = 0) -> None:
        # Time comes first in memory, as in the sampler's batches.
        self._frames = {name: np.zeros((stack, count, *f.shape), f.dtype) for name, f in spaces.fields.items()}
        names = (MEMORY, _NEXT_MEMORY) if memory_size else ()
        self._memories = {name: np.zeros((count, memory_size), np.float32) for name in names}
        self._only_frame = self._frames[OBSERVATION][0] if stack == 1 and list(self.state()) == [OBSERVATION] else None

    def observe(self, index: int | slice, observation: Observation, *, first: bool) -> None:
        """Take in one environment's next observation. The `first` of an episode replaces all that was remembered."""
        for name, frames in self._frames.items():
            if first or len(frames) == 1:
                frames[:, index] = observation[name]
            else:
                frames[:-1, index] = frames[1:, index]
                frames[-1, index] = observation[name]
        if self._memories:
            self._memories[MEMORY][index] = 0 if first else self._memories[_NEXT_MEMORY][index]

    def observe_all(self, observations: np.ndarray) -> None:
        """Take in every environment's next observation, which is one array and begins no episode."""
        if self._only_frame is None:
            self.observe(slice(None), {OBSERVATION: observations}, first=False)
        else:
            self._only_frame[...] = observations

    def remember(self, actions: np.ndarray, states: np.ndarray, indices: list[int] | slice = slice(None)) -> None:
        """Note what a recurrent policy does, and its GRUs' new states. They count from each environment's next
        observation, so acting again on the present one gives the same result."""
        self._memories[_NEXT_MEMORY][indices] = memory_after(actions, states)

    def stacks(self, indices: list[int] | slice = slice(None)) -> Observation:
        """What a policy acts on in these environments, shaped (environments, stack, ...), oldest frame first.

        Those of all environments are views, which follow every later step.
        """
        stacks = {name: frames.swapaxes(0, 1)[indices] for name, frames in self._frames.items()}
        return stacks | {MEMORY: self._memories[MEMORY][indices]} if self._memories else stacks

    def carried(self) -> list[np.ndarray]:
        """Views of all that the next observation finds, with the environments first: the stacks, then the memory."""
        stacks = [frames.swapaxes(0, 1) for frames in self._frames.values()]
        return [*stacks, self._memories[_NEXT_MEMORY]] if self._memories else stacks

    def newest(self, index: int) -> Observation:
        return {name: frames[-1, index] for name, frames in self._frames.items()}

    def state(self) -> Observation:
        return self._frames | self._memories

    def load_state(self, state: Observation) -> None:
        for name, values in self.state().items():
            values[...] = state[name]
