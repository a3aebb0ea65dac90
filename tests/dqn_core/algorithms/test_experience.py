"""An algorithm can learn from another kind of experience than replayed transitions."""

import numpy as np
import pytest
import torch

from dqn_core.algorithms import DQN, Experience, Transitions
from dqn_core.errors import InputError
from dqn_core.replay import Batch, Outcome
from dqnflow.launch import create_run
from tests.support.children import copy_of
from tests.support.runs import PLAIN, TINY, UNSCALED, cut_at, finish, history, opened, train
from tests.support.toys import COUNTER


class Rollout(Experience):
    """The round just collected, in order, as one batch."""

    def __init__(self, algorithm, preprocess, setup, log, actor):
        self.algorithm, self.preprocess, self.setup, self.log, self.actor = algorithm, preprocess, setup, log, actor
        self.first = None

    def draw(self, count, step):
        self.first = self.log.window.stop if count else None

    def batches(self):
        if self.first is None:
            return []
        steps = np.arange(self.first, self.log.window.stop)
        rows, streams = np.divmod(steps, self.log.streams)
        names = ("observation", "action", "reward", "outcome")
        seen, action, reward, outcome = (self.log.columns[name].read(streams, rows) for name in names)
        following = np.concatenate([seen[self.log.streams :, None], self.actor.stacks()["observation"]])
        discount = np.float32(0.9) * (outcome == Outcome.NONE.value)
        batch = Batch({"observation": seen[:, None]}, action, reward, discount, {"observation": following})
        return [self.algorithm.prepare(self.example(Transitions.of(batch, steps, None, self.preprocess, self.setup)))]

    @classmethod
    def example(cls, batch):
        batch.extra["step"] = torch.tensor(batch.replay_steps)
        return batch

    def state(self):
        return {"first": self.first}

    def load_state(self, state):
        self.first = state["first"]


class OnPolicy(DQN):
    experience_class = Rollout

    def update(self, batch, step):
        ages = step - batch.extra["step"]
        self.log_metric("oldest", ages.max())
        self.log_metric("newest", ages.min())
        moves = (batch.next_inputs["observation"] - batch.inputs["observation"])[batch.discount > 0]
        self.log_metric("jumps", (moves != 1).sum())
        return super().update(batch, step)


ON_POLICY = TINY | UNSCALED | {"agent.kind": f"{__name__}:OnPolicy", "env.count": 2, "stop.steps": 300}


def test_a_class_learns_from_the_round_just_collected(workspace):
    run = train(workspace, {"env": {"id": COUNTER, "kwargs": {"lengths": [5, 7]}}}, ON_POLICY)
    logged = [{value for _, value in history(run, f"train/{name}")} for name in ("oldest", "newest", "jumps")]
    assert logged == [{TINY["train.round_steps"]}, {1}, {0}]
    assert run.status()["updates"] == len(range(112, 300, 16))


def test_the_statistics_count_a_round_before_an_on_policy_class_learns_from_it(workspace, monkeypatch):
    monkeypatch.setattr(Rollout, "is_on_policy", True)
    spec = {"env": {"id": COUNTER}, "agent": {"kind": f"{__name__}:OnPolicy"}}
    with opened(create_run(workspace, spec, None, ON_POLICY | PLAIN | {"network.normalize": "running"})) as session:
        trainer, counted = session.trainer, []
        statistics, batches = trainer.network.preprocess.statistics["observation"], trainer.experience.batches
        trainer.experience.batches = lambda: counted.append(int(statistics.count)) or batches()
        session.train_until(50)
    assert counted == [0, 16, 32, 48]


@pytest.mark.parametrize("overlap", [False, True])
def test_such_a_class_resumes_exactly(workspace, tmp_path, overlap):
    broken = create_run(workspace, "cartpole", None, ON_POLICY | {"train.overlap": overlap})
    unbroken = copy_of(broken, tmp_path / "unbroken")
    cut_at(broken, (50, 112, 160, 166), lost=20)
    first, second = ((finish(run).status()["weights_sha256"], history(run)) for run in (broken, unbroken))
    assert first == second
    assert history(broken, "train/loss")


def without(method):
    return type("Partial", (Experience,), {name: value for name, value in vars(Rollout).items() if name != method})


@pytest.mark.parametrize(
    ("experience", "overrides", "message"),
    [
        *((without(method), {}, f"lacks {method}\\.") for method in ("draw", "batches", "state", "load_state")),
        (Rollout, {"replay.prioritized": {}}, "lacks reprioritize, so replay.prioritized would do nothing"),
        ("Rollout", {}, "must subclass dqn_core.algorithms.Experience"),
    ],
)
def test_an_incomplete_experience_is_refused(workspace, monkeypatch, experience, overrides, message):
    monkeypatch.setattr(OnPolicy, "experience_class", experience)
    with pytest.raises(InputError, match=message):
        create_run(workspace, "cartpole", None, ON_POLICY | overrides)


@pytest.mark.parametrize("overrides", [{}, {"network.recurrent": {"size": 4}, "train.kernels": "torch"}])
def test_reads_are_advised_only_once_the_store_is_large(workspace, monkeypatch, overrides):
    advised = []
    monkeypatch.setattr("dqn_core.replay.Sampler.advise", lambda _, steps: advised.append(steps))
    with opened(create_run(workspace, "cartpole", None, TINY | overrides)) as session:
        session.train_until(200)
        session.checkpoint()
        assert not advised
        monkeypatch.setattr("dqn_core.algorithms.prefetcher._ALWAYS_WARM_BYTES", 100)
        session.train_until(240)
        assert advised
