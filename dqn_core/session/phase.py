"""The present phase of a run, and what its rules and those of `stop` say about going on."""

from dataclasses import dataclass
from typing import Any

from dqn_core.spec.model import Spec
from dqn_core.spec.rules import Until
from dqn_core.training import rules
from dqn_core.training.scores import Scores


@dataclass(frozen=True)
class Position:
    """Where training stands at one moment. The stages decide from this alone what is due and what may run."""

    step: int
    phase_number: int
    phase_finished: bool
    """Whether the present phase has met a rule, of `stop` or of its own `until`."""
    phase_outputs: dict[str, Any]
    stop_reason: str | None
    """The rule of `stop` that is met, if any."""
    end_reason: str
    """Why training goes no further, once no stage is left to run."""
    phase_cut_short: str | None
    """The phase that a rule of `stop` has kept from its end."""
    prefill: int
    epoch_steps: int
    has_probe: bool


class Phase:
    """One `train_epoch` stage in progress. The rules of its `until` count from its own start.

    The number is −1 during the start stages, for which the first phase's settings hold.
    """

    def __init__(
        self, spec: Spec, number: int = -1, start: int = 0, start_seconds: float = 0.0, restarts: int = 0
    ) -> None:
        self._spec, self._names, self._start_seconds = spec, spec.graph.phases, start_seconds
        self.number, self.name, self.later = number, self._names[max(0, number)], self._names[number + 1 :]
        self.start = start
        self.restarts = restarts
        """How often the run has replaced its training environments. Each time they get other seeds."""
        self._until = spec.pipeline[self.name].until if number >= 0 else None
        self.scores = Scores((self._until or Until()).window or spec.stop.window)

    @classmethod
    def from_state(cls, spec: Spec, number: int, state: dict[str, Any]) -> "Phase":
        phase = cls(spec, number, state["start"], state["start_seconds"], state["restarts"])
        phase.scores.load_state(state["scores"])
        return phase

    def state(self) -> dict[str, Any]:
        times = {"start": self.start, "start_seconds": self._start_seconds}
        return times | {"scores": self.scores.state(), "restarts": self.restarts}

    def note_restart(self) -> None:
        self.restarts += 1

    @property
    def last_step(self) -> int | None:
        return self.start + self._until.steps if self._until and self._until.steps else None

    @property
    def max_run_steps(self) -> int | None:
        """The step at which the run ends at the latest, given the phases that have ended early."""
        spec = self._spec
        lengths = [(spec.pipeline[name].until or Until()).steps or 0 for name in (self.name, *self.later)]
        if self.number < 0 or not all(lengths):
            return spec.max_steps
        return min(end := self.start + sum(lengths), spec.stop.steps or end)

    def end_reason(self, step: int, seconds: float) -> str | None:
        """The rule of `until` that is met, if any."""
        if not self._until:
            return None
        now = rules.figures(step - self.start, self.scores, seconds - self._start_seconds)
        return rules.stop_reason(self._until, now, f"pipeline.{self.name}.until")

    def position(self, step: int, seconds: float, run_scores: Scores, **others: Any) -> Position:
        """Apply the rules. A score of `stop` that the last phase reaches is its end, and does not cut it short."""
        stop, figures = self._spec.stop, rules.figures(step, run_scores, seconds)
        stop_reason, own_reason = rules.stop_reason(stop, figures), self.end_reason(step, seconds)
        cut_short = None
        if stop_reason and self.later:
            cut_short = self.later[0]
        elif stop_reason and self._until and not own_reason and not rules.has_reached_a_score(stop, figures):
            cut_short = self.name
        counts = {"first_step": self.start, "last_step": step, "steps": step - self.start}
        return Position(
            step=step,
            phase_number=self.number,
            phase_finished=bool(stop_reason or own_reason),
            phase_outputs=counts | {"episodes": self.scores.episodes, "average_return": self.scores.average_return},
            stop_reason=stop_reason,
            end_reason=stop_reason or (f"phase '{self.later[0]}' was skipped" if self.later else own_reason or ""),
            phase_cut_short=cut_short,
            **others,
        )
