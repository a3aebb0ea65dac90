"""Each command as a function."""

import json

import gymnasium as gym
import numpy as np
import pandas
import pytest
import typer
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv

import dqnflow
from dqn_core.runs.workspace import Workspace
from dqnflow.api.result import RunResult
from dqnflow.cli import app
from tests.support.runs import TINY, history, train


@pytest.fixture(scope="module")
def result(tmp_path_factory):
    overrides = TINY | {"env.stack": 2, "stop.steps": 400, "pipeline.report": {"task": "report", "at": "end"}}
    return RunResult.of(train(Workspace(tmp_path_factory.mktemp("home")), "CartPole-v1", overrides))


def lag():
    def dynamics(t, x, u, p):
        return [(p.gain * u[0] - x[0]) / p.lag]

    plant = {"ode": dynamics, "compile": False, "solver": "rk4", "sample_time": 0.1, "duration": 3}
    plant |= {"parameters": {"gain": np.float32(2), "lag": 0.5}, "states": ["y"], "references": {"r": 1}}
    plant |= {"inputs": {"u": {"min": -2, "max": 2}}, "reward": {"function": lambda s, p: -abs(s.y - s.r)}}
    return {"env": {"plant": plant}}


def test_every_command_has_a_function():
    names = {{"eval": "evaluate", "presets": "list_presets"}.get(n, n) for n in typer.main.get_command(app).commands}
    assert {name.replace("-", "_") for name in names} <= set(dqnflow.__all__)


def test_a_function_returns_what_its_command_prints(result, capsys):
    found = dqnflow.evaluate(result, {"env.kwargs.sutton_barto_reward": True}, episodes=3, seed=4)
    command = ["eval", result.name, "--episodes=3", "--seed=4", "--set=env.kwargs.sutton_barto_reward=true"]
    app([*command, "--home", str(result.path.parents[1])], standalone_mode=False)
    assert capsys.readouterr().out == f"{found}\n"
    app([*command, "--home", str(result.path.parents[1]), "--json"], standalone_mode=False)
    assert json.loads(capsys.readouterr().out) == found
    assert result.name.startswith("CartPole-v1-")


def test_a_notebook_is_shown_the_plots_and_the_text_as_text(result):
    assert result._repr_html_().count('src="data:image/png') == 1
    assert dqnflow.Report({}, "<b>", [b"GIF89a"])._repr_html_().startswith("<pre>&lt;b&gt;</pre>\n<img")


def test_metrics_are_a_table_of_the_committed_points(result):
    run = Workspace(result.path.parents[1]).run(result.name)
    with run.journal_path.open("a") as journal:
        journal.write('{"step": 999, "time_ms": 0, "metrics": {"episode/return": 1}}\n')
    table = dqnflow.metrics(result)
    assert (list(table), set(table.run)) == (["run", "step", "key", "value"], {result.name})
    for key in ("episode/return", "eval/return_mean"):
        assert [(row.step, row.value) for row in table[table.key == key].itertuples()] == history(run, key)


def test_stable_baselines3_plays_the_episodes_that_act_plays(result):
    policy = dqnflow.load_policy(result)
    envs = DummyVecEnv([lambda: Monitor(gym.make("CartPole-v1"))] * 2)
    envs.seed(0)
    returns, _ = evaluate_policy(policy, envs, 6, return_episode_rewards=True)
    expected = []
    for seed in (0, 1):
        env = gym.make("CartPole-v1")
        for episode in range(3):
            observation, total, ends = env.reset(seed=None if episode else seed)[0], 0, ()
            policy.reset()
            while not any(ends):
                observation, reward, *ends, _ = env.step(policy.act(observation))
                total += reward
            expected.append(total)
    assert sorted(returns) == sorted(expected)


def test_a_plant_is_linearised_simulated_and_fitted_with_no_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    a, b, *_ = dqnflow.linearize(lag())
    assert [a.item(), b.item()] == pytest.approx([np.exp(-0.2), 2 * (1 - np.exp(-0.2))])

    def half():
        return 0.5

    trial = dqnflow.simulate(lag(), baselines=[half], episodes=1, requirements=["y.max < 0.9"])
    assert (trial["passed"], trial._repr_html_().count("<img")) == (False, 1)
    log = pandas.read_csv(trial["scenarios"][0]["signals"])
    assert log.y.tolist() == pytest.approx((1 - np.exp(-2 * log.time)).tolist(), abs=1e-4)

    log = pandas.DataFrame({"time": log.time, "u": 0.5, "y": 1.5 * log.y})
    assert dqnflow.fit(lag(), log, ["gain"])["parameters"] == pytest.approx({"gain": 3}, rel=1e-3)
