"""One stage ships a controller as C, an FMU and MATLAB, with its verdict, and takes all of them back."""

import json
import re

import fmpy
import numpy as np
import pandas as pd
import pytest

from dqn_core.errors import InputError
from dqn_core.spec.reading.load import load_spec
from tests.support.exported_loops import run_test_program
from tests.support.gated import exported
from tests.support.runs import finish, train
from tests.support.tanks import LOOPS, PLANT

DRAWN = PLANT["inputs"]["pump"] | {"initial": "start"}
SPEC = {
    "env": {
        "plant": PLANT
        | {
            "duration": 2,
            "parameters": PLANT["parameters"] | {"start": {"min": 0, "max": 1}},
            "inputs": PLANT["inputs"] | {"pump": DRAWN},
        }
    },
    "agent": {"kind": "td3"},
    "controller": {"pid": LOOPS, "authority": 0},
    "network": {"hidden": [4]},
    "stop": {"steps": 40},
    "eval": {"episodes": 1},
    "pipeline": {
        **dict.fromkeys(("gif", "report")),
        "train": {"set": {"env.kwargs.slew": 50}},
        "trial": {"task": "simulate", "at": "end", "with": {"requirements": ["level.max < 9"], "plot": ["level"]}},
        "to-rig": {"task": "export", "at": "end", "with": {"format": ["c", "fmu", "m"]}},
    },
}
FILES = [f"to-rig-000000040{end}" for end in (".c", ".fmu", ".h", "_test.c")] + ["to_rig_000000040.m"]


def test_all_formats_ship_with_the_verdict_and_are_all_withdrawn(workspace, in_process, tmp_path, monkeypatch):
    monkeypatch.setattr("dqn_core.control.trials.plot.SignalPlot.draw", lambda *_: None)
    run = train(workspace, SPEC, name="tanks")
    folder, stages = run.artifacts_path / "exports", run.status()["stages"]
    assert exported(run) == FILES
    assert sorted(stages["to-rig"]["outputs"]["files"]) == [f"exports/{name}" for name in FILES]
    _, fmu, header, test, function = (folder / name for name in FILES)
    for text in (header.read_text("utf-8"), function.read_text("utf-8"), fmpy.read_model_description(fmu).description):
        assert re.search(r"(?s)Trial 'trial' PASSED.*level\.max +< 9 m³.*PASSED.*trial\.passed == true: holds", text)

    # The test program holds the trial's own episode: its drawn start, and the rate of the run, not of its last phase.
    (source := tmp_path / "port.c").write_bytes((folder / FILES[0]).read_bytes())
    assert run_test_program(source, test).stdout == "PASSED: all 40 samples are right.\n"
    signals = pd.read_csv(run.artifacts_path / stages["trial"]["outputs"]["scenarios"][0]["signals"])
    pump = re.findall(r"(?m)^    \{\{.*\}, \{(\S+)f,", test.read_text("utf-8"))
    np.testing.assert_allclose(np.array(pump, float), signals["pump"][:40], atol=1e-5)

    found = json.loads(in_process("export", "tanks", "--format", "m", "--json"))
    assert (found["function"], found["verdict"][0][:21]) == ("policy_000000040", "Trial 'trial' PASSED.")
    finish(run, {"pipeline.to-rig.with.format": "m"})
    assert (exported(run), exported(run, "withdrawn")) == (FILES[4:], FILES[:4])
    finish(run, {"pipeline.trial.with.requirements": ["level.max < -9"]})
    assert (exported(run), exported(run, "withdrawn")) == ([], FILES)

    assert "forced_test.c checks a build" in in_process("export", "tanks", "--force", "-o", tmp_path / "forced.c")
    forced = (tmp_path / "forced.h").read_text("utf-8")
    assert re.search(r"(?s)CAUTION: .* failed the gate.*Trial 'trial' FAILED", forced)
    assert "PASSED" not in forced


@pytest.mark.parametrize("format", ["mat", ["c", "fmi"], []])
def test_a_format_that_does_not_exist_is_refused(format):
    with pytest.raises(InputError, match=r"with\.format: must be .* 'fmu' or 'm'"):
        load_spec(SPEC, {"pipeline.to-rig.with.format": format})
