import numpy as np
import pytest
import torch

from dqn_core.algorithms.losses import td_target
from dqn_core.errors import InputError
from dqn_core.replay import Field, ReplayLog, Sampler

NUMBER = Field((), "int64")


@pytest.fixture
def make(tmp_path):
    return lambda capacity=100: ReplayLog.create(tmp_path, observation=NUMBER, action=NUMBER, capacity=capacity)


def target_with_q_of_ten(batch):
    return td_target(torch.tensor(batch.reward), torch.tensor(batch.discount), torch.tensor(10.0)).tolist()


@pytest.mark.parametrize(("terminated", "target"), [(False, 10), (True, 1)])
@pytest.mark.parametrize("dtype", [bool, np.bool_, np.uint8, np.float32])
def test_only_termination_stops_the_bootstrap(make, terminated, target, dtype):
    log = make()
    log.add(5, 0, 1.0, dtype(terminated))
    log.end_episode(6)
    batch = Sampler(log, gamma=0.9).load(np.array([0]))
    assert target_with_q_of_ten(batch) == [pytest.approx(target)]
    assert batch.next_observation["observation"].tolist() == [[6]]


@pytest.mark.parametrize(("terminated", "target"), [(False, 4.5), (True, 2.0)])
def test_a_short_return_gets_a_short_discount(make, terminated, target):
    log = make()
    log.add(0, 0, 1.0)
    log.add(1, 0, 2.0, terminated)
    log.end_episode(2)
    for _ in range(4):
        log.add(9, 0, 100.0)
    assert target_with_q_of_ten(Sampler(log, n_step=3, gamma=0.5).load(np.array([0]))) == [target]


def test_a_stack_never_crosses_an_episodes_edge(make):
    log = make()
    log.add(1, 0, 0)
    log.add(2, 0, 0)
    log.end_episode(3)
    for frame in (7, 8, 9):
        log.add(frame, 0, 0)
    batch = Sampler(log, stack=4).load(np.array([1, 3]))
    assert batch.observation["observation"].tolist() == [[1, 1, 1, 2], [7, 7, 7, 8]]
    assert batch.next_observation["observation"].tolist() == [[1, 1, 2, 3], [7, 7, 8, 9]]


def test_stacks_at_the_windows_edge_are_consecutive(make):
    log = make(capacity=8)
    for frame in range(11):
        log.add(frame, 0, 0)
    log.prune(log.commit())
    stacks = Sampler(log, stack=4).sample(200, np.random.default_rng(0)).observation["observation"]
    assert (np.diff(stacks) == 1).all()
    assert set(stacks[:, -1]) == set(range(3, 10))


def test_only_written_steps_are_sampled_and_all_equally(make):
    log = make(capacity=1000)
    with pytest.raises(InputError, match="no complete transition"):
        Sampler(log).sample(1, np.random.default_rng(0))
    for frame in range(1, 11):
        log.add(frame, 0, 0)
    log.end_episode(11)
    frames = Sampler(log).sample(20_000, np.random.default_rng(0)).observation["observation"]
    np.testing.assert_allclose(np.bincount(frames.ravel()) / 20_000, [0] + [0.1] * 10, atol=0.01)
