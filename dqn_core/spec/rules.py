"""The `stop` and `save` sections of a spec, and a phase's `until`."""

from typing import Annotated

from pydantic import Field, PositiveFloat, PositiveInt

from dqn_core.spec.section import Section

DEFAULT_STEPS = 100_000
EPISODE_RULES = ("episodes", "episode_return", "average_return", "average_length")


class Rules(Section):
    """A set of rules, each met when its figure reaches the value. One met rule is enough."""

    steps: PositiveInt | None = None
    """Steps, prefill included."""
    episodes: PositiveInt | None = None
    """Finished training episodes."""
    episode_return: float | None = None
    """The return of the latest training episode."""
    average_return: float | None = None
    """The mean return of the last `stop.window` episodes, once there are that many."""
    average_length: PositiveFloat | None = None
    """The mean number of steps of the last `stop.window` episodes."""
    eval_return: float | None = None
    """The mean return of the latest evaluation."""
    seconds: PositiveFloat | None = None
    """Wall time, summed over resumes."""

    @property
    def is_empty(self) -> bool:
        return all(getattr(self, rule) is None for rule in Rules.model_fields)


class StopRules(Rules):
    steps: PositiveInt | None = DEFAULT_STEPS
    """Steps, prefill included, rounded up to a multiple of `env.count`. The default never cuts a phase short."""
    window: Annotated[int, Field(ge=1, le=10_000)] = 20
    """Episodes in the running averages, `episode/return_avg` among them."""


class SaveRules(Rules):
    keep: PositiveInt = 20
    """How many of the newest saved agents to keep."""


class Until(Rules):
    steps: PositiveInt | None = None
    """Steps of this phase."""
    window: Annotated[int, Field(ge=1, le=10_000)] | None = None
    """Episodes in this phase's averages. Unset, `stop.window`."""
