import numpy as np
import pytest

from dqn_core.control.plants.logs import PlantLog, required_names
from dqn_core.errors import InputError
from tests.support.plant_models import HERE, TRACKING, episode, make


def played(env, seed):
    """An episode, and the log that its controller would have written."""
    found = episode(env, lambda measured: 6 * measured["e"], seed)
    return found, {"y": found["measured.y"], "r": found["r"], "u": 6 * found["measured.e"]}


@pytest.mark.parametrize("block", [1, 8, 100])
def test_a_log_gives_the_simulators_observations_in_blocks_of_any_size(block):
    env = make(TRACKING).unwrapped
    episodes, logs = zip(*(played(env, seed) for seed in (1, 2)), strict=True)
    assert required_names(env.plant) == ["y", "r"]
    columns = {name: np.concatenate([log[name] for log in logs]) for name in "yru"}
    first, log = np.arange(42) % 21 == 0, PlantLog(env.plant, columns)
    found = [
        log.signals({name: column[rows] for name, column in columns.items()}, first[rows], np.full(42, -1)[rows])[0]
        for rows in (slice(at, at + block) for at in range(0, 42, block))
    ]
    assert (np.concatenate(found) == np.concatenate([each["observation"] for each in episodes])).all()


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"observe": ["y", "r", "u"], "inputs.u.delay": 0.2},
        {"observe": ["y"]},
        {"observe": ["e"], "reward.function": f"{HERE}:distance"},
        {"reward.weights.r": 2},
        {"reward.function": f"{HERE}:distance", "observe": ["e", "r", "u"]},
        {"fail": {"limits": {"y": {"max": 1}}, "reward": -70}},
        {"fail": {"limits": {"y": {"max": 1}}, "reward": -70}, "observe": ["e"]},
    ],
)
def test_a_log_gives_the_simulators_rewards(changes):
    env = make(TRACKING | changes, {"noise": 0}).unwrapped
    found, columns = played(env, 1)
    log, first = PlantLog(env.plant, columns), np.arange(len(columns["u"])) == 0
    signals = np.hstack(log.signals(columns, first, np.full(len(first), -1)))
    rewards, failed = log.outcomes(signals[:-1], columns["u"][:-1], signals[1:], with_rewards=True)
    assert rewards == pytest.approx(found["reward"], rel=1e-5)
    assert failed.tolist() == [False] * (len(failed) - 1) + ["fail" in changes]


def test_a_reward_that_needs_an_unlogged_signal_names_it():
    log, rows = PlantLog(make(TRACKING | {"observe": ["y", "u"]}).unwrapped.plant, ["y", "u"]), np.zeros((3, 2))
    with pytest.raises(InputError, match="needs 'e'"):
        log.outcomes(rows, np.zeros((3, 1)), rows, with_rewards=True)


def is_high(signals, p):
    return signals.y > 1


@pytest.mark.parametrize(("logged", "failed"), [(["y", "r", "u"], [False, True]), (["r", "u"], [False, False])])
def test_a_failure_function_is_passed_over_only_if_its_signal_is_not_logged(logged, failed):
    fail = {"function": f"{__name__}:is_high", "reward": -9}
    log = PlantLog(make(TRACKING | {"observe": ["r"], "fail": fail}).unwrapped.plant, logged)
    signals = np.hstack(log.signals(dict.fromkeys(logged, np.arange(3)), np.arange(3) == 0, np.full(3, -1)))
    assert log.outcomes(signals[:-1], np.zeros((2, 1)), signals[1:], with_rewards=False)[1].tolist() == failed
    assert list(log.passed_over) == ["function, which reads 'y'"] * ("y" not in logged)
