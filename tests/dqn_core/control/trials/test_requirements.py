"""Requirements on a lag whose figures are known in closed form: the figures, the counts, the files and the report."""

import math
import re

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from scipy.stats import binomtest

from dqn_core.control.trials.judging import Tally, confidence_interval
from dqn_core.control.trials.plot import SignalPlot
from dqn_core.control.trials.step_response import StepInfo, onsets, recovery_times
from dqn_core.errors import InputError, SimulatorError
from dqn_core.runs.signoff import number, percent
from dqn_core.spec.reading.load import load_spec
from dqn_core.spec.task_arguments import Simulate
from dqn_core.stages.simulate_command import plan_baselines
from tests.support.controllers import LOADED
from tests.support.plant_models import HERE, LAG

# Held at u = 1, y = gain * (1 - exp(-t / tau)): it settles after tau * ln(50), unless the episode ends first.
OPEN = LAG | {
    "compile": False,
    "solver": "rk4",
    "sample_time": 0.05,
    "parameters": {"gain": 2, "tau": {"min": 0.1, "max": 0.6}},
    "references": {"r": 2},
    "errors": {"e": {"reference": "r", "output": "y"}},
    "units": {"y": "m"},
}
HELD = {"held": f"{__name__}:held"}
DRAW = SignalPlot.draw


def held(time):
    return 1.0


@pytest.fixture(autouse=True)
def no_plots(monkeypatch):
    monkeypatch.setattr(SignalPlot, "draw", lambda *_: None)


def simulate(folder, requirements, plant=OPEN, grid=None, changes=None, **more):
    overrides = {f"env.plant.{key}": value for key, value in (changes or {}).items()}
    spec = load_spec({"env": {"plant": plant}, "agent": {"kind": "sac"}}, overrides)
    arguments = {"requirements": requirements, "baselines": HELD, "episodes": 1} | more
    return plan_baselines(spec, "lag", folder, None, grid or {}, arguments, {}).run(folder)


def worst_values(folder, names, **more):
    found = simulate(folder, [f"{name} < 1e9" for name in names], **more)["baselines"]["held"]
    return [each["worst"] for each in found["requirements"]]


def test_every_signal_has_its_figures_and_every_output_those_of_its_response(tmp_path):
    y = 2 * (1 - np.exp(-np.arange(41) * 0.05 / 0.25))
    expected = {"y.min": 0, "y.max": y[-1], "e.final": 2 - y[-1], "e.rms": np.sqrt(np.mean((2 - y) ** 2))}
    expected |= {"u_change.max": 1, "u_change.final": 0, "reward.final": -(y[-1] ** 2), "y.overshoot": 0}
    expected |= {"y.rise_time": 0.25 * math.log(9), "y.settling_time": 0.25 * math.log(50)}
    found = worst_values(tmp_path, expected, changes={"parameters.tau": 0.25})
    assert found == pytest.approx(list(expected.values()), abs=2e-3)


# At u = 1 it swings as 1 - exp(-0.6 t) (cos wt + ...), with its peak at 1.07 s, between the samples at 0.7 and 1.4 s.
SWINGING = {key: value for key, value in OPEN.items() if key not in ("solver", "states")} | {
    "sample_time": 0.7,
    "parameters": {},
    "outputs": ["y"],
}
SPRING = {"ode": f"{HERE}:spring", "states": ["y", "v"]}


@pytest.mark.parametrize(
    ("model", "baseline"),
    [
        (SPRING, "held"),
        (SPRING | {"compile": True}, "pid"),
        (SPRING | {"solver": "rk4", "substeps": 10}, "held"),
        ({"ode": None, "transfer_function": {"num": 9, "den": [1, 1.2, 9]}}, "held"),
    ],
)
def test_a_limit_that_is_passed_only_between_samples_is_missed(tmp_path, model, baseline):
    plant = SWINGING | model | {"inputs": {"u": {"min": -5, "max": 1}}}  # the PID stays at this limit
    baselines = HELD if baseline == "held" else {"pid": {"kp": 100}}
    found = simulate(tmp_path, ["y.max < 1.45", "e.min > 0.55", "y.min >= 0"], plant, baselines=baselines)
    results, peak = found["baselines"][baseline]["requirements"], 1 + math.exp(-0.6 * math.pi / math.sqrt(8.64))
    assert pd.read_csv(tmp_path / "scenario-0.csv").y.max() < 1.4
    assert [each["worst"] for each in results] == pytest.approx([peak, 2 - peak, 0], abs=4e-3)
    assert [each["passed"] for each in results] == [False, False, True]


def test_the_recovery_time_counts_from_the_disturbance_to_the_settling_band(tmp_path):
    pulse = {"table": {"times": [0, 1, 1.2], "values": [0, "size", 0], "interpolation": "hold"}}
    changes = {"parameters.tau": 0.1, "parameters.size": 0.5, "disturbances.d": pulse}
    (found,) = worst_values(tmp_path, ["y.recovery_time"], changes=changes)
    assert found == pytest.approx(0.2 + 0.1 * math.log((1 - math.exp(-2)) / 0.04), abs=5e-3)
    step = changes | {"disturbances.d": {"step": {"time": 1, "size": "size"}}}
    assert worst_values(tmp_path, ["y.recovery_time"], changes=step) == [None]
    assert worst_values(tmp_path, ["y.recovery_time"], changes=step | {"parameters.size": 0}) == [0]


def test_a_step_that_has_settled_is_not_unsettled_by_a_load_from_which_it_recovers(tmp_path):
    def settling(load_at, values=(0, 0.5, 0), **more):
        pulse = {"times": [0, load_at, load_at + 0.2], "values": values, "interpolation": "hold"}
        changes = {"parameters.tau": 0.1, "disturbances.d.table": pulse}
        return worst_values(tmp_path, ["y.settling_time"], changes=changes, **more)[0]

    assert settling(1) == pytest.approx(0.1 * math.log(50), abs=5e-3)
    assert settling(0.5) > 0.7  # it had only just entered the band
    assert settling(1, values=(0, 0.5, 0.5)) is None
    assert settling(1, step_response={"signal": "y", "reference": "r"}) > 1.2


def test_a_recovery_ends_before_the_next_step_and_without_a_step_takes_the_greatest_error():
    time = np.arange(1000) * 0.01
    reference, dip = np.where(time < 8, 1.0, 3.0), np.where(time >= 2, 0.5 * np.exp(-4 * (time - 2)), 0)
    assert onsets(reference) == [800]
    assert recovery_times(time, 1 - dip, reference, [200], [], 0.02) == pytest.approx([math.log(50) / 4], abs=1e-3)
    found = recovery_times(time, 1 - dip, reference, [200], [StepInfo(0, 0, 1), StepInfo(8, 1, 3)], 0.02)
    assert found == pytest.approx([math.log(25) / 4], abs=1e-3)


def test_each_episode_is_judged_and_the_files_and_the_report_say_what_it_drew(tmp_path):
    found = simulate(tmp_path, ["y.settling_time < 1.5", "y.max <= 2"], episodes=40)["baselines"]["held"]
    rows = pd.read_csv(tmp_path / "episodes-0.csv")
    settling = rows.tau * math.log(50)
    good, settled = int((settling < 1.5).sum()), int(rows["y.settling_time"].count())
    assert 0 < good < settled < 40
    np.testing.assert_array_equal(rows.passed, settling < 1.5)
    np.testing.assert_allclose(rows["y.settling_time"].dropna(), settling[settling < 1.95], atol=5e-3)
    assert set(rows.missed.dropna()) == {"y.settling_time < 1.5"}
    first, second = found["requirements"]
    assert (first["met"], first["missing"], first["passed"], second["passed"]) == (good, 40 - settled, False, True)
    assert (first["worst"], first["unit"], second["unit"]) == (pytest.approx(rows["y.settling_time"].max()), "s", "m")
    assert (found["passed"], found["pass_rate"]) == (False, good / 40)
    assert found["pass_rate_interval"] == pytest.approx(binomtest(good, 40).proportion_ci())
    failing = rows.tau[rows.passed == 0]
    assert found["parameter_ranges"]["y.settling_time < 1.5"]["tau"] == pytest.approx([failing.min(), failing.max()])
    assert all(each["parameters"] == {"tau": pytest.approx(failing[each["episode"]])} for each in found["failures"])

    page = (tmp_path / "report.html").read_text()
    assert page.index("FAILED") < page.index("<table>") < page.index("&lt; 1.5 s") < page.index("<h2>")
    assert f"reached in {settled} of 40" in page
    assert "never" not in page
    assert f"tau\xa0=\xa0{found['failures'][0]['parameters']['tau']:.4g}" in page


def test_the_pass_rate_must_hold_in_each_scenario_and_for_all_requirements_together(tmp_path):
    grid = {"env.kwargs.gain": [2, 2.01, 3]}
    found = simulate(tmp_path, ["y.max < 2.5"], grid=grid, episodes=4, pass_rate=0.6)["baselines"]["held"]
    assert (found["passed"], found["pass_rate"]) == (False, 8 / 12)
    assert found["verdict"].endswith("the pass rate of scenario 2 is 0%, below 60%")
    assert found["pass_rate_interval"] == confidence_interval(8 / 12, 4)  # the scenarios share their draws

    def judged(pass_rate):
        tally = Tally(Simulate(requirements=["a.max < 1", "a.max > -1"], pass_rate=pass_rate), None, None)
        for values in [[2], [0, -2], *[[0]] * 98]:
            tally.add({"a.max": values}, {}, False)
        return tally.figures()

    assert judged(0.98)["passed"]
    assert [each["passed"] for each in judged(0.99)["requirements"]] == [True, True]
    assert judged(0.99)["verdict"].startswith("the requirements hold together in 98 of 100 episodes")


def test_a_common_failure_does_not_crowd_out_a_rare_one():
    tally = Tally(Simulate(requirements=["a.max < 1", "b.max < 1"]), None, None)
    for episode in range(50):
        tally.add({"a.max": [episode], "b.max": [1.1 if episode == 0 else 0]}, {"p": episode}, False)
    assert [each["episode"] for each in tally.figures()["failures"]] == [0, *range(49, 40, -1)]
    ranges = {"all episodes": [0, 49], "a.max < 1": [1, 49], "b.max < 1": [0, 0]}
    assert tally.figures()["parameter_ranges"] == {group: {"p": ends} for group, ends in ranges.items()}


@pytest.mark.parametrize(
    ("margins", "results"),
    [
        ({"stable": True, "gain_db": 7.0}, [True, True]),
        ({"stable": True, "gain_db": 5.0}, [False, True]),
        ({"stable": False, "gain_db": 7.0}, [False, False]),
        (None, [False, False]),
    ],
)
def test_margins_that_are_missing_or_unstable_fail(margins, results):
    tally = Tally(
        Simulate(requirements=["margins.gain_db > 6", "margins.stable == true"], pass_rate=0.1), None, margins
    )
    tally.add({}, {}, False)
    assert [each["passed"] for each in tally.figures()["requirements"]] == results
    assert tally.figures()["passed"] == all(results)


def test_a_plant_that_fails_or_runs_away_fails_every_requirement(tmp_path, caplog):
    failing = {"fail": {"limits": {"y": {"max": 1}}, "reward": -1}}
    assert worst_values(tmp_path, ["y.min", "u.max"], changes=failing) == [None, None]
    assert "the plant failed" in (tmp_path / "report.html").read_text()
    exploding = {"ode": f"{HERE}:squared", "parameters.gain": {"min": -1, "max": "tau"}, "parameters.tau": 3}
    found = simulate(tmp_path, ["y.max < 1e30"], changes=exploding, episodes=8)["baselines"]["held"]
    assert 0 < found["terminated"] == 8 - found["episodes_passed"] < 8
    assert caplog.text.count("Every such episode fails") == 1
    with pytest.raises(SimulatorError, match="Scenario 0, held, episode"):
        simulate(tmp_path, [], changes=exploding, episodes=8)


def test_a_compiled_plant_is_judged_as_the_one_in_python(tmp_path):
    def judge(**changes):
        given = {"baselines": {"pid": {"kp": 0.5, "ki": 1}}, "episodes": 6, "format": None}
        simulate(tmp_path, ["y.max < 2.2", "y.overshoot < 30"], LOADED, changes=changes, **given)
        return pd.read_csv(tmp_path / "episodes-0.csv")

    pd.testing.assert_frame_equal(alone := judge(compile=False), judge(), atol=1e-5)
    assert set(alone.passed) == {0, 1}


def test_the_plot_shows_the_limits_on_the_worst_episode(tmp_path, monkeypatch):
    drawn = []
    monkeypatch.setattr(SignalPlot, "draw", DRAW)
    monkeypatch.setattr(Figure, "savefig", lambda figure, *_, **__: drawn.append(figure))
    requirements = ["y.overshoot < 5", "y.settling_time < 1.5", "u.max < 3", "e.rms < 9"]
    simulate(tmp_path, requirements, changes={"parameters.tau.max": 0.45}, episodes=6, plot=["y"])
    worst = pd.read_csv(tmp_path / "episodes-0.csv").tau.idxmax()
    _, y, _, u, _, e = drawn[0].axes

    def limits(axes):
        return [line.get_xydata().tolist() for line in axes.get_lines() if line.get_label().strip() == "limit"]

    assert y.get_title() == f"episode {worst}, held's worst"
    assert limits(y) == [[[0, 2.1], [2, 2.1]], [[1.5, 0], [1.5, 1]]]
    assert limits(u) == [[[0, 3], [2, 3]]]
    assert [text.get_text() for text in e.texts] == ["RMS < 9"]


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ("yy.max < 1", "no signal 'yy'. Did you mean 'y'?"),
        ("y.overshot < 1", "no figure 'overshot'. Did you mean 'overshoot'?"),
        ("margins.gain > 6", "Did you mean 'gain_db'?"),
        ("margin.gain_db > 6", "Write margins.gain_db"),
        ("e.overshoot < 1", "Write y.overshoot."),
        ("u.overshoot < 1", "'u' follows no reference"),
        ("y.recovery_time < 1", "nothing to recover from"),
        ("overshoot < 5", "must read SIGNAL.FIGURE OP NUMBER"),
        ([{"y.max": 5}], "must read SIGNAL.FIGURE OP NUMBER"),
        ("y.overshoot < 5%", "one number, with a point and no unit"),
        ("y.max < 1e999", "one number"),
        ("y.max == 1", "Use one of < <= > >="),
        ("0 < y.max < 1", "more than one comparison"),
    ],
)
def test_a_requirement_that_cannot_be_judged_is_refused(tmp_path, given, message):
    with pytest.raises(InputError, match=re.escape(message)):
        simulate(tmp_path, given)
    assert not list(tmp_path.iterdir())


def test_a_figure_never_reads_like_the_limit_that_it_is_not():
    assert [number(4.99996, 5), number(5.0, 5), number(1.23456, 5)] == ["4.99996", "5", "1.235"]
    assert [number(12_345.6), number(12_345.3, 12_345)] == ["12,346", "12345.3"]
    assert percent(0.99999) == "99.999%"
