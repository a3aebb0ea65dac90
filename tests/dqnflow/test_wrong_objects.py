"""A file or an object of another kind is told what it is, and what to do."""

import dataclasses

import gymnasium as gym
import pytest
import torch

import dqnflow
from dqn_core.replay import ReplayLog, Sampler
from dqnflow.launch import plan_run, read_spec

RESULT = dqnflow.RunResult(**{field.name: "first" for field in dataclasses.fields(dqnflow.RunResult)})
SPACE = gym.spaces.Box(0, 1)
BUILT = gym.make("CartPole-v1")


def context():
    return dqnflow.StageContext("run", "stage", 0, read_spec("cartpole"), None, {}, None)


def make_env():
    return gym.make("CartPole-v1")


@pytest.fixture(autouse=True)
def _leaves_nothing(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yield
    assert not (tmp_path / "runs").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (
            [make_env()],
            r"spec must be .* Gymnasium environment \(CartPoleEnv\).*{'env': {'make': it.*ID is 'CartPole-v1'",
        ),
        ([gym.make_vec("CartPole-v1", 2)], "is a Gymnasium environment"),
        ([RESULT], "pass it to dqnflow.resume"),
        (["MyTank"], "id ends in its version"),
        (["Acrobat-v1"], "Did you mean 'Acrobot-v1'"),
        ([lambda: make_env], "must return a Gymnasium environment, but returned a function"),
        ([lambda env=BUILT: env], "returns the same simulator each time"),
        ([lambda: gym.wrappers.TimeLimit(BUILT, 9)], "returns the same simulator each time"),
        ([dict], "standard library"),
        (["cartpole", None, {"seed": make_env}], "seed: must be a valid integer"),
        ([None], "spec must be a preset's name, .* but is None"),
        (["cartpole", make_env()], "name must be a run's name, but is a Gymnasium environment"),
        (["cartpole", {"seed": 1}], "Pass a mapping of settings as overrides="),
        (["cartpole", None, ["seed=1"]], "overrides must be a mapping with dotted keys"),
        ([{"env": make_env()}], "env: cannot be a Gymnasium environment.*ID is 'CartPole-v1'"),
        ([{"env": "CartPole-v1"}], "Write env: {id: CartPole-v1}"),
        (["cartpole", None, {"env.id": make_env}], r"env.id: cannot be the function make_env.*'make': it"),
        (["cartpole", None, {"env.kwargs.inner": [make_env]}], "env.kwargs.inner.0 is the function make_env"),
    ],
)
def test_train_names_a_wrong_object(arguments, message):
    with pytest.raises(dqnflow.InputError, match=message):
        dqnflow.train(*arguments)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: dqnflow.load_policy(torch.nn.Linear(1, 1)), "safetensors file, but is an object of the class Linear"),
        (lambda: dqnflow.load_policy("logs/model.zip"), "Stable-Baselines3"),
        (lambda: dqnflow.metrics("first", 5), "names must be a run's name, but is 5"),
        (lambda: dqnflow.metrics(["first", "second"]), "Pass each as an argument"),
        (lambda: dqnflow.compare({"name": "swept", "runs": []}), r"Pass its \['name'\]"),
        (lambda: dqnflow.sweep("cartpole", {"seed": 3}), "needs a list of values for seed"),
        (lambda: dqnflow.fit("cartpole", [1, 2]), "must be a path or a DataFrame"),
        (lambda: dqnflow.linearize("cartpole"), "Only an env.plant"),
        (lambda: dqnflow.provide(make_env, replacing="make_env"), "a name that begins with"),
        (lambda: dqnflow.resume("first", 5000), "overrides must be a mapping"),
        (lambda: dqnflow.train("cartpole", budget_seconds="1h"), "must be a number of seconds, but is '1h'"),
        (lambda: dqnflow.train("cartpole", home=3), "home must be the path of a folder"),
        (lambda: ReplayLog.create("log", observation=SPACE, action=SPACE, capacity=9), r"pass Field\(space.shape"),
        (lambda: Sampler("log"), "reads a ReplayLog, but got 'log'"),
        (lambda: context().log_metric("mine", [1, 2]), r"one number, but this is \[1, 2\]"),
        (lambda: context().log_metric({"mine": 1}, 1), "cannot name a metric"),
    ],
)
def test_every_function_names_a_wrong_object(call, message):
    with pytest.raises(dqnflow.InputError, match=message):
        call()


def test_a_setting_that_is_passed_as_a_keyword_is_sent_to_overrides():
    with pytest.raises(TypeError, match=r"dqnflow.train: .* 'steps'. It takes spec, name, .*overrides=\{'stop.steps'"):
        dqnflow.train("cartpole", steps=100)


@pytest.mark.parametrize(
    ("file", "message"),
    [("model.zip", "Stable-Baselines3"), ("my_env.py", "Python code"), ("room.fmu", "under env.plant.fmu")],
)
def test_a_file_that_is_no_spec_is_named(tmp_path, file, message):
    (tmp_path / file).write_bytes(b"PK\x03\x04")
    with pytest.raises(dqnflow.InputError, match=f"is not a spec, but .*{message}"):
        dqnflow.train(file)


@pytest.mark.parametrize(
    ("reference", "message"),
    [
        ("model.zip", "Stable-Baselines3.*cannot read another library's weights.*init.replay"),
        ("logs/best_model", "Stable-Baselines3"),
        ("logs/q.PT", "a torch checkpoint"),
        ("q.pth", "a torch checkpoint"),
        ("agent.mat", "a MATLAB file"),
        ("policy.onnx", "an ONNX model, which dqnflow writes but does not read"),
        ("logs/notes", "a file, but not a policy"),
        ("logs", "a run's folder. Give its name, 'logs'"),
    ],
)
def test_weights_of_another_library_are_named(workspace, tmp_path, reference, message):
    (tmp_path / "logs").mkdir()
    for name in ("best_model.zip", "notes", "run.json"):
        (tmp_path / "logs" / name).touch()
    with pytest.raises(dqnflow.InputError, match=f"^init.weights: .*{message}"):
        plan_run(workspace, "cartpole", {"init.weights": reference})
