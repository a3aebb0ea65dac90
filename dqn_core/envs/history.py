"""What brings an environment back to where it was.

Emulator snapshots lose the screen and the held sticky action, and most simulators have none. So the state is the last
seeded reset and the actions since, and restoring repeats them. It is kept outside the simulator's process, so that it
outlasts a simulator that hangs or dies.
"""

import zlib
from collections.abc import Sequence
from typing import Any, NamedTuple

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

_UNDIGESTED_BYTES = 128 << 10
_RESULT_BYTES = 1024  # about what the objects of one result take


class _PlainSteps(NamedTuple):
    observations: bytes
    rewards: np.ndarray


class History:
    def __init__(self, seed: int, action: Field, max_bytes: int = ACTION_HISTORY_BYTES) -> None:
        self.seedings = 0
        self.actions: bytearray | None = bytearray()
        self._seed, self._action, self._max_bytes = seed, action, max_bytes
        self._steps, self._digest, self._trail = 0, 0, bytearray()
        self._undigested: list[Step | Reset | _PlainSteps] = []
        """Results wait here, since a seeded reset drops most of them before any checkpoint asks for the digest."""
        self._undigested_bytes = 0

    @property
    def digest(self) -> int:
        """A checksum of all that the simulator has returned since the seeded reset."""
        self._catch_up()
        return self._digest

    @property
    def trail(self) -> bytearray:
        """Two bytes of the digest after the reset and after each step. They show where a repetition goes astray."""
        self._catch_up()
        return self._trail

    @property
    def next_seed(self) -> int:
        return derive_seed(self._seed, self.seedings + 1) % 2**31

    @property
    def due_seed(self) -> int | None:
        """The seed for a reset after the next step, if one is due."""
        return self.next_seed if self._steps + 1 >= RESEED_STEPS or self.actions is None else None

    def begin(self, observation: Observation) -> None:
        """Start the history anew, after a reset with `next_seed`."""
        self.seedings += 1
        self.actions, self._trail, self._steps, self._digest = bytearray(), bytearray(), 0, 0
        self._undigested, self._undigested_bytes = [], 0
        self._digest_result(Reset(observation))

    def add(self, action: Any, result: Step | Reset) -> None:
        self._add_actions(np.asarray(action, self._action.dtype), 1)
        if self._undigested:
            self._put_off(result, _RESULT_BYTES)
        else:
            self._digest_result(result)

    def add_or_begin(self, action: Any, step: Step) -> None:
        """Add a step that was taken with `due_seed`, unless it has ended in a reset with that seed."""
        if step.last_observation is not None and self.due_seed is not None:
            self.begin(step.observation)
        else:
            self.add(action, step)

    def extend(self, actions: np.ndarray, observations: np.ndarray, rewards: np.ndarray) -> None:
        """`add` for several steps, none of which ended an episode. An observation is one array."""
        self._add_actions(actions, len(actions))
        steps = _PlainSteps(observations.tobytes(), rewards.copy())
        self._put_off(steps, _RESULT_BYTES + observations.nbytes + rewards.nbytes)

    def _add_actions(self, actions: np.ndarray, steps: int) -> None:
        self._steps += steps
        if self.actions is not None:
            self.actions += actions.tobytes()
            if len(self.actions) > self._max_bytes:
                self.actions, self._trail = None, bytearray()

    def _put_off(self, result: Step | Reset | _PlainSteps, size: int) -> None:
        self._undigested.append(result)
        self._undigested_bytes += size
        if self._undigested_bytes > _UNDIGESTED_BYTES:
            self._catch_up()

    def _catch_up(self) -> None:
        for result in self._undigested:
            if isinstance(result, _PlainSteps):
                self._digest_plain_steps(*result)
            else:
                self._digest_result(result)
        self._undigested, self._undigested_bytes = [], 0

    def _digest_result(self, result: Step | Reset) -> None:
        if isinstance(result, Step):
            self._add_to_digest(result.last_observation or result.observation)
            self._digest = zlib.crc32(result.reward.hex().encode(), self._digest)
        if isinstance(result, Reset) or result.last_observation is not None:
            self._add_to_digest(result.observation)
        if self.actions is not None:
            self._trail += (self._digest & 0xFFFF).to_bytes(2, "little")

    def _digest_plain_steps(self, observations: bytes, rewards: np.ndarray) -> None:
        size, digest, digests = len(observations) // len(rewards), self._digest, []
        for start, reward in zip(range(0, len(observations), size), rewards.tolist(), strict=True):
            digests.append(digest := zlib.crc32(observations[start : start + size] + reward.hex().encode(), digest))
        self._digest = digest
        if self.actions is not None:
            self._trail += np.array(digests, np.uint32).astype("<u2").tobytes()

    def _add_to_digest(self, observation: Observation) -> None:
        for values in observation.values():
            self._digest = zlib.crc32(values.data, self._digest)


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
