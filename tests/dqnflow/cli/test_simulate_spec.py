"""`dqnflow simulate` on a spec that has no run."""

import json

import pytest
import yaml

from dqn_core.errors import InputError
from dqn_core.spec.reading.load import load_spec
from dqn_core.stages.simulate_command import plan_baselines
from tests.support.cli import Cli
from tests.support.controllers import LOADED


def test_the_baselines_of_a_spec_play_without_a_run(tmp_path):
    given = {"baselines": {"pid": {"loops": {"u": {"kp": 0.5, "ki": 1}}}}, "episodes": 3, "plot": ["y"]}
    pipeline = {"trial": {"task": "simulate", "at": "end", "with": given}}
    (tmp_path / "lag.yaml").write_text(json.dumps({"env": {"plant": LOADED}, "pipeline": pipeline}))
    lines = Cli(tmp_path)("simulate", "lag.yaml", "--baseline", "lqr", "--step-response", "y:r").stdout.splitlines()
    assert lines[1].split() == ["figure", "pid", "lqr"]
    assert yaml.safe_load(lines[-2].removeprefix("The loops of pid:")) == {"u": {"error": "e", "kp": 0.5, "ki": 1}}
    assert lines[-2] in (tmp_path / "simulations/lag/report.html").read_text()
    assert not (tmp_path / "runs").exists()


def test_a_spec_without_baselines_plays_its_own_pid_or_is_refused(tmp_path):
    def plan(**more):
        spec = load_spec({"env": {"plant": LOADED}, "agent": {"kind": "sac"}, **more})
        return plan_baselines(spec, "lag", tmp_path, None, {}, {}, {})

    assert plan(controller={"pid": {"u": {"kp": 3}}}).options.baselines["pid"].loops["u"].kp == 3
    with pytest.raises(InputError, match="no run and no baselines"):
        plan()
