"""What must not change a single bit of a run."""

import signal
import subprocess
import sys

import pytest

from dqn_core.runs.workspace import Workspace
from dqnflow.launch import create_run
from tests.support.cli import ROOT
from tests.support.runs import TINY, fingerprint, finish, history, opened, train
from tests.support.toys import AGENTS, is_continuous

BASE = {**TINY, "env.count": 2, "env.stack": 2}


def spec_of(agent):
    return {"env": {"id": "Pendulum-v1" if is_continuous(AGENTS[agent]) else "CartPole-v1"}}


KILL_ALL_MID_ROUND = """
import os, signal, sys
from contextlib import ExitStack
from pathlib import Path
from dqn_core.runs.run import Run
from tests.support.runs import opened

with ExitStack() as stack:
    for path in sys.argv[1:]:
        session = stack.enter_context(opened(Run(Path(path))))
        session.train_until(166)
        session.checkpoint()
        session.train_until(390)
    os.kill(os.getpid(), getattr(signal, "SIGKILL", signal.SIGTERM))
"""


def test_every_agent_resumes_exactly_after_a_kill(workspace):
    variants = [(agent, {**BASE, **AGENTS[agent], "train.overlap": overlap}) for agent in AGENTS for overlap in (0, 1)]
    killed = [create_run(workspace, spec_of(agent), None, overrides) for agent, overrides in variants]
    command = [sys.executable, "-c", KILL_ALL_MID_ROUND, *(str(run.path) for run in killed)]
    assert abs(subprocess.run(command, cwd=ROOT).returncode) in (9, signal.SIGTERM)
    for run, (agent, overrides) in zip(killed, variants, strict=True):
        assert run.status()["step"] == 166
        assert fingerprint(finish(run)) == fingerprint(train(workspace, spec_of(agent), overrides)), agent


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_pixels_resume_exactly_wherever_the_round_is_cut(workspace, precision):
    overrides = {**BASE, "train.precision": precision, "env.pixels.size": [40, 40], "stop.steps": 200}
    broken = create_run(workspace, "moving-dot", None, overrides)
    for step in (50, 128, 130, 160, 174):
        with opened(broken) as session:
            session.train_until(step)
            session.checkpoint()
    assert fingerprint(finish(broken)) == fingerprint(train(workspace, "moving-dot", overrides))


def test_loading_batches_while_a_worker_steps_changes_nothing(workspace):
    """The frames are large enough for a round to be loaded in several parts, and episodes end within rounds."""
    overrides = {**BASE, "train.batch_size": 48, "agent.n_step": 3, "env.max_episode_steps": 7, "stop.steps": 180}
    alone, helped = (train(workspace, "moving-dot", {**overrides, "env.workers": workers}) for workers in (0, 1))
    assert fingerprint(helped) == fingerprint(alone)


RAINBOW = {**BASE, **AGENTS["rainbow"], "train.overlap": True, "train.threads": 2}


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return train(Workspace(tmp_path_factory.mktemp("plain")), "cartpole", RAINBOW)


@pytest.mark.parametrize(
    "change",
    [
        {"train.threads": 1},  # the two lanes run in turn
        {"train.epoch_steps": 70},
        {"train.checkpoint_seconds": 0.01},
        {"replay.cache_mb": 0},
        {"pipeline.evaluate": None},
        {"pipeline.gif": {"task": "render_gif", "every": 300}},
        {"diagnostics.every": 400},
        {"save.steps": 110},
    ],
    ids=str,
)
def test_these_settings_change_no_weight(workspace, plain, change):
    changed = train(workspace, "cartpole", RAINBOW | change)
    assert changed.status()["weights_sha256"] == plain.status()["weights_sha256"]
    assert history(changed, "train/loss") == history(plain, "train/loss")


def test_the_seed_changes_the_weights(workspace):
    first, second = (train(workspace, "cartpole", {**BASE, "seed": seed}).status() for seed in (0, 1))
    assert first["weights_sha256"] != second["weights_sha256"]


def test_an_extended_run_is_the_longer_run(workspace):
    extended = finish(train(workspace, "cartpole", {**BASE, "stop.steps": 250}), {"stop.steps": 600})
    assert extended.status()["weights_sha256"] == train(workspace, "cartpole", BASE).status()["weights_sha256"]
