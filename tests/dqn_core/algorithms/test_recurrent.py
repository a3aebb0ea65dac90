"""`network.recurrent` in training: the GRU, its state while acting and learning, and resuming."""

import re
import sys

import numpy as np
import pytest
import torch

from dqn_core.algorithms import DQN, QNetwork, Sequences
from dqn_core.algorithms.build import make_setup
from dqn_core.algorithms.prefetcher import Prefetcher, make_sampler
from dqn_core.algorithms.sequences import load_sequences
from dqn_core.capture.capture import Captured
from dqn_core.capture.native import jit
from dqn_core.errors import InputError
from dqn_core.networks.memory import GRU
from dqn_core.replay.sequences import SequenceSampler
from dqnflow.launch import create_run, plan_run
from tests.support.children import KILLED, Child, copy_of, outcome_of
from tests.support.cli import ROOT
from tests.support.cues import CUE
from tests.support.faults import FAULTY, fault
from tests.support.runs import PLAIN, TINY, cut_at, fingerprint, finish, history, interrupted, opened, train

NATIVE = "native" if jit.processor() else "torch"
SMALL = TINY | {
    "network.recurrent": {"size": 8},
    "train.sequence_length": 4,
    "train.burn_in": 2,
    "train.kernels": "torch",
    "train.threads": 1,
    "train.steps_per_update": 16,
    "replay.capacity": 120,
    "env.count": 2,
    "stop.steps": 240,
}
SPEC = {"env": {"id": CUE}}
BOX = {"env.kwargs.continuous": True}


@pytest.mark.parametrize("kernels", ["torch", NATIVE])
@pytest.mark.parametrize("size", [5, 136])  # the second's gradient is summed in several passes
def test_the_unrolled_gru_has_the_states_and_gradients_of_torchs(kernels, size):
    torch.manual_seed(0)
    ours, theirs = GRU(3, size), torch.nn.GRU(3, size, batch_first=True)
    theirs.load_state_dict({f"{name}_l0": weight for name, weight in ours.state_dict().items()})
    inputs, above = torch.randn(2, 6, 3), torch.randn(12, size)

    def with_gradients(states, module):
        return states.detach(), torch.autograd.grad(states, list(module.parameters()), above)

    captured = Captured(lambda pair: with_gradients(ours.unroll(*pair), ours), kernels)
    for _ in range(2):
        found = captured((inputs.flatten(0, 1), torch.eye(6).repeat(2, 1, 1)))
        torch.testing.assert_close(found, with_gradients(theirs(inputs)[0].flatten(0, 1), theirs))
    assert not captured.fell_back


def test_the_state_that_acted_is_the_state_that_learns(workspace):
    """The weights stand still, so sequences lead to the very actions in replay, also just after the random ones."""
    still = {"agent.noise.sigma": {"start": 0, "end": 0}, "train.steps_per_update": 1e6, "network.normalize": False}
    longer = {"agent.kind": "ddpg", "train.burn_in": 9, "replay.capacity": 500, "env.stack": 2, "agent.n_step": 3}
    with opened(create_run(workspace, SPEC, None, SMALL | BOX | still | longer)) as session:
        session.train_until(200)
        trainer = session.trainer
        spec, network = trainer.spec, trainer.network
        reader = SequenceSampler(make_sampler(spec, trainer.log), length=4, burn_in=9)
        setup, steps = make_setup(spec, network.preprocess.spaces), reader.covering(range(100, 180))
        batch = load_sequences(reader, steps, 0, None, network.preprocess, setup)
    with torch.no_grad():
        torch.testing.assert_close(network.act(batch.inputs), batch.action)
        stateless = network.act({"observation": batch.inputs["observation"]})
        next_actions = network.act(batch.next_inputs)
    assert not torch.allclose(stateless, batch.action, atol=1e-3)
    is_whole = ~batch.extra["repeated"][3::4]
    assert is_whole.any()
    torch.testing.assert_close(next_actions[::4][is_whole], batch.action[3::4][is_whole])


def test_episodes_that_are_shorter_than_a_sequence_teach_what_to_remember(workspace):
    """Without a memory, the best score is a half."""
    longer = {"train": {"batch_size": 64, "sequence_length": 8, "burn_in": 0, "steps_per_update": 2, "kernels": NATIVE}}
    faster = {"optimizer.lr": 0.01, "replay.capacity": 1000, "stop.steps": 800, "train.epoch_steps": 800}
    run = train(workspace, SPEC, SMALL | longer | faster | {"env.kwargs.lengths": [2, 6], "eval.episodes": 40})
    assert history(run, "eval/return_mean")[-1] == (800, 1)


VARIANTS = {
    "dqn": {"train.kernels": NATIVE, "agent.n_step": 3, "replay.prioritized": {}, "diagnostics.every": 64},
    "masks": {"env.kwargs.masked": True, "env.action_mask": True, "agent.loss": "iqn", "train.overlap": True},
    "images": {"env.kwargs.side": 6, "env.stack": 2, "network.conv": [{"channels": 2, "kernel": 3}]},
    "td3": BOX | {"agent.kind": "td3", "train.overlap": True},
    "sac": BOX | {"agent.kind": "sac", "train.kernels": NATIVE},
}


@pytest.mark.parametrize("name", VARIANTS)
def test_a_resume_is_exact_wherever_it_cuts_a_round(workspace, tmp_path, name):
    broken = create_run(workspace, SPEC, None, SMALL | VARIANTS[name])
    unbroken = copy_of(broken, tmp_path / "unbroken")
    cut_at(broken, (50, 98, 128, 134, 174), lost=6)
    assert fingerprint(finish(broken)) == fingerprint(finish(unbroken))
    assert history(broken, "train/loss")


@pytest.mark.skipif(sys.platform == "win32", reason="it sends POSIX signals")
def test_a_killed_process_goes_on_with_the_memory_of_its_open_episodes(workspace, tmp_path):
    overrides = SMALL | FAULTY | {"train.epoch_steps": 134}
    killed = create_run(workspace, SPEC, None, overrides)
    unbroken = finish(copy_of(killed, tmp_path / "unbroken"))
    Child(killed, env=fault("kill", within="train_epoch", after=60)).wait(KILLED)
    assert killed.checkpoints.latest().step == 134
    assert outcome_of(finish(killed)) == outcome_of(unbroken)


class InOrder(DQN):
    """It asks for sequences without a recurrent network."""

    experience_class = Sequences

    def update(self, batch, step):
        length = self.spec.sequence_length
        now, following = (inputs["observation"].view(-1, length, 2) for inputs in (batch.inputs, batch.next_inputs))
        follows = ~batch.extra["repeated"].view(-1, length)[:, 1:]
        self.log_metric("follows", follows.float())
        self.log_metric("jumps", (now[:, 1:] != following[:, :-1])[follows].sum())
        return super().update(batch, step)


def test_a_class_can_ask_for_sequences(workspace):
    run = train(workspace, SPEC, SMALL | PLAIN | {"agent.kind": f"{__name__}:InOrder", "network.recurrent": None})
    assert {value for _, value in history(run, "train/jumps")} == {0}
    assert all(0 < value < 1 for _, value in history(run, "train/follows"))


def test_the_manuals_class_trains_with_a_gru(workspace, monkeypatch):
    manual = (ROOT / "docs/algorithms.md").read_text()
    scope = {"__name__": __name__}
    exec(re.search(r"```python\n([^`]*class QLambda[^`]*)```", manual)[1], scope)
    monkeypatch.setitem(globals(), "QLambda", scope["QLambda"])
    assert history(train(workspace, SPEC, SMALL | {"agent.kind": f"{__name__}:QLambda"}), "train/loss")


def log_of_episodes(path, order):
    """Thirty episodes of five steps, with the rows in that order."""
    seen = np.random.default_rng(0).uniform(-1, 1, (30, 6, 2)).astype(np.float32)
    ends = np.tile(np.arange(5) == 4, 30)
    columns = {"observations": seen[:, :-1], "next_observations": seen[:, 1:]}
    columns = {name: values.reshape(-1, 2) for name, values in columns.items()}
    columns |= {"actions": np.arange(150) % 2 + 1, "rewards": ends * 1.0, "terminated": ends}
    np.savez(path, **{name: values[order] for name, values in columns.items()})
    return str(path)


def test_phases_go_from_a_log_to_the_simulator_and_resume_exactly(workspace, tmp_path):
    pipeline = {
        "offline": {"task": "train_epoch", "until": {"steps": 70}, "set": {"init.offline": True}},
        "online": {"task": "train_epoch", "needs": ["offline"], "until": {"steps": 70}},
        "larger": {"task": "train_epoch", "needs": ["online"], "until": {"steps": 70}, "set": {"train.batch_size": 9}},
    }
    overrides = {key: value for key, value in SMALL.items() if not key.startswith("pipeline.")}
    overrides |= {"init.replay": log_of_episodes(tmp_path / "log.npz", slice(None)), "replay.capacity": 160}
    broken = create_run(workspace, SPEC | {"pipeline": pipeline}, None, overrides | {"replay.prefill": 0})
    unbroken = finish(copy_of(broken, tmp_path / "unbroken"))
    assert interrupted(broken) >= 3
    assert broken.status()["weights_sha256"] == unbroken.status()["weights_sha256"]
    assert broken.status()["updates"] >= 10


def test_a_shuffled_log_is_refused(workspace, tmp_path):
    log = log_of_episodes(tmp_path / "log.npz", np.random.default_rng(0).permutation(150))
    with pytest.raises(InputError, match=r"network\.recurrent learns from episodes, but most rows of init\.replay"):
        create_run(workspace, SPEC, None, SMALL | {"init.replay": log, "init.offline": True, "replay.capacity": 160})


def test_a_plan_counts_the_histories(workspace):
    large = {"train.burn_in": 1024, "train.batch_size": 1 << 22}
    with pytest.raises(InputError, match=r"would need about .* Lower train\.batch_size, train\.burn_in"):
        plan_run(workspace, SPEC, SMALL | large)


class Doubling(QNetwork):
    def forward(self, inputs, levels=None):
        return super().forward({key: 2 * x if key.endswith("observation") else x for key, x in inputs.items()})


class Doubled(DQN):
    @classmethod
    def build_network(cls, setup):
        return Doubling(setup.spec, setup.spaces)


def test_a_network_that_would_keep_other_states_than_it_acts_on_is_refused(workspace):
    with pytest.raises(InputError, match=r"act reaches other states.*override recurrent_states"):
        create_run(workspace, SPEC, None, SMALL | {"agent.kind": f"{__name__}:Doubled"})


class Single(DQN):
    experience_class = Prefetcher


def test_a_class_whose_experience_has_no_sequences_is_refused(workspace):
    with pytest.raises(InputError, match=r"network\.recurrent.*Sequences"):
        create_run(workspace, SPEC, None, SMALL | {"agent.kind": f"{__name__}:Single"})
