"""Margins against python-control's, and against what the simulated loop bears."""

import json
import re
from collections import deque
from unittest.mock import ANY

import control
import numpy as np
import pytest
from gymnasium.wrappers import TimeLimit, TransformAction

from dqn_core.control.trials.figures import summarize
from dqn_core.control.trials.margins import margins_of
from dqn_core.control.trials.report import write_report
from dqn_core.control.trials.scenario import Player, simulate_scenario
from dqn_core.control.trials.signal_files import signal_file
from dqn_core.control.trials.tables import figure_rows
from dqn_core.envs.factory import EnvFactory
from dqn_core.policy.file import read_policy_file
from dqn_core.policy.policy import Policy
from dqn_core.runs.workspace import Workspace
from dqn_core.spec.reading.load import load_spec
from dqn_core.spec.task_arguments import Simulate
from tests.support.controllers import LOADED, PID, random_policy
from tests.support.fmus import compile_lag, lag_fmu
from tests.support.plant_models import LAG, plant_spec
from tests.support.runs import NO_REPORTS, train

SERVO = {
    "transfer_function": {"num": [2], "den": [[0.5, 1], [0.2, 1]]},
    "sample_time": 0.02,
    "duration": 3,
    "inputs": {"u": {"min": -10, "max": 10, "delay": 0.04}},
    "outputs": {"y": {"delay": 0.02}},
    "references": {"r": 1},
    "errors": {"e": {"reference": "r", "output": "y"}},
    "reward": {"weights": {"e": 1, "u": 0.01}},
}
GAINS = {"kp": 1.5, "ki": 3, "kd": 0.1, "tf": 0.02}
UPRIGHT = {
    "ode": f"{__name__}:upright",
    "solver": "rk4",
    "sample_time": 0.01,
    "duration": 2,
    "states": {"angle": 0.05, "rate": 0},
    "inputs": {"torque": {"min": -30, "max": 30, "delay": 0.02}},
    "reward": {"weights": {"angle": 1, "rate": 0.01, "torque": 0.01}},
}
PATHS = {("a", "y1"): (2, 1), ("b", "y1"): (1.2, 1.5), ("a", "y2"): (-1, 0.8), ("b", "y2"): (1.5, 0.6)}
COUPLED = {
    "transfer_function": [{"input": u, "output": y, "num": [k], "den": [t, 1]} for (u, y), (k, t) in PATHS.items()],
    "sample_time": 0.05,
    "duration": 6,
    "inputs": {"a": {"min": -9, "max": 9, "delay": 0.1}, "b": {"min": -9, "max": 9, "delay": 0.15}},
    "outputs": ["y1", "y2"],
    "references": {"r1": 1, "r2": 0.5},
    "errors": {"e1": {"reference": "r1", "output": "y1"}, "e2": {"reference": "r2", "output": "y2"}},
    "reward": {"weights": {"e1": 1}},
}
TWO_LOOPS = {"loops": {"a": {"error": "e1", "kp": 1, "ki": 1}, "b": {"error": "e2", "kp": 0.8, "ki": 1.5}}}
TRACKED = LAG | {"solver": "rk4", "references": {"r": 1}, "errors": SERVO["errors"]}
PI = {"kp": 0.5, "ki": 2}
CALM = {"env.kwargs": {"goal": 2, "weight": -1, "noise": 0}, "env.plant.inputs.u.delay": 0.2}


def upright(t, x, u, p):
    return [x[1], 16 * np.sin(x[0]) + u[0]]


def lag_with_bystanders(t, x, u, p):
    y, _angle, _clock, growth = x
    return [(p.gain * u[0] - y) / p.tau, y, 1, 0.01 * growth]


def lag_that_changes(t, x, u, p):
    return [((p.gain if t > 1 else 1) * u[0] - x[0]) / p.tau]


def encoder(t, x, u, p):
    return [np.round(x[0] / 0.003) * 0.003]


def squared_input(t, x, u, p):
    return [(u[0] ** 2 - x[0]) / p.tau]


def loop_of(plant, baseline, changes=None):
    spec = plant_spec(changes, plant=plant)
    factory, name = EnvFactory(spec.env), "lqr" if baseline == "lqr" or "weights" in baseline else "pid"
    player = Player(factory(raw=True), "plant", spec.env, factory.spaces(), Simulate(baselines={name: baseline}))
    return player.env, player.controller(name)


def margins(plant, baseline, changes=None):
    env, controller = loop_of(plant, baseline, changes)
    with env:
        return margins_of(env, controller, 10**9).figures


def pid(dt, kp, ki=0, kd=0, tf=0):
    z = control.tf([1, 0], [1], dt)
    return kp + ki * dt / (z - 1) + kd * (z - 1) / ((tf + dt) * z - tf)


def sampled(num, den, dt, lag=0):
    return control.c2d(control.tf(num, den), dt) * control.tf([1], [1] + [0] * lag, dt)


def reference(response, dt):
    """python-control's margins of the frequency response `response(z)`."""
    omega = np.geomspace(1e-3, 0.9999 * np.pi, 3000) / dt
    data = control.frd(response(np.exp(1j * omega * dt)), omega, smooth=True)
    gains, phases, _, _, crossovers, _ = control.stability_margins(data, returnall=True)
    return {
        "stable": True,
        "gain_db": min(abs(20 * np.log10(gains))),
        "phase_deg": min(abs(phases)),
        "delay": min(np.radians(phases % 360) / crossovers),
    }


def bears(env, controller, *, place=0, gain_db=0.0, delay=0, steps=700):
    """Whether a nudge dies away when one input's deviation from its rest is scaled, or comes `delay` samples later."""
    controller.reset()
    info, deviations = env.reset(seed=0)[1], []

    def act():
        return controller.step([info["measured"][name] for name in controller.measured_names])

    for _ in range(300):
        info = env.step(rest := act())[-1]
    line, nudge = deque([0.0] * (delay + 1), delay + 1), 1e-3 * env.action_space.high[place]
    for step in range(steps):
        inputs = act()
        line.append(inputs[place] - rest[place] + nudge * (step == 0))
        inputs[place] = rest[place] + 10 ** (gain_db / 20) * line[0]
        info = env.step(inputs)[-1]
        deviations.append(line[0])
    early, late = (np.ptp(part) for part in np.array_split(deviations, 4)[1::2])
    return late < np.clip(0.8 * early, 0.01 * nudge, nudge)  # float32 leaves a little motion


def assert_limits_are_true(env, controller, sign=1):
    found = margins_of(env, controller, 10**9)
    for place, loop in enumerate(found.loops.values()):
        gain, samples = loop.margins["gain_db"].margin, loop.margins["delay"].margin / env.sample_time
        assert bears(env, controller, place=place, gain_db=sign * (gain - 0.3))
        assert not bears(env, controller, place=place, gain_db=sign * (gain + 0.3))
        assert bears(env, controller, place=place, delay=int(0.95 * samples))
        assert not bears(env, controller, place=place, delay=int(1.05 * samples) + 1)
    assert len(found.loops) == len(controller.input_names)


def test_a_pid_with_delays_has_the_margins_of_python_control():
    loop = pid(0.02, **GAINS) * sampled([2], [0.1, 0.7, 1], 0.02, lag=3)
    assert margins(SERVO, GAINS) == pytest.approx(reference(loop, 0.02), rel=1e-3)


def test_two_loops_are_broken_one_at_a_time():
    g = {path: sampled([k], [t, 1], 0.05, lag=2 if path[0] == "a" else 3) for path, (k, t) in PATHS.items()}
    controllers = {"a": pid(0.05, 1, 1), "b": pid(0.05, 0.8, 1.5)}

    def broken(u, y, other_u, other_y):
        def response(z):
            other = controllers[other_u](z) / (1 + controllers[other_u](z) * g[other_u, other_y](z))
            return controllers[u](z) * (g[u, y](z) - g[other_u, y](z) * other * g[u, other_y](z))

        return reference(response, 0.05)

    each = broken("a", "y1", "b", "y2"), broken("b", "y2", "a", "y1")
    assert margins(COUPLED, TWO_LOOPS) == pytest.approx({k: min(m[k] for m in each) for k in each[0]}, rel=1e-3)


@pytest.mark.parametrize(
    ("plant", "baseline", "sign"), [(SERVO, GAINS, 1), (UPRIGHT, "lqr", -1), (COUPLED, TWO_LOOPS, 1)]
)
def test_the_loop_bears_a_little_less_than_its_margins_and_no_more(plant, baseline, sign):
    assert_limits_are_true(*loop_of(plant, baseline), sign)


def test_a_loop_with_gain_at_half_the_sample_rate_bears_no_whole_sample():
    """With a part f of a sample, the poles solve z² + 1.5 z = 1.2 ((1 − f) z + f). One is −1 where f is 7/24."""
    flipping = {"ode": None, "state_space": {"A": [[-1.5]], "B": [[1]], "Ts": -1}, "references.r": 0}
    env, controller = loop_of(TRACKED | {"solver": "lsoda", "parameters": {}}, {"kp": -1.2}, flipping)
    assert margins_of(env, controller, 20).figures["delay"] == pytest.approx(0.1 * 7 / 24)
    assert not bears(env, controller, delay=1, steps=12)


def test_a_policy_with_a_pid_a_stack_and_a_memory_bears_a_little_less_than_its_margins_and_no_more():
    shape = {"env.stack": 3, "network.recurrent.size": 4, "env.plant.errors.e.integral_limit": None}
    policy = random_policy(PID | CALM | shape)
    assert_limits_are_true(policy.make_env(), policy.controller())


@pytest.mark.learning
def test_a_trained_policy_bears_a_little_less_than_its_margins_and_no_more(tmp_path):
    trial = {"task": "simulate", "at": "end"}
    spec = {"env": {"plant": LOADED}, "agent": {"kind": "bptt"}, "pipeline": {"trial": trial}, "seed": 100}
    plant = {"inputs.u.delay": 0.2, "observe": ["e", "e_integral", "y", "u"], "errors.e.integral_limit": None}
    changes = NO_REPORTS | {f"env.plant.{key}": value for key, value in plant.items()} | {"stop.steps": 150_000}
    run = train(Workspace(tmp_path), spec, changes)
    file = read_policy_file(run.policy_path())
    policy = Policy.with_spec(file, load_spec(file.spec, CALM))
    found = margins_of(policy.make_env(), policy.controller(), 10**9).figures
    assert run.status()["stages"]["trial"]["outputs"]["margins"] == pytest.approx(found, rel=1e-3)
    assert_limits_are_true(policy.make_env(), policy.controller())


@pytest.mark.parametrize(
    "changes",
    [
        {"outputs.y": {"noise": 0.3, "resolution": 0.25}},
        {"inputs.u.rate": 1},
        {"inputs.u": {"min": -1e9, "max": 1e9}},
        {"references.r.sine": {"amplitude": 1, "frequency": 0.3}},
        {"references.r.ramp": {"slope": 1}},
        {"references.r": 0},
        {"parameters.gain": {"min": 1, "max": 3}},
        {"duration": 0.2},
        {"solver": "lsoda"},
        {"ode": f"{__name__}:lag_that_changes"},
        {"ode": f"{__name__}:squared_input", "inputs.u.initial": 0.8},
        {"output": f"{__name__}:encoder", "outputs": ["y"], "references.r": 1.001},
        {"ode": f"{__name__}:lag_with_bystanders", "outputs": ["y"], "states": dict.fromkeys("yacg", 0)},
    ],
    ids=lambda changes: str(changes)[:60],
)
def test_margins_are_those_of_small_deviations_from_the_nominal_rest(changes):
    loop = pid(0.1, **PI) * sampled([2], [0.5, 1], 0.1)
    _, phase, _, crossover = control.margin(loop)
    gain = -20 * np.log10(abs(loop(-1)))  # the phase reaches −180° only at Nyquist's frequency
    expected = {"stable": True, "gain_db": gain, "phase_deg": phase, "delay": np.radians(phase) / crossover}
    assert margins(TRACKED, PI, changes) == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize(("band", "ki"), [(10, 2), (1e-6, 0)])
def test_an_integral_counts_only_within_its_band(band, ki):
    """The LQR reads the integral of the error, which stands still if the error rests outside its band."""
    lqr = {"weights": {"e": 1, "e_integral": 1, "u": 0.1}, "tracking": "feedforward"}
    env, controller = loop_of(TRACKED, lqr, {"errors.e.integral_band": band, "disturbances.d": 0.3})
    (loop,) = margins_of(env, controller, 10**9).loops.values()
    assert (abs(loop.response[0]) > 1e4) == bool(ki)


def test_a_dead_time_that_is_longer_than_the_episode():
    samples, gains, dt = 120.5, {"kp": 0.4, "ki": 0.4}, 0.01
    path = {"num": [1], "den": [0.5, 1], "delay": samples * dt}
    plant = SERVO | {"transfer_function": path, "sample_time": dt, "inputs": {"u": {"min": -9, "max": 9}}}
    found = margins(plant | {"outputs": ["y"], "duration": 1}, gains)

    def response(z):
        s = np.log(z) / dt
        return pid(dt, **gains)(z) * np.exp(-s * (samples + 0.5) * dt) / (0.5 * s + 1)

    z = np.exp(1j * np.geomspace(0.01, 10, 20_000) / samples)
    values = response(z)
    crossover, turn = abs(abs(values) - 1).argmin(), (np.unwrap(np.angle(values)) < -np.pi).argmax()
    assert found["gain_db"] == pytest.approx(-20 * np.log10(abs(values[turn])), rel=0.01)
    assert found["phase_deg"] == pytest.approx(np.angle(-values[crossover], deg=True), rel=0.01)


def test_an_fmu_that_shows_no_states_is_measured(tmp_path):
    fmu = lag_fmu(tmp_path / "lag.fmu", compile_lag(tmp_path))
    changes = {"inputs.u.delay": 0.1, "outputs": ["y"]}
    found = margins(TRACKED | {"ode": None, "solver": "lsoda", "fmu": fmu, "states": []}, PI, changes)
    assert found == pytest.approx(margins(TRACKED, PI, changes), rel=2e-3)


@pytest.mark.parametrize(
    ("gains", "changes", "stable", "reason"),
    [
        ({"kp": 9}, {}, False, "comes to no rest: after .* s, 'u' still moves between -5 and 5"),
        ({"kp": 9}, {"references.r": 0}, False, "unstable at its rest"),
        (PI, {"references.r": 11}, None, "'u' rests in saturation, at 5"),
        (PI, {"fail": {"limits": {"y": {"max": 0.5}}, "reward": -1}}, False, "the nominal plant fails"),
        (PI | {"signal": "r", "reference": 1}, {}, None, "no feedback"),
    ],
)
def test_a_loop_without_margins_says_why(gains, changes, stable, reason):
    found = margins(TRACKED, gains, changes)
    assert re.search(reason, found.pop("reason"))
    assert found == {"stable": stable, "gain_db": None, "phase_deg": None, "delay": None}


def test_a_time_limit_is_no_part_of_the_loop_but_a_wrapper_is():
    env, controller = loop_of(TRACKED, PI)
    assert margins_of(TimeLimit(env, 10), controller, 10).figures == pytest.approx(margins(TRACKED, PI))
    assert "env.wrappers" in margins_of(TransformAction(env, abs, None), controller, 10).figures["reason"]


def trial(folder, scenarios, **options):
    found, nominal = [], plant_spec(plant=TRACKED)
    with signal_file(None) as write:
        for number, kwargs in enumerate(scenarios):
            spec, arguments = plant_spec(kwargs=kwargs, plant=TRACKED), Simulate(episodes=1, **options)
            found.append(simulate_scenario(spec, None, nominal.env, arguments, number, kwargs, folder, write))
    write_report(folder / "report.html", "lag", summary := summarize(found), folder)
    return summary, (folder / "report.html").read_text()


def test_a_trial_takes_the_worst_scenario_and_fails_a_loop_that_has_no_margins_in_one(tmp_path):
    baselines = {"pi": PI | {"kind": "pid"}, "weak": {"kind": "pid", "kp": 0.1}, "wild": {"kind": "pid", "kp": 4}}
    summary, page = trial(tmp_path, [{}, {"gain": 4}], baselines=baselines, requirements=["margins.gain_db > 1"])
    pi, weak, wild = summary["baselines"].values()
    assert pi["margins"]["gain_db"] == pytest.approx(margins(TRACKED, PI)["gain_db"] - 20 * np.log10(2))
    assert (pi["passed"], weak["passed"], wild["passed"]) == (True, True, False)
    assert (weak["margins"]["phase_deg"], weak["margins"]["delay"]) == (180, 1e9)
    assert ["phase margin (deg)", ANY, "unlimited", "no value"] in figure_rows(summary)
    assert "No margins for wild: in scenario 1, the loop comes to no rest" in page
    assert page.count("The Bode plot of scenario") == 2
    json.dumps(summary, allow_nan=False)
