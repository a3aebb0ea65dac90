"""CartPole with faults that the `FAULT` environment variable switches on. The product knows nothing of them.

`FAULT` is JSON: `do` is what happens, and it happens at the `after`-th time that either the simulator steps
inside the function `within`, or a file whose path matches the regular expression `file` is renamed or deleted.
It happens `again` so many more times, or for ever if that is true.
"""

import json
import os
import re
import signal
import sys
import threading
import time
from pathlib import Path

import gymnasium as gym
import numpy as np
import psutil
from gymnasium.envs.classic_control import CartPoleEnv

FAULTY = {"env.id": "tests.support.faults:Failing-v0"}

_fault = json.loads(os.environ.get("FAULT", "{}"))
_leaked = []


def fault(do, **trigger):
    return {"FAULT": json.dumps({"do": do, **trigger})}


def _is_due():
    _fault["after"] = _fault.get("after", 1) - 1
    again = _fault.get("again", 0)
    return _fault["after"] <= 0 and (again is True or -_fault["after"] <= again)


def _is_within(function):
    frame = sys._current_frames()[threading.main_thread().ident]  # with `train.overlap`, another thread steps
    while frame and frame.f_code.co_name != function:
        frame = frame.f_back
    return frame is not None


def _strike():
    if _fault["do"] == "kill":
        ancestry = (psutil.Process(), *psutil.Process().parents())  # from within a stage's process, kill the run too
        next(process for process in ancestry if process.name() not in ("stage_pool", "fork_server")).kill()
        os.kill(os.getpid(), signal.SIGKILL)
    elif _fault["do"] == "raise":
        raise ConnectionError("the licence server is gone")
    elif _fault["do"] == "exit":
        sys.exit()
    elif _fault["do"] == "deny":
        with open("denied", "a") as file:
            file.write("x")
        raise PermissionError(13, "The file is in use by another process")
    elif _fault["do"] == "hang":
        Path("hanging").touch()
        while True:
            time.sleep(0.05)
    elif _fault["do"] == "leak":
        _leaked.append(np.ones(1 << 20, np.uint8))
        time.sleep(0.01)  # memory is looked at by the clock


def _on_file_event(event, arguments):
    # The audit event comes before the call takes effect.
    if event in ("os.rename", "os.remove", "os.rmdir"):
        path = arguments[event == "os.rename"]
        if re.search(_fault["file"], os.fspath(path)) and _is_due():
            _strike()


class Faulty(CartPoleEnv):
    def __init__(self, render_mode=None, noise=0.0):
        super().__init__(render_mode=render_mode)
        self._noise = noise

    def step(self, action):
        observation, reward, *rest = super().step(action)
        if self._noise:
            observation += np.random.default_rng().normal(0, self._noise, 4)
        if "within" in _fault and _is_within(_fault["within"]) and _is_due():
            _strike()
            wrong = {"nan": observation * np.nan, "shape": observation[:3], "huge": np.full_like(observation, 3e38)}
            observation = wrong.get(_fault["do"], observation)
            reward = np.nan if _fault["do"] == "nan reward" else reward
        return observation, reward, *rest

    def render(self):
        frame = np.zeros((8, 64, 3), np.uint8)
        frame[:, int(np.clip(32 + 100 * self.state[2], 0, 63))] = 255
        return frame


class Armed(gym.Wrapper):
    """Gives any simulator the faults that strike at a step."""

    def step(self, action):
        if "within" in _fault and _is_within(_fault["within"]) and _is_due():
            _strike()
        return self.env.step(action)


class Static(gym.Env):
    """Observations of 4 kB that do not compress."""

    observation_space = gym.spaces.Box(-1, 1, (1024,))
    action_space = gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.step(0)[0], {}

    def step(self, action):
        return self.np_random.random(1024, np.float32), 0.0, False, False, {}


def note_step(context):
    """A stage that leaves a trace of every time that it ran."""
    with (context.artifacts / "steps.txt").open("a") as file:
        print(context.step, file=file)
    context.log_metric("noted", context.step)


gym.register("Failing-v0", Faulty, max_episode_steps=40)
gym.register("Static-v0", Static)
if "file" in _fault:
    sys.addaudithook(_on_file_event)
