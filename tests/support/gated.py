"""A project that ships through a gate, whose true score is known: an episode of three steps returns
3 * (BONUS + offset - penalty), where `offset` is read from a file. Tests edit it as a user would."""

import importlib
import sys
import uuid

SOURCE = """
from pathlib import Path

import numpy as np

BONUS = {bonus}


def reset(rng, penalty=0):
    return np.zeros(1, np.float32), (0, BONUS + float(Path(__file__).with_name("offset.txt").read_text()) - penalty)


def step(action, state):
    return np.zeros(1, np.float32), state[1], state[0] >= 2, (state[0] + 1, state[1])
"""
TRIAL = {"task": "evaluate", "at": "end", "with": {"checkpoint": "best"}}
EXPORT = {"task": "export", "at": "end", "when": "trial.return_mean > 0", "with": {"format": "c"}}
MARKUP = "<img src=x> *a* _b_ `c` | \\| [d](e) &lt;"


def judged(*requirements):
    """Stages that ship only if the requirements hold. Each step's reward is 1, and the `when` is always true."""
    when = ["trial.return_mean > 2", f"trial.return_mean != '{MARKUP}'"]
    return {
        "trial": {"task": "simulate", "at": "end", "with": {"requirements": list(requirements), "episodes": 2}},
        "export": EXPORT | {"when": when},
    }


class Project:
    def __init__(self, workspace):
        self.module, self._home = f"toy_{uuid.uuid4().hex}", workspace.home
        self._home.mkdir(parents=True, exist_ok=True)
        self.set_bonus(1)
        self.set_offset(0)

    def set_bonus(self, bonus):
        """Edit the simulator's code, and forget it as a new process would have."""
        (self._home / f"{self.module}.py").write_text(SOURCE.format(bonus=bonus))
        for compiled in self._home.glob("__pycache__/*"):
            compiled.unlink()
        sys.modules.pop(self.module, None)
        importlib.invalidate_caches()

    def set_offset(self, offset):
        (self._home / "offset.txt").write_text(str(offset))

    def spec(self, **stages):
        functions = {
            "reset": f"{self.module}:reset",
            "step": f"{self.module}:step",
            "observation_space": {"type": "box", "low": -1, "high": 1, "shape": [1]},
            "action_space": {"type": "discrete", "n": 2},
        }
        return {
            "env": {"functions": functions},
            "network": {"hidden": [4]},
            "replay": {"prefill": 24},
            "stop": {"steps": 96},
            "eval": {"episodes": 1, "q_states": 0},
            "train": {"threads": 1, "kernels": "torch", "epoch_steps": 48, "round_steps": 12, "batch_size": 4},
            "tracking": {"log_model": False},
            "pipeline": {"gif": None, "report": None, "trial": TRIAL, "export": EXPORT, **stages},
        }


def exported(run, folder="exports"):
    return sorted(path.name for path in run.artifacts_path.glob(f"{folder}/*"))
