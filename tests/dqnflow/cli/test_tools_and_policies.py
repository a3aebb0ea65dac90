"""`check-env`, `inspect`, `eval` and `export`, as commands. None of them needs a Prefect server."""

import json
import shutil

import numpy as np
import pytest
import torch
from PIL import Image

from dqn_core.errors import InputError
from dqn_core.policy import evaluation
from tests.support.cli import ROOT, Cli
from tests.support.own_code import COUNTER, SHORT
from tests.support.runs import train

GROWING = """
import gymnasium as gym, numpy as np

class Growing(gym.Env):
    observation_space = action_space = gym.spaces.Discrete(2)

    def __init__(self, limit=10**9):
        print("the licence is checked")
        self.kept, self.limit = [], limit

    def reset(self, *, seed=None, options=None):
        return 0, {}

    def step(self, action):
        if len(self.kept) < self.limit:
            self.kept.append(np.ones(2000))
        return 0, 0.0, True, False, {}

gym.register("Growing-v0", Growing)
"""


@pytest.fixture
def command(workspace):
    return Cli(workspace.home)


@pytest.fixture
def run(workspace):
    return train(workspace, {"env": {"functions": COUNTER}}, SHORT, "counter")


@pytest.mark.parametrize(("limit", "leaks"), [(10**9, True), (750, False)])
def test_check_env_tells_a_leak_from_a_cache_that_fills(command, limit, leaks):
    (command.home / "growing.py").write_text(GROWING)
    found = command.json("check-env", "growing:Growing-v0", "--steps", 2000, "--set", f"env.kwargs.limit={limit}")
    assert (found["leaks"], len(found["warnings"]), found["deterministic"]) == (leaks, int(leaks), True)
    assert (found["steps"], found["spaces"]["action"]["n"]) == (2000, 2)
    assert found["memory_growth_mb"] > 3


def test_check_env_reads_a_spec_and_finds_its_modules_in_the_workspace(command):
    folder = shutil.copytree(ROOT / "examples" / "tank", command.home / "elsewhere")
    text = command("check-env", folder / "tank.yaml", "--home", folder, "--steps", 200).stdout
    assert "tank:step" in text
    assert "deterministic  yes" in text


def test_bad_input_exits_with_2(command, run):
    assert "Did you mean 'Driving-v0'" in command("check-env", "Drivng-v0", code=2).stderr
    assert ".png" in command("inspect", "counter", "-o", "sheet.pdf", code=2).stderr
    assert "Did you mean 'counter'" in command("export", "countr", code=2).stderr
    assert "not both" in command("eval", "counter", "--episodes", 2, "--steps", 9, code=2).stderr


def test_inspect_counts_and_draws(in_process, run):
    rows = dict(line.split("  ", 1) for line in in_process("inspect", "counter").splitlines())
    assert rows["episode ends"].strip() == "9 terminated, 0 truncated, 0 lives lost"
    with Image.open(rows["figure"].strip()) as sheet:
        assert sheet.format == "PNG"


def test_eval_saves_the_episodes_that_it_scores(in_process, run, tmp_path):
    path = tmp_path / "new folder" / "episodes.npz"
    found = json.loads(in_process("eval", "counter", "--episodes", 3, "--epsilon", 0.5, "-o", path, "--json"))
    data = np.load(path)
    assert np.bincount(data["episode"], data["rewards"]).tolist() == found["returns"]
    assert (found["lengths"], found["path"]) == ([5, 5, 5], str(path))


def test_eval_plays_the_episodes_asked_for_when_the_run_evaluates_by_steps(in_process, workspace):
    train(workspace, {"env": {"functions": COUNTER}}, {**SHORT, "eval.steps": 20}, "timed")
    assert len(json.loads(in_process("eval", "timed", "--json"))["returns"]) == 4
    assert len(json.loads(in_process("eval", "timed", "--episodes", 3, "--json"))["returns"]) == 3


def test_eval_leaves_the_other_cores_to_a_run_that_trains(in_process, run, monkeypatch):
    threads, play = [], evaluation.evaluate
    monkeypatch.setattr(evaluation, "evaluate", lambda *given: threads.append(torch.get_num_threads()) or play(*given))
    torch.set_num_threads(2)
    in_process("eval", "counter")
    assert (threads, torch.get_num_threads()) == ([1], 2)


def test_export_says_where_the_file_is_and_what_it_takes(in_process, run):
    found = json.loads(in_process("export", "counter", "--checkpoint", "last", "--json"))
    assert (found["step"], found["input"]) == (48, "float32[batch, 1]")
    assert [str(path) for path in run.artifacts_path.glob("*.pt2")] == [found["path"]]


def test_export_takes_its_format_from_the_flag_or_the_file(in_process, run, tmp_path):
    found = json.loads(in_process("export", "counter", "--format", "c", "--json"))
    assert sorted(map(str, run.artifacts_path.glob("policy-*"))) == [found["path"], found["header"]]
    assert f"{tmp_path / 'policy.h'} takes float[1]" in in_process("export", "counter", "-o", tmp_path / "policy.c")
    for arguments, message in {
        ("--format", "onx"): "Did you mean 'onnx'",
        ("-o", tmp_path / "policy.zip"): r"\.pt2, \.onnx, \.c, \.fmu or \.m",
        ("--format", "c", "-o", tmp_path / "policy.pt2"): r"must end in \.c,",
    }.items():
        with pytest.raises(InputError, match=message):
            in_process("export", "counter", *arguments)
