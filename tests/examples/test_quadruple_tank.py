"""The quadruple tank, from its requirements to three exports that give the trial's response."""

import numpy as np
import pandas as pd
import pytest
from fmpy.validation import validate_fmu

from dqn_core.control.trials.scenario import episode_seed
from dqn_core.own_code.references import allow_imports_from
from dqn_core.policy.policy import Policy
from dqnflow.launch import create_run
from tests.support.cli import ROOT
from tests.support.exported_loops import CompiledController, FmuController, octave, response, run_test_program
from tests.support.runs import finish

FOLDER = ROOT / "examples" / "plants"
LEVELS, EPISODES = ["h1", "h2", "h3", "h4"], 3


@pytest.mark.system
def test_it_improves_on_its_pi_and_each_export_gives_the_trials_response(workspace, tmp_path):
    allow_imports_from(FOLDER)
    overrides = {"train.threads": 1, "pipeline.gif": None, "pipeline.report": None}
    run = finish(create_run(workspace, FOLDER / "quadruple_tank.yaml", None, overrides, FOLDER))
    trial, export = (run.status()["stages"][name]["outputs"] for name in ("trial", "export"))
    pi = trial["baselines"]["pi"]
    print(f"The cost is {trial['return_mean'] / pi['return_mean']:.3f} of the PI's, which passes {pi['pass_rate']:.0%}")
    assert (run.status()["passed"], pi["passed"]) == (True, False)
    assert trial["return_mean"] / pi["return_mean"] < 0.8

    source, _, _, fmu, function = (run.artifacts_path / file for file in export["files"])
    assert run_test_program(source).stdout == "PASSED: all 300 samples are right.\n"
    assert validate_fmu(str(fmu)) == []
    policy = Policy.load(run.policy_path("best"))
    signals = pd.read_csv(run.artifacts_path / trial["scenarios"][0]["signals"]).query("controller == 'policy'")
    for episode in range(EPISODES):
        expected = signals[signals["episode"] == episode][LEVELS].to_numpy()
        with octave(function.parent) as call:
            for name, control in {
                "C": CompiledController(source, 2),
                "FMU": FmuController(fmu, tmp_path / f"fmu-{episode}"),
                "MATLAB": lambda measured: call(function.stem, measured)[0],
            }.items():
                found = response(policy.make_env(), control, LEVELS, episode_seed(policy.spec.seed, episode))
                print(f"{name}, episode {episode}: the levels differ by {np.abs(found - expected).max():.1e} cm")
                np.testing.assert_allclose(found, expected, rtol=0, atol=1e-4)
