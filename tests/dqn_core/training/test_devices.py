"""Choosing a device, with stand-ins for CUDA."""

import logging
import threading
from contextlib import contextmanager
from unittest import mock

import pytest
import torch

from dqn_core.algorithms.build import build_network
from dqn_core.errors import CardTaken, InputError
from dqn_core.training.devices import expected_device, pick_device, stage_device
from dqn_core.training.machine import probe_machine
from dqn_core.training.overlap import Overlap
from dqnflow.launch import Launcher, create_run, plan_run
from tests.support.cards import BUSY, FULL, Cards
from tests.support.runs import TINY

NO_CARDS = "No CUDA GPUs are available"


@pytest.fixture
def cards(monkeypatch):
    return Cards(monkeypatch)


@pytest.mark.parametrize(
    ("state", "visible", "cause", "reinstall"),
    [
        ({"kernel_error": BUSY}, None, "the card is busy", False),
        ({"kernel_error": BUSY}, "0", "the card is busy", False),
        ({"kernel_error": FULL}, None, "memory is full", False),
        ({"kernel_error": "CUDA error: CUBLAS_STATUS_ALLOC_FAILED"}, None, "memory is full", False),
        ({"kernel_error": "CUDA error: uncorrectable ECC error encountered"}, None, "ECC error", False),
        ({"kernel_error": "CUDA error: no kernel image is available"}, None, "no kernel image", True),
        ({"driver_error": NO_CARDS}, "", "hidden by CUDA_VISIBLE_DEVICES=''", False),
        ({"driver_error": NO_CARDS}, "-1", "hidden by CUDA_VISIBLE_DEVICES='-1'", False),
        ({"driver_error": NO_CARDS}, None, "sees only the cards that it has asked for", False),
        ({"driver_error": "The NVIDIA driver on your system is too old"}, "0", "too old", True),
        ({"capability": (6, 1)}, None, "no kernels for a card of compute capability 6.1", True),
    ],
)
def test_a_card_that_cannot_be_used_is_explained(cards, monkeypatch, caplog, state, visible, cause, reinstall):
    vars(cards).update(state)
    if visible is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert pick_device("auto") == "cpu"
    with pytest.raises(InputError) as refusal:
        pick_device("cuda")
    for text in (caplog.text, str(refusal.value)):
        assert (cause in text, "Install" in text) == (True, reinstall)
    assert isinstance(refusal.value, CardTaken) == (cause in ("the card is busy", "memory is full"))


def test_a_build_for_the_cpu_is_named(cards, monkeypatch, caplog):
    cards.driver_error = "Torch not compiled with CUDA enabled"
    monkeypatch.setattr(torch.version, "cuda", None)
    assert pick_device("auto") == "cpu"
    assert "built for the CPU only" in caplog.text


@pytest.mark.parametrize(("capability", "device"), [((7, 0), "cpu"), ((8, 9), "cuda"), ((12, 0), "cuda")])
def test_a_build_serves_later_cards(cards, capability, device):
    cards.capability = capability
    assert expected_device("auto") == device


@pytest.mark.parametrize("device", ["auto", "cuda", "cuda:1"])
def test_a_plan_opens_no_context(cards, workspace, device):
    machine = plan_run(workspace, "moving-dot", {"device": device}).machine
    assert (machine.device, machine.precision, machine.kernels) == (
        device.replace("auto", "cuda"),
        "bf16",
        "cuda_graphs",
    )
    assert not cards.contexts


@pytest.mark.parametrize(
    ("overrides", "device"),
    [
        ({}, "cpu"),
        ({"agent.kind": "ppo"}, "cpu"),
        ({"network.recurrent": {}}, "cpu"),
        ({"env.id": "Pendulum-v1"}, "cpu"),
        ({"env.id": "Pendulum-v1", "network.hidden": [256, 256], "train.batch_size": 256}, "cuda"),
        ({"network.hidden": [256, 256]}, "cpu"),
        ({"network.hidden": [256, 256], "agent.loss": "iqn"}, "cuda"),
        ({"network.hidden": [512, 512]}, "cuda"),
        ({"train.kernels": "cuda_graphs"}, "cuda"),
        ({"device": "cuda"}, "cuda"),
    ],
)
def test_auto_takes_the_card_only_where_it_is_faster(cards, workspace, overrides, device):
    assert plan_run(workspace, {"env": {"id": "CartPole-v1"}}, overrides).machine.device == device


def test_a_small_network_trains_without_touching_the_card(cards, workspace, caplog):
    run = create_run(workspace, "cartpole", "run", TINY | {"device": "auto", "stop.steps": 16})
    Launcher(workspace, services=False).run(run, {"stop.steps": 32})
    assert (run.checkpoints.latest().manifest["machine"]["device"], cards.contexts) == ("cpu", set())
    assert "GPU" not in caplog.text


def test_a_small_network_that_began_on_the_card_stays_there(cards, workspace):
    plan = plan_run(workspace, "cartpole", {"device": "cuda"})
    spec = plan.spec.model_copy(update={"device": "auto"})
    assert probe_machine(spec, build_network(spec, plan.spaces), plan.machine.to_json()) == plan.machine


def test_insisting_refuses_only_a_run_that_would_take_the_busy_card(cards, workspace):
    plan = plan_run(workspace, "cartpole", {"device": "cuda"})
    spec = plan.spec.model_copy(update={"device": "auto"})
    network, cards.kernel_error = build_network(spec, plan.spaces), BUSY
    assert probe_machine(spec, network, insists_on_gpu=True).device == "cpu"
    assert probe_machine(spec, network, plan.machine.to_json()).device == "cpu"
    with pytest.raises(InputError, match="the card is busy"):
        probe_machine(spec, network, plan.machine.to_json(), insists_on_gpu=True)


def test_the_ram_of_a_small_network_is_that_of_the_cpu(cards, workspace):
    ram = {name: plan_run(workspace, "cartpole", {"device": name}).ram_bytes for name in ("auto", "cpu", "cuda")}
    assert ram["auto"] == ram["cpu"] > ram["cuda"]


@pytest.mark.parametrize(("cores", "workers", "threads"), [(2, 1, 1), (8, 4, 2), (16, 8, 4), (64, 8, 4)])
def test_spare_cores_feed_the_card(cards, workspace, cores, workers, threads):
    overrides = {"train.threads": cores, "env.workers": workers, "env.count": 8}
    assert plan_run(workspace, "moving-dot", overrides).machine.torch_threads == threads


def test_a_taken_card_is_refused_before_a_run_exists(cards, workspace):
    cards.kernel_error = BUSY
    with pytest.raises(InputError, match="the card is busy"):
        create_run(workspace, "cartpole", "run", {"device": "cuda"})
    assert not workspace.has("run")


def test_rocm_gets_no_graphs(cards, workspace, monkeypatch):
    monkeypatch.setattr(torch.version, "hip", "7.0")
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["gfx90a"])
    machine = plan_run(workspace, "moving-dot").machine
    assert (machine.device, machine.kernels) == ("cuda", "torch")
    with pytest.raises(InputError, match="needs an NVIDIA GPU"):
        plan_run(workspace, "cartpole", {"train.kernels": "cuda_graphs"})


@pytest.mark.parametrize("choose", [pick_device, stage_device])
def test_a_second_card_becomes_the_current_one(cards, choose):
    assert choose("cuda:1") == "cuda:1"
    assert (pick_device("auto"), cards.contexts) == ("cuda:1", {1})


def test_the_learners_thread_never_goes_back_to_card_0(monkeypatch):
    thread, restored = threading.local(), []

    @contextmanager
    def on_stream(_):
        before = getattr(thread, "card", torch.device("cuda:0"))
        yield
        restored.append(before)

    monkeypatch.setattr(torch.cuda, "Stream", lambda device: mock.Mock(device=device))
    monkeypatch.setattr(torch.cuda, "current_stream", mock.Mock())
    monkeypatch.setattr(torch.cuda, "set_device", lambda device: setattr(thread, "card", device))
    monkeypatch.setattr(torch.cuda, "stream", on_stream)
    overlap = Overlap(torch.device("cuda:1"), parallel=True)
    overlap.start(lambda: 7)
    assert (overlap.result(), restored) == (7, [torch.device("cuda:1")])
    overlap.close()


@pytest.mark.parametrize(
    ("state", "cause"),
    [
        ({"kernel_error": BUSY}, "busy"),
        ({"kernel_error": FULL}, "out of memory"),
        ({"free_bytes": 300 << 20}, "300 MB"),
    ],
)
def test_a_stage_that_cannot_share_the_card_takes_the_cpu(cards, caplog, state, cause):
    assert stage_device("cuda") == "cuda"
    vars(cards).update(state)
    with caplog.at_level(logging.INFO, "dqn_core"):
        assert stage_device("cuda") == "cpu"
    assert cause in caplog.text
