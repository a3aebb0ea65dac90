"""What a new spec gets for the keys that it leaves unset."""

import gymnasium as gym
import numpy as np
import pytest

from dqn_core.errors import InputError
from dqn_core.runs.documents import write_document
from dqn_core.spec.defaults import Problem, defaults_of
from dqn_core.spec.idle_keys import idle_keys
from dqn_core.spec.kinds import KINDS
from dqn_core.spec.reading.load import load_spec
from dqn_core.spec.stage_specs import phase_specs
from dqnflow.launch import create_run, defaults_for_runs, find_or_create_run, read_spec
from dqnflow.presets import PRESETS
from dqnflow.sweeps.driver import save_record
from dqnflow.sweeps.members import Request, prepare
from tests.support.own_algorithms import ALGORITHMS
from tests.support.runs import TINY, train

CARTPOLE, PENDULUM, PONG, DOT = (
    {"env": {"id": name}} for name in ("CartPole-v1", "Pendulum-v1", "PongNoFrameskip-v4", "MovingDot-v0")
)
LAKE = {"env": {"id": "FrozenLake-v1"}}
PAPERS = ["atari-2013", "atari-2015", "atari-double", "atari-rainbow", "atari-zoo", "atari-btr"]


@pytest.fixture
def new_spec(workspace):
    defaults = defaults_for_runs(workspace)
    return lambda source, overrides=None: read_spec(source, overrides, defaults=defaults)


def test_an_unset_kind_suits_the_actions(new_spec):
    assert (new_spec(CARTPOLE).agent.kind, new_spec(PENDULUM).agent.kind) == ("dqn", "sac")
    assert new_spec(PENDULUM, {"actor_optimizer.lr": 0.5, "agent.critics": 3}).agent.kind == "sac"
    with pytest.raises(InputError, match=r"network\.dueling is for dqn, not sac"):
        new_spec(PENDULUM, {"network.dueling": True})


@pytest.mark.parametrize(("actions", "kind"), [("0\n1\n2", "dqn"), ("0\n0.5\n2", "sac")])
def test_without_a_simulator_it_suits_the_logged_actions(new_spec, tmp_path, actions, kind):
    rows = "".join(f"1,{action},1,0\n" for action in actions.split())
    (tmp_path / "log.csv").write_text(f"observation,action,reward,terminated\n{rows}")
    assert new_spec({"init": {"replay": str(tmp_path / "log.csv"), "offline": True}}).agent.kind == kind


@pytest.mark.parametrize("kind", ["dqn", "ddpg", "td3", "sac"])
@pytest.mark.parametrize("pixels", [False, True])
def test_every_default_is_a_valid_value_of_a_real_key(kind, pixels):
    """A default that is invalid is left out without a word, so a slip in a file would otherwise go unseen."""
    written = {"env": {"id": "Any-v0"}, "agent": {"kind": kind}}
    problem = Problem(KINDS[kind].actions[0], images=pixels, picture=pixels, frames=pixels, atari=pixels)
    spec = load_spec(written, defaults_of(KINDS[kind], problem, load_spec(written), written))
    assert spec.agent.loss != "huber"
    assert not list(idle_keys(spec))


def test_schedules_follow_the_length_of_the_run(new_spec):
    phases = {name: {"task": "train_epoch", "until": {"steps": 30_000}} for name in ("easy", "hard")}
    phases["hard"]["needs"] = ["easy"]
    for overrides, steps in (({"stop.steps": 20_000}, 20_000), ({"pipeline": phases}, 60_000)):
        spec = new_spec(CARTPOLE, overrides)
        assert (spec.agent.epsilon.steps, spec.optimizer.lr_scale.steps) == (0.15 * steps, steps)
    endless = new_spec(CARTPOLE, {"stop": {"steps": 10**9, "eval_return": 475}})
    assert (endless.agent.epsilon.steps, endless.replay.capacity) == (100_000, 1_000_000)
    assert new_spec(PENDULUM, {"pipeline": phases}).max_steps == 60_000
    assert new_spec(PENDULUM, {"stop.episodes": 400}).stop.steps == 100_000


@pytest.mark.parametrize("section", ["optimizer", "actor_optimizer"])
@pytest.mark.parametrize("in_a_phase", [False, True])
def test_a_stated_warm_up_takes_no_part_of_the_default_decay(new_spec, section, in_a_phase):
    stated = {f"{section}.lr_scale": {"start": 0, "steps": 1000}}
    if in_a_phase:
        stated = {"pipeline.train": {"task": "train_epoch", "set": stated}}
    (spec,) = phase_specs(new_spec(PENDULUM, stated)).values()
    assert [getattr(spec, section).lr_scale.at(step) for step in (0, 500, 1000, 39_000)] == [0, 0.5, 1, 1]


class Map(gym.Env):
    """An occupancy grid, whose cells are 0 or 1."""

    observation_space, action_space = gym.spaces.Box(0, 1, (100, 100), np.uint8), gym.spaces.Discrete(2)


gym.register("Map-v0", Map)


def test_a_map_of_codes_is_not_shrunk_as_a_picture(new_spec):
    assert new_spec({"env": {"id": f"{__name__}:Map-v0"}}).env.pixels is None


@pytest.mark.parametrize(
    ("stated", "steps", "returns"),
    [
        ({}, (0, 625_000, 1_250_000, 2_500_000), [10, 3, 1, 1]),
        ({"stop.steps": 100_000}, (0, 25_000, 50_000), [10, 3, 1]),
        ({"agent.n_step": 4}, (0, 2_500_000), [4, 4]),
        ({"agent.n_step_scale.end": 0.5}, (0, 2_500_000), [10, 5]),
        ({"agent.n_step": 8, "agent.n_step_scale.end": 0.25}, (0, 625_000, 1_250_000), [8, 4, 2]),
        ({"agent.kind": f"{ALGORITHMS}:Unchanged"}, (0, 2_500_000), [3, 3]),
    ],
)
def test_ataris_returns_shorten_over_half_of_the_run_unless_n_is_stated(new_spec, stated, steps, returns):
    assert list(map(new_spec(PONG, stated).agent.n_step_at, steps)) == returns


def test_ataris_returns_stay_fixed_offline():
    agent = read_spec(PONG, {"init": {"replay": "earlier", "offline": True}}).agent
    assert (agent.n_step_at(0), agent.n_step_at(2_500_000)) == (3, 3)


def test_pictures_get_a_recipe_for_pictures(new_spec):
    pong, dot = new_spec(PONG), new_spec(DOT)
    assert pong == read_spec("atari", {"env.id": "PongNoFrameskip-v4", "description": ""})
    assert (pong.agent.loss, pong.agent.clip_rewards, pong.agent.return_scale) == ("c51", True, None)
    assert (dot.env.stack, dot.env.pixels.size, dot.env.pixels.grayscale) == (4, (68, 68), False)
    assert (dot.agent.clip_rewards, bool(dot.agent.return_scale), dot.env.count) == (False, True, 1)
    assert new_spec(PONG, {"env.kwargs.obs_type": "ram"}).env.pixels is None
    assert new_spec(DOT, {"env.pixels.size": [20, 20]}).network.conv == "auto"


@pytest.mark.parametrize(
    ("source", "stated", "key", "value"),
    [
        (CARTPOLE, {"agent.munchausen": {}}, "agent.double", False),
        (CARTPOLE, {"agent.target.kind": "none"}, "agent.double", False),
        (CARTPOLE, {"agent.target.kind": "soft"}, "agent.target.period", 1000),
        (CARTPOLE, {"agent": {"loss": "C51", "v_min": 0, "v_max": 100}}, "agent.return_scale", None),
        (CARTPOLE, {"agent.loss": "c51"}, "agent.return_scale", 1),
        (CARTPOLE, {"agent.return_scale": None}, "agent.return_scale", None),
        (CARTPOLE, {"replay.capacity": 2}, "agent.n_step", 1),
        (CARTPOLE, {"network.module": "torch.nn:Flatten"}, "network.normalize", False),
        (LAKE, {}, "network.hidden", []),
        (LAKE, {"agent.loss": "iqn"}, "network.hidden", [128, 128]),
        (LAKE, {"network.hidden": [64]}, "agent.n_step", 3),
        (PENDULUM, {"agent.sac.initial_temperature": 0.2}, "agent.return_scale", None),
        (PENDULUM, {"agent.target.kind": "hard"}, "agent.target.tau", 0.005),
        (PONG, {"agent.double": True}, "agent.munchausen", None),
        (PONG, {"agent.loss": "huber"}, "agent.v_max", 10),
        (PONG, {"agent.kind": f"{ALGORITHMS}:OnTheBase"}, "replay.prioritized", None),
        (PONG, {"agent.clip_rewards": False}, "agent.return_scale", 3),
        (PONG, {"agent.clip_rewards": False}, "agent.loss", "squared"),
        (DOT, {"network.module": "torch.nn:Flatten"}, "env.pixels", None),
    ],
)
def test_defaults_give_way_to_what_is_stated(new_spec, source, stated, key, value):
    spec = found = new_spec(source, stated)
    for part in key.split("."):
        found = getattr(found, part)
    assert found == value
    assert not list(idle_keys(spec))


@pytest.mark.parametrize("preset", PAPERS)
@pytest.mark.parametrize("simulator", ["PongNoFrameskip-v4", "MovingDot-v0"])
def test_a_preset_that_copies_a_paper_takes_no_default(new_spec, preset, simulator):
    overrides = {"env.id": simulator, "stop.steps": 30_000}
    assert new_spec(preset, overrides) == load_spec(preset, overrides, presets=PRESETS)


@pytest.mark.parametrize("preset", [name for name in PRESETS if name not in (*PAPERS, "lunarlander")])
def test_a_preset_is_printed_as_it_is_trained(new_spec, preset):
    assert read_spec(preset) == new_spec(preset)


def test_first_weights_bring_their_network_and_algorithm(workspace):
    plain = {"agent": {"kind": "td3", "return_scale": None}, "network": {"layer_norm": False, "normalize": False}}
    old = train(workspace, PENDULUM | plain, TINY | {"stop.steps": 16}, "old").record()["spec"]
    new = create_run(workspace, PENDULUM, "new", {"init.weights": "old"}).record()["spec"]
    assert (new["network"], new["agent"]["kind"], new["agent"]["return_scale"]) == (old["network"], "td3", None)


def test_recurrent_first_weights_bring_the_recipe_for_sequences(workspace, new_spec):
    recurrent = {"network.recurrent": {"size": 4}}
    train(workspace, CARTPOLE, TINY | recurrent | {"stop.steps": 16, "train.kernels": "torch"}, "old")
    assert new_spec(CARTPOLE, {"init.weights": "old"}).train == new_spec(CARTPOLE, recurrent).train


def test_a_repeated_command_keeps_the_defaults_that_its_run_recorded(workspace):
    def repeat(overrides):
        return find_or_create_run(workspace, CARTPOLE, "run", overrides, resume_if_exists=True)[1]

    run = create_run(workspace, CARTPOLE, "run", {"stop.steps": 20_000, "agent.n_step": 5})
    assert repeat({"stop.steps": 90_000, "agent.n_step": 5}) == {"stop.steps": 90_000}
    with pytest.raises(InputError, match=r"agent\.n_step is 5 in the run"):
        repeat({"stop.steps": 20_000})

    record = {key: value for key, value in run.record().items() if key != "stated"}
    record["spec"] = load_spec(CARTPOLE).to_json()  # as a release without these defaults stored it
    del record["spec"]["agent"]["return_scale"]
    write_document(run.record_path, record)
    assert repeat({}) == {}
    with pytest.raises(InputError, match=r"agent\.n_step is 1 in the run"):
        repeat({"agent.n_step": 5})


def test_a_sweep_can_be_given_more_steps(workspace):
    def members(steps):
        return prepare(workspace, Request(spec=CARTPOLE, grid={"seed": [1]}, overrides={"stop.steps": steps}, name="s"))

    sweep, (first,) = members(20_000)
    save_record(sweep, first.spec, [first])
    workspace.create(first.name, first.spec.to_json(), first.plan.spaces.to_json())
    assert members(90_000)[1][0].changes == {"stop.steps": 90_000}
