"""What is chosen by probing the machine: the kernels, and the number of environments."""

import pytest
import torch

from dqn_core.capture.native import jit
from dqn_core.errors import InputError
from dqn_core.training import machine
from dqn_core.training.denormals import flushing_denormals
from dqnflow.launch import create_run, find_or_create_run, read_spec
from tests.support.runs import TINY, finish, opened, train

needs_native = pytest.mark.skipif(not jit.processor(), reason="this processor has no native kernels")


def kernels_of(run):
    return run.checkpoints.latest().manifest["machine"]["kernels"]


@needs_native
def test_the_kernels_are_recorded_and_a_resume_keeps_them(workspace, monkeypatch, caplog):
    assert kernels_of(train(workspace, "cartpole", TINY)) == "native"
    with monkeypatch.context() as patch:
        patch.setattr(machine, "processor", lambda: None)
        run = train(workspace, "cartpole", TINY | {"stop.steps": 300})
        with pytest.raises(InputError, match=r"train\.kernels: 'native' needs"):
            create_run(workspace, "cartpole", None, TINY | {"train.kernels": "native"})
    unbroken = train(workspace, "cartpole", TINY | {"train.kernels": "torch"})
    assert finish(run, {"stop.steps": 600}).status()["weights_sha256"] == unbroken.status()["weights_sha256"]
    assert kernels_of(finish(run, {"stop.steps": 700, "train.kernels": "native"})) == "native"
    assert "kernels was torch, is native" in caplog.text


@needs_native
def test_an_empty_cache_changes_no_bit(workspace, monkeypatch, tmp_path):
    hashes = []
    for cache in ("first", "first", "second"):
        monkeypatch.setenv("DQNFLOW_CACHE", str(tmp_path / cache))
        jit.compiled.cache_clear()
        hashes.append(train(workspace, "cartpole", TINY).status()["weights_sha256"])
    assert len(set(hashes)) == 1


def test_convolutions_on_several_threads_use_torch(workspace):
    with opened(create_run(workspace, "moving-dot", None, TINY | {"train": {"threads": 4}})) as session:
        assert session.machine.kernels == "torch"
    torch.set_num_threads(1)


@needs_native
@pytest.mark.parametrize(
    ("settings", "chosen"),
    [
        ({"threads": 1}, ("fp32", "native")),
        ({"threads": 4, "kernels": "native"}, ("fp32", "native")),
        ({"threads": 4}, ("bf16", "torch")),
        ({"threads": 1, "kernels": "torch"}, ("bf16", "torch")),
        ({"threads": 1, "precision": "bf16"}, ("bf16", "torch")),
    ],
)
def test_native_kernels_come_before_bf16(workspace, monkeypatch, settings, chosen):
    monkeypatch.setattr(machine, "has_bf16", lambda device: True)
    with opened(create_run(workspace, "moving-dot", None, TINY | {"train": settings})) as session:
        assert (session.machine.precision, session.machine.kernels) == chosen
    torch.set_num_threads(1)


@pytest.mark.parametrize(("cores", "count", "workers"), [(1, 16, 0), (2, 16, 1), (12, 32, 6), (96, 64, 16)])
def test_environments_and_workers_suit_the_cores(monkeypatch, cores, count, workers):
    monkeypatch.setattr("dqn_core.spec.env.available_cores", lambda: cores)
    env = read_spec("cartpole", {"env.count": "auto", "env.workers": "auto"}).env
    assert (env.count, env.workers) == (count, workers)
    assert read_spec("pong", {"env.count": 2}).env.workers == min(workers, 2)


def test_a_requeued_job_keeps_its_count_on_a_larger_machine(workspace, monkeypatch):
    overrides = TINY | {"env.count": "auto"}
    monkeypatch.setattr("dqn_core.spec.env.available_cores", lambda: 2)
    create_run(workspace, "cartpole", "job", overrides)
    monkeypatch.setattr("dqn_core.spec.env.available_cores", lambda: 64)
    run, changes = find_or_create_run(workspace, "cartpole", "job", overrides, resume_if_exists=True)
    assert (run.record()["spec"]["env"]["count"], changes) == (16, {})


def test_denormals_are_flushed_on_every_thread_and_only_meanwhile():
    threads = torch.get_num_threads()
    torch.set_num_threads(3)
    try:
        tiny = torch.full((1 << 18,), 1e-30)
        with flushing_denormals():
            flushed = tiny * 1e-10
        assert (int(flushed.count_nonzero()), int((tiny * 1e-10).count_nonzero())) == (0, len(tiny))
    finally:
        torch.set_num_threads(threads)
