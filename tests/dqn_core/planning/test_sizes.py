import sys
import tracemalloc
from contextlib import contextmanager

import gymnasium as gym
import numpy as np
import psutil
import pytest
from torch import nn

from dqn_core.algorithms.build import build_network
from dqn_core.diagnostics.probe import average_max_q
from dqn_core.envs.factory import EnvFactory
from dqn_core.errors import InputError
from dqn_core.networks.tensors import count_weights
from dqn_core.planning import ram, sizes
from dqn_core.planning.memory_limits import Limit, memory_limit
from dqn_core.planning.network_size import count_activations, count_weights_unbuilt
from dqn_core.policy.policy import Policy
from dqnflow.launch import create_run, plan_run, read_spec
from tests.support.runs import TINY, history, opened, train

GB = 1 << 30
MANY = {"env.count": 1024, "train.steps_per_update": 1024, "replay.capacity": 100_000}


class Shaped(gym.Env):
    """Observations of any shape, or of one among many categories."""

    action_space = gym.spaces.Discrete(2)

    def __init__(self, shape=None, categories=None):
        self.observation_space = gym.spaces.Box(0, 255, shape, np.uint8) if shape else gym.spaces.Discrete(categories)

    def reset(self, *, seed=None, options=None):
        return np.zeros(self.observation_space.shape, self.observation_space.dtype), {}

    def step(self, action):
        return self.reset()[0], 0.0, False, True, {}


class Huge(nn.Sequential):
    def __init__(self, shape):
        super().__init__(nn.Linear(shape[0], 10**5), nn.Linear(10**5, 10**5))


@pytest.fixture
def shaped(monkeypatch):
    monkeypatch.setitem(gym.registry, "Shaped-v0", gym.envs.registration.EnvSpec("Shaped-v0", Shaped))


def of(**kwargs):
    return {"env.id": "Shaped-v0", "env.kwargs": kwargs}


@contextmanager
def ulimit_v(room):
    import resource

    before = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + room, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_AS, before)


@pytest.mark.skipif(sys.platform != "linux", reason="the cap on memory would not hold")
@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"network.hidden": [100_000, 100_000], "network.layer_norm": False}, "10,000,900,003 weights"),
        ({"network.hidden": [9000, 9000]}, "`ulimit -v` leaves.*weights"),
        ({"network.module": "tests.dqn_core.planning.test_sizes:Huge"}, "weights"),
        ({"replay.capacity": 10**12, "replay.prioritized": {}}, "priorities.*Lower replay.capacity"),
        ({"replay.capacity": 10**12, "replay.cache_mb": 10**6}, "Lower replay.cache_mb"),
        ({"train.batch_size": 10**9, "train.steps_per_update": 16}, "batches.*Lower train.batch_size"),
        ({"train.batch_size": 10**6, "network.hidden": [2000]}, "activations"),
        ({"agent.loss": "quantile", "agent.atoms": 10**5}, "activations"),
        ({"pipeline.train.set": {"train.batch_size": 10**9, "train.steps_per_update": 16}}, "batches"),
        (of(categories=10**10), "one-hot"),
        (of(shape=[500, 500]) | MANY | {"env.stack": 16, "env.pixels": None}, "frame stacks"),
    ],
)
def test_what_cannot_fit_is_refused_under_a_cap_and_leaves_no_run(workspace, shaped, overrides, message):
    with ulimit_v(GB), pytest.raises(InputError, match=f"This run would need about .*{message}"):
        create_run(workspace, "cartpole", "large", TINY | overrides)
    assert not workspace.home.exists()


def test_workers_count_against_the_limit_of_all_processes(workspace, monkeypatch):
    monkeypatch.setattr(ram, "memory_limit", lambda: Limit(2 * GB, "this job's cgroup allows"))
    assert plan_run(workspace, "cartpole", TINY | {"env.count": 64, "env.workers": 4}).ram_bytes < 2 * GB
    with pytest.raises(InputError, match=r"cgroup allows 2,048 MB.*Lower env\.workers"):
        plan_run(workspace, "cartpole", TINY | {"env.count": 64, "env.workers": 64})


def test_a_disk_too_small_for_the_checkpoints_is_refused():
    spec = read_spec("cartpole", {"network.hidden": [1000, 1000]})
    spaces = EnvFactory(spec.env).spaces()
    sizes.refuse_what_cannot_fit(spec, spaces, 40 << 20)
    with pytest.raises(InputError, match="checkpoints alone would take 31 MB of disk, but only 20 MB"):
        sizes.refuse_what_cannot_fit(spec, spaces, 20 << 20)


@pytest.mark.parametrize(
    ("groups", "files", "expected"),
    [
        ("0::/job/step", {"job/step/memory.max": "max", "job/memory.max": "1000", "other/memory.max": "5"}, 1000),
        ("4:memory:/docker/abc\n3:cpu:/", {"memory/memory.limit_in_bytes": "2000"}, 2000),  # seen from inside
        ("0::/", {"memory.max": "max"}, None),
    ],
)
def test_a_cgroups_limit_is_found_at_any_level(tmp_path, groups, files, expected):
    for name, text in {"proc/self/cgroup": groups, **{f"sys/fs/cgroup/{n}": t for n, t in files.items()}}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert memory_limit(tmp_path).size == (expected or psutil.virtual_memory().total)


def test_weights_and_activations_are_counted():
    spec = read_spec("pendulum-sac", {"network.hidden": [3000, 3000], "network.layer_norm": False})
    spaces = EnvFactory(spec.env).spaces()
    network = build_network(spec, spaces)
    assert count_weights_unbuilt(spec, spaces) == count_weights(network) > 27_000_000
    assert count_activations(network, spaces, 1) == (6000 + 2) + 2 * (6000 + 1)  # the actor and two critics


def test_the_trial_of_a_plan_holds_few_large_frames_at_a_time(workspace, shaped):
    overrides = TINY | of(shape=[480, 640]) | {"network.conv": [{"channels": 1, "kernel": 32, "stride": 32}]}
    plan_run(workspace, "cartpole", TINY)  # its imports are not to count
    tracemalloc.start()
    plan_run(workspace, "cartpole", overrides)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 40 * 480 * 640  # of up to 256


@pytest.mark.parametrize("space", [{"shape": [512, 512, 3]}, {"categories": 786_432}])
def test_the_probe_goes_through_large_states_a_few_at_a_time(workspace, shaped, monkeypatch, space):
    conv = {"network.conv": [{"channels": 1, "kernel": 32, "stride": 32}]} if "shape" in space else {}
    short = {"replay.prefill": 16, "stop.steps": 20, "eval.q_states": 9, "network.hidden": [], "train.batch_size": 1}
    short |= {"env.stack": 1}
    run = train(workspace, "cartpole", TINY | of(**space) | conv | short)
    blocks, values = [], Policy.values
    monkeypatch.setattr(Policy, "values", lambda *call: blocks.append(len(call[1]["observation"])) or values(*call))
    with opened(run) as session:
        policy = Policy.with_spec(session.policy_file(), session.spec)
        assert [(20, average_max_q(run.probe_path, policy))] == history(run, "eval/avg_max_q")
    assert blocks == [2, 2, 2, 2, 1]
    assert len(np.load(run.probe_path).files) == (5 if conv else 1)
