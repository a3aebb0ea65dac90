import math

import pytest
import torch
from torch import tensor

from dqn_core.algorithms import losses
from dqn_core.algorithms.objectives import Categorical


def test_td_target():
    assert losses.td_target(tensor([1.0, 2.0]), tensor([0.5, 0.0]), tensor([10.0, 99.0])).tolist() == [6, 2]


def test_huber_is_squared_near_and_linear_far():
    assert losses.huber(tensor([1.0, 1.0, 4.0]), tensor([1.5, -2.0, 4.0])).tolist() == [0.125, 2.5, 0]


def test_half_squared():
    assert losses.half_squared(tensor([1.0, 1.0]), tensor([1.5, -2.0])).tolist() == [0.125, 4.5]


@pytest.mark.parametrize(
    ("reward", "discount", "expected"),
    [
        (0.0, 1.0, [0.2, 0.3, 0.5]),  # on the atoms: no mass may vanish
        (0.5, 0.5, [0.0, 0.2 + 0.15, 0.15 + 0.5]),  # the atoms move to 0, 0.5 and 1
        (-0.25, 0.0, [0.25, 0.75, 0.0]),
        (7.0, 0.9, [0.0, 0.0, 1.0]),
    ],
)
def test_categorical_target(reward, discount, expected):
    target = losses.categorical_target(
        tensor([reward]), tensor([discount]), tensor([[0.2, 0.3, 0.5]]), tensor([-1.0, 0.0, 1.0])
    )
    assert target[0].tolist() == pytest.approx(expected)


def test_cross_entropy_and_its_priority():
    logits, target = tensor([[0.0, math.log(3)]]), tensor([[0.5, 0.5]])  # probabilities 1/4 and 3/4
    assert losses.cross_entropy(logits, target).item() == pytest.approx(0.5 * math.log(16 / 3))
    objective = Categorical(tensor([-2.0, 2.0]))
    assert objective.errors(logits, target).item() == pytest.approx(0.5 * math.log(4 / 3))


def test_quantile_huber():
    # Level 1/4 predicts 0: both samples lie above, by 0.5 and 3. Level 3/4 predicts 1: one is 0.5 below.
    expected = 0.25 * (0.125 + 2.5) / 2 + (0.25 * 0.125 + 0.75 * 1.5) / 2
    assert losses.quantile_huber(tensor([[0.0, 1.0]]), tensor([[0.5, 3.0]])).item() == pytest.approx(expected)


def test_quantile_huber_is_least_at_the_quantiles():
    samples, quantiles = torch.linspace(0, 400, 401)[None], tensor([[100.0, 300.0]], requires_grad=True)
    losses.quantile_huber(quantiles, samples).backward()
    assert quantiles.grad.abs().max() < 0.002


def test_quantile_huber_weighs_each_row_by_its_own_levels():
    # The first row is 2 too low at level 0.9 and 2 too high at 0.2; the second is 0.5 too high at both.
    loss = losses.quantile_huber(
        tensor([[0.0, 4.0], [1.0, 1.0]]), tensor([[2.0], [0.5]]), tensor([[0.9, 0.2], [0.5, 0.75]])
    )
    assert loss.tolist() == pytest.approx([(0.9 + 0.8) * 1.5, (0.5 + 0.25) * 0.125])


def test_munchausen_reward():
    uniform = tensor([[0.5, 0.5]] * 2).log()
    reward = losses.munchausen_reward(tensor([1.0, 2.0]), tensor([0.5, 0.0]), tensor([-2.0, -50.0]), uniform, 0.9, 0.1)
    assert reward.tolist() == pytest.approx([1 - 0.18 + 0.05 * math.log(2), 2 - 0.9])
