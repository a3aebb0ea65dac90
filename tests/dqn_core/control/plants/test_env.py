import re

import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env
from PIL import Image

import dqnflow
from dqn_core.errors import InputError
from dqn_core.policy.gif import record_gif
from dqn_core.spec.evaluation import EvalSpec, GifSpec
from dqnflow.launch import create_run
from tests.support.plant_models import HERE, LAG, TRACKING, episode, make, plant_spec, response
from tests.support.runs import NO_REPORTS, history, interrupted, train

T = np.arange(21) / 10


def test_an_action_is_saturated_then_rate_limited_then_delayed():
    found = response({"inputs.u": {"rate": 20, "delay": 0.2, "initial": -1}}, 9)
    assert found["u"][:7].tolist() == [-1, -1, -1, 1, 3, 5, 5]
    assert found["measured.u"][:3].tolist() == [-1, 5, 5]


def test_delays_shift_the_closed_form():
    found = response({"inputs.u.delay": 0.3, "outputs.y.delay": 0.2})
    assert found["y"] == pytest.approx(2 - 2 * np.exp(-2 * (T - 0.3).clip(0)), abs=2e-5)
    assert found["measured.y"] == pytest.approx(2 - 2 * np.exp(-2 * (T - 0.5).clip(0)), abs=2e-5)


def test_noise_is_on_the_reading_alone():
    found = response({"outputs.y.noise": 0.3, "duration": 200, "solver": "rk4"}, 0)
    assert not found["y"].any()
    assert not found["reward"].any()
    assert found["observation"].std() == pytest.approx(0.3, rel=0.05)


@pytest.mark.parametrize(
    ("waveform", "expected"),
    [
        ("-gain", -2 + 0 * T),
        ({"constant": 1, "step": {"time": 0.7, "size": "gain"}}, 1 + 2 * (np.arange(21) >= 7)),
        ({"ramp": {"time": 0.5, "slope": 2, "until": 1.5}}, (2 * T - 1).clip(0, 2)),
        ({"sine": {"amplitude": 3, "frequency": "tau", "phase": np.pi / 2}}, 3 * np.cos(np.pi * T)),
        ({"table": {"times": [0.5, 1, 1.5], "values": [1, "gain", 0]}}, np.interp(T, [0.5, 1, 1.5], [1, 2, 0])),
        ({"table": {"times": [0.5, 1], "values": [1, 4], "interpolation": "hold"}}, np.where(T < 1, 1, 4)),
    ],
)
def test_waveforms(waveform, expected):
    found = response({"references.r": waveform, "disturbances.d": waveform})
    assert found["r"] == pytest.approx(expected)
    assert found["d"] == pytest.approx(expected)
    assert "measured.d" not in found


def test_a_disturbance_acts_from_its_time_on():
    found = response({"disturbances.d.step": {"time": 1, "size": 3}}, 0)
    assert found["y"] == pytest.approx(6 - 6 * np.exp(-2 * (T - 1).clip(0)), abs=1e-4)


def test_parameters_are_drawn_at_each_reset():
    drawn = {
        "gain": {"min": "-width", "max": 3},
        "tau": {"nominal": 2, "spread": "width"},
        "start": {"nominal": 1, "std": 0.2},
        "width": 0.1,
    }
    env = make({"parameters": drawn, "states.y": "start"}, {"width": 0.5})
    infos = [env.reset(seed=0 if index == 0 else None)[1] for index in range(600)]
    gain, tau, start = (np.array([info["parameters"][name] for info in infos]) for name in ("gain", "tau", "start"))
    assert [gain.min(), gain.max(), tau.min(), tau.max()] == pytest.approx([-0.5, 3, 1, 3], abs=0.05)
    assert [start.mean(), start.std()] == pytest.approx([1, 0.2], abs=0.02)
    moved = start[-1] * np.exp(-0.1 / tau[-1]) + gain[-1] * (1 - np.exp(-0.1 / tau[-1]))
    assert env.step([1])[0] == pytest.approx([moved], abs=1e-5)


def test_a_seed_gives_the_same_scenarios_whatever_the_controller_does_or_is_fixed():
    def second_episode(control, kwargs):
        env = make(TRACKING | {"fail": {"limits": {"y": {"max": 4}}, "reward": -9}}, kwargs)
        return len(episode(env, control, seed=3)["time"]), episode(env, control / 10, seed=None)

    (long, calm), (short, wild) = second_episode(0, {}), second_episode(5, {"tau": 0.3})
    assert short < long
    assert (calm["r"] == wild["r"]).all()
    assert calm["measured.y"] - calm["y"] == pytest.approx(wild["measured.y"] - wild["y"])


def test_errors_and_integrals_are_of_what_is_measured_and_the_reward_of_what_is_true():
    found = response(TRACKING, lambda measured: 0.2 + measured["u"] / 2, kwargs={"goal": 2})
    error = found["r"] - found["measured.y"]
    integral = np.minimum(np.append(0, np.cumsum(error[:-1]) / 10), 0.4)
    expected = np.column_stack([error, integral, found["measured.y"], found["u"]])
    np.testing.assert_allclose(found["observation"], expected, atol=1e-6)
    assert integral[-1] == 0.4
    cost = (found["r"] - found["y"])[1:] ** 2 + 0.1 * found["u"][1:] ** 2 + 0.2 * np.diff(found["u"]) ** 2
    assert found["reward"] == pytest.approx(-cost)


def test_errors_beyond_the_band_are_not_integrated():
    steps = {"table": {"times": [0, 0.2, 0.4], "values": [1, -9, -2], "interpolation": "hold"}}
    found = response({"references.r": steps, "errors.e": {"reference": "r", "output": "y", "integral_band": 2}}, 0)
    assert found["e_integral"][:7] == pytest.approx([0, 0.1, 0.2, 0.2, 0.2, 0, -0.2])


def test_a_reward_function_adds_to_the_weights():
    found = response({"reward.function": f"{HERE}:distance"})
    assert found["reward"] == pytest.approx(-(found["y"] ** 2 + 2 * abs(found["y"] - 1))[1:])


@pytest.mark.parametrize(
    ("fail", "steps"),
    [({"limits": {"y": {"min": -1, "max": 1}}}, 4), ({"function": f"{HERE}:is_late"}, 6), ({}, 20)],
)
def test_an_episode_ends_by_failing_or_with_its_duration(fail, steps):
    env = make({"fail": fail | {"reward": -50}})
    env.reset()
    *before, last = (env.step([1]) for _ in range(steps))
    assert not any(result[2] or result[3] for result in before)
    assert last[2:4] == (bool(fail), not fail)
    assert last[1] == pytest.approx(-(last[0][0] ** 2) - 50 * bool(fail))


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_gymnasium_accepts_it():
    check_env(make(TRACKING, render=True).unwrapped)


@pytest.mark.parametrize(
    ("changes", "kwargs", "message"),
    [
        ({"fmu": "lag.fmu"}, {}, "needs exactly one model"),
        ({"states": []}, {}, "an ode needs states"),
        ({"outputs": ["z"]}, {}, "outputs: 'z' is no state"),
        ({"references.u": 1}, {}, "two signals are named 'u'"),
        ({"units.yy": "m"}, {}, "units: 'yy' is no signal. Did you mean 'y'?"),
        ({"units.y": "m\ns"}, {}, "env.plant.units.y: must be a unit"),
        ({"units.time": "min"}, {}, "time is always in seconds"),
        ({"observe": ["yy"]}, {}, "observe: 'yy' is no signal. Did you mean 'y'?"),
        ({"reward.weights.speed": 1}, {}, "reward.weights: 'speed' is no signal"),
        ({"reward.weights.y": -1}, {}, "env.plant.reward.weights.y: must be greater than or equal to 0"),
        ({"errors.e": {"reference": "r", "output": "y"}}, {}, "errors.e.reference: 'r' is no reference"),
        ({"fail.limits.y.max": 1}, {}, "env.plant.fail.reward: is missing"),
        ({"inputs.u.max": -5}, {}, "env.plant.inputs.u: min must be below max"),
        ({"inputs.u.dealy": 1}, {}, "env.plant.inputs.u.dealy: unknown key. Did you mean 'delay'?"),
        ({"inputs.u.delay": 0.15}, {}, "inputs.u.delay: 0.15 s is not a whole number of samples"),
        ({"outputs.y.noise": "-tau"}, {}, "outputs.y.noise cannot be negative"),
        ({"outputs.y.noise": "0,5"}, {}, "decimal comma"),
        ({"outputs.y.noise": [1]}, {}, "env.plant.outputs.y.noise: must be a number or the name of a parameter"),
        ({"states.y": "2 * tau"}, {}, "states.y: '2 * tau' is neither a number nor a parameter"),
        ({"references.r.table": {"times": [1, 1], "values": [0, 1]}}, {}, "times must rise"),
        ({"parameters": {"tau": "gain", "gain": "tau"}}, {}, "in a circle: gain → tau → gain"),
        ({"parameters.tau": {"min": 1}}, {}, "env.plant.parameters.tau: a drawn parameter is {min, max}"),
        ({"parameters.tau": {"min": 2, "max": 1}}, {}, "min (2) is above max (1)"),
        ({}, {"gian": 1}, "env.kwargs: 'gian' is not in env.plant.parameters. Did you mean 'gain'?"),
        ({}, {"gain": [1]}, "env.kwargs.gain: must be a number"),
        ({}, {"gain": {"min": 1}, "tau": 1}, "env.kwargs.gain: a drawn parameter is"),
    ],
)
def test_mistakes_are_refused_by_name(changes, kwargs, message):
    with pytest.raises(InputError, match=re.escape(message)):
        make(changes, kwargs)


def test_it_resumes_exactly_runs_in_workers_and_has_a_plot_as_its_gif(workspace, tmp_path):
    spec = plant_spec(TRACKING | {"inputs.u.delay": 0.1}, plant={**LAG, "duration": 2.3}).to_json()
    small = NO_REPORTS | {"device": "cpu", "env.count": 2, "network.hidden": [8], "replay.prefill": 40}
    small |= {"train.epoch_steps": 70, "stop.steps": 180, "eval.episodes": 1}
    straight = train(workspace, spec, small | {"env.workers": 1}, "straight")
    resumed = create_run(workspace, spec, "resumed", small)
    assert interrupted(resumed) > 2
    assert history(resumed) == history(straight)

    policy = dqnflow.load_policy("resumed", home=workspace.home)
    assert record_gif(policy, tmp_path / "plot.gif", GifSpec(stride=4), EvalSpec(), 0).steps == 23
    with Image.open(tmp_path / "plot.gif") as gif:
        drawn = []
        for index in (0, gif.n_frames - 1):
            gif.seek(index)
            red, _, blue = np.moveaxis(np.array(gif.convert("RGB"), int), -1, 0)
            drawn.append(np.flatnonzero((blue - red > 100).any(0)).max())
    assert drawn[0] < 100 < 380 < drawn[1]  # the curves grow across the picture


def test_a_unit_carries_over_to_the_signals_that_are_made_from_it():
    plant = plant_spec(TRACKING | {"units": {"y": "rad/s", "u": 1}}).env.plant
    units = {name: plant.unit_of(name) for name in [*plant.signal_names, *plant.changes]}
    shared = dict.fromkeys(["y", "r", "e"], "rad/s")
    assert units == shared | {"time": "s", "u": "1", "u_change": "1", "e_integral": "(rad/s)*s"}
    assert plant_spec(TRACKING).env.plant.unit_of("e_integral") is None
