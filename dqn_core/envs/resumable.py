"""One environment that resets itself, checks what it returns, and can be brought back to where it was."""

import math
import zlib
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from dqn_core.envs.atari import LIFE_LOST
from dqn_core.envs.factory import Env
from dqn_core.envs.spaces import Observation, Spaces
from dqn_core.errors import DqnflowError, SimulatorError
from dqn_core.replay.log import LARGEST_REWARD, Outcome
from dqn_core.seeds import derive_seed

RESEED_STEPS = 3000
"""The first episode end after this many steps gets a seeded reset, which empties the action history.
An Atari ROM takes 0.1 to 0.2 s to reload, so not every reset is seeded."""

ACTION_HISTORY_BYTES = 4 << 20
"""An episode whose actions outgrow this is no longer recorded, and is cut if the run is resumed in it."""


class Step(NamedTuple):
    observation: Observation
    """What to act on next: after an episode's end, the first observation of the next one."""
    reward: float
    outcome: Outcome
    last_observation: Observation | None
    """Set if the step ended an episode."""


class ResumableEnv:
    """Emulator snapshots lose the screen and the held sticky action, and most simulators have none.
    So its state is its last seeded reset and the actions since, and restoring repeats them."""

    def __init__(self, env: Env, seed: int) -> None:
        self.env = env
        self._spaces = Spaces(env.observation_space, env.action_space)
        self._action = self._spaces.action_field
        self._discrete = np.dtype(self._action.dtype).kind != "f"
        self._seed = seed
        self._seedings = 0
        self._actions: bytearray | None = bytearray()
        self._steps = 0
        self._digest = 0

    def start(self) -> Observation:
        """Begin a new episode from the next seed."""
        self._seedings += 1
        self._actions, self._steps, self._digest = bytearray(), 0, 0
        return self._reset(derive_seed(self._seed, self._seedings) % 2**31)

    def step(self, action: Any) -> Step:
        action = np.array(action, self._action.dtype)
        if self._actions is not None:
            self._actions += action.tobytes()
            if len(self._actions) > ACTION_HISTORY_BYTES:
                self._actions = None
        self._steps += 1
        try:
            raw, reward, terminated, truncated, info = self.env.step(int(action) if self._discrete else action)
            reward = float(reward if isinstance(reward, float) else np.asarray(reward).item())
            terminated, truncated = bool(terminated), bool(truncated)
            life_lost = bool(info and info.get(LIFE_LOST))
        except (Exception, SystemExit) as error:
            raise _failure("step", error) from error
        if not abs(reward) <= LARGEST_REWARD:
            raise SimulatorError(f"The simulator's reward is {'NaN' if math.isnan(reward) else reward}.")
        observation = self._seen(raw)
        self._digest = zlib.crc32(reward.hex().encode(), self._digest)
        outcome = Outcome.TERMINATED if terminated else Outcome.LIFE_LOST if life_lost else Outcome.NONE
        if not (terminated or truncated):
            return Step(observation, reward, outcome, None)
        reseed = self._steps >= RESEED_STEPS or self._actions is None
        return Step(self.start() if reseed else self._reset(None), reward, outcome, observation)

    def state(self) -> dict[str, Any]:
        actions = None
        if self._actions is not None:
            actions = np.frombuffer(bytes(self._actions), self._action.dtype).reshape(-1, *self._action.shape)
        return {"seedings": self._seedings, "actions": actions, "digest": self._digest}

    def restore(self, state: dict[str, Any]) -> Observation | None:
        """Return None if the simulator is back where it was. If it went another way, start a new episode
        and return its first observation."""
        if state["actions"] is not None:
            self._seedings = state["seedings"] - 1
            self.start()
            with suppress(SimulatorError):  # on another way, an action that was allowed may no longer be
                for action in state["actions"]:
                    self.step(action)
                if self._digest == state["digest"]:
                    return None
        self._seedings = state["seedings"]
        return self.start()

    def close(self) -> None:
        self.env.close()

    def _reset(self, seed: int | None) -> Observation:
        try:
            raw, _ = self.env.reset(seed=seed)
        except (Exception, SystemExit) as error:
            raise _failure("reset", error) from error
        return self._seen(raw)

    def _seen(self, raw: Any) -> Observation:
        observation = self._spaces.split(raw)
        for values in observation.values():
            self._digest = zlib.crc32(values.data, self._digest)
        return observation


def _failure(call: str, error: BaseException) -> DqnflowError:
    return SimulatorError(f"The simulator's {call} failed with {type(error).__name__}: {error}")
