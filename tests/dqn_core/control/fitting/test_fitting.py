"""Fitting a model's parameters to logs whose true values are known."""

import numpy as np
import pytest
from scipy import io, signal

from dqn_core.control.fitting.uncertainty import separation, standard_errors
from dqn_core.errors import InputError
from tests.support.fit_logs import HEATER, TIMES, fitted, lag_log, write_log
from tests.support.fmus import compile_lag, lag_fmu
from tests.support.plant_models import LAG, episode, make


@pytest.fixture
def path(tmp_path):
    return tmp_path / "log.csv"


def assert_finds(result, **truth):
    for name, value in truth.items():
        assert abs(result.parameters[name] - value) < 4 * result.standard_errors[name] < 0.2 * abs(value), name
    assert result.fit_percent > 95
    assert result.unfelt == result.confounded == []


@pytest.mark.parametrize("guess", [(200, 0.005, 3), (-0.02, 50, 0), (0, 1, 0)])
def test_gain_lag_and_a_dead_time_between_samples_are_found_from_poor_guesses(path, guess):
    guesses = {"parameters": dict(zip(("gain", "lag", "dead"), guess, strict=True))}
    result = fitted(write_log(path, lag_log(dead=0.73)), "gain,lag,dead", guesses)
    assert_finds(result, gain=2, lag=0.5, dead=0.73)
    assert result.start == "spec"


def test_the_fitted_model_is_the_one_that_is_trained_on(path):
    model = {"transfer_function": {"num": [0.3, "gain"], "den": [0.1, "lag", 1], "delay": "dead"}, "duration": 6}
    plant = HEATER | model | {"inputs": {"u": {"min": -5, "max": 5, "rate": 9, "delay": 0.2, "initial": 1}}}
    actions, truth = lag_log(seed=1)["u"][:61], {"gain": 2, "lag": 0.5, "dead": 0.33}
    upcoming = iter(actions)
    played = episode(make(plant=plant, kwargs=truth), lambda _: next(upcoming))
    write_log(path, {"time": played["time"], "u": actions, "y": played["y"]})
    changes = {"parameters": {"gain": 1.5, "lag": 0.6, "dead": 0.36}}
    assert fitted(path, "gain,lag,dead", changes, plant).parameters == pytest.approx(truth, rel=1e-5)


def test_parameters_may_differ_by_many_orders_of_magnitude(path):
    write_log(path, lag_log(TIMES * 1e-6, gain=2e7, lag=5e-7))
    changes = {"sample_time": 1e-7, "parameters": {"gain": 1e6, "lag": 1e-5}}
    assert_finds(fitted(path, "gain,lag", changes), gain=2e7, lag=5e-7)


def test_a_resonance_is_found_from_a_frequency_that_is_far_off(path):
    times = np.arange(400) / 10
    y = signal.step(([25], [1, 0.1, 25]), T=times)[1] + 0.01 * np.random.default_rng(0).standard_normal(400)
    model = {"transfer_function": {"num": "k", "den": [1, "c", "k"]}, "parameters": {"k": 4, "c": 0.02}}
    write_log(path, {"time": times, "u": np.ones(400), "y": y})
    assert_finds(fitted(path, "k,c", plant=HEATER | model), k=25, c=0.1)


def test_an_unstable_plant_is_fitted_from_a_log_of_its_closed_loop(path):
    growth, reference = np.exp(0.3), lag_log()["u"][:72] / 3
    y = signal.lfilter([0, 2 * (growth - 1)], [1, growth - 2], reference)
    write_log(path, {"time": TIMES[:72], "u": 3 * (reference - y) / 4, "y": y.round(2)})
    result = fitted(path, "gain,lag", {"transfer_function.den": [1, "-lag"], "parameters": {"gain": 5, "lag": 2}})
    assert_finds(result, gain=8, lag=3)


def test_episodes_that_do_not_start_at_rest_get_initial_states_of_their_own(path):
    result = fitted(write_log(path, lag_log(start=5), lag_log(start=-8, seed=1)), "gain,lag")
    assert_finds(result, gain=2, lag=0.5)
    assert result.initial_states == pytest.approx([5, -8], abs=0.05)


def test_a_step_from_another_level_is_seen_in_a_repeated_first_time(path):
    y = 21 + 2 * (3 - 2 * np.exp(-TIMES / 0.5))
    write_log(path, {"time": np.r_[0, TIMES], "u": np.r_[1, 0 * TIMES + 3], "y": np.r_[y[0], y].round(2)})
    changes = {"transfer_function.offset": "room", "parameters.room": 0}
    assert_finds(fitted(path, "gain,lag,room", changes), gain=2, lag=0.5, room=21)


@pytest.mark.parametrize("times", [TIMES / 4, TIMES * 2.5, np.cumsum(np.random.default_rng(0).uniform(0.02, 0.2, 100))])
def test_times_need_not_be_the_plants_samples(path, times):
    assert_finds(fitted(write_log(path, lag_log(times, dead=0.23)), "gain,lag,dead"), gain=2, lag=0.5, dead=0.23)


def test_gaps_empty_cells_and_spikes_do_no_harm(path, caplog):
    log = {name: np.delete(values, range(35, 50)) for name, values in lag_log().items()}  # it hides a change of u
    log["y"][[5, 6, 70]], log["y"][60], log["u"][10] = np.nan, -999, np.nan
    assert_finds(fitted(write_log(path, log), "gain,lag"), gain=2, lag=0.5)
    assert "afresh after each gap, 1 in all (first: before row 37" in caplog.text
    assert "spikes are left out, 1 in all" in caplog.text


@pytest.mark.parametrize("key", ["inputs.u.delay", "outputs.y.delay"])
def test_the_delay_of_an_instrument_becomes_whole_samples(path, key):
    changes = {"transfer_function.delay": 0, key: "dead"}
    result = fitted(write_log(path, lag_log(dead=0.7)), "gain,lag,dead", changes, HEATER | {"outputs": {"y": {}}})
    assert result.parameters["dead"] == 0.7
    assert_finds(result, gain=2, lag=0.5)


def test_a_logged_disturbance_drives_the_model_and_a_rate_limit_holds(path):
    log = lag_log()
    write_log(path, log | {"u": 0 * TIMES, "load": log["u"]})
    assert_finds(fitted(path, "gain,lag", {"disturbances.load": 0}), gain=2, lag=0.5)
    ramp = np.minimum(0.07 * np.arange(1, 101), 3)
    y = signal.lsim(([2], [0.5, 1]), ramp, TIMES, interp=False)[1].round(2)
    write_log(path, {"time": TIMES, "u": 0 * TIMES + 3, "y": y})
    assert_finds(fitted(path, "lag,slew", {"inputs.u.rate": "slew", "parameters": {"gain": 2, "slew": 1}}), slew=0.7)


def test_parameters_that_the_log_cannot_tell_apart_or_does_not_feel_are_named(path, caplog):
    changes = {"transfer_function.num": [["gain"], ["valve"]], "references.r": "goal"}
    changes |= {"parameters.valve": 1, "parameters.goal": 7}
    result = fitted(write_log(path, lag_log()), "gain,goal,lag,valve", changes)
    assert (result.unfelt, result.confounded) == (["goal"], [["gain", "valve"]])
    assert [name for name, error in result.standard_errors.items() if error] == ["lag"]
    assert result.parameters["goal"] == 7
    assert result.parameters["gain"] * result.parameters["valve"] == pytest.approx(2, rel=0.01)
    assert "cannot tell gain and valve apart" in caplog.text
    assert "does not feel 'goal'" in caplog.text


def test_the_fit_percent_is_of_rows_that_were_held_out(path):
    """A load that lasts one block of rows can be fitted to them, but not predicted from the others."""
    log = lag_log(lag=0.02)
    log["y"][52:58] += 4
    pulse = {"table": {"times": [0, 5.1, 5.7], "values": [0, "size", 0], "interpolation": "hold"}}
    result = fitted(
        write_log(path, log), "gain,size", {"disturbances.d": pulse, "parameters": {"lag": 0.02, "size": 1}}
    )
    assert result.parameters["size"] == pytest.approx(2, rel=0.02)
    assert result.fit_percent < 90


def test_an_ode_and_an_fmu_are_fitted_like_a_transfer_function(path, tmp_path):
    write_log(path, lag_log(TIMES[:45], start=3))
    fmu = LAG | {"ode": None, "fmu": lag_fmu(tmp_path / "lag.fmu", compile_lag(tmp_path))}
    assert_finds(fitted(path, "gain,tau", {"parameters": {"gain": 1, "tau": 1}}, LAG), gain=2, tau=0.5)
    assert_finds(fitted(path, "tau", {"parameters.tau": 1}, fmu), tau=0.5)
    with pytest.raises(InputError, match=r"parameters\.gain: lag\.fmu's Integer cannot be"):
        fitted(path, "gain", plant=fmu)


def test_a_sheet_as_people_save_it_and_a_mat_file_give_the_same_fit(path, tmp_path):
    log = lag_log()
    expected = fitted(write_log(path, log), "gain,lag").parameters
    rows = (f"{t * 1000:.0f};{u};{y}".replace(".", ",") for t, u, y in zip(*log.values(), strict=True))
    path.write_text("\r\n".join(["Step test;;", "", "Time [ms];U;Fühler", *rows]), encoding="cp1252")
    assert fitted(path, "gain,lag", columns={"y": "Fühler"}).parameters == pytest.approx(expected)
    io.savemat(tmp_path / "log.mat", log)
    assert fitted(tmp_path / "log.mat", "gain,lag").parameters == pytest.approx(expected)


@pytest.mark.parametrize(
    ("changes", "names", "message"),
    [
        ({}, "gian", "'gian' is not in env.plant.parameters.*Did you mean 'gain'"),
        ({"y": None}, "gain", "has no 'y' column"),
        ({"u": None}, "gain", "has no 'u' column"),
        ({"y": 0 * TIMES}, "gain", "'y' never changes"),
        ({"y": np.where(TIMES < 0.5, TIMES, np.nan)}, "gain", "'y' has 5 readings, and needs 12"),
        ({"y": np.where(TIMES == 1, np.inf, TIMES)}, "gain", "row 12.* is infinite"),
        ({"u": 0 * TIMES + 50}, "gain", "is 50, outside the -5 to 5 of env.plant.inputs.u"),
        ({"u": TIMES * np.nan}, "gain", "column 'u' is empty, and so is the rest"),
        ({"time": TIMES[::-1]}, "gain", "oldest first"),
        ({"time": TIMES.round()}, "gain", "Save the times with all their digits"),
        ({"time": TIMES * 1000}, "gain", "If its times are not seconds"),
    ],
)
def test_a_log_that_cannot_be_fitted_is_refused(path, changes, names, message):
    log = {name: values for name, values in (lag_log() | changes).items() if values is not None}
    with pytest.raises(InputError, match=message):
        fitted(write_log(path, log), names)


@pytest.mark.parametrize("memory", [0, 0.9])
def test_standard_errors_match_the_scatter_of_repeated_tests(memory):
    t, rng = np.arange(200.0), np.random.default_rng(0)
    slopes = np.c_[1 - np.exp(-t / 40), t / 40 * np.exp(-t / 40)]
    influences, found = np.transpose([separation(slopes, index).influence for index in range(2)]), []
    for _ in range(7):
        noise = signal.lfilter([np.sqrt(1 - memory**2)], [1, -memory], rng.standard_normal(300))[100:]
        errors = (noise - slopes @ influences.T @ noise)[:, None]
        found.append(
            standard_errors(errors, np.isfinite(errors), slopes[:, None], influences[:, None], np.c_[0 * t, t])
        )
    exact = np.sqrt(np.diag(influences.T @ memory ** np.abs(t - t[:, None]) @ influences))
    assert np.median(found, axis=0) == pytest.approx(exact, rel=0.3)
