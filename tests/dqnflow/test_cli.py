import subprocess
import sys

import pytest
from PIL import Image

from dqn_core.errors import InputError
from dqn_core.runs.workspace import check_name
from dqnflow.launch import plan_run
from dqnflow.presets import PRESETS
from tests.support.cli import Cli, sets
from tests.support.runs import TINY_SIZES


def test_train_then_look_evaluate_and_render(tmp_path):
    """With no server configured, in a folder whose name and files could confuse imports and URLs."""
    cli = Cli(tmp_path / "mes essais é 100%")
    for name in ("tasks.py", "flows.py", "random.py"):
        (cli.home / name).write_text("raise SystemExit('the wrong module was imported')")
    trained = cli("train", "cartpole", "--name", "first", *sets(TINY_SIZES))
    assert "first: finished (reached stop.steps = 600)" in trained.stdout
    assert "Warning" not in trained.stderr
    assert "\x1b" not in trained.stderr

    status = cli.json("status", "first")
    assert (status["state"], status["step"], status["replay"]["size"]) == ("finished", 600, 300)
    assert len(status["mlflow_run_id"]) == 32
    assert cli.json("ls") == [status]
    assert (cli.home / "mlruns" / "artifacts" / status["mlflow_run_id"] / "artifacts" / "curve.png").exists()

    scored = cli.json("eval", "first", "--episodes", 3, "--checkpoint", "last")
    assert scored["returns"] == scored["lengths"]
    assert (len(scored["truncated"]), scored["return_mean"]) == (3, pytest.approx(sum(scored["returns"]) / 3))
    gif = cli.json("render", "first", "-o", "play.gif")
    assert Image.open(cli.home / "play.gif").n_frames == gif["frames"] > 5


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["train", "cartpol"], "Did you mean 'cartpole'?"),
        (["train", "cartpole", "--set", "agent.gama=0.9"], "Did you mean 'gamma'?"),
        (["train", "cartpole", "--set", "env.id=Cartpole-v1"], "Did you mean 'CartPole-v1'?"),
        (["train", "cartpole", "--set", "pipeline.train.needs=[evaluate]"], "cycle"),
        (["train", "cartpole", "--name", "../out"], "cannot name a run"),
        (["status", "nothing"], "There is no run 'nothing'"),
    ],
)
def test_bad_input_is_explained_before_anything_is_created(tmp_path, arguments, message):
    result = Cli(tmp_path)(*arguments, code=2)
    assert message in result.stderr
    assert (result.stdout, list(tmp_path.iterdir())) == ("", [])


@pytest.mark.parametrize(
    ("preset", "overrides", "message"),
    [
        ("cartpole", {"env.id": "Pendulum-v1", "agent.kind": "dqn"}, "Use ddpg, td3, sac"),
        ("cartpole", {"env.kwargs": {"weight": 3}}, "weight"),
        ("cartpole", {"env.id": "missing_module:Thing-v0"}, "cannot import 'missing_module'"),
        ("cartpole", {"network.conv": "nature"}, "needs an image"),
        ("cartpole", {"device": "cuda:63"}, "finds no 'cuda:63'"),
        ("pong", {"env.id": "CartPole-v1"}, "Set env.pixels to null"),
        ("pong", {"env.kwargs": {"frameskip": 4}}, "set env.atari.frame_skip instead"),
        ("atari", {"train.round_steps": 100_000}, "Lower train.round_steps"),
    ],
)
def test_a_spec_that_does_not_fit_its_simulator_is_refused(workspace, preset, overrides, message):
    with pytest.raises(InputError, match=message):
        plan_run(workspace, preset, overrides)


@pytest.mark.parametrize("name", ["", ".", "..", "a/b", "a\\b", "/a", "C:a", "NUL", "com1.txt", "a.", "a\n", "x" * 200])
def test_names_cannot_leave_the_runs_folder(name):
    with pytest.raises(InputError):
        check_name(name)


@pytest.mark.parametrize("preset", PRESETS)
def test_every_preset_fits_its_simulator(workspace, preset):
    plan = plan_run(workspace, preset)
    assert 0 < plan.disk_bytes < 3 << 30
    assert 0 < plan.ram_bytes < (4 if preset == "atari-btr" else 1.5) * 2**30  # its batches are meant for a GPU


def test_plan_counts_each_environments_unfinished_shard(workspace):
    def ram_mb(count):
        env = {"id": "tests.support.own_code:Noise-v0", "kwargs": {"observation": "channels_last"}, "count": count}
        spec = {"env": env, "train": {"round_steps": 16}, "replay": {"capacity": 10**6}, "stop": {"steps": 10**6}}
        return plan_run(workspace, spec).ram_bytes / 2**20

    shard_mb = 2048 * 40 * 36 * 3 / 2**20  # noise does not compress
    assert ram_mb(8) - ram_mb(1) == pytest.approx(7 * shard_mb, rel=0.05)


def test_plan_and_presets_create_nothing(tmp_path):
    cli = Cli(tmp_path)
    assert [preset["name"] for preset in cli.json("presets")] == list(PRESETS)
    shown = cli("plan", "moving-dot").stdout
    assert all(word in shown for word in ("RAM", "disk", "prefill -> train", "evaluate, gif -> report"))
    assert not list(tmp_path.iterdir())


def test_light_commands_import_nothing_heavy():
    heavy = "{'torch', 'prefect', 'mlflow', 'matplotlib', 'gymnasium', 'zarr'}"
    script = f"import sys, dqnflow.cli; print({heavy} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "set()"
