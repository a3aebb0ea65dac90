"""What users' programs may rely on. A line may be added to the list, but none of a release may change or go."""

import dataclasses
import enum
import inspect
import re

import typer

import dqnflow
from dqn_core import algorithms, replay, sb3
from dqn_core.runs.journal import read_journal
from dqnflow.cli import app
from dqnflow.presets import PRESETS
from dqnflow.reference import json_schema
from dqnflow.serving.registry import flows, form
from tests.support import goals
from tests.support.cli import ROOT
from tests.support.closed_loops import QUICK, ROUND, servo_spec
from tests.support.runs import NO_REPORTS, TINY, train

ONE_ROLLOUT = NO_REPORTS | {"stop.steps": 256, "train.round_steps": 128, "train.log_every": 128, "eval.episodes": 1}

MEMBERS = {
    "Policy": "act reset predict make_env",
    "StageContext": "log_metric",
    "ReplayLog": "create open add end_episode commit prune close window disk_bytes __len__",
    "Sampler": "__init__ sample draw advise load ready",
    "DiskReplayBuffer": "__init__",
    "Priorities": "__init__ admit draw weights update state load_state",
    "Algorithm": "act value end_episode begin_round prepare update metrics state load_state",
    "BaseAlgorithm": "build_network __init__ move_soft_target capture captured run_update",
    "DQN": "td_target next_q loss log_metric",
    **dict.fromkeys(("DDPG", "TD3", "SAC"), "td_target loss actor_loss log_metric"),
    "Transitions": "taken mean",
    "Update": "__new__",
    "Optimizer": "__init__ minimize state_dict load_state_dict",
    "PolicyNetwork": "__init__ act value frozen_copy",
    "QNetwork": "__init__ forward q_values",
    "ActorCritic": "__init__ unit_actions q_values to_unit from_unit",
    "Tower": "__init__ forward",
}


def call_of(function):
    signature = inspect.signature(function)
    parameters = [parameter.replace(annotation=parameter.empty) for parameter in signature.parameters.values()]
    return str(inspect.Signature(parameters))


def python_names(module):
    for name in module.__all__:
        value, prefix = getattr(module, name), f"{module.__name__}.{name}"
        yield prefix + (call_of(value) if inspect.isfunction(value) else "")
        if dataclasses.is_dataclass(value):
            yield from (f"{prefix}.{field.name}" for field in dataclasses.fields(value) if field.init)
        if isinstance(value, enum.EnumType):
            yield from (f"{prefix}.{member.name} = {member.value}" for member in value)
        for member in MEMBERS.get(name, "").split():
            found = getattr(value, member)
            yield f"{prefix}.{member}{call_of(found) if callable(found) else ''}"


def public_names():
    yield from (*python_names(dqnflow), *python_names(replay), *python_names(algorithms), *python_names(sb3))
    for name, command in typer.main.get_command(app).commands.items():
        yield " ".join([f"command {name}:", *(word for parameter in command.params for word in parameter.opts)])
    yield from (f"deployment {name}: {' '.join(form(flow)['properties'])}" for name, flow in flows().items())
    yield f"presets: {' '.join(sorted(PRESETS))}"
    schema = json_schema()
    for name, section in {"Spec": schema, **schema["$defs"]}.items():
        yield f"keys of {name}: {' '.join(section['properties'])}"


def test_the_public_names_are_those_on_the_list():
    assert list(public_names()) == (ROOT / "tests/fixtures/public-names.txt").read_text().splitlines()


def test_the_metrics_are_those_in_the_manual(workspace):
    section = (ROOT / "docs/comparing.md").read_text(encoding="utf-8").split("## Metrics")[1].split("##")[0]
    logged = set()
    for spec, overrides in (
        *((preset, TINY) for preset in ("cartpole", "pendulum-td3", "pendulum-sac")),
        ({"env": {"id": f"{goals.__name__}:GoalWalk-v0"}, "replay": {"hindsight": {}}}, TINY),
        ({"env": {"id": "CartPole-v1"}, "agent": {"kind": "ppo"}}, ONE_ROLLOUT),
        ({"env": {"id": "CartPole-v1"}, "agent": {"n_step_scale": {"end": 0.5}}}, TINY),
        (servo_spec(), QUICK | {"stop.steps": 3 * ROUND, "train.log_every": ROUND}),
    ):
        path = train(workspace, spec, overrides).journal_path
        logged |= {name for entry in read_journal(path, path.stat().st_size) for name in entry.metrics}
    assert {name for name in logged if not name.startswith("time/")} == set(re.findall(r"`(\w+/\w+)`", section))
