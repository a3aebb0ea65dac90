"""PID loops as a network's last layer. Their errors, integrals and derivatives come with the observation."""

import re

import torch
from torch import Tensor, nn

from dqn_core.control.plants.conditioning import conditioning_of
from dqn_core.networks.preprocess import PID_TERMS, Tensors
from dqn_core.spec.loop import Loop
from dqn_core.spec.model import Spec

_SPREAD_OF_A_PID_ALONE = 0.2  # gains cannot be learned from actions that never depart from the PID's


class PidLayer(nn.Module):
    """Adds a network's bounded correction to the output of `controller.pid`, in unit actions."""

    gains: Tensor
    """The spec's kp, ki and kd of each loop in turn."""
    routing: Tensor
    """From each term times its gain to the unit actions, shaped (terms, inputs)."""
    bias: Tensor
    """The inputs' initial values, at which a plant that is at rest stays."""

    def __init__(self, spec: Spec) -> None:
        super().__init__()
        assert spec.controller
        assert spec.env.plant
        self._loops, conditioning = spec.env.plant.loops, conditioning_of(spec.env.plant)
        low, high, initial = torch.tensor([limits[:3] for limits in conditioning.inputs]).T
        owners = torch.tensor([loop.input for loop in conditioning.loops]).repeat_interleave(3)
        gains = torch.tensor([gain for loop in self._loops for gain in (loop.kp, loop.ki, loop.kd)])
        self.register_buffer("gains", gains, persistent=False)
        self.register_buffer("routing", torch.diag(2 / (high - low))[owners], persistent=False)
        self.register_buffer("bias", (2 * initial - high - low) / (high - low), persistent=False)
        self.log_factors = nn.Parameter(torch.zeros_like(gains)) if spec.controller.tune else None
        """What training changes: the logarithm of a factor on each gain, so that gains of any size move alike."""
        self.reach = 2 * spec.controller.authority
        """The most that the network adds."""
        self.spread = self.reach or _SPREAD_OF_A_PID_ALONE
        """The scale of exploration, in unit actions."""

    def present_gains(self) -> Tensor:
        return self.gains if self.log_factors is None else self.gains * self.log_factors.exp()

    def matrix(self) -> Tensor:
        """From the terms to the unit actions, shaped (terms, inputs)."""
        return self.present_gains()[:, None] * self.routing

    def forward(self, inputs: Tensors, correction: Tensor) -> Tensor:
        """The unit actions, for the network's `correction` in −1..1."""
        return self.unlimited(inputs, correction).clamp(-1, 1)

    def unlimited(self, inputs: Tensors, correction: Tensor) -> Tensor:
        """As `forward`, before the inputs' limits."""
        return self._output(inputs, self.present_gains()) + self.reach * correction

    def explore(self, inputs: Tensors, correction: Tensor) -> Tensor:
        """The unit actions for a random `correction`, which counts even where the network has no authority."""
        return (self._output(inputs, self.present_gains()) + self.spread * correction).clamp(-1, 1)

    def departure(self, inputs: Tensors, unit_actions: Tensor) -> Tensor:
        """How far actions are from those of the spec's own gains, in spreads: the form in which critics take them."""
        return (unit_actions - self._output(inputs, self.gains).clamp(-1, 1)) / self.spread

    def _output(self, inputs: Tensors, gains: Tensor) -> Tensor:
        return torch.addmm(self.bias, inputs[PID_TERMS] * gains, self.routing)

    def tuned_gains(self) -> dict[str, Tensor]:
        """The gains that training changes, as metrics."""
        if self.log_factors is None:
            return {}
        keys = [(loop, gain) for loop in self._loops for gain in ("kp", "ki", "kd")]
        return {
            "/".join(re.sub(r"\W", "_", part) for part in ("pid", loop.input, loop.signal, gain)): value
            for (loop, gain), value in zip(keys, self.present_gains().detach(), strict=True)
            if getattr(loop, gain)
        }

    def loops(self) -> tuple[Loop, ...]:
        """The spec's loops, with the gains as they are now."""
        gains = self.present_gains().detach().cpu().numpy().reshape(-1, 3)
        return tuple(
            loop._replace(kp=float(str(kp)), ki=float(str(ki)), kd=float(str(kd)))  # a float32's shortest digits
            for loop, (kp, ki, kd) in zip(self._loops, gains, strict=True)
        )
