"""An algorithm's speed and arithmetic follow from what its class declares, wherever its file lies."""

import shutil
import sys
from dataclasses import replace
from importlib import import_module

import pytest
import torch

from dqn_core.algorithms import DQN, PPO, SAC, Capabilities
from dqn_core.algorithms.build import capabilities_of
from dqn_core.capture.native import jit
from dqn_core.errors import InputError, RunError
from dqn_core.spec.kinds import KINDS
from dqnflow.launch import create_run, read_spec
from tests.support.own_algorithms import ALGORITHMS
from tests.support.runs import TINY, history, train


@pytest.fixture
def copy_of_kind(tmp_path, monkeypatch):
    """Copy a built-in algorithm's file into the current folder, and return the copy's `agent.kind`."""

    def copy(kind):
        module, name = KINDS[kind].reference.split(":")
        shutil.copy(import_module(module).__file__, tmp_path / "copied.py")
        return f"copied:{name}"

    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    yield copy
    sys.modules.pop("copied", None)


@pytest.mark.parametrize(
    ("kind", "preset", "more"),
    [
        ("dqn", "cartpole", {}),
        ("dqn", "moving-dot", {"stop.steps": 200, "train.threads": 1, "env.workers": 0}),
        ("sac", "pendulum-sac", {"stop.steps": 200}),
    ],
)
def test_a_copy_of_a_built_in_file_trains_to_the_same_weights(workspace, copy_of_kind, kind, preset, more):
    runs = [train(workspace, preset, TINY | more | {"agent.kind": name}) for name in (kind, copy_of_kind(kind))]
    ours, theirs = (
        [run.status()["weights_sha256"], run.checkpoints.latest().manifest["machine"]["kernels"]] for run in runs
    )
    assert ours == theirs
    assert runs[0].status()["updates"] > 0


@pytest.mark.skipif(not jit.processor(), reason="this processor has no native kernels")
@pytest.mark.parametrize(
    ("algorithm", "env", "more"),
    [
        (DQN, "CartPole-v1", {"agent.loss": "iqn", "replay.prioritized": {}}),
        (SAC, "Pendulum-v1", {}),
        (PPO, "Pendulum-v1", {"replay.prefill": 0}),
        (PPO, "CartPole-v1", {"replay": {"prefill": 0, "capacity": 512}, "train.round_steps": 512, "stop.steps": 1100}),
    ],
)
def test_grouped_updates_and_reused_inputs_change_no_result(workspace, monkeypatch, algorithm, env, more):
    spec = {"env": {"id": env, "count": 2}, "agent": {"kind": algorithm.__name__.lower()}}
    overrides = TINY | {"stop.steps": 200, "train.kernels": "native", "pipeline.evaluate": None} | more
    fast = train(workspace, spec, overrides)
    monkeypatch.setattr(
        algorithm, "capabilities", replace(algorithm.capabilities, grouped_updates=False, reused_inputs=False)
    )
    plain = train(workspace, spec, overrides)
    assert fast.status()["weights_sha256"] == plain.status()["weights_sha256"]
    assert history(fast) == history(plain)
    assert history(fast, "train/loss")


def test_a_copy_has_the_defaults_and_the_action_spaces_of_its_kind(workspace, copy_of_kind):
    spec = {"env": {"id": "CartPole-v1"}, "agent": {"kind": copy_of_kind("td3")}}
    assert read_spec(spec).agent.target.kind == "soft"
    assert read_spec(spec, {"agent.target.kind": "hard"}).agent.target.kind == "hard"
    with pytest.raises(InputError, match="cannot take the actions Discrete"):
        create_run(workspace, spec, None, TINY)


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ({"agent.kind": f"{ALGORITHMS}:Unchanged"}, Capabilities(overlap=True)),
        ({"agent.kind": f"{ALGORITHMS}:UnchangedAndCaptured"}, Capabilities(capture=True, overlap=True)),
        ({"agent.kind": f"{ALGORITHMS}:Augmented"}, Capabilities()),
        ({"agent.kind": f"{ALGORITHMS}:WithDropout"}, Capabilities()),
        ({"agent.kind": f"{ALGORITHMS}:Plain"}, Capabilities()),
        ({"network.module": "mine:Encoder"}, Capabilities(overlap=True, early_targets=True, exact_results=True)),
    ],
)
def test_code_that_declared_nothing_gets_only_what_it_cannot_break(overrides, expected):
    assert capabilities_of(read_spec("cartpole", overrides)) == expected


class Claims(DQN):
    """It declares all that DQN does, and breaks the promise that its option names."""

    capabilities, weight = DQN.capabilities, 1.0

    def act(self, inputs, step, rng):
        actions = super().act(inputs, step, rng)
        if self.options["fault"] == "draws":
            torch.rand(())
        return torch.tensor(actions) if self.options["fault"] == "tensor" else actions

    def loss(self, batch, q, target):
        return self.weight * super().loss(batch, q, target)

    def update(self, batch, step):
        if self.options["fault"] == "changes" and 20 <= self.updates < 1000:
            self.weight = 2.0
        if self.options["fault"] == "alternates":
            batch.reward = batch.reward * (self.updates % 2)
        update = super().update(batch, step)
        return update._replace(priorities=-update.priorities) if self.options["fault"] == "signed" else update


@pytest.mark.parametrize(
    ("fault", "error", "message"),
    [
        ("draws", InputError, "declares overlap, but draws from torch's global generator"),
        ("tensor", InputError, "declares exact_results, so it must return a NumPy array"),
        ("signed", InputError, "declares exact_results, so it must return an Update"),
        ("alternates", InputError, "declares grouped_updates, but two updates in one call"),
        ("changes", RunError, "self.weight has changed since its captured code read it"),
    ],
)
def test_a_false_claim_is_found_out(workspace, fault, error, message):
    with pytest.raises(error, match=message):
        train(workspace, "cartpole", TINY | {"agent": {"kind": f"{__name__}:Claims", "options": {"fault": fault}}})


def test_a_spec_that_sets_compile_is_told_what_took_its_place():
    with pytest.raises(InputError, match=r"train\.compile.*train\.kernels"):
        read_spec("cartpole", {"train.compile": True})
