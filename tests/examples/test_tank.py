import dqnflow
from dqn_core.diagnostics.env_check import check_env
from dqn_core.policy.evaluation import evaluate
from dqn_core.spec.evaluation import EvalSpec
from tests.support.cli import ROOT
from tests.support.runs import train


def test_the_tank_is_sound_and_its_agent_holds_the_level(workspace, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples" / "tank")
    train(workspace, ROOT / "examples" / "tank" / "tank.yaml", {"pipeline.report": None, "device": "cpu"}, "tank")
    policy = dqnflow.load_policy("tank", home=workspace.home)
    assert check_env(policy.spec.env, 200).warnings == []
    trained, random = (evaluate(policy, EvalSpec(episodes=16, epsilon=epsilon), 1) for epsilon in (0, 1))
    assert trained.return_mean > -4 > -12 > random.return_mean
