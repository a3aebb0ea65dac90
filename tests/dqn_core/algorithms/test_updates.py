"""Targets and updates of the algorithms, on networks whose outputs are set by hand."""

import math

import numpy as np
import pytest
import torch
from gymnasium.spaces import Discrete

from dqn_core.capture import capture
from tests.support.algorithms import FRAME, THREE, TORQUE, agent_for, always, prepared, update


@pytest.mark.parametrize(
    ("overrides", "bootstrap"),
    [({}, 30), ({"agent.target.kind": "soft"}, 30), ({"agent.double": True}, 20), ({"agent.target.kind": "none"}, 5)],
)
def test_dqn_bootstraps_from_the_right_network_and_action(overrides, bootstrap):
    agent = agent_for({"agent.loss": "squared", **overrides})
    always(agent.target.q, [10.0, 20.0, 30.0])
    always(agent.online.q, [2.0, 5.0, 3.0])
    result = update(agent)
    assert result.priorities.tolist() == [1 + bootstrap / 2 - 2, 3 - 1]
    assert result.metrics["q_mean"].tolist() == [2, 3]
    assert result.metrics["loss"].item() == ((bootstrap / 2 - 1) ** 2 + 2**2) / 4


def test_importance_weights_scale_each_samples_loss():
    agent = agent_for({"agent.loss": "squared"})
    always(agent.target.q, [10.0, 0.0, 0.0])
    always(agent.online.q, [2.0, 5.0, 3.0])
    assert update(agent, weight=np.float32([0.25, 1])).metrics["loss"].item() == (0.25 * 8 + 2) / 2


def test_a_soft_target_moves_by_tau_and_a_hard_one_waits():
    for kind, share in (("soft", 0.25), ("hard", 0.0)):
        agent = agent_for({"agent.target": {"kind": kind, "tau": 0.25}})
        always(agent.target.q, [8.0, 8.0, 8.0])
        update(agent)
        torch.testing.assert_close(agent.target.q.head.bias, 8 + share * (agent.online.q.head.bias.detach() - 8))


def test_dueling_centres_the_advantages():
    agent = agent_for({"network.dueling": True})
    always(agent.online.q, [10.0, 1.0, 2.0, 6.0])
    assert agent.online({"observation": torch.zeros(1, 2)}).flatten().tolist() == [8, 9, 13]


def test_td3_takes_the_lower_critic_and_delays_its_actor():
    agent = agent_for({"agent.kind": "td3", "agent.loss": "squared"}, TORQUE)
    for critic, value in zip([*agent.target.critics, *agent.online.critics], (8.0, 6.0, 2.0, 0.0), strict=True):
        always(critic, [value])
    before = agent.online.actor.head.bias.clone()
    result = update(agent, [[1.0], [3.0]])
    assert result.priorities.tolist() == [4 - 2, 2 - 1]
    assert result.metrics["loss"].item() == (2**2 + 1**2 + 4**2 + 1**2) / 4
    assert torch.equal(agent.online.actor.head.bias, before)
    update(agent, [[1.0], [3.0]])
    assert not torch.equal(agent.online.actor.head.bias, before)


@pytest.mark.parametrize("kind", ["ddpg", "td3"])
def test_targets_take_the_lowest_of_any_number_of_critics(kind):
    agent = agent_for({"agent": {"kind": kind, "critics": 3}}, TORQUE)
    for critic, value in zip([*agent.target.critics, *agent.online.critics], (8.0, 9.0, 6.0, *[2.0] * 3), strict=True):
        always(critic, [value])
    assert update(agent, [[1.0], [3.0]]).priorities.tolist() == [4 - 2, 2 - 1]


def test_critics_have_their_own_widths():
    network = agent_for({"agent.kind": "sac", "network": {"hidden": [4], "critic_hidden": [8, 6]}}, TORQUE).online
    assert [tower.head.weight.shape[1] for tower in (network.actor, *network.critics)] == [4, 6, 6]


def test_the_ddpg_actor_climbs_its_critic_at_its_own_rate():
    agent = agent_for({"agent.kind": "ddpg", "optimizer.lr": 1e-9, "actor_optimizer.lr": 0.125}, TORQUE)
    always(agent.online.critics[0], [0.0], weight=[[0.0, 0.0, 2.0]])
    always(agent.online.actor, [0.0])
    assert update(agent, [[1.0], [4.0]]).metrics["q_mean"].tolist() == [-1, 2]  # actions enter as −0.5 and 1
    assert agent.online.actor.head.bias.item() == pytest.approx(0.125)


@pytest.mark.parametrize(
    "overrides",
    [
        {"optimizer.max_grad_norm": 10, "network.motion_scale": 32},
        {"agent": {"loss": "c51", "double": True}, "network": {"noisy": 0.5, "dueling": True}},
        {"agent": {"loss": "quantile", "target": {"kind": "soft"}}, "optimizer": {"kind": "rmsprop", "centered": True}},
        {"agent": {"loss": "iqn", "munchausen": {}}, "network": {"conv": "impala", "impala": {"pool": 6}}},
        {"agent.kind": "ddpg"},
        {"agent.kind": "sac"},
        {"agent.kind": "td3", "network.layer_norm": True},
    ],
)
def test_updates_stay_on_the_device_and_never_wait_for_it(overrides, monkeypatch):
    """The meta device refuses both a tensor left on the CPU and any attempt to read a value."""
    graphs = []
    monkeypatch.setattr(capture, "GraphProgram", lambda program, _: graphs.append(program) or program)
    monkeypatch.setattr(capture, "say_once", pytest.fail)
    continuous = "agent.kind" in overrides
    overrides = {"env.stack": 4, "network.hidden": [8], **overrides}
    agent = agent_for(overrides, TORQUE if continuous else THREE, FRAME, "meta", torch.bfloat16, 0, "cuda_graphs")
    for _ in range(2):
        action = [[1.0], [3.0]] if continuous else (0, 2)
        result = update(agent, action, np.float32([1, 0.5]), np.zeros((2, 4, 84, 84), np.uint8))
    agent.begin_round(0)
    tensors = [result.priorities, *result.metrics.values()]
    assert {(tensor.device.type, tensor.dtype) for tensor in tensors} == {("meta", torch.float32)}
    assert graphs


LN2 = math.log(2)


@pytest.mark.parametrize("target", ["hard", "soft"])
def test_munchausen_adds_the_clipped_log_policy_and_takes_the_soft_value(target):
    agent = agent_for({"agent": {"munchausen": {"alpha": 0.5, "tau": 1}, "target": {"kind": target}}})
    always(agent.target.q, [math.log(6), 0.0, 0.0])  # the policy is 3/4, 1/8, 1/8, and its soft value ln 8
    always(agent.online.q, [-10.0, 99.0, -10.0])
    expected = [1 + 0.5 * math.log(3 / 4) + 0.5 * math.log(8), 1 + 0.5 * -1]  # ln 1/8 is clipped
    assert (update(agent).priorities - 10).tolist() == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("target", ["hard", "soft"])
def test_munchausens_bonus_can_come_from_the_online_network(target):
    munchausen = {"alpha": 0.5, "tau": 1, "bonus_from": "online"}
    agent = agent_for({"agent": {"munchausen": munchausen, "target": {"kind": target}}})
    always(agent.target.q, [math.log(6), 0.0, 0.0])
    always(agent.online.q, [-10.0, -99.0, -10.0])  # each action that was taken has a half
    expected = [1 - 0.5 * LN2 + 0.5 * math.log(8), 1 - 0.5 * LN2]
    assert (update(agent).priorities - 10).tolist() == pytest.approx(expected, abs=1e-5)


def test_munchausen_averages_quantiles_and_mixes_c51s_distributions():
    munchausen = {"agent.munchausen": {"alpha": 0, "tau": 1}, "agent.target.kind": "soft", "agent.atoms": 2}
    quantile = agent_for({**munchausen, "agent.loss": "quantile"}, Discrete(2))
    always(quantile.target.q, [0.0, 4.0, 2.0, 2.0])  # equal means, so each action has a half, and the entropy is ln 2
    target = quantile.td_target(prepared(quantile, (0, 1)))
    assert target.flatten().tolist() == pytest.approx([1 + (1 + LN2) / 2, 1 + (3 + LN2) / 2, 1, 1])

    c51 = agent_for({**munchausen, "agent": {"loss": "c51", "atoms": 3, "v_min": 0, "v_max": 4}}, Discrete(2))
    always(c51.target.q, [0.0, -99.0, 0.0, -99.0, 0.0, -99.0])  # 0 or 4, and 2: the mixture is 1/4, 1/2, 1/4
    moved = [(1 + LN2 / 2 + shift) / 2 for shift in (0, 1, 2)]  # in atoms: between 0 and 1, 1 and 2, 1 and 2
    first, last = (1 - moved[0]) / 4, (moved[1] - 1) / 2 + (moved[2] - 1) / 4
    assert c51.td_target(prepared(c51, (0, 1)))[0].tolist() == pytest.approx([first, 1 - first - last, last])


def sac_with_noise(noise, **sac):
    agent = agent_for({"agent": {"kind": "sac", "loss": "squared", "sac": {"initial_temperature": 2, **sac}}}, TORQUE)
    always(agent.online.actor, [0.0, LN2])
    batch = prepared(agent, [[1.0], [3.0]])
    batch.extra = dict.fromkeys(("noise", "next_noise"), torch.full((2, 1), noise))
    return agent, batch


def test_sacs_target_and_actor_loss_take_the_lower_critic_and_the_entropy():
    agent, batch = sac_with_noise(LN2 / 2)  # the action is tanh(ln 2) = 0.6, where the slope of tanh is 0.64
    for critic, slope in zip([*agent.target.critics, *agent.online.critics], (20.0, 10.0, 5.0, 30.0), strict=True):
        always(critic, [0.0], weight=[[0.0, 0.0, slope]])
    always(agent.target.actor, [9.0, 0.0])
    log_density = -((LN2 / 2) ** 2) / 2 - math.log(2 * math.sqrt(2 * math.pi)) - math.log(0.64)
    assert agent.td_target(batch).tolist() == pytest.approx([1 + (6 - 2 * log_density) / 2, 1])
    assert agent.actor_loss(batch).item() == pytest.approx(2 * log_density - 3)


def test_sacs_density_is_finite_where_tanh_saturates():
    agent, batch = sac_with_noise(20.0)
    actions, log_density = agent.online.sample(batch.inputs, batch.extra["noise"])
    expected = -200 - math.log(2 * math.sqrt(2 * math.pi)) - (2 * LN2 - 80)
    assert (actions[0].item(), log_density[0].item()) == pytest.approx((1, expected))


@pytest.mark.parametrize(
    ("sac", "change"), [({"target_entropy": 0.69}, 1), ({"target_entropy": -50}, -1), ({"learn_temperature": False}, 0)]
)
def test_the_temperature_moves_the_entropy_towards_its_target(sac, change):
    agent, batch = sac_with_noise(0.0, **sac)
    always(agent.online.actor, [0.0, -5.0])
    assert agent.update(batch, 0).metrics["temperature"].item() == pytest.approx(2)
    assert agent.online.log_temperature.item() == pytest.approx(LN2 + 1e-3 * change)  # Adam's first step is its rate
