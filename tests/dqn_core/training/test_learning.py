import numpy as np
import pytest
import torch

from dqn_core.policy.policy import Policy
from tests.support.own_networks import stored
from tests.support.runs import NO_REPORTS, PLAIN, history, train
from tests.support.toys import AGENTS, GAMBLE, RECALL, is_continuous


@pytest.mark.parametrize("agent", AGENTS)
def test_every_agent_learns_a_delayed_reward(workspace, agent):
    continuous = is_continuous(AGENTS[agent])
    spec = {
        "env": {"id": RECALL, "count": 4, "kwargs": {"continuous": continuous}},
        "network": {"hidden": [32, 32]},
        "agent": {"gamma": 0.9, "target": {"period": 32}, "epsilon": {"steps": 800}},
        "optimizer": {"lr": 3e-3, "lr_scale": {"after": 1000, "steps": 1000, "end": 0.1}},
        "replay": {"prefill": 400},
        "train": {"steps_per_update": 2 if continuous else 4, "epoch_steps": 2000},
        "eval": {"episodes": 40},
        "stop": {"steps": 2000},
    }
    run = train(workspace, spec, {**NO_REPORTS, **AGENTS[agent]})
    assert history(run, "eval/return_mean")[-1][1] >= 0.85  # chance earns 0.5, or 0 with continuous actions
    assert history(run, "episode/q0")[-1][1] == pytest.approx(0.9, abs=0.25)


def test_moving_dot_is_learned_from_pixels(workspace):
    run = train(workspace, "moving-dot", {**NO_REPORTS, "stop.steps": 8000, "train.epoch_steps": 8000})
    random_play = [value for step, value in history(run, "episode/return") if step <= 2000]
    assert sum(random_play) / len(random_play) < 10
    assert history(run, "eval/return_mean")[-1][1] > 50


def trained_on_the_gamble(workspace, agent, continuous=False):
    spec = {
        "env": {"id": GAMBLE, "count": 8, "kwargs": {"continuous": continuous}},
        "network": {"hidden": [32, 32]},
        "agent": agent,
        "optimizer": {"lr": 1e-2, "lr_scale": {"after": 1000, "steps": 3000, "end": 0.02}},
        "replay": {"prefill": 400},
        "train": {"batch_size": 128, "steps_per_update": 4, "round_steps": 32, "epoch_steps": 4000},
        "stop": {"steps": 4000},
    }
    run = train(workspace, spec, NO_REPORTS | PLAIN)
    return run, Policy.load(run.policy_path("last")).network, {"observation": torch.ones(1, 1)}


def test_iqn_learns_the_quantiles_of_a_gamble(workspace):
    _, network, inputs = trained_on_the_gamble(workspace, {"loss": "iqn"})
    quantiles = network(inputs, torch.tensor([[0.1, 0.2, 0.8, 0.9]]))[0]
    # Within 1 of an outcome the Huber loss is squared, which pulls the quantile at level τ in by τ / (1 − τ).
    assert quantiles.flatten().tolist() == pytest.approx([1 / 9, 1 / 4, 10 - 1 / 4, 10 - 1 / 9, 4, 4, 4, 4], abs=0.4)


def test_munchausen_widens_the_action_gap_by_its_known_amount(workspace):
    agent = {"loss": "squared", "munchausen": {"alpha": 0.9, "tau": 0.03}, "target": {"period": 64}}
    run, network, inputs = trained_on_the_gamble(workspace, agent)
    rewards = stored(run)
    gamble = rewards.reward[rewards.action == 0].mean()  # about 5
    # The better action has a log-probability of 0. The other's is clipped, and costs alpha.
    assert network(inputs)[0].tolist() == pytest.approx([gamble, 4 - 0.9], abs=0.15)


def test_sac_learns_the_boltzmann_policy_of_a_fixed_temperature(workspace):
    agent = {"kind": "sac", "loss": "squared", "sac": {"initial_temperature": 0.08, "learn_temperature": False}}
    _, network, inputs = trained_on_the_gamble(workspace, agent, continuous=True)
    noise = torch.tensor(np.random.default_rng(0).standard_normal((4000, 1), np.float32))
    actions, _ = network.sample({"observation": torch.ones(4000, 1)}, noise)
    # exp(−a² / 0.08) is a Gaussian with a deviation of 0.2.
    assert (actions.mean().item(), actions.std().item()) == pytest.approx((0, 0.2), abs=0.03)
    assert network.q_values(inputs, torch.tensor([[0.5]])).flatten().tolist() == pytest.approx([-0.25] * 2, abs=0.03)


def test_sac_learns_the_temperature_that_gives_its_target_entropy(workspace):
    agent = {"kind": "sac", "loss": "squared", "sac": {"initial_temperature": 0.3, "target_entropy": -0.5}}
    run, *_ = trained_on_the_gamble(workspace, agent, continuous=True)
    # That policy's variance is half the temperature, and its entropy ln(2πe variance) / 2.
    assert history(run, "train/entropy")[-1][1] == pytest.approx(-0.5, abs=0.1)
    assert history(run, "train/temperature")[-1][1] == pytest.approx(np.exp(-2) / np.pi, rel=0.25)
