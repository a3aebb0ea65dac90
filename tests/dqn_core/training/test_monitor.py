"""The speed that a run logs, on a clock that the test moves."""

from types import SimpleNamespace

import pytest

from dqn_core.stages.local import drive
from dqn_core.training import clock
from dqn_core.training.trainer import Trainer
from dqn_tasks.stages import BuiltInTasks
from dqnflow.launch import create_run
from tests.support.runs import TINY_SIZES, cut_at, history, opened

PHASES = {
    "first": {"task": "train_epoch", "until": {"steps": 200}},
    "second": {"task": "train_epoch", "needs": ["first"], "set": {"env.max_episode_steps": 9}},
}


@pytest.mark.parametrize("resumed_at", [[], [112]], ids=["new", "resumed"])
def test_the_speed_leaves_out_the_start_of_a_run_a_resume_and_a_phase(workspace, monkeypatch, resumed_at):
    now = SimpleNamespace(waited=0, trainer=SimpleNamespace(step=0))
    start = Trainer.start

    def start_slowly(trainer, state):
        start(trainer, state)
        now.waited, now.trainer = now.waited + 60, trainer

    monkeypatch.setattr(Trainer, "start", start_slowly)
    monkeypatch.setattr(clock, "time", SimpleNamespace(perf_counter=lambda: now.waited + now.trainer.step / 100))
    run = cut_at(create_run(workspace, "cartpole", "run", TINY_SIZES | {"pipeline": PHASES}), resumed_at, lost=0)
    with opened(run) as session:
        session.clock.end_startup(launched_at=0)
        drive(session, BuiltInTasks(session, None))
    assert dict(history(run, "perf/steps_per_s")) == pytest.approx(dict.fromkeys(range(50, 601, 50), 100))
