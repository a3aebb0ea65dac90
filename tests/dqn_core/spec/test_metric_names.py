import pytest

from dqn_core.algorithms import DQN, SAC
from dqn_core.errors import InputError
from dqn_core.runs.journal import read_journal
from dqn_core.spec.metric_names import is_built_in_metric
from dqnflow.launch import create_run
from tests.support.runs import TINY, history, train

SHORT = TINY | {"stop.steps": 200}


def log(context, name, value=1):
    context.log_metric(name, value)


def logging(name, value=1):
    return {"task": f"{__name__}:log", "at": "end", "with": {"name": name, "value": value}}


@pytest.mark.parametrize("preset", ["cartpole", "pendulum-td3", "pendulum-sac"])
def test_every_metric_of_a_run_is_known_to_be_built_in(workspace, preset):
    run = train(workspace, preset, SHORT | {"diagnostics.every": 1000 if preset != "cartpole" else 160})
    entries = read_journal(run.journal_path, run.journal_path.stat().st_size)
    assert [name for entry in entries for name in entry.metrics if not is_built_in_metric(name)] == []


@pytest.mark.parametrize("name", ["eval/return_mean", "episode/return", "time/total_s", "hard/return_min", "eval/won"])
def test_a_stage_cannot_log_under_a_built_in_name(workspace, name):
    spec = SHORT | {"env.log_info": "won", "pipeline.hard": {"task": "evaluate"}, "pipeline.mine": logging(name)}
    with pytest.raises(InputError, match=f"Stage 'mine' cannot log '{name}'"):
        train(workspace, "cartpole", spec)


def test_a_stage_can_log_beside_the_built_in_names(workspace):
    run = train(workspace, "cartpole", SHORT | {"pipeline.mine": logging("eval/success")})
    assert history(run, "eval/success") == [(200, 1)]


def test_two_stages_that_log_one_name_at_one_step_lose_no_point(workspace, caplog):
    run = train(workspace, "cartpole", SHORT | {"pipeline.a": logging("gap", 1), "pipeline.b": logging("gap", 2)})
    assert (history(run, "gap"), history(run, "b/gap")) == ([(200, 1)], [(200, 2)])
    assert "kept as 'b/gap'" in caplog.text


class LogsInItsLoss(DQN):
    def loss(self, batch, q, target):
        self.log_metric(self.spec.description, q)
        return super().loss(batch, q, target)


class LogsInItsActor(SAC):
    def actor_loss(self, batch):
        self.log_metric(self.spec.description, batch.reward)
        return super().actor_loss(batch)


class Reports(DQN):
    def metrics(self, step):
        return {self.spec.description: 1}


@pytest.mark.parametrize(
    ("preset", "kind", "name"),
    [
        ("cartpole", "LogsInItsLoss", "loss"),
        ("cartpole", "LogsInItsLoss", "epsilon"),
        ("cartpole", "Reports", "q_mean"),
        ("pendulum-sac", "LogsInItsActor", "td_error"),
        ("pendulum-sac", "LogsInItsActor", "temperature"),
    ],
)
def test_an_algorithms_metric_that_would_displace_another_is_refused_before_the_run(workspace, preset, kind, name):
    with pytest.raises(InputError, match=f"already logs 'train/{name}'"):
        create_run(workspace, preset, None, SHORT | {"agent.kind": f"{__name__}:{kind}", "description": name})
    assert workspace.names() == []
