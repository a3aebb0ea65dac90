"""Compiled plants against the same plants in Python, many episodes against one, and gradients against differences."""

import math

import numpy as np
import pytest
from scipy.integrate import solve_ivp

from dqn_core.control.plants.batch import PlantBatch
from dqn_core.control.plants.columns import Status
from dqn_core.control.plants.episodes import Episodes
from dqn_core.control.plants.tape import Tape
from dqn_core.errors import InputError, SimulatorError
from dqnflow.launch import create_run
from tests.support.plant_models import LAG, TRACKING, episode, make, plant_spec
from tests.support.runs import NO_REPORTS, history, interrupted, train

INSTRUMENTS = TRACKING | {
    "compile": True,
    "parameters.wait": {"min": 0, "max": 0.3},
    "inputs.u": {"min": -5, "max": 5, "rate": 30, "delay": 0.6, "initial": 0.5},
    "outputs.y.delay": "wait",
    "references.r.sine": {"amplitude": 0.1, "frequency": 2},
    "references.r.table": {"times": [0.5, 1, 1.5], "values": [0, "goal", -1]},
    "disturbances.d": {"ramp": {"time": 1, "slope": 0.5, "until": 1.4}},
    "fail": {"limits": {"y": {"min": -2, "max": 2.5}}, "reward": -50},
}
DEAD_TIME = {"num": ["gain"], "den": ["tau", 1], "delay": "wait"}
MODELS = {
    "rk4": {"solver": "rk4", "substeps": 3, "states.y": 0},
    "lsoda": {"states.y": 0},
    "transfer_function": {"ode": None, "transfer_function": DEAD_TIME},
}
ACTIONS = np.random.default_rng(0).uniform(-5, 6, (20, 16, 1)) * np.linspace(0.2, 1, 16)[:, None]


STATELESS = LAG | {"states": {}, "outputs": {"y": {}}}


def batch_of(changes, plant=STATELESS):
    return PlantBatch(plant_spec(changes, plant=plant).env.plant)


@pytest.fixture(scope="module", params=MODELS)
def changes(request):
    return INSTRUMENTS | MODELS[request.param]


def test_many_compiled_episodes_are_those_that_python_plays_one_by_one(changes):
    batch, env = batch_of(changes), make(changes | {"compile": False}, plant=STATELESS)
    episodes = Episodes(batch, range(16))
    signals = episodes.play(ACTIONS)
    assert batch.obstacle is None
    assert set(episodes.status) == {Status.FINISHED, Status.FAILED}
    for seed, length in enumerate(episodes.lengths):
        actions = iter(ACTIONS[:, seed])
        alone = episode(env, lambda _, actions=actions: next(actions), seed)
        expected = np.transpose([alone[name] for name in batch.signal_names])
        assert signals[: length + 1, seed] == pytest.approx(expected, abs=2e-5)
        assert (signals[length:, seed] == signals[length, seed]).all()
        assert episodes.returns[seed] == pytest.approx(alone["reward"].sum(), rel=1e-4)
        assert episodes.observations[seed] == pytest.approx(alone["observation"][-1], abs=2e-5)


def test_the_gradient_by_the_actions_is_that_of_differences(changes):
    tape = Tape(batch_of(changes), 16, 20)

    def played(actions):
        tape.reset(1)
        results = [tape.step(each) for each in actions]
        return sum(seen.sum(axis=1) + reward + margins[:, 0] for seen, reward, _, margins in results)

    direction = 1e-6 * np.random.default_rng(1).standard_normal(ACTIONS.shape)
    expected = (played(ACTIONS + direction) - played(ACTIONS - direction)) / 2
    played(ACTIONS)
    found = np.array([tape.back(np.ones((16, 4)), np.ones(16), np.tile([1, 0], (16, 1))) for _ in ACTIONS])[::-1]
    assert set(tape.status) == {Status.FINISHED, Status.FAILED}
    assert (found * direction).sum(axis=(0, 2)) == pytest.approx(expected, rel=1e-4)


def test_a_tape_goes_on_exactly_from_its_state(changes):
    first, second = (Tape(batch_of(changes), 16, 20) for _ in range(2))
    first.reset(3)
    first.step(ACTIONS[0])
    second.load_state(first.state())
    assert np.array_equal(first.step(ACTIONS[1])[0], second.step(ACTIONS[1])[0])


def test_given_parameters_replace_draws_and_are_checked():
    batch = batch_of(TRACKING | {"parameters.late": {"min": 0, "max": 0.2}, "inputs.u.delay": "late"}, LAG)
    given = {"gain": [1, 3], "tau": 0.5, "late": 0}
    episodes = Episodes(batch, count=2, parameters=given, noise=False)
    episodes.play(np.ones((20, 2, 1)))
    assert episodes.measured[:, 0] == pytest.approx(np.array([1, 3]) * (1 - math.exp(-4)), rel=1e-5)
    with pytest.raises(InputError, match="outside the range of its parameter, 'late'"):
        Episodes(batch, count=2, parameters={"late": [0.1, 0.5]})
    with pytest.raises(InputError, match="noise cannot be negative"):
        Episodes(batch, count=2, parameters={"noise": [0.1, -1]})


def van_der_pol(t, x, u, p):
    if abs(x[0]) > 50:
        raise ValueError("too far")
    return [x[1], p.mu * ((1 - x[0] ** 2) * x[1] - x[0] + u[0] + 0.1 * math.sin(3 * t)) + p.blast * x[1] ** 2]


OSCILLATOR = LAG | {"ode": f"{__name__}:van_der_pol", "compile": True, "sample_time": 0.25, "states": {"y": 2, "v": 0}}
OSCILLATOR |= {"parameters": {"mu": 1, "blast": 0}}


@pytest.mark.parametrize("mu", [1, 1e3, 1e6])
def test_the_adaptive_solver_and_its_gradient_hold_however_stiff_the_plant(mu):
    tape = Tape(batch_of({"parameters.mu": mu}, OSCILLATOR), 1, 3)  # it never falls back on Python
    actions, p = np.array([0.3, -0.2, 0.5]), type("P", (), {"mu": mu, "blast": 0})

    def exact(actions):
        x = [2, 0]
        for start, action in zip([0, 0.25, 0.5], actions, strict=True):
            span = start, start + 0.25
            x = solve_ivp(van_der_pol, span, x, "LSODA", args=([action], p), rtol=1e-11, atol=1e-12).y[:, -1]
        return x

    tape.reset(0)
    assert [tape.step(action)[0] for action in actions][-1][0] == pytest.approx(exact(actions), rel=5e-6)
    found = [tape.back(np.array([first, 0]), np.zeros(1), np.zeros(0)).item() for first in (1, 0, 0)][::-1]
    expected = [(exact(actions + h) - exact(actions - h))[0] / 2e-4 for h in 1e-4 * np.eye(3)]
    assert found == pytest.approx(expected, rel=0.01)


def fast_lag(t, x, u, p):
    """A lag of any size, a slow one of size 1, and a state that gathers nothing but rounding errors."""
    return [80 * (p.size * u[0] - x[0]), u[0] - x[1], 1e5 * ((x[1] + 0.1) * 3 - 3 * x[1] - 0.3)]


@pytest.mark.parametrize("size", [1, 1e-6, 1e-9, 1e-15])
def test_the_adaptive_solver_is_as_exact_however_small_a_state(size):
    plant = {"ode": f"{__name__}:fast_lag", "compile": True, "sample_time": 0.1, "parameters": {"size": size}}
    plant |= {"states": ["y", "slow", "rounding"]}
    tape, exact = Tape(PlantBatch(plant_spec(plant=LAG | plant).env.plant, 1e-4), 1, 20), 0.0
    tape.reset(0)
    for action in ACTIONS[:, 0, 0]:
        exact = action + (exact - action) * math.exp(-8)
        assert tape.step(action)[0][0, 0] / size == pytest.approx(exact, abs=1e-3)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_an_episode_that_breaks_stands_still_and_alone_it_raises_pythons_error():
    batch = batch_of({}, OSCILLATOR)
    episodes = Episodes(batch, count=2, parameters={"blast": [0, -50]})
    assert np.isfinite(episodes.play(np.zeros((8, 2, 1)))).all()
    assert episodes.status.tolist() == [Status.FINISHED, Status.BROKEN]
    with pytest.raises((SimulatorError, ValueError), match=r"too far|lsoda cannot solve"):
        episode(make(kwargs={"blast": -50}, plant=OSCILLATOR), 0)

    tape = Tape(batch_of({"parameters.blast": -50}, OSCILLATOR), 1, 8)
    tape.reset(0)
    assert [tape.step(np.zeros(1))[2].item() for _ in range(8)][-1]
    assert np.isfinite([tape.back(np.ones(2), np.ones(1), np.zeros(0)) for _ in range(8)]).all()


@pytest.mark.parametrize("model", MODELS)
def test_a_compiled_plant_fails_between_samples(model):
    """A whole swing of the reference lies between any two samples, at which the error is within its limit."""
    swing = {"references.r": {"sine": {"amplitude": 1, "frequency": 10}}, "errors.e": {"reference": "r", "output": "y"}}
    swing |= {"compile": True, "parameters.wait": 0, "parameters.limit": 1}
    swing |= {"fail": {"limits": {"e": {"max": "limit"}}, "reward": -7}}
    batch = batch_of(swing | MODELS[model])
    episodes = Episodes(batch, count=2, parameters={"limit": [0.8, 1.01]})
    episodes.play(np.zeros((20, 2, 1)))
    assert (batch.obstacle, episodes.lengths.tolist(), episodes.returns.tolist()) == (None, [1, 20], [-7, 0])


def test_a_compiled_plant_resumes_exactly_and_its_many_episodes_are_logged_as_means(workspace):
    spec = plant_spec(INSTRUMENTS | MODELS["rk4"] | {"duration": 0.1}, plant=STATELESS).to_json()
    small = NO_REPORTS | {"device": "cpu", "env.count": 20, "network.hidden": [8], "replay.prefill": 3100}
    small |= {"train.epoch_steps": 1100, "train.round_steps": 100, "stop.steps": 3200, "eval.episodes": 1}
    straight, resumed = train(workspace, spec, small, "straight"), create_run(workspace, spec, "resumed", small)
    assert interrupted(resumed) > 2
    assert history(resumed) == history(straight)
    steps = [step for step, _ in history(straight, "episode/length")]
    assert steps[:1999] == list(range(1, 2000))
    assert (np.diff(steps)[[2000, -1]].tolist(), steps[-1] > 3197) == ([2, 3], True)
    assert {length for _, length in history(straight, "episode/length")} == {1}
