import math

import pytest

from dqn_core.envs.spaces import space_from_json
from dqn_core.errors import InputError
from dqn_core.spec.defaults import likely_defaults
from dqn_core.spec.idle_keys import idle_keys, refuse_idle_variation
from dqn_core.spec.reading.load import dump_spec, load_spec, parse_overrides
from dqn_core.spec.reading.merging import flatten
from dqn_core.spec.resuming import change_spec
from dqnflow.presets import PRESETS

CLEAN = "extends: cartpole\nagent:\n  loss: squared\noptimizer:\n  lr: 0.0001\nstop:\n  steps: 1000000\n"


@pytest.fixture
def load(tmp_path):
    def load(text, *assignments):
        path = tmp_path / "spec.yaml"
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return load_spec(path, parse_overrides(assignments), presets=PRESETS, defaults=likely_defaults)

    return load


@pytest.mark.parametrize(
    "text",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        f"# réglages\n{CLEAN}".encode("cp1252"),
        f"# ±20% µ½ °C ²³ §¶\n{CLEAN}".encode("cp1252"),
        f"# 温度控制 学习率\n{CLEAN}".encode("gbk"),
        f"# 温度の制御、\n{CLEAN}".encode("shift_jis"),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("  ", "\N{NO-BREAK SPACE}" * 2),
        CLEAN.replace("0.0001", "1e-4"),
        CLEAN.replace("0.0001", "'1E-4'"),
        CLEAN.replace("1000000", "1e6"),
        CLEAN.replace("1000000", '"1e6"'),
        CLEAN.replace("1000000", "1_000_000"),
        CLEAN.replace("1000000", "01000000"),
        CLEAN.replace("squared", "Squared").replace("cartpole", "CartPole"),
    ],
)
def test_a_spec_reads_the_same_however_it_was_saved(load, text):
    assert load(text) == load(CLEAN)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("agent:\n  gama: 0.9", r"line 3: agent.gama: unknown key. Did you mean 'gamma'\?"),
        ("gamma: 0.9", r"line 2: gamma: unknown key. Did you mean 'agent.gamma'\?"),
        ("agent:\n  gamma: 1.5", "line 3: agent.gamma: must be less than or equal to 1, but is 1.5"),
        ("agent:\n  gamma: 0,99", "line 3: agent.gamma: .*decimal comma"),
        ("agent: {gamma: 0,99}", "line 2: .*decimal comma"),
        ("stop: {steps: 1,000,000}", "line 2: the comma before '000' splits a number .*100_000"),
        ("env: {kwargs: {limit: .inf}}", "line 2: env.kwargs.limit: must be a finite number"),
        ("pipeline: {eval: null}", r"line 2: pipeline.eval: there is no such stage .*'evaluate'\?"),
        ("pipeline: {gif: false}", "line 2: .*write null"),
        ("replay: {prioritized: false}", "line 2: .*write null"),
        ('storage: {mirror: "C:\\temp\\runs"}', "line 2: .*single quotes"),
        ('init: {weights: "runs\\best.safetensors"}', "line 2: .*single quotes"),
        ("pipeline:\n  evaluate: {with: {episodes: 5.000}}", "line 3: pipeline.evaluate.with.episodes: 5.000 could"),
        ("network: {hidden: [1,024, 512]}", "line 2: '1,024' would be two numbers"),
        ("replay:\n  capacity: 100.000", "line 3: replay.capacity: 100.000 could mean 100 or 100_000"),
        ("network: {hidden: ['1.000']}", "line 2: network.hidden: 1.000 could mean 1 or 1_000"),
        ("network:\n  hidden: 64,64", "line 3: network.hidden: .*in brackets"),
        ("env:\n  kwargs: {table: [{1: 2}]}", "line 3: a key must be text, but 1 is a number"),
        ("agent.gamma: 0.9", "line 2: .*nest them: agent: {gamma: ...}"),
        ("optimizer:\n  # lr: 1", "line 2: optimizer: .*remove the line"),
        ("agent: {n_step_scale: null}", "give start and end the same value"),
        ("agent: {n_step: {start: 10, end: 1}}", "use n_step_scale, which multiplies it"),
        ("optimizer: {lr: {start: 0.1, end: 0}}", "use lr_scale, which multiplies it"),
        ("replay: {prioritized: true}", "line 2: .*write {}"),
        ("agent: {epsilon: 0.1}", "line 2: .*give start and end the same value"),
        ("agent: {target: 100}", "line 2: .*Its keys are: .*period"),
        ("tracking: {experiment: 2026}", "line 2: .*Put it in quotes"),
        ('storage: {mirror: "C:\\Users"}', "line 2: .*single quotes"),
        ("agent:\n  gamma: .nan", "line 3: agent.gamma: must be"),
        ("agent:\n  loss: hubber", r"line 3: .*Did you mean 'huber'\?"),
        ("agent:\n\tgamma: 0.9", "line 3: found a tab"),
        ("seed: 1\nseed: 2", "line 3: duplicate key 'seed'; it is also at .*line 2"),
        ("seed: yes", "line 2: seed: must be a number"),
        ("stop: {steps: 1.5}", "line 2: stop.steps: must be a valid integer"),
        ("agent: 3", "line 2: agent: must be a mapping"),
        ("network:\n  conv: [{channels: 4, kernal: 3}]", r"line 3: network.conv.0.kernal: .*'kernel'\?"),
        ("seed: !!python/object/apply:time.time []", "line 2: the tag .* is not allowed"),
        ("seed: " + "[" * 5000, "nested deeper than 32"),
        ("a: &a [*a]", "nested deeper than 32"),
        ("a0: &a0 [1]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n},' * 9}]\n" for n in range(12)), "aliases expanded"),
        ("#" * 2**20, "larger than 1 MiB"),
        ("pipeline:\n  evaluate: {needs: [report]}", "line 2: pipeline: the stages form a cycle: .*evaluate -> report"),
        ("pipeline:\n  evaluate: {needs: [trian]}", r"unknown stage 'trian'. Did you mean 'train'\?"),
        ("pipeline:\n  gif: {task: rendergif}", r"line 3: .*Did you mean 'render_gif'\?"),
        ("pipeline:\n  evaluate: {with: {episode: 3}}", r"line 3: pipeline.evaluate.with.episode: .*'episodes'\?"),
        ("pipeline:\n  train: null", "at least one train_epoch"),
        ("pipeline:\n  evaluate: {needs: [gif]}", "cannot need 'gif', which runs later"),
        ("agent: {target: {kind: none}, double: true}", "double needs a target network"),
        ("agent: {kind: td3, double: false, loss: c51}", "'c51' is for dqn"),
        ("agent: {kind: ddpg, double: false}\nnetwork: {dueling: true}", "line 3: network.dueling is for dqn"),
        ("stop: {steps: null}", "would never end"),
    ],
    ids=lambda value: value[:40],
)
def test_a_mistake_gets_its_file_line_and_cause(load, text, message):
    with pytest.raises(InputError, match=message) as error:
        load(f"extends: cartpole\n{text}\n")
    assert "spec.yaml" in str(error.value)


def test_extends_is_relative_and_cannot_loop(load, tmp_path):
    (tmp_path / "base.yaml").write_text("extends: pong\nseed: 7\ndescription: base")
    spec = load("extends: base.yaml\nagent: {gamma: 0.5}")
    assert (spec.seed, spec.agent.gamma, spec.agent.clip_rewards, spec.description) == (7, 0.5, True, "")
    with pytest.raises(InputError, match="circle"):
        load("extends: spec.yaml")
    with pytest.raises(InputError, match=r"line 1: 'pongg' is neither .* Did you mean 'pong'\?"):
        load("extends: pongg")
    for number in range(20):
        (tmp_path / f"{number}.yaml").write_text(f"extends: {number + 1}.yaml")
    with pytest.raises(InputError, match="more than 16"):
        load("extends: 0.yaml")


def test_overrides_are_yaml_and_win(load):
    spec = load(CLEAN, "optimizer.lr=3e-4", "network.hidden=[8, 8]", "env.kwargs.name=a=b", "pipeline.gif.every=50")
    assert (spec.optimizer.lr, spec.network.hidden, spec.env.kwargs) == (3e-4, [8, 8], {"name": "a=b"})
    assert (spec.pipeline["gif"].every, spec.pipeline["gif"].at) == (50, None)
    with pytest.raises(InputError, match=r"override agent.gama: .*Did you mean 'gamma'\?"):
        load(CLEAN, "agent.gama=1")
    assert load(CLEAN, "agent.gamma=0.1", "agent={gamma: 0.2}", "agent.gamma=0.3").agent.gamma == 0.3
    with pytest.raises(InputError, match="KEY=VALUE"):
        load(CLEAN, "seed")


@pytest.mark.parametrize(
    ("assignment", "message"), [("extends=pong", "as the spec"), ("network.hidden.0=3", "entire list")]
)
def test_an_override_that_cannot_apply_says_what_would(load, assignment, message):
    with pytest.raises(InputError, match=message):
        load(CLEAN, "network.hidden=[8]", assignment)


def test_numbers_that_only_look_ambiguous_are_taken(load):
    spec = load(CLEAN, "agent.gamma=1.000", "network.hidden=[64,64]", "env.kwargs={a: 2.000, '1': [0,0.5, 01]}")
    assert (spec.agent.gamma, spec.network.hidden, spec.env.kwargs) == (1, [64, 64], {"a": 2, "1": [0, 0.5, 1]})
    assert load(dump_spec(spec)) == spec


def test_a_number_as_a_key_is_refused_from_python_too():
    with pytest.raises(InputError, match=r"env.kwargs.table.1: a key must be text"):
        load_spec("cartpole", {"env.kwargs.table": {1: 2}}, presets=PRESETS)
    with pytest.raises(InputError, match=r"env.kwargs.table.0.1: a key must be text"):
        load_spec("cartpole", {"env.kwargs.table": [{1: 2}]}, presets=PRESETS)


def test_a_declared_space_may_be_unbounded(load):
    box = "{type: box, low: -.inf, high: [1, .inf]}"
    functions = f"{{reset: 'a:b', step: 'a:c', observation_space: {box}, action_space: {{type: discrete, n: 2}}}}"
    spec = load(f"env: {{functions: {functions}}}")
    space = space_from_json(spec.env.functions.observation_space, "space")
    assert (space.low.tolist(), space.high.tolist()) == ([-math.inf, -math.inf], [1, math.inf])
    assert load(dump_spec(spec)) == spec


def test_a_path_will_do_for_text(tmp_path):
    assert load_spec("cartpole", {"storage.mirror": tmp_path}, presets=PRESETS).storage.mirror == str(tmp_path)


def test_a_simulators_arguments_merge_plainly_whatever_they_are_called(load):
    inherited = {"functions": 1, "eval": {"steps": 2}, "my_space": {"type": "a", "n": 3}}
    spec = load(f"{CLEAN}env: {{kwargs: {inherited}}}", "env.kwargs={id: 4, eval: {episodes: 5}, my_space: {type: b}}")
    assert spec.env.kwargs == {
        "functions": 1,
        "id": 4,
        "eval": {"steps": 2, "episodes": 5},
        "my_space": {"type": "b", "n": 3},
    }


def test_the_epochs_of_an_extended_run_grow_with_it_unless_they_were_set(load):
    def epoch_steps(*assignments):
        short = load("extends: atari", "stop.steps=2_000", *assignments)
        return short.epoch_steps, change_spec(short, {"stop.steps": 1_000_000})[0].epoch_steps

    assert epoch_steps() == (1_000, 50_000)
    assert epoch_steps("train.epoch_steps=500") == (500, 500)


def test_a_pipeline_adds_to_the_inherited_one_unless_it_trains_itself(load):
    added = load(CLEAN + "pipeline:\n  gif: null\n  post: {task: 'hooks:post', needs: evaluate}").pipeline
    assert (list(added), added["report"].needs) == (["prefill", "train", "evaluate", "report", "post"], ["evaluate"])
    assert load(CLEAN + "pipeline: {x: {task: 'a:b', needs: gif}}", "pipeline.gif=null").pipeline["x"].needs == []
    assert list(load(CLEAN + "pipeline:\n  fit: {task: train_epoch}").pipeline) == ["fit"]


def test_removing_a_stage_can_be_repeated_on_resume(load):
    spec = load(CLEAN + "pipeline:\n  post: {task: 'a:b'}\n  last: {task: 'a:c', needs: post}")
    once, _ = change_spec(spec, {"pipeline.post": None})
    assert "post" not in once.pipeline
    assert change_spec(once, {"pipeline.post": None}) == (once, {})


@pytest.mark.parametrize("preset", PRESETS)
def test_a_resolved_spec_reads_back_as_itself(load, preset):
    spec = load_spec(preset, {"env.kwargs": {"a": "1e6", "b": "no", "c": 1e-7}}, presets=PRESETS)
    assert spec.description
    assert load(dump_spec(spec)) == spec


def test_the_actor_inherits_the_optimizer_keys_that_it_leaves_out(load):
    spec = load("extends: pendulum-ddpg", "actor_optimizer.max_grad_norm=1")
    assert spec.actor_optimizer == spec.optimizer.model_copy(update={"max_grad_norm": 1})
    spec = load("extends: pendulum-ddpg", "actor_optimizer.lr_scale.end=0.5")
    assert spec.actor_optimizer.lr_scale == spec.optimizer.lr_scale.model_copy(update={"end": 0.5})


def test_episodes_replace_an_inherited_evaluation_by_steps(load):
    assert load("extends: atari-2013", "eval.episodes=3").eval.steps is None
    assert load("extends: atari-2013").arguments_of("evaluate", {"episodes": 3}).steps is None
    stages = "pipeline:\n  evaluate: {with: {steps: 9}}\n  own: {task: 'a:b', with: {steps: 9}}"
    pipeline = load(CLEAN + stages, "pipeline.evaluate.with.episodes=3", "pipeline.own.with.episodes=3").pipeline
    assert (pipeline["evaluate"].arguments, pipeline["own"].arguments) == ({"episodes": 3}, {"steps": 9, "episodes": 3})


def test_keys_without_effect_are_named(load):
    assert not [message for preset in PRESETS for message in idle_keys(load(f"extends: {preset}"))]
    (message,) = idle_keys(load(CLEAN, "agent.target.tau=0.1"))
    assert message == "agent.target.tau has no effect here. It applies only when agent.target.kind is soft."


def test_varying_a_key_that_no_run_reads_is_refused(load):
    specs = [load(CLEAN, f"agent.target.tau={tau}") for tau in (0.1, 0.2)]
    with pytest.raises(InputError, match=r"agent\.target\.tau is varied, but has no effect in any run"):
        refuse_idle_variation(specs)
    refuse_idle_variation([*specs, load(CLEAN, "agent.target.kind=soft")])
    refuse_idle_variation([specs[0], load(CLEAN, "agent.target.tau=0.1", "seed=1")])


def test_null_clears_inherited_arguments_and_an_empty_mapping_keeps_them(load):
    text = f"{CLEAN}env: {{kwargs: {{old: 1}}}}"
    assert load(text, "env.kwargs=null").env.kwargs == {}
    assert load(text, "env.kwargs=null", "env.kwargs.new=null").env.kwargs == {"new": None}
    assert load(text, "env.id=Other-v0", "env.kwargs={}").env.kwargs == {"old": 1}


def test_a_tuple_is_one_value(load):
    text = f"{CLEAN}env: {{kwargs: {{a: {{$tuple: [1, 2]}}, b: {{x: 1}}}}}}"
    spec = load(text, "env.kwargs.b={$tuple: [3]}")
    assert spec.env.kwargs == {"a": {"$tuple": [1, 2]}, "b": {"$tuple": [3]}}
    assert load(text, "env.kwargs.a={y: 2}").env.kwargs["a"] == {"y": 2}
    assert flatten(spec.to_json())["env.kwargs.a"] == {"$tuple": [1, 2]}
    with pytest.raises(InputError, match=r"env.kwargs.a is a tuple"):
        load(text, "env.kwargs.a.0=5")


@pytest.mark.parametrize("value", ["{$tuple: 3}", "{$tuple: [1], x: 2}", "[{$tuple: {a: 1}}]", "{$tuple: }"])
def test_a_malformed_tuple_is_refused_with_its_line(load, value):
    with pytest.raises(InputError, match=r"line 4: env.kwargs.size.*a tuple is a list under"):
        load(f"extends: cartpole\nenv:\n  kwargs:\n    size: {value}")


def test_pythons_tuples_are_kept_in_arguments_only():
    overrides = {
        "env.kwargs": {"size": (1, (2, [3])), "spelt": {"$tuple": (4,)}},
        "network.hidden": (8, 8),
        "pipeline.evaluate.for_each": {"env.kwargs.size": ((1, 2), [3])},
    }
    spec = load_spec("cartpole", overrides, presets=PRESETS)
    assert spec.env.kwargs == {"size": {"$tuple": [1, {"$tuple": [2, [3]]}]}, "spelt": {"$tuple": [4]}}
    assert spec.network.hidden == [8, 8]
    assert spec.pipeline["evaluate"].for_each == {"env.kwargs.size": [{"$tuple": [1, 2]}, [3]]}
