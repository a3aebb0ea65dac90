"""Simulators on which a run would end well with a wrong result."""

import sys

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.wrappers import NormalizeObservation, RescaleAction, TransformAction

from dqn_core.errors import InputError
from dqn_core.policy.evaluation import evaluate
from dqn_core.policy.policy import Policy
from dqnflow.launch import plan_run, read_spec
from tests.support.plant_models import LAG
from tests.support.runs import TINY, finish

OURS = "set network.normalize to running"


def cartpole():
    return gym.make("CartPole-v1")


def normalized():
    return NormalizeObservation(cartpole())


def frozen():
    env = normalized()
    env.update_running_mean = False
    return env


def vec_normalized():
    from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

    return VecNormalize(DummyVecEnv([cartpole]))


class Holder(gym.Env):
    def __init__(self):
        self.inner = normalized()
        self.observation_space, self.action_space = self.inner.observation_space, self.inner.action_space

    def reset(self, *, seed=None, options=None):
        return self.inner.reset(seed=seed)

    def step(self, action):
        return self.inner.step(action)


class VecHolder(Holder):
    def __init__(self):
        super().__init__()
        self.inner = vec_normalized()

    def reset(self, *, seed=None, options=None):
        return self.inner.reset()[0], {}

    def step(self, action):
        observations, rewards, dones, _ = self.inner.step([action])
        return observations[0], rewards[0], dones[0], False, {}


class Centred(gym.ObservationWrapper):
    mean = 0.0

    def observation(self, observation):
        self.mean += 0.1 * (observation - self.mean)
        return observation - self.mean


class VectorCentred(gym.vector.VectorObservationWrapper):
    mean, observations = 0.0, Centred.observation


class Noisy(gym.ObservationWrapper):
    def observation(self, observation):
        self.last = np.random.normal(observation, 0.01).astype(np.float32)
        return self.last


class FreshlyNoisy(gym.ObservationWrapper):
    def observation(self, observation):
        self.last = np.random.default_rng().normal(observation, 0.01).astype(np.float32)
        return self.last


class NoisyCentred(Centred):
    def __init__(self, env):
        super().__init__(env)
        self.mean, self.rng = 0.0, np.random.default_rng(0)

    def observation(self, observation):
        return super().observation(self.rng.normal(observation, 0.01).astype(np.float32))


def plan(workspace, monkeypatch, make=cartpole, env=(), preset="cartpole", **more):
    monkeypatch.setitem(gym.registry, "Made-v0", gym.envs.registration.EnvSpec("Made-v0", make))
    return plan_run(workspace, preset, {"env": {"id": "Made-v0", **dict(env)}, **more})


@pytest.mark.parametrize(
    ("make", "env", "message"),
    [
        (cartpole, {"wrappers": ["gymnasium.wrappers:NormalizeObservation"]}, f"NormalizeObservation .*{OURS}"),
        (cartpole, {"wrappers": ["gymnasium.wrappers:NormalizeReward"]}, "NormalizeReward .*agent.return_scale"),
        (normalized, {"wrappers": ["gymnasium.wrappers:FlattenObservation"]}, f"NormalizeObservation .*{OURS}"),
        (Holder, {}, f"NormalizeObservation .*{OURS}"),
        (lambda: gym.vector.SyncVectorEnv([normalized]), {}, f"NormalizeObservation .*{OURS}"),
        (lambda: gym.vector.AsyncVectorEnv([normalized]), {}, f"AsyncVectorEnv .*{OURS}"),
        (lambda: gym.wrappers.vector.NormalizeObservation(gym.make_vec("CartPole-v1")), {}, OURS),
        (lambda: gym.wrappers.vector.NormalizeReward(gym.make_vec("CartPole-v1")), {}, "agent.return_scale"),
        (lambda: Centred(cartpole()), {}, f"Centred remembers .*{OURS}"),
        (lambda: NoisyCentred(cartpole()), {}, "NoisyCentred remembers"),
        (lambda: gym.vector.SyncVectorEnv([lambda: Centred(cartpole())]), {}, "Centred remembers"),
        (lambda: VectorCentred(gym.make_vec("CartPole-v1")), {}, "VectorCentred remembers"),
        (vec_normalized, {}, OURS),
        (VecHolder, {}, f"VecNormalize .*{OURS}"),
        (cartpole, {"wrappers": ["stable_baselines3.common.vec_env:VecNormalize"]}, OURS),
    ],
)
def test_a_wrapper_that_remembers_earlier_episodes_is_refused(workspace, monkeypatch, make, env, message):
    with pytest.raises(InputError, match=message):
        plan(workspace, monkeypatch, make, env)


def test_a_stages_own_wrapper_is_refused_too(workspace, monkeypatch):
    stage = {"task": "evaluate", "at": "end", "set": {"env.wrappers": ["gymnasium.wrappers:NormalizeReward"]}}
    with pytest.raises(InputError, match=r"pipeline\.late: The wrapper NormalizeReward"):
        plan(workspace, monkeypatch, **{"pipeline.late": stage})


@pytest.mark.parametrize(
    "make", [frozen, lambda: gym.wrappers.FrameStackObservation(gym.wrappers.TimeAwareObservation(cartpole()), 2)]
)
def test_wrappers_that_forget_are_accepted(workspace, monkeypatch, make):
    assert plan(workspace, monkeypatch, make).findings == []


@pytest.mark.parametrize("wrapper", [Noisy, FreshlyNoisy])
def test_unseeded_noise_is_no_memory(workspace, monkeypatch, wrapper):
    (finding,) = plan(workspace, monkeypatch, lambda: wrapper(cartpole())).findings
    assert "Noisy draws random numbers" in finding


def pendulum(low, high, dtype=np.float32):
    space = gym.spaces.Box(np.array([low], dtype), np.array([high], dtype), dtype=dtype)
    return TransformAction(gym.make("Pendulum-v1"), np.float32, space)


LARGEST = float(np.finfo(np.float32).max)


@pytest.mark.parametrize(
    "make",
    [
        lambda: pendulum(-LARGEST, LARGEST),
        lambda: pendulum(-LARGEST / 2, 1),
        lambda: pendulum(0, 1e20),
        lambda: pendulum(-1e9, 1e9),
        lambda: pendulum(0, sys.float_info.max, np.float64),
        lambda: pendulum(-65504, 65504, np.float16),
        lambda: RescaleAction(pendulum(-1e20, 1e20), np.float32(-1), np.float32(1)),
    ],
)
def test_huge_action_bounds_are_refused_as_infinite_ones_are(workspace, monkeypatch, make):
    with pytest.raises(InputError, match="counts as infinite"):
        plan(workspace, monkeypatch, make, preset="pendulum-sac")


def test_a_plants_huge_inputs_are_refused_and_large_ones_are_not(workspace):
    def spec(bound):
        inputs = {name: {"min": 0, "max": bound} for name in LAG["inputs"]}
        return {"env": {"plant": LAG | {"inputs": inputs}}, "agent": {"kind": "sac"}}

    assert plan_run(workspace, spec(7e7)).spaces.action.high == 7e7
    with pytest.raises(InputError, match="real limits"):
        plan_run(workspace, spec(1e12))


def test_huge_observation_bounds_are_refused_only_where_they_would_scale(workspace, monkeypatch):
    def make():
        return gym.wrappers.TransformObservation(cartpole(), np.float32, gym.spaces.Box(-1e20, 1e20, (4,)))

    plan(workspace, monkeypatch, make, **{"network.normalize": "running"})
    with pytest.raises(InputError, match=r"by a bound of 1e\+20"):
        plan(workspace, monkeypatch, make, **{"network.normalize": True})


def test_a_stored_run_with_such_a_simulator_still_opens(workspace, monkeypatch):
    spaces = plan(workspace, monkeypatch, lambda: pendulum(-2, 2), preset="pendulum-sac").spaces.to_json()
    spaces["action"] |= {"low": -(2.0**40), "high": 2.0**40}
    monkeypatch.setattr(
        gym.spec("Made-v0"), "entry_point", lambda: gym.wrappers.NormalizeReward(pendulum(-(2**40), 2**40))
    )
    short = {key: value for key, value in TINY.items() if not key.startswith("agent.")} | {"stop.steps": 110}
    spec = read_spec("pendulum-sac", short | {"env.id": "Made-v0"})
    run = finish(workspace.create("old", spec.to_json(), spaces), {"stop.steps": 120})
    policy = Policy.load(run.policy_path("last"))
    assert len(evaluate(policy, policy.spec.eval, 0).returns) == 2
