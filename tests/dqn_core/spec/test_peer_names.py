"""What an unknown key is told, above all one of another library."""

import re

import pytest

from dqn_core.errors import InputError
from dqn_core.spec.kinds import KINDS
from dqn_core.spec.reading.key_hints import annotation_at
from dqn_core.spec.reading.load import load_spec, parse_overrides
from dqn_core.spec.reading.peer_names import COUNTERPARTS, counterparts
from dqnflow.presets import PRESETS

ZOO = """\
Pendulum-v1: &defaults
  n_timesteps: !!float 2e4
  policy: 'MlpPolicy'
  learning_rate: lin_1e-3
  batch_size: 256
  tau: 0.02
  ent_coef: 0.1
  gradient_steps: 8
  normalize: true
  use_sde: True
  policy_kwargs: "dict(log_std_init=-3, net_arch=dict(pi=[64], qf=[64]))"
Hopper-v5:
  <<: *defaults
  learning_starts: 10000
"""


def refusal(source, *assignments):
    with pytest.raises(InputError) as error:
        load_spec(source, parse_overrides(assignments), presets=PRESETS)
    return str(error.value)


def suggested(message):
    return re.findall(r"'([^']+)'", "".join(re.findall(r"Did you mean [^?]*", message)))


@pytest.mark.parametrize(
    ("preset", "assignment", "keys"),
    [
        ("cartpole", "learning_rate=0.1", "optimizer.lr"),
        ("cartpole", "train.buffer_size=10", "replay.capacity"),
        ("cartpole", "hyperparams={n_timesteps: 10}", "stop.steps"),
        ("cartpole", "total-timesteps=10", "stop.steps"),
        ("cartpole", "policy_kwargs.net_arch=[8]", "network.hidden"),
        ("cartpole", "agent.MiniBatchSize=8", "train.batch_size"),
        ("cartpole", "estimation_step=3", "agent.n_step"),
        ("cartpole", "tau=0.01", "agent.target.tau agent.target.kind"),
        ("cartpole", "n_quantiles=200", "agent.atoms agent.loss"),
        ("cartpole", "target_update_interval=10", "agent.target.period"),
        ("cartpole", "optimiser={lr: 1}", "optimizer"),
        ("cartpole", "agnt={gamma: 1, n_step: 2}", "agent"),
        ("pendulum-sac", "tau=0.01", "agent.target.tau"),
        ("pendulum-sac", "agent.tau=0.01", "agent.target.tau"),
        ("pendulum-sac", "target_update_interval=2", "agent.target.tau"),
        ("pendulum-sac", "ent_coef=0.1", "agent.sac.initial_temperature agent.sac.learn_temperature"),
        ("pendulum-sac", "agent.alpha=0.2", "agent.sac.initial_temperature agent.sac.learn_temperature"),
        ("pendulum-sac", "replay.alpha=0.6", "replay.prioritized.alpha"),
        ("pendulum-sac", "replay_buffer_config={alpha: 0.6}", "replay.prioritized.alpha"),
        ("pendulum-td3", "noise_std=0.1", "agent.noise.sigma.start agent.noise.sigma.end"),
        ("pendulum-td3", "ActorOptimizerOptions={LearnRate: 0.1}", "actor_optimizer.lr"),
        ("pendulum-td3", "CriticOptimizerOptions={LearnRate: 0.1}", "optimizer.lr"),
        ("pendulum-td3", "pipeline.evaluate.policy=best", ""),
    ],
)
def test_a_hint_names_the_keys_that_do_the_same_for_this_algorithm(preset, assignment, keys):
    assert suggested(refusal(preset, assignment)) == keys.split()


@pytest.mark.parametrize(
    ("name", "key"),
    [("n_steps", "train.round_steps"), ("ent_coef", "agent.ppo.entropy_weight"), ("clip_range", "agent.ppo.clip")],
)
def test_with_ppo_a_hint_names_its_keys(name, key):
    assert suggested(refusal({"env": {"id": "Any-v0"}, "agent": {"kind": "ppo"}}, f"{name}=1")) == [key]


def test_a_setting_that_the_algorithm_lacks_is_said_to_be_anothers():
    assert "With agent.kind sac there is no such setting. For dqn:" in refusal("pendulum-sac", "exploration_fraction=1")


def test_each_setting_of_a_zoo_file_is_translated_once(tmp_path):
    (tmp_path / "sac.yml").write_text(ZOO)
    message = refusal(tmp_path / "sac.yml")
    lines = re.findall(r"^  (\w+):(.*)", message, re.MULTILINE)
    assert [(name, set(suggested(hint))) for name, hint in lines] == [
        ("n_timesteps", {"stop.steps"}),
        ("policy", set()),
        ("learning_rate", {"optimizer.lr", "optimizer.lr_scale"}),
        ("batch_size", {"train.batch_size"}),
        ("tau", {"agent.target.tau", "agent.target.kind"}),
        ("ent_coef", {"agent.sac.initial_temperature", "agent.sac.learn_temperature", "agent.ppo.entropy_weight"}),
        ("gradient_steps", {"train.steps_per_update", "train.round_steps"}),
        ("normalize", {"network.normalize"}),
        ("use_sde", set()),
        ("log_std_init", {"agent.ppo.initial_std"}),
        ("net_arch", {"network.hidden"}),
        ("learning_starts", {"replay.prefill"}),
    ]
    assert re.search(r"line 1: Pendulum-v1: .* another library's settings.* env\.id", message)


@pytest.mark.parametrize("kind", KINDS)
def test_each_name_has_one_meaning_for_an_algorithm_whose_keys_it_reads(kind):
    unread = tuple({key for other in KINDS.values() for key in other.keys} - set(KINDS[kind].keys))
    holding = [each for each in COUNTERPARTS if kind in (each.kinds or kind).split()]
    for each in holding:
        for key in each.keys.split():
            assert annotation_at(tuple(key.split(".")))
            assert not key.startswith(unread)
        for name in each.names.split():
            assert [other for other in counterparts(name) if other in holding] == [each]


@pytest.mark.parametrize(
    ("assignment", "start"),
    [
        ("agent.gama=1", "override agent.gama: unknown key."),
        ("agent={gama: 1}", "override agent.gama: unknown key."),
        ("agnt.gamma=1", "override agnt: unknown key."),
        ("agent.v_min=50", "override agent: v_min must be below v_max."),
        ("agent.gamma=2", "override agent.gamma: must be"),
        ("env.kwargs.a=.inf", "override env.kwargs.a: must be"),
        ("replay.capacity=1", "override replay.capacity must be"),
        ("pipeline.evaluate.with.episode=3", "override pipeline.evaluate.with.episode: unknown key."),
        ("a\nb\x1b=1", r"override a\nb\x1b: unknown key."),
    ],
)
def test_an_overrides_error_names_its_key_once(assignment, start):
    assert refusal("cartpole", assignment).startswith(start)
