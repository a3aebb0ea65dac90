"""One environment that resets itself, checks what it returns, and is named in whatever goes wrong with it."""

import logging
import math
import re
import traceback
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import numpy as np
from gymnasium.spaces import Discrete

from dqn_core.envs.atari import LIFE_LOST
from dqn_core.envs.masks import find_mask
from dqn_core.envs.spaces import MASK, MASK_KEY, Env, Observation, Spaces, as_array
from dqn_core.errors import InputError, SimulatorError, Stopped, suggest
from dqn_core.replay.log import LARGEST_REWARD, Outcome
from dqn_core.spec.env import EnvSpec

logger = logging.getLogger(__name__)

UNUSED_MASK = "It offers an action mask, which is not used. To take only legal actions, set env.action_mask to true."
SUCCESS_KEYS = ("is_success", "success")
"""The keys of `info` under which simulators report a success."""
_PLAIN_NUMBERS = frozenset({float, int, np.float32, np.float64})
_CALLERS = ("dqn_core.envs.", "dqn_core.policy.", "contextlib", "gymnasium.core", "gymnasium.wrappers.")
_OLD_API = {
    "reset": (
        r"keyword argument .(seed|options).|to unpack \(expected 2|cannot unpack|iteration over a 0-d",
        "Its reset must take (self, *, seed=None, options=None), call super().reset(seed=seed), and return "
        "(observation, info).",
    ),
    "step": (
        r"expected 5, got 4",
        "Its step must return (observation, reward, terminated, truncated, info), in place of one done.",
    ),
}
"""By method, the error that a caller gets from a simulator with the old Gym API, and what to change."""


class Step(NamedTuple):
    observation: Observation
    """What to act on next: after an episode's end, the first observation of the next one."""
    reward: float
    outcome: Outcome
    last_observation: Observation | None
    """The episode's final observation, if the step ended one."""
    logged: Mapping[str, float] = {}
    """The last values of the keys of `env.log_info`, if the step ended an episode."""
    success: bool | None = None
    """Whether the episode that the step ended was a success, if its last `info` says."""


class Reset(NamedTuple):
    """The result of a step whose action was not taken, because a new episode begins."""

    observation: Observation
    failed: bool = False
    """Whether the simulator failed. If not, it is a `VectorEnv` that spends a step on each reset."""


@contextmanager
def blaming_simulator(name: str | None, call: str) -> Iterator[None]:
    try:
        yield
    except (Stopped, InputError):
        raise
    except (Exception, SystemExit) as error:
        raise failure(name, call, error) from error


def failure(name: str | None, call: str, error: BaseException) -> SimulatorError | InputError:
    """Restate an error with the simulator's name and the last line of its code that ran."""
    if isinstance(error, SimulatorError):
        is_named = f"'{name}'" in str(error)
        return SimulatorError(str(error) if is_named else f"{str(error).rstrip('.')} (in the {call} of '{name}').")
    frames = [
        (frame.f_globals.get("__name__", ""), frame, line) for frame, line in traceback.walk_tb(error.__traceback__)
    ]
    if call in _OLD_API and frames[-1][0].startswith(_CALLERS) and re.search(_OLD_API[call][0], str(error)):
        return InputError(f"'{name}' has the old Gym API. {_OLD_API[call][1]}")
    places = [
        f", line {line} of {frame.f_code.co_filename}"
        for module, frame, line in frames
        if not module.startswith(_CALLERS)
    ]
    hint = " With no screen, set MUJOCO_GL to egl, or to osmesa." if "mjr_makeContext" in str(error) else ""
    return SimulatorError(
        f"The simulator's {call} failed with {describe(error)} (in '{name}'{''.join(places[-1:])}).{hint}"
    )


def describe(error: BaseException) -> str:
    if isinstance(error, SystemExit):
        return f"SystemExit: it called exit({'' if error.code is None else repr(error.code)})"
    return f"{type(error).__name__}: {str(error).rstrip('.')}".removesuffix(": ")


def close_simulator(env: Any, name: str | None) -> None:
    """Close a simulator. Its work is done, so a failure is only a warning."""
    try:
        with blaming_simulator(name, "close"):
            env.close()
    except SimulatorError as error:
        logger.warning("%s Nothing is lost.", error)


class Simulator:
    def __init__(self, env: Env, spec: EnvSpec) -> None:
        self.env, self.name = env, spec.name
        self.spaces = Spaces(env.observation_space, env.action_space, spec.action_mask)
        self.has_unused_mask = False
        self._is_scalar, self._action_dtype = isinstance(env.action_space, Discrete), self.spaces.action_field.dtype
        self._log_info, self._shape = spec.log_info, env.observation_space.shape
        self._latest: dict[str, Any] = {}
        self._info_keys: list[str] = []
        self._unlogged: set[str] = set()

    def start(self, seed: int | None) -> Observation:
        self._latest = {}
        with blaming_simulator(self.name, "reset"):
            raw, info = self.env.reset(seed=seed)
            if not isinstance(info, Mapping | None):  # an observation of two elements alone
                raise TypeError(f"cannot unpack {info!r:.40} as the info")
            if seed is not None and self.spaces.discrete and not self.spaces.masked:
                self.has_unused_mask = find_mask(self.env, raw, info) is not None
            return self._observation(raw, info)

    def step(self, action: Any, seed: int | None = None) -> Step:
        """Take an action. If that ends the episode, reset with `seed`."""
        try:
            returned = self.env.step(int(action) if self._is_scalar else np.array(action, self._action_dtype))
        except (Stopped, InputError):
            raise
        except (Exception, SystemExit) as error:
            raise self._step_failure(error) from error
        return self.step_from(returned, seed)

    def step_into(self, observations: np.ndarray, index: int, action: Any) -> tuple[float, Any]:
        """Take an action as it is. If the step is plainly valid and ends nothing, write its vector of floats to
        `observations[index]`, and return its reward and None. Or else return 0 and the argument for `step_from`."""
        try:
            returned = raw, reward, terminated, truncated, info = self.env.step(action)
            if (
                type(raw) is np.ndarray
                and not (terminated or truncated or (info and info.get(LIFE_LOST)))
                and type(reward) in _PLAIN_NUMBERS
                and raw.dtype.char in "fd"
                and raw.shape == self._shape
                and sum(map(abs, raw.tolist()), abs(number := float(reward))) <= LARGEST_REWARD
            ):
                observations[index] = raw
                return number, None
        except (Stopped, InputError):
            raise
        except (Exception, SystemExit) as error:
            raise self._step_failure(error) from error
        return 0.0, returned

    def step_from(self, returned: Any, seed: int | None) -> Step:
        """Check what the environment's step has returned. If that ends the episode, reset with `seed`."""
        try:
            raw, reward, terminated, truncated, info = returned
            reward = float(reward if isinstance(reward, float) else as_array(reward).item())
            if not abs(reward) <= LARGEST_REWARD:
                raise SimulatorError(f"The simulator's reward is {'NaN' if math.isnan(reward) else reward}.")
            life_lost = bool(info and info.get(LIFE_LOST))
            outcome = Outcome.TERMINATED if terminated else Outcome.LIFE_LOST if life_lost else Outcome.NONE
            observation = self._observation(raw, info)
            if not (terminated or truncated):
                return Step(observation, reward, outcome, None)
            ending = Step(observation, reward, outcome, observation, self._logged(), _success(info))
        except (Stopped, InputError):
            raise
        except (Exception, SystemExit) as error:
            raise self._step_failure(error) from error
        try:
            return ending._replace(observation=self.start(seed))
        except SimulatorError as error:
            vars(error)["step"] = ending  # a restart keeps it
            raise

    def _step_failure(self, error: BaseException) -> SimulatorError | InputError:
        found = failure(self.name, "step", error)
        return type(found)(f"{found} {UNUSED_MASK}") if self.has_unused_mask else found

    def _observation(self, raw: Any, info: Any) -> Observation:
        observation = self.spaces.split(raw)
        if self.spaces.masked:
            observation[MASK] = info[MASK_KEY]
        if self._log_info and info:
            self._info_keys = list(info)
            self._latest |= {key: value for key in self._log_info if (value := _entry(info, key)) is not None}
        return observation

    def _logged(self) -> dict[str, float]:
        """The episode's values of `env.log_info`. A metric is not worth a run, so a bad key is a warning, once."""
        logged, problems = {}, {}
        for key in self._log_info:
            try:
                logged[key] = float(as_array(self._latest[key]).item())
            except KeyError:
                problems[key] = f"is not in its info.{suggest(key, map(str, self._info_keys))}"
            except (TypeError, ValueError):
                problems[key] = f"is {self._latest[key]!r:.60}, which is not one number."
        for key in problems.keys() - self._unlogged:
            logger.warning("env.log_info: in an episode of '%s', '%s' %s", self.name, key, problems[key])
        self._unlogged |= problems.keys()
        return {key: value for key, value in logged.items() if math.isfinite(value)}


def _success(info: Any) -> bool | None:
    for key in SUCCESS_KEYS:
        with suppress(TypeError, ValueError):  # it is missing, or is not one number
            return float(as_array(_entry(info, key)).item()) > 0
    return None


def _entry(info: Any, key: str) -> Any:
    """Look a key up in an info, with dots leading into nested mappings. None if it is missing."""
    if not isinstance(info, Mapping):
        return None
    outer, dot, inner = key.partition(".")
    return _entry(info.get(outer), inner) if dot and key not in info else info.get(key)
