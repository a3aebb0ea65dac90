"""The check that a CUDA graph must pass. All of it runs on the CPU, where a stand-in does CUDA's capture."""

import pytest
import torch
from torch import nn

from dqn_core.capture import cuda_graph
from dqn_core.capture.capture import Captured
from dqn_core.capture.recording import tensors_in
from dqn_core.training import machine
from tests.support.runs import TINY, finish, history, train


class Graphs:
    """Like CUDA's, its capture changes nothing, and its replays write to the same outputs. `fault` follows each."""

    def __init__(self):
        self.replays, self.fault = 0, lambda outputs: None

    def __call__(self, program, places):
        held = tensors_in(program.__globals__)
        before = [tensor.clone() for tensor in held]
        with torch.random.fork_rng(devices=[]):
            result = program(*places)
        for tensor, value in zip(held, before, strict=True):
            tensor.data.copy_(value)

        @torch.inference_mode()
        def replay():
            self.replays += 1
            for output, value in zip(tensors_in(result), tensors_in(program(*places)), strict=True):
                output.copy_(value)
            self.fault(tensors_in(result))

        return replay, result


@pytest.fixture
def graphs(monkeypatch):
    monkeypatch.setattr(cuda_graph, "capture_graph", stand_in := Graphs())
    return stand_in


class Learner:
    """Has each kind of state: a weight, statistics whose writes torch does not declare, and random numbers."""

    def __init__(self):
        self.weight, self.norm = torch.ones(3), nn.BatchNorm1d(3, affine=False)

    def step(self, x):
        loss = (self.norm(x) * self.weight + torch.rand(4, 3)).square().mean(0)
        self.weight -= loss / 16
        return {"loss": loss, "nan": loss.sum() * torch.nan}

    def play(self, step):
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            results = [step(x) for x in torch.randn(5, 4, 3)]
            return results, self.weight, self.norm.state_dict(), torch.rand(1)


def assert_plays_as_plain_code(learner):
    plain = Learner()
    found, expected = learner.play(Captured(learner.step, "cuda_graphs")), plain.play(plain.step)
    torch.testing.assert_close(found, expected, atol=0, rtol=0, equal_nan=True)


def test_a_sound_graph_is_used_and_its_check_leaves_no_trace(graphs, caplog):
    assert_plays_as_plain_code(Learner())
    assert (graphs.replays, caplog.text) == (2 + 4, "")


def one_bit_off(tensor):
    tensor.copy_(tensor.nextafter(torch.tensor(torch.inf)))


@pytest.mark.parametrize("fault", ["output", "weight", "statistics", "random numbers", "second replay"])
def test_a_graph_that_differs_is_dropped_before_it_counts(graphs, caplog, fault):
    learner = Learner()
    graphs.fault = {
        "output": lambda outputs: one_bit_off(outputs[0]),
        "weight": lambda _: graphs.replays == 2 and one_bit_off(learner.weight),
        "statistics": lambda _: learner.norm.running_var.zero_(),
        "random numbers": lambda _: graphs.replays == 2 and torch.rand(1),
        "second replay": lambda outputs: outputs[0].mul_(graphs.replays),
    }[fault]
    assert_plays_as_plain_code(learner)
    assert graphs.replays == 2
    assert caplog.text.count("A CUDA graph gave other results") == 1


@pytest.mark.parametrize("when", ["capture", "replay"])
def test_a_graph_that_fails_is_dropped_with_its_cause(graphs, monkeypatch, caplog, when):
    def fail(*_):
        raise RuntimeError("CUDA error: out of memory\nMore lines.")

    monkeypatch.setattr(*((cuda_graph, "capture_graph") if when == "capture" else (graphs, "fault")), fail)
    assert_plays_as_plain_code(Learner())
    assert "could not be captured and run (CUDA error: out of memory)" in caplog.text


def test_a_check_leaves_the_generator_to_other_threads_unless_the_program_draws(graphs):
    graphs.fault = lambda _: torch.manual_seed(graphs.replays)
    double = Captured(lambda x: x * 2, "cuda_graphs")
    with torch.random.fork_rng(devices=[]):
        assert [double(torch.tensor(value)).item() for value in (1.0, 2.0, 3.0)] == [2, 4, 6]
    assert graphs.replays == 2 + 2


@pytest.mark.parametrize(("preset", "is_sound"), [("cartpole", True), ("cartpole", False), ("pendulum-sac", True)])
def test_a_run_and_its_resume_match_one_without_graphs(workspace, graphs, monkeypatch, caplog, preset, is_sound):
    overrides = TINY | {"train.overlap": True, "train.threads": 2, "stop.steps": 300}
    plain = train(workspace, preset, overrides | {"train.kernels": "torch"})
    monkeypatch.setattr(machine, "_pick_kernels", lambda *_: "cuda_graphs")
    if not is_sound:
        graphs.fault = lambda outputs: outputs[0].add_(1)
    run = finish(train(workspace, preset, overrides | {"stop.steps": 200}), {"stop.steps": 300})
    assert run.status()["weights_sha256"] == plain.status()["weights_sha256"]
    assert history(run, "train/loss") == history(plain, "train/loss")
    assert (graphs.replays > 50, "A CUDA graph" not in caplog.text) == (is_sound, is_sound)
