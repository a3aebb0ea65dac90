"""What a trial writes: its signals, its plot and its report."""

import csv

import numpy as np
from matplotlib.figure import Figure

from dqn_core.algorithms.build import build_network
from dqn_core.control.trials.figures import summarize
from dqn_core.control.trials.report import write_report
from dqn_core.control.trials.scenario import simulate_scenario
from dqn_core.control.trials.signal_files import Origin, signal_file
from dqn_core.envs.factory import EnvFactory
from dqn_core.policy.policy import Policy
from dqn_core.spec.task_arguments import Simulate
from tests.support.plant_models import plant_spec


def rows_of(path):
    return list(csv.reader(path.read_text().splitlines()))


def test_a_signal_that_only_a_later_episode_reports_is_kept(tmp_path):
    with signal_file(tmp_path / "a.csv") as write:
        write(Origin("policy", 0, 0), {"time": np.zeros(1), "a": np.ones(1)})
        write(Origin("policy", 0, 1), {"time": np.zeros(1), "b,c": -np.ones(1)})
    assert [row[3:] for row in rows_of(tmp_path / "a.csv")] == [
        ["time", "a", "b,c"],
        ["0.0", "1.0", ""],
        ["0.0", "", "-1.0"],
    ]
    assert [path.name for path in tmp_path.iterdir()] == ["a.csv"]


def test_signals_are_written_exactly_however_long_their_episode(tmp_path):
    values = np.append(np.random.default_rng(0).normal(size=2500) ** 41, [np.inf, -np.inf, np.nan])
    with signal_file(tmp_path / "a.csv") as write:
        write(Origin("NaN", 0, 7), {"time": np.zeros(len(values)), "a": values})
    _, *rows = rows_of(tmp_path / "a.csv")
    assert {tuple(row[:4]) for row in rows} == {("NaN", "0", "7", "0.0")}
    assert [row[4] for row in rows[-3:]] == ["inf", "-inf", ""]
    assert [float(row[4]) for row in rows[:-1]] == values[:-1].tolist()


def test_a_plant_plays_to_its_end_and_its_names_and_units_stay_text(tmp_path, monkeypatch):
    spec = plant_spec({"references": {"=1+1": 1, "$x^$": 2}, "units": {"y": "<b>m</b>"}})
    spec = spec.model_copy(update={"eval": spec.eval.model_copy(update={"max_episode_steps": 5})})
    spaces = EnvFactory(spec.env).spaces()
    weights = {name: value.numpy() for name, value in build_network(spec, spaces).state_dict().items()}
    policy = Policy(spec, spaces, weights)
    response, baselines = {"signal": "y", "reference": "=1+1"}, {"_old": {"kind": "pid", "kp": 1}}
    options = Simulate.model_validate({"episodes": 1, "step_response": response, "baselines": baselines})
    drawn, save = [], Figure.savefig
    monkeypatch.setattr(Figure, "savefig", lambda figure, *a, **k: drawn.append(figure) or save(figure, *a, **k))
    with signal_file(tmp_path / "signals.csv") as write:
        found = simulate_scenario(policy.spec, policy, spec.env, options, 0, {}, tmp_path, write)
    write_report(tmp_path / "report.html", "run", summarize([found]), tmp_path)

    assert found["length_mean"] == 20
    assert "'=1+1" in rows_of(tmp_path / "signals.csv")[0]
    assert "y steady-state error (&lt;b&gt;m&lt;/b&gt;)" in (tmp_path / "report.html").read_text()
    figure, bode = drawn
    assert bode.axes[0].get_legend().get_texts()[-1].get_text().startswith(" _old: gain margin")
    assert {"y (<b>m</b>)", "$x^$"} < {axes.get_ylabel() for axes in figure.axes}
    assert figure.axes[-1].get_xlabel() == "time (s)"
    assert [text.get_text().strip() for text in figure.legends[0].get_texts()] == [
        "policy",
        "_old",
        "reference",
        "settling band",
    ]
