import json
import subprocess
import sys
import threading

import psutil
import pytest

from dqn_core.envs.factory import EnvFactory
from dqn_core.envs.pool import EnvPool
from dqn_core.errors import InputError, SimulatorError
from dqn_core.spec.env import EnvSpec
from tests.support.cli import ROOT
from tests.support.own_code import COUNTER, HERE, SHORT, noise_spec
from tests.support.runs import finish, history, train

SCRIPT = """
import json, os, gymnasium as gym, numpy as np
from dqn_core.spec.env import EnvSpec
from dqn_core.envs.factory import EnvFactory
from dqn_core.envs.pool import EnvPool

print("the script starts")

class Walk(gym.Env):
    observation_space, action_space = gym.spaces.Box(0, 1, (1,)), gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return np.zeros(1), {}

    def step(self, action):
        return self.np_random.random(1), float(os.getpid()), False, False, {}

gym.register("ByClass-v0", Walk)
gym.register("ByName-v0", "__main__:Walk")
for name, workers in (("ByClass-v0", 0), ("ByClass-v0", 2), ("ByName-v0", 1)):
    with EnvPool(EnvFactory(EnvSpec(id=name)), [1, 2, 3], workers) as pool:
        pool.start()
        steps = pool.step({0: 0, 1: 1, 2: 0}).values()
    elsewhere = {step.reward for step in steps} - {os.getpid()}
    print(json.dumps([len(elsewhere), [step.observation["observation"].item() for step in steps]]))
"""


def faulty(fault):
    return EnvFactory(EnvSpec(id=f"{HERE}:Faulty-v0", kwargs={"fault": fault}))


def test_workers_change_no_bit_of_a_run_even_when_they_join_at_a_resume(workspace):
    spec, overrides = noise_spec("tuple", "uneven", count=3), {**SHORT, "pipeline.evaluate": None}
    whole = train(workspace, spec, overrides)
    first_half = train(workspace, spec, {**overrides, "stop.steps": 24, "train.log_every": 48})
    resumed = finish(first_half, {"stop.steps": 48, "env.workers": 2})
    assert resumed.status()["weights_sha256"] == whole.status()["weights_sha256"]
    assert history(resumed, "episode/return") == history(whole, "episode/return")


def test_workers_find_an_env_from_a_scripts_main_without_running_the_script_again(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    done = subprocess.run([sys.executable, tmp_path / "script.py"], cwd=ROOT, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    greeting, *lines = done.stdout.splitlines()
    processes, observations = zip(*map(json.loads, lines), strict=True)
    assert (greeting, processes) == ("the script starts", (0, 2, 1))
    assert observations[0] == observations[1] == observations[2]
    assert len(set(observations[0])) == 3


def test_functions_run_in_a_worker():
    with EnvPool(EnvFactory(EnvSpec(functions=COUNTER)), [0], 1) as pool:
        pool.start()
        assert pool.step({0: 2})[0].reward == 2


def test_a_simulators_prints_do_not_garble_its_replies_and_a_dead_worker_is_reported():
    before = set(psutil.Process().children())
    with EnvPool(faulty("prints"), [0], 1) as pool:
        pool.start()
        assert pool.step({0: 0})[0].reward == 1
        (worker,) = set(psutil.Process().children()) - before
        worker.kill()
        with pytest.raises(SimulatorError, match="worker process died"):
            pool.step({0: 0})


def test_an_error_in_a_worker_arrives_in_words_and_leaves_no_process():
    before = set(psutil.Process().children())
    with EnvPool(faulty("raises"), [0], 1) as pool:
        pool.start()
        with pytest.raises(SimulatorError, match="RuntimeError: the solver gave up"):
            pool.step({0: 0})
    assert set(psutil.Process().children()) <= before


def test_a_simulator_that_cannot_be_sent_is_refused():
    lock = threading.Lock()
    with pytest.raises(InputError, match=r"Set env\.workers to 0"):
        EnvPool(faulty("prints"), [0], 1, make_env=lambda: lock)
