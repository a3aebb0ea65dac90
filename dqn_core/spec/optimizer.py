"""The `optimizer` and `actor_optimizer` sections of a spec."""

from typing import Annotated, Literal

from pydantic import Field, NonNegativeFloat, PositiveFloat

from dqn_core.spec.ramps import Ramp
from dqn_core.spec.section import Section
from dqn_core.spec.traits import CHANGEABLE, PER_PHASE

_Decay = Annotated[float, Field(ge=0, lt=1)]


class OptimizerSpec(Section):
    kind: Literal["adam", "adamw", "rmsprop"] = "adam"
    """`adamw` shrinks the weights by `lr` × `weight_decay` at each update (Loshchilov and Hutter 2019).
    `rmsprop` adds `eps` inside the square root, as the 2013 and 2015 results did, and torch's does not."""
    lr: Annotated[PositiveFloat, CHANGEABLE, PER_PHASE] = 1e-3
    """Learning rate."""
    lr_scale: Annotated[Ramp, CHANGEABLE, PER_PHASE] = Ramp()
    """A factor on the learning rate."""
    eps: PositiveFloat = 1e-8
    """Keeps the step finite where gradients are tiny."""
    betas: tuple[_Decay, _Decay] = (0.9, 0.999)
    """Decay of Adam's averages of the gradient and of its square."""
    decay: _Decay = 0.99
    """Decay of RMSprop's averages."""
    centered: bool = False
    """RMSprop divides by the gradient's variance, not its mean square."""
    weight_decay: Annotated[NonNegativeFloat, PER_PHASE] = 0.0
    """L2 penalty, added to the gradient. `adamw` applies it to the weights instead."""
    max_grad_norm: Annotated[PositiveFloat | None, PER_PHASE] = None
    """Scale the gradient down to this overall L2 norm."""
