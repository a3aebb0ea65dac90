"""The `replay` section of a spec."""

from typing import Annotated

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveInt

from dqn_core.spec.ramps import Beta
from dqn_core.spec.section import Section
from dqn_core.spec.traits import CHANGEABLE, INCIDENTAL, PER_PHASE


class Prioritized(Section):
    alpha: NonNegativeFloat = 0.5
    """Priorities are errors to this power; 0 samples uniformly."""
    beta: Annotated[Beta, PER_PHASE] = Beta()
    """How fully importance weights correct the bias."""


class Hindsight(Section):
    share: Annotated[float, Field(ge=0, le=1), PER_PHASE] = 0.8
    """The share of sampled transitions that get a goal which their episode achieved later."""


class ReplaySpec(Section):
    capacity: PositiveInt = 100_000
    """The newest steps that are sampled, over all environments."""
    prefill: NonNegativeInt = 1000
    """Random steps before learning starts."""
    cache_mb: Annotated[NonNegativeInt, CHANGEABLE, INCIDENTAL] = 64
    """RAM for the newest rows. Older rows are read from disk. No effect on results."""
    prioritized: Prioritized | None = None
    """Sample in proportion to error (Schaul et al. 2016). `{}` takes the defaults."""
    hindsight: Hindsight | None = None
    """Also learn from the goals that episodes did achieve (Andrychowicz et al. 2017). `{}` takes the defaults."""
