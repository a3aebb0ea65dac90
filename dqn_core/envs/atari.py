"""Atari as the DQN papers play it. One episode is one whole game, with its true score."""

import re
from typing import Any

import ale_py
import gymnasium as gym
import numpy as np
from gymnasium.envs.registration import EnvSpec as Registration

from dqn_core.errors import InputError
from dqn_core.spec.env import Atari

LIFE_LOST = "life_lost"
"""The `info` key that is true for a step that cost a life."""

_SET_BY_SPEC = {
    "frameskip": "env.atari.frame_skip",
    "repeat_action_probability": "env.atari.sticky",
    "max_num_frames_per_episode": "env.atari.max_frames",
}

ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)


def is_atari(registration: Registration) -> bool:
    return str(registration.entry_point).startswith("ale_py")


def replace_removed_id(env_id: str) -> tuple[str, int] | None:
    """The id and frame skip that stand for a `Deterministic` id, which ale-py no longer has."""
    match = re.fullmatch(r"(\w+)Deterministic-(v[04])", env_id)
    if not match or (replacement := f"{match[1]}NoFrameskip-{match[2]}") not in gym.registry:
        return None
    return replacement, 3 if match[1] == "SpaceInvaders" else 4  # its lasers vanish at a skip of 4


def emulator_kwargs(options: Atari, kwargs: dict[str, Any], grayscale: bool) -> dict[str, Any]:
    """Arguments for an emulator that skips no frames itself, whatever its id says."""
    for name in kwargs.keys() & _SET_BY_SPEC.keys():
        raise InputError(f"env.kwargs.{name}: set {_SET_BY_SPEC[name]} instead.")
    sticky = {} if options.sticky is None else {"repeat_action_probability": options.sticky}
    colour = {"obs_type": "grayscale"} if grayscale else {}
    return {**colour, **kwargs, **sticky, "frameskip": 1, "max_num_frames_per_episode": options.max_frames}


class AtariGame(gym.Wrapper[np.ndarray, int, np.ndarray, int]):
    """Adds frame skip, max-pooling, no-op starts and FIRE. It drives the emulator itself, to fetch no unused screen."""

    def __init__(self, env: gym.Env[Any, Any], options: Atari, frame_skip: int) -> None:
        super().__init__(env)
        game: Any = env.unwrapped
        if not isinstance(env.action_space, gym.spaces.Discrete):
            raise InputError("Continuous Atari actions are not supported.")
        self._ale = game.ale
        self._options = options
        self._frame_skip = frame_skip
        full = env.action_space.n == len(self._ale.getLegalActionSet())
        self._actions = self._ale.getLegalActionSet() if full else self._ale.getMinimalActionSet()
        self._fires = options.fire and ale_py.Action.FIRE in self._actions
        dimensions = len(env.observation_space.shape or ())
        self._read_frame = {1: self._ale.getRAM, 2: self._ale.getScreenGrayscale, 3: self._ale.getScreenRGB}[dimensions]
        self._pools = options.max_pool and dimensions > 1 and frame_skip > 1
        self._lives = 0

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[np.ndarray, dict[str, Any]]:
        self.env.reset(seed=seed, options=options)
        if self._options.noop_max:
            for _ in range(self.np_random.integers(1, self._options.noop_max + 1)):
                self._ale.act(ale_py.Action.NOOP)
        frame = self._hold(ale_py.Action.FIRE)[0] if self._fires else self._read_frame()
        self._lives = self._ale.lives()
        return frame, {}

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        frame, reward = self._hold(self._actions[action])
        lives = self._ale.lives()
        life_lost, self._lives = lives < self._lives, lives
        if life_lost and self._fires and not self._ale.game_over():
            frame, more = self._hold(ale_py.Action.FIRE)
            reward += more
        terminated = self._ale.game_over(with_truncation=False)
        return frame, reward, terminated, self._ale.game_truncated(), {LIFE_LOST: life_lost}

    def _hold(self, action: ale_py.Action) -> tuple[np.ndarray, float]:
        """Hold a button for one step. After the game's end the emulator ignores further frames."""
        act = self._ale.act
        reward = sum(act(action) for _ in range(self._frame_skip - 1))
        before = self._read_frame() if self._pools else None
        reward += act(action)
        frame = self._read_frame()
        return frame if before is None else np.maximum(before, frame, out=frame), float(reward)
