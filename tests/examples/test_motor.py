import numpy as np
import pytest
import yaml

from benchmarks import motor as tuning
from dqn_core.control.trials.scenario import Player
from dqn_core.envs.factory import EnvFactory
from dqn_core.policy.policy import Policy
from dqn_core.spec.reading.load import load_spec
from tests.support.cli import ROOT
from tests.support.exported_loops import CompiledController, response, run_test_program
from tests.support.fmus import python_fmu
from tests.support.runs import train

FOLDER = ROOT / "examples" / "motor"
ONE_CORE = {"train.threads": 1, "pipeline.register": None}
SHORT_TRIAL = ONE_CORE | {
    "pipeline.trial.for_each": {"env.kwargs.load": [0.03], "env.kwargs.noise": [2]},
    "pipeline.trial.with.episodes": 2,
    "pipeline.trial.with.plot": ["speed"],
}
SHORT = SHORT_TRIAL | {"stop.steps": 50_000, "pipeline.trial.with.requirements": ["current.max < 20"]}
WITH_TD3 = ROOT / "tests" / "fixtures" / "motor-td3.yaml"
"""The example as it was released before `bptt`."""
SHORT_WITH_TD3 = SHORT_TRIAL | {
    "pipeline.evaluate": None,
    "pipeline.export.when": "trial.episodes > 0",
    "network.hidden": [16, 16],
    "train.batch_size": 32,
    "env.count": 2,
    "pipeline.clone.until.steps": 800,
    "pipeline.easy.until.steps": 64,
    "pipeline.hard.until.steps": 64,
}

MOTOR_FMU = """
import math

from pythonfmu import Fmi2Causality, Fmi2Initial, Fmi2Slave, Fmi2Variability, Real


class Motor(Fmi2Slave):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        for names, role in [
            ("K L viscous R J dry", {"causality": Fmi2Causality.parameter, "variability": Fmi2Variability.fixed}),
            ("voltage load_torque", {"causality": Fmi2Causality.input}),
            ("speed current", {"causality": Fmi2Causality.output, "initial": Fmi2Initial.exact}),
        ]:
            for name in names.split():
                setattr(self, name, 0.0)
                self.register_variable(Real(name, **role))

    def slopes(self, speed, current):
        torque = self.K * current - self.viscous * speed - self.dry * math.tanh(speed / 5) - self.load_torque
        return torque / self.J, (self.voltage - self.R * current - self.K * speed) / self.L

    def do_step(self, time, step):
        h = step / 20
        for _ in range(20):
            speed, current = self.slopes(self.speed, self.current)
            speed, current = self.slopes(self.speed + h / 2 * speed, self.current + h / 2 * current)
            self.speed, self.current = self.speed + h * speed, self.current + h * current
        return True
"""


@pytest.fixture(autouse=True)
def _in_the_examples_folder(monkeypatch):
    monkeypatch.chdir(FOLDER)
    monkeypatch.syspath_prepend(FOLDER)


def assert_the_c_code_gives_the_policys_response(run):
    policy = Policy.load(run.policy_path("last"))
    source = run.artifacts_path / run.status()["stages"]["export"]["outputs"]["file"]
    assert run_test_program(source).stdout.startswith("PASSED")
    expected = response(policy.make_env(), policy.controller().step, ["speed"])[:, 0]
    found = response(policy.make_env(), CompiledController(source), ["speed"])[:, 0]
    print(f"The C code's speed differs by at most {np.abs(found - expected).max():.1e} rad/s")
    assert np.ptp(expected) > 60
    np.testing.assert_allclose(found, expected, atol=0.01)


def test_the_example_is_one_spec_and_a_few_lines():
    (spec,) = FOLDER.glob("*.yaml")
    assert yaml.safe_load(spec.read_text("utf-8")).keys() == {"description", "env", "pipeline"}
    assert sum(len(path.read_text("utf-8").splitlines()) for path in FOLDER.glob("*.py")) <= 40


def test_a_short_run_gives_c_code_with_the_same_response(workspace):
    run = train(workspace, "motor.yaml", SHORT)
    assert run.record()["spec"]["agent"]["kind"] == "bptt"
    assert_the_c_code_gives_the_policys_response(run)


def test_the_earlier_spec_still_goes_from_the_log_to_c_code(workspace):
    run = train(workspace, WITH_TD3, SHORT_WITH_TD3)
    stages = run.status()["stages"]
    assert {stage["state"] for stage in stages.values()} == {"done"}
    assert stages["log"]["outputs"]["transitions"] == 20 * 59
    assert stages["trial"]["outputs"]["weights_sha256"] == stages["export"]["outputs"]["weights_sha256"]
    pid, lqr = (-figures["return_mean"] for figures in stages["trial"]["outputs"]["baselines"].values())
    assert 15 < pid < lqr < 100
    assert_the_c_code_gives_the_policys_response(run)


def test_it_runs_from_an_fmu_as_from_the_ode(workspace, tmp_path):
    (tmp_path / "motor_slave.py").write_text(MOTOR_FMU)
    from_fmu = {"env.plant.ode": None, "env.plant.fmu": python_fmu(tmp_path / "motor_slave.py", tmp_path)}
    run = train(workspace, "motor.yaml", SHORT | from_fmu | {"stop.steps": 64})
    assert run.record()["spec"]["agent"]["kind"] == "sac"
    assert run.status()["stages"]["trial"]["state"] == "done"

    specs = load_spec("motor.yaml"), load_spec("motor.yaml", from_fmu)
    with EnvFactory(specs[0].env)() as ode, EnvFactory(specs[1].env)() as fmu:
        assert response(fmu, lambda *_: [9], ["speed"]) == pytest.approx(
            response(ode, lambda *_: [9], ["speed"]), abs=0.3
        )
        np.testing.assert_allclose(fmu.unwrapped.linearize().A, ode.unwrapped.linearize().A, atol=1e-3)


@pytest.mark.learning
def test_no_nearby_gains_make_a_better_pid():
    spec = load_spec("motor.yaml")
    gains = spec.pipeline["trial"].arguments["baselines"]["pid"]
    nearby = [tuning.cost(spec, "pid", gains | {key: gains[key] * factor}) for key in gains for factor in (0.8, 1.25)]
    assert min(nearby) > 0.998 * tuning.cost(spec, "pid", gains)


@pytest.mark.learning
def test_four_seeds_of_five_meet_the_requirements_and_cost_a_fifth_less_than_the_pid(workspace):
    passed = 0
    for seed in range(5):
        run = train(workspace, "motor.yaml", ONE_CORE | {"seed": seed})
        stages = run.status()["stages"]
        trial = stages["trial"]["outputs"]
        for name, figures in {"policy": trial, **trial["baselines"]}.items():
            print(f"seed {seed}, {name}: cost {-figures['return_mean']:.1f}, overshoot {figures['overshoot_max']:.1f}%")
        print(f"seed {seed}: {run.status()['verdict']}")
        assert trial["episodes"] == 1000
        if run.status()["passed"]:
            assert_the_c_code_gives_the_policys_response(run)
            passed += trial["return_mean"] >= 0.8 * trial["baselines"]["pid"]["return_mean"]
    assert passed >= 4


@pytest.mark.parametrize(("share", "until"), [(1, 1), (0, 1), (0.5, 1), (0.92, 1), (1, 0.5)])
def test_the_requirements_fail_a_motor_that_is_dead_stops_short_or_stalls(share, until):
    spec = load_spec("motor.yaml", {"env.kwargs": {"spread": 0, "noise": 0, "load": 0, "goal": 160}})
    options = spec.arguments_of("trial", spec.pipeline["trial"].arguments)

    def control(reading):
        wanted = share * reading.measured["target"]
        return [0 if reading.time > until else 0.0515 * wanted + 0.05 * (wanted - reading.measured["speed"])]

    with (factory := EnvFactory(spec.env))() as env:
        found = Player(env, "motor", spec.env, factory.spaces(), options).play(lambda: control, 0, 60).measures
    judged = [each for each in options.requirements if not each.is_on_margins]
    assert all(each.holds(each.worst(found.get(each.name, ()))) for each in judged) == ((share, until) == (1, 1))
