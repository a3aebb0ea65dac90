"""What a policy remembers between steps, in training, evaluation and deployment alike."""

import numpy as np

from dqn_core.envs.spaces import Observation, Spaces


class Actor:
    """Holds the latest observations of `count` environments, stacked as the sampler will stack them later."""

    def __init__(self, spaces: Spaces, count: int, stack: int) -> None:
        # Time comes first in memory, as in the sampler's batches.
        self._frames = {name: np.zeros((stack, count, *f.shape), f.dtype) for name, f in spaces.fields.items()}

    def observe(self, index: int, observation: Observation, *, first: bool) -> None:
        """Take in one environment's next observation. The `first` of an episode replaces all that was remembered."""
        for name, frames in self._frames.items():
            if first or len(frames) == 1:
                frames[:, index] = observation[name]
            else:
                frames[:-1, index] = frames[1:, index]
                frames[-1, index] = observation[name]

    def stacks(self, indices: list[int] | slice = slice(None)) -> Observation:
        """What a policy acts on in these environments, shaped (environments, stack, ...), oldest frame first."""
        return {name: frames.swapaxes(0, 1)[indices] for name, frames in self._frames.items()}

    def newest(self, index: int) -> Observation:
        return {name: frames[-1, index] for name, frames in self._frames.items()}

    def state(self) -> Observation:
        return self._frames

    def load_state(self, state: Observation) -> None:
        self._frames = {name: frames.copy() for name, frames in state.items()}
