"""These need a CUDA device, but neither Prefect nor MLflow: `pytest --noconftest` runs them without those."""

import pytest
import torch

from dqn_core.planning.amend import amend
from dqn_core.planning.plan import make_plan
from dqn_core.processes.stopping import StopControl
from dqn_core.runs.workspace import Workspace
from dqn_core.session.session import Session
from dqn_core.spec.reading.load import load_spec
from dqn_core.stages.local import drive
from dqn_tasks.stages import BuiltInTasks
from tests.support.toys import AGENTS, is_continuous

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")

DOT = {
    "env": {"id": "MovingDot-v0", "count": 8, "stack": 2, "pixels": {}},
    "network": {"conv": "mnih2013", "hidden": [128]},
    "agent": {"gamma": 0.5, "target": {"period": 256}, "epsilon": {"steps": 4000}},
    "replay": {"prefill": 200},
    "train": {"overlap": True, "epoch_steps": 100_000},
    "stop": {"steps": 600},
    "pipeline": {"gif": None, "report": None},
}
PENDULUM = {**DOT, "env": {"id": "Pendulum-v1", "count": 8}, "network": {"hidden": [32]}}


def create(home, name, spec, overrides):
    workspace = Workspace(home)
    plan = make_plan(load_spec(spec, overrides), workspace)
    return workspace.create(name, plan.spec.to_json(), plan.spaces.to_json())


def finish(run, overrides=None):
    amend(run, overrides or {})
    with Session(run, StopControl(run.stop_path)) as session:
        drive(session, BuiltInTasks(session))
    return run.status()


@needs_cuda
@pytest.mark.parametrize("agent", AGENTS)
def test_resume_is_exact_on_cuda(tmp_path, agent):
    spec, overrides = PENDULUM if is_continuous(AGENTS[agent]) else DOT, {**AGENTS[agent], "device": "cuda"}
    broken = create(tmp_path, "broken", spec, overrides)
    finish(broken, {"stop.steps": 400})
    whole = finish(create(tmp_path, "whole", spec, overrides))
    assert finish(broken, {"stop.steps": 600})["weights_sha256"] == whole["weights_sha256"]


@needs_cuda
def test_a_checkpoint_moves_between_cuda_and_the_cpu(tmp_path):
    run = create(tmp_path, "moved", DOT, {})
    updates = [
        finish(run, {"device": device, "stop.steps": steps})["updates"]
        for device, steps in (("cuda", 400), ("cpu", 600), ("cuda", 800))
    ]
    assert updates == [46, 94, 142]


@pytest.mark.parametrize(
    "device", [pytest.param("cuda", marks=needs_cuda), pytest.param("cpu", marks=pytest.mark.learning)]
)
def test_it_learns_from_pixels(tmp_path, device):
    overrides = {"device": device, "replay.prefill": 2000, "stop.steps": 12_000}
    assert finish(create(tmp_path, "dot", DOT, overrides))["eval_return"] > 50
