"""Simulators that are stepped into shared arrays, against the same ones stepped one by one."""

import gymnasium as gym
import numpy as np
import pytest

from benchmarks.fingerprint import local_fingerprint
from dqn_core.envs import history as action_history
from dqn_core.envs import lockstep, pool
from dqn_core.envs.actions import bounding
from dqn_core.errors import DivergedError, SimulatorError, Stopped
from dqnflow.launch import create_run
from tests.support.plant_models import LAG, TRACKING
from tests.support.runs import NO_REPORTS, TINY, cut_at, history, opened

ODD = f"{__name__}:Odd-v0"
STEPS = 600
PPO = NO_REPORTS | {
    "device": "cpu",
    "agent": {"kind": "ppo", "ppo": {"epochs": 1}},
    "network.hidden": [16],
    "train": {"round_steps": 96, "batch_size": 48},
}
SAC = TINY | {"agent.kind": "sac"}
PLANT = {"env": {"plant": LAG | {"solver": "rk4"}}}
FAILURE = {"fail": {"limits": {"y": {"max": 2}}, "reward": -50}}
FAILING_PLANT = {f"env.plant.{key}": value for key, value in (TRACKING | FAILURE).items()}
ODDITIES = {
    "list": lambda seen, reward: (seen.tolist(), reward),
    "integers": lambda seen, reward: (seen.astype(int), True),
    "float64": lambda seen, reward: (seen.astype(float) / 3, np.float32(reward)),
    "array reward": lambda seen, reward: (seen, np.array([reward])),
    "nan": lambda seen, reward: (seen * np.nan, reward),
    "infinity": lambda seen, reward: (seen - np.inf, reward),
    "too large": lambda seen, reward: (np.array([1e39, -1e39]), reward),
    "short": lambda seen, reward: (seen[:1], reward),
    "nan reward": lambda seen, reward: (seen, np.nan),
    "huge reward": lambda seen, reward: (seen, -1e39),
    "no reward": lambda seen, reward: (seen, None),
}


class Odd(gym.Env):
    """Reuses its array and overwrites its action. By its own draw, a step now and then has one of `oddities`."""

    observation_space = gym.spaces.Box(-9, 9, (2,))

    def __init__(self, oddities=(), chance=0.1, action_shape=(1,)):
        self.action_space = gym.spaces.Box(-1, 1, tuple(action_shape))
        self.oddities, self.chance, self.seen = oddities, chance, np.zeros(2, np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.seen[:] = 0
        return self.seen, {}

    def step(self, action):
        self.seen[:] = action.sum(), self.np_random.random()
        action[...] = 7
        result, (odd, end, life) = (self.seen, float(self.seen[0])), self.np_random.random(3)
        if self.oddities and odd < self.chance:
            result = ODDITIES[self.np_random.choice(self.oddities)](*result)
        return *result, end < 0.03, end > 0.97, {"life_lost": life < 0.05}


gym.register("Odd-v0", Odd)


def odd(*oddities, **kwargs):
    return {"env": {"id": ODD, "kwargs": {"oddities": list(oddities), **kwargs}}}


@pytest.fixture(autouse=True)
def short_stretches(monkeypatch):
    """The arrays fill up, and episodes are seeded anew, several times in a short run."""
    monkeypatch.setattr(lockstep, "_MAX_ROWS", 11)
    monkeypatch.setattr(action_history, "RESEED_STEPS", 60)


def outcome(run, stepper):
    """Train to the end or to a failure, with that class of stepper, and return all that the run then holds."""
    error = None
    with opened(run) as session:
        assert type(session._trainers.environments.lockstep) is stepper
        try:
            session.train_until(STEPS)
            session.checkpoint()
        except SimulatorError as failure:
            error = str(failure)
    return local_fingerprint(run) | {"metrics": history(run), "error": error}


@pytest.fixture
def compared(workspace, monkeypatch):
    def compare(spec, overrides, stepper=lockstep.Lockstep, cuts=()):
        together, singly = (create_run(workspace, spec, None, overrides) for _ in range(2))
        found = outcome(cut_at(together, cuts, lost=30), stepper)
        monkeypatch.setattr(pool, "lockstep_class", lambda *_: None)
        assert found == outcome(singly, type(None))
        return found

    return compare


@pytest.mark.parametrize(
    ("spec", "overrides"),
    [
        ({"env": {"id": "CartPole-v1", "count": 3, "stack": 2}}, TINY | {"train.round_steps": 48}),
        ({"env": {"id": "Pendulum-v1", "count": 3, "max_episode_steps": 25}}, PPO),
        (odd(), PPO | {"env.count": 3, "network.recurrent.size": 4, "train.kernels": "torch"}),
        (odd("list", "integers", "float64", "array reward"), SAC | {"env.count": 1}),
    ],
    ids=["dqn", "ppo", "recurrent", "odd types"],
)
def test_a_run_is_the_same_to_the_bit_even_if_it_is_killed_within_rounds(compared, spec, overrides):
    assert compared(spec, overrides, cuts=(33, 204))["step"] == STEPS


def test_a_compiled_plant_has_the_same_noise_and_the_same_failures(compared):
    found = compared(PLANT, PPO | FAILING_PLANT | {"env.count": 3}, lockstep.PlantLockstep, cuts=(33, 204))
    lengths = {length for name, _, length in found["metrics"] if name == "episode/length"}
    assert min(lengths) < max(lengths) == 20


def test_a_plant_that_blows_up_ends_the_run_at_the_same_step(compared):
    changes = {"ode": "tests.support.plant_models:squared", "states.y": 1, "parameters": {"gain": 0.1}}
    plant = {"env": {"plant": LAG | {"solver": "rk4", "parameters": {}}}}
    overrides = PPO | {f"env.plant.{key}": value for key, value in changes.items()} | {"env.count": 2}
    assert compared(plant, overrides, lockstep.PlantLockstep)["error"]


UNTRAINED = SAC | {"env.count": 2, "replay": {"prefill": STEPS, "capacity": 1000}, "train.kernels": "torch"}


@pytest.mark.parametrize(
    ("oddity", "message"),
    [
        ("nan", "holds NaN or infinity"),
        ("infinity", "holds NaN or infinity"),
        ("too large", "float32 cannot store"),
        ("short", "has shape (1,)"),
        ("nan reward", "reward is NaN"),
        ("huge reward", "reward is -1e+39"),
        ("no reward", "step failed"),
    ],
)
def test_a_bad_result_is_refused_and_the_steps_before_it_are_kept(compared, oddity, message):
    found = compared(odd(oddity, chance=0.01), UNTRAINED)
    assert message in found["error"]
    assert 0 < found["step"] < STEPS


def test_an_action_without_a_shape_still_reaches_the_simulator_as_an_array(workspace):
    assert outcome(create_run(workspace, odd(action_shape=[]), None, UNTRAINED), type(None))["error"] is None


def test_a_failed_simulator_is_restarted_alike(compared):
    found = compared(odd("nan", chance=0.03), UNTRAINED | {"env.on_error": "restart"})
    assert (found["step"], found["error"]) == (STEPS, None)
    assert any(name == "simulator/restarts" for name, _, _ in found["metrics"])


@pytest.mark.parametrize("count", [1, 40], ids=["few", "many"])
def test_sampled_actions_are_held_to_each_elements_own_bounds_and_nan_is_refused(count):
    bounded = bounding(gym.spaces.Box(np.float32([-1, 0]), np.float32([1, 5])), count)
    for action, expected in [([0.5, 0.5], [0.5, 0.5]), ([0, 4], [0, 4]), ([2, 0], [1, 0]), ([0, -0.5], [0, 0])]:
        assert bounded(np.float32([action] * count)).tolist() == [expected] * count
    with pytest.raises(DivergedError):
        bounded(np.float32([[0, np.nan]] * count))


def test_a_request_to_stop_is_heard_at_the_next_step(workspace, monkeypatch):
    run = create_run(workspace, {"env": {"id": "Pendulum-v1", "count": 1}}, None, PPO)
    with opened(run) as session:
        act = session.trainer.algorithm.act

        def act_and_ask(inputs, step, rng):
            if step == 4:
                session.control.request("the test asked")
            return act(inputs, step, rng)

        monkeypatch.setattr(session.trainer.algorithm, "act", act_and_ask)
        with pytest.raises(Stopped):
            session.train_until(STEPS)
    assert (run.status()["step"], run.status()["replay"]["size"]) == (5, 5)
