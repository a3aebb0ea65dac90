import shutil
import subprocess
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

import pytest

from tests.examples.test_motor import SHORT
from tests.support.cli import ROOT, sets
from tests.support.runs import TINY
from tests.support.serving import Served

pytestmark = pytest.mark.system


def wheel(folder):
    subprocess.run([sys.executable, "-m", "build", "--wheel", "-o", folder, ROOT], check=True, capture_output=True)
    (path,) = folder.glob("*.whl")
    names = zipfile.ZipFile(path).namelist()
    assert {name.split("/")[0] for name in names if "dist-info" not in name} == {"dqn_core", "dqn_tasks", "dqnflow"}
    assert {"dqnflow/py.typed", "dqn_core/py.typed", "dqnflow/presets/pong.yaml"} <= set(names)
    return path


def git_url(folder):
    """A repository of the working tree as it is now, committed or not."""
    for name in ("dqn_core", "flows", "tasks"):
        shutil.copytree(ROOT / name, folder / name)
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, folder)
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.org", "-c", "commit.gpgsign=false"]
    for arguments in (["init", "-q"], ["add", "."], ["commit", "-q", "-m", "All"]):
        subprocess.run([*git, *arguments], cwd=folder, check=True)
    return f"git+{folder.as_uri()}"


@pytest.mark.parametrize("source", [wheel, git_url])
def test_an_install_trains_resumes_and_serves_beside_a_users_own_tasks_and_flows(tmp_path, source):
    # The new environment borrows this one's libraries, but not its editable install of the project.
    target = tmp_path / "env"
    venv.create(target)
    paths = sysconfig.get_paths("venv", vars={"base": target, "platbase": target})
    python, command = (str(Path(paths["scripts"], name)) for name in ("python", "dqnflow"))
    install = [sys.executable, "-m", "pip", "--python", python, "install", "--no-deps", source(tmp_path / "source")]
    subprocess.run(install, check=True)
    Path(paths["purelib"], "libraries.pth").write_text(sysconfig.get_path("purelib"))

    served = Served(tmp_path / "my Läufe")
    cli = served.cli
    cli.command = [command]
    del cli.env["PYTHONPATH"]
    (cli.home / "flows").mkdir()
    for name in ("tasks.py", "flows/__init__.py"):
        (cli.home / name).write_text("raise SystemExit('the wrong module was imported')")
    where = [python, "-c", "import dqn_core; print(dqn_core.__file__)"]
    assert subprocess.check_output(where, cwd=cli.home, env=cli.env, text=True).startswith(str(target))

    try:
        assert "step             600 of 600" in cli("train", "Acrobot-v1", "--name", "a", *sets(TINY)).stdout
        assert "step             800 of 800" in cli("resume", "a", "--set", "stop.steps=800").stdout
        shutil.copytree(ROOT / "examples/motor", cli.home, dirs_exist_ok=True)
        motor = dict(SHORT)
        del motor["pipeline.register"]
        assert cli.json("train", "motor.yaml", "--name", "m", "--no-services", *sets(motor))["passed"]
        stages = cli.json("resume", "m")["stages"]
        assert {stage["state"] for stage in stages.values()} == {"done"}
        api = served.start().api
        assert api.end(api.start("resume", name="a", steps=1000))["message"].startswith("Finished at step 1,000")
        assert served.mlflow_run("a")["status"] == "FINISHED"
        assert served.stop() == 0
    finally:
        cli.kill_all()
