"""What brings an environment back to where it was.

Emulator snapshots lose the screen and the held sticky action, and most simulators have none. So the state is the last
seeded reset and the actions since, and restoring repeats them. It is kept outside the simulator's process, so that it
outlasts a simulator that hangs or dies.
"""

import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from dqn_core.envs.simulator import Reset, Step
from dqn_core.envs.spaces import Observation
from dqn_core.replay import Field
from dqn_core.seeds import derive_seed

RESEED_STEPS = 3000
"""The first episode end after this many steps gets a seeded reset, which empties the action history.
An Atari ROM takes 0.1 to 0.2 s to reload, so not every reset is seeded."""

ACTION_HISTORY_BYTES = 4 << 20
"""The limit on one environment's actions. An episode that outgrows it is cut if the run is resumed in it."""

VECTOR_HISTORY_BYTES = 16 << 20
"""The limit for all environments of a `VectorEnv`. They cannot be seeded one by one, so it covers the whole run."""


class History:
    def __init__(self, seed: int, action: Field, max_bytes: int = ACTION_HISTORY_BYTES) -> None:
        self.seedings = 0
        self.actions: bytearray | None = bytearray()
        self.digest = 0
        """A checksum of all that the simulator has returned since the seeded reset."""
        self.trail = bytearray()
        """Two bytes of the digest after the reset and after each step. They show where a repetition goes astray."""
        self._seed, self._action, self._max_bytes = seed, action, max_bytes
        self._steps = 0

    @property
    def next_seed(self) -> int:
        return derive_seed(self._seed, self.seedings + 1) % 2**31

    @property
    def is_due_for_a_seed(self) -> bool:
        return self._steps + 1 >= RESEED_STEPS or self.actions is None

    def begin(self, observation: Observation) -> None:
        """Start the history anew, after a reset with `next_seed`."""
        self.seedings += 1
        self.actions, self.trail, self._steps, self.digest = bytearray(), bytearray(), 0, 0
        self._add_to_digest(observation)
        self._extend_trail()

    def add(self, action: Any, result: Step | Reset) -> None:
        self._steps += 1
        if self.actions is not None:
            self.actions += np.asarray(action, self._action.dtype).tobytes()
            if len(self.actions) > self._max_bytes:
                self.actions, self.trail = None, bytearray()
        if isinstance(result, Step):
            self._add_to_digest(result.last_observation or result.observation)
            self.digest = zlib.crc32(result.reward.hex().encode(), self.digest)
        if isinstance(result, Reset) or result.last_observation is not None:
            self._add_to_digest(result.observation)
        self._extend_trail()

    def _add_to_digest(self, observation: Observation) -> None:
        for values in observation.values():
            self.digest = zlib.crc32(values.data, self.digest)

    def _extend_trail(self) -> None:
        if self.actions is not None:
            self.trail += (self.digest & 0xFFFF).to_bytes(2, "little")


def pack(histories: Sequence[History], action: Field) -> dict[str, Any]:
    """Store histories in a few arrays, however many environments there are."""
    actions = b"".join(history.actions or b"" for history in histories)
    return {
        "seedings": np.array([history.seedings for history in histories]),
        "digests": np.array([history.digest for history in histories], np.uint32),
        "lengths": np.array([-1 if h.actions is None else len(h.actions) // action.nbytes for h in histories]),
        "actions": np.frombuffer(actions, action.dtype).reshape(-1, *action.shape),
        "trails": np.frombuffer(b"".join(history.trail for history in histories), np.uint8),
    }


def unpack(state: dict[str, Any]) -> list[dict[str, Any]]:
    """Split stored histories by environment, each with its `seedings`, `digest`, `actions` or None, and `trail`."""
    lengths = state["lengths"]
    actions = np.split(state["actions"], lengths.clip(0).cumsum()[:-1])
    trails = np.split(state["trails"], 2 * (lengths + 1).cumsum()[:-1])
    columns = zip(state["seedings"].tolist(), state["digests"].tolist(), lengths, actions, trails, strict=True)
    return [
        {"seedings": seedings, "digest": digest, "actions": None if length < 0 else taken, "trail": trail.tobytes()}
        for seedings, digest, length, taken, trail in columns
    ]
