"""A sweep on a machine with a GPU. Stand-ins play the card, and the runs that are said to be on it use the CPU."""

from contextlib import nullcontext

import pytest

from dqn_core.runs.documents import write_document
from dqn_core.stages.local import drive
from dqn_core.training import machine
from dqn_core.training.devices import pick_device
from dqnflow.sweeps import flows, local
from dqnflow.sweeps.driver import run_sweep
from dqnflow.sweeps.members import Request, prepare
from tests.support.cards import BUSY, Cards
from tests.support.mirrors import Machine
from tests.support.runs import TINY

SPEC = TINY | {"device": "auto", "stop.steps": 16, "tracking.log_model": False}


@pytest.fixture
def cards(monkeypatch):
    monkeypatch.setattr(machine, "_SMALL_UPDATE", 1_000)  # under that of SPEC
    monkeypatch.setattr(machine, "pick_device", lambda wanted: pick_device(wanted) and "cpu")
    return Cards(monkeypatch)


def request(seeds, overrides=None, jobs=None):
    return Request(spec="cartpole", grid={"seed": seeds}, name="s", overrides=SPEC | (overrides or {}), jobs=jobs)


def devices_of(workspace):
    return [workspace.run(name).record()["spec"]["device"] for name in sorted(workspace.names())]


def test_the_parent_opens_no_context(workspace, cards):
    sweep, members = prepare(workspace, request([0, 1]))
    assert local.SharedDevice(sweep, members).override_for(members[0]) == {"device": "cuda"}
    assert not cards.contexts


@pytest.mark.parametrize(("sizes", "device"), [([1, 2], "cpu"), ([1, 8], "cuda")])
def test_the_runs_share_the_card_if_any_gains_from_it(workspace, cards, sizes, device):
    overrides = {key: value for key, value in SPEC.items() if key != "train.batch_size"}
    sweep, members = prepare(workspace, Request(spec="cartpole", grid={"train.batch_size": sizes}, overrides=overrides))
    assert [local.SharedDevice(sweep, members).override_for(member) for member in members] == [{"device": device}] * 2


def test_no_run_slips_onto_the_cpu_while_the_card_is_busy(workspace, cards, children):
    run_sweep(workspace, request([0]))
    cards.kernel_error = BUSY
    first, *others = run_sweep(workspace, request([0, 1, 2], jobs=2))["runs"]
    assert first["state"] == "finished"
    assert [(run["state"], run["step"], "the card is busy" in run["reason"]) for run in others] == [
        ("failed", 0, True)
    ] * 2
    cards.kernel_error = None
    assert run_sweep(workspace, request([0, 1, 2]))["state"] == "finished"
    assert devices_of(workspace) == ["cuda"] * 3


def test_runs_take_turns_on_an_exclusive_card(workspace, cards, children, monkeypatch):
    def pick(wanted):
        cards.kernel_error = BUSY if children.live else None  # the last to start has won it
        return pick_device(wanted) and "cpu"

    monkeypatch.setattr(machine, "pick_device", pick)
    monkeypatch.setattr("dqn_core.planning.amend.require_device", pick)
    assert run_sweep(workspace, request([0, 1, 2, 3], jobs=3))["state"] == "finished"
    assert [name[-1] for name in children.started] == list("012013")
    assert devices_of(workspace) == ["cuda"] * 4


def test_a_sweep_that_began_on_a_card_goes_on_without_it_only_if_told_to(workspace, cards, children):
    run_sweep(workspace, request([0]))
    cards.driver_error = "No CUDA GPUs are available"
    assert "earlier runs trained on cuda" in run_sweep(workspace, request([0, 1]))["runs"][1]["reason"]
    assert run_sweep(workspace, request([0, 1], {"device": "cpu"}))["state"] == "finished"
    assert run_sweep(workspace, request([0, 1, 2]))["state"] == "finished"


@pytest.mark.parametrize("stored", ["cpu", "auto"])
def test_a_sweep_that_began_on_the_cpu_stays_there(workspace, cards, children, stored):
    """Earlier releases stored `auto`."""
    cards.driver_error = "No CUDA GPUs are available"
    run_sweep(workspace, request([0]))
    record = (run := workspace.run("s-seed=0")).record()
    write_document(run.record_path, record | {"spec": record["spec"] | {"device": stored}})
    cards.driver_error = None
    assert run_sweep(workspace, request([0, 1]))["state"] == "finished"
    assert devices_of(workspace) == [stored, "cpu"]


def test_a_pools_worker_whose_card_is_busy_does_not_take_the_cpu(workspace, cards, monkeypatch, tmp_path):
    mirror = str(tmp_path / "mirror")
    Machine(workspace).train(SPEC | {"storage.mirror": mirror})
    cards.kernel_error = BUSY
    monkeypatch.setenv("DQNFLOW_HOME", str(tmp_path / "worker"))
    monkeypatch.setattr(flows, "require_shared_mlflow", lambda _: None)
    monkeypatch.setattr(flows, "_in_pooled_flow", lambda *_: nullcontext(drive))
    state = flows.pooled_run.fn("run", mirror, {"stop.steps": 32}, {})
    assert state.is_failed()
    assert "the card is busy" in state.message
    monkeypatch.setattr(machine, "_SMALL_UPDATE", 1_000_000)
    assert flows.pooled_run.fn("run", mirror, {"stop.steps": 32}, {}).is_completed()  # a small network needs no card
