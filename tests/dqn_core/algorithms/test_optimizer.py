import pytest
import torch

from dqn_core.algorithms import Optimizer
from dqn_core.capture.capture import Captured
from dqn_core.spec.optimizer import OptimizerSpec
from tests.support.runs import TINY, finish, train


@pytest.fixture
def unfused(monkeypatch):
    """Have the CPU take the branch of MPS."""
    monkeypatch.setattr("dqn_core.algorithms.optimizer._FUSED_DEVICES", ())
    monkeypatch.delattr(torch, "_fused_adam_")


def test_adam_with_clipping_matches_torchs_own():
    ours = torch.randn(4, 3, 2, 2).contiguous(memory_format=torch.channels_last).requires_grad_()
    theirs, slope = ours.detach().clone().requires_grad_(), torch.randn(4, 3, 2, 2)
    optimizer = Optimizer([ours], OptimizerSpec(lr=0.1, eps=0.01, max_grad_norm=2, weight_decay=0.1))
    reference = torch.optim.Adam([theirs], lr=0.1, eps=0.01, weight_decay=0.1)
    for scale in (10, 0.01, 3):
        optimizer.minimize((ours.contiguous() * slope * scale).sum(), 0)
        theirs.grad = torch.empty_like(theirs).copy_(slope * scale)
        torch.nn.utils.clip_grad_norm_(theirs, 2)
        reference.step()
    torch.testing.assert_close(ours, theirs)


def test_unfused_adam_matches_torchs_own_when_captured_and_scheduled(unfused):
    generator = torch.Generator().manual_seed(0)
    ours = torch.randn(4, 3, generator=generator).requires_grad_()
    theirs = ours.detach().clone().requires_grad_()
    spec = OptimizerSpec(lr=0.1, lr_scale={"end": 0, "steps": 20}, eps=0.01, max_grad_norm=2, weight_decay=0.1)
    optimizer, reference = Optimizer([ours], spec), torch.optim.Adam([theirs], eps=0.01, weight_decay=0.1)
    update = Captured(lambda slope: optimizer.minimize((ours * slope).sum()))
    for step in range(20):
        slope = torch.randn(4, 3, generator=generator) * (10 if step % 2 else 0.01)
        optimizer.schedule(step)
        update(slope)
        theirs.grad, reference.param_groups[0]["lr"] = slope.clone(), 0.1 * (1 - step / 20)
        torch.nn.utils.clip_grad_norm_(theirs, 2)
        reference.step()
        torch.testing.assert_close(ours, theirs)


@pytest.mark.parametrize("betas", [(0.5, 0.9), (0.0, 0.99)])
@pytest.mark.parametrize("route", ["torch", "native", "unfused"])
def test_adamw_with_other_betas_matches_torchs_own(route, betas, request):
    if route == "unfused":
        request.getfixturevalue("unfused")
    generator = torch.Generator().manual_seed(0)
    ours = torch.randn(4, 3, generator=generator).requires_grad_()
    theirs = ours.detach().clone().requires_grad_()
    spec = OptimizerSpec(kind="adamw", lr=0.1, lr_scale={"end": 0, "steps": 10}, betas=betas, weight_decay=0.5)
    optimizer, reference = Optimizer([ours], spec), torch.optim.AdamW([theirs], betas=betas, weight_decay=0.5)
    update = Captured(lambda slope: optimizer.minimize((ours * slope).sum()), route.replace("unfused", "torch"))
    for step in range(8):
        slope = torch.randn(4, 3, generator=generator)
        optimizer.schedule(step)
        update(slope)
        theirs.grad, reference.param_groups[0]["lr"] = slope.clone(), 0.1 * (1 - step / 10)
        reference.step()
        torch.testing.assert_close(ours, theirs)


@pytest.mark.parametrize("preset", ["cartpole", "pendulum-sac"])
def test_a_preset_trains_and_resumes_exactly_with_unfused_adam(workspace, unfused, preset):
    overrides = TINY | {"train.kernels": "torch"}
    broken = train(workspace, preset, overrides | {"stop.steps": 300})
    halfway = broken.status()["weights_sha256"]
    whole = train(workspace, preset, overrides | {"stop.steps": 400}).status()["weights_sha256"]
    assert finish(broken, {"stop.steps": 400}).status()["weights_sha256"] == whole != halfway


@pytest.mark.parametrize(("centered", "root"), [(False, 3.0), (True, 7**0.5)])
def test_rmsprop_adds_eps_inside_the_root(centered, root):
    weight = torch.zeros(1, requires_grad=True)
    spec = OptimizerSpec(kind="rmsprop", lr=1, lr_scale={"end": 0, "steps": 10}, decay=0.75, eps=1, centered=centered)
    Optimizer([weight], spec).minimize(32**0.5 * weight.sum(), step=5)  # mean square 8, squared mean 2
    assert weight.item() == pytest.approx(-0.5 * 32**0.5 / root)
