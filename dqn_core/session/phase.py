"""How far the present phase has come. Its `until` counts from its own start."""

from typing import Any

from dqn_core.spec.model import Spec
from dqn_core.spec.rules import Until
from dqn_core.training import rules
from dqn_core.training.scores import Scores


class Phase:
    def __init__(self, spec: Spec, name: str, start: int = 0, start_seconds: float = 0.0, restarts: int = 0) -> None:
        self.until = spec.pipeline[name].until or Until()
        self.start = start
        self.scores = Scores(self.until.window or spec.stop.window)
        self.restarts = restarts
        """How often the run has replaced its training environments. Each time they get other seeds."""
        self._start_seconds = start_seconds
        self._section = f"pipeline.{name}.until"

    @property
    def last_step(self) -> int | None:
        return self.until.steps and self.start + self.until.steps

    def end_reason(self, step: int, seconds: float) -> str | None:
        """The rule of `until` that is met, if any."""
        now = rules.figures(step - self.start, self.scores, seconds - self._start_seconds)
        return rules.stop_reason(self.until, now, self._section)

    def outputs(self, step: int) -> dict[str, Any]:
        scores = self.scores
        counts = {"first_step": self.start, "last_step": step, "steps": step - self.start, "episodes": scores.episodes}
        return counts | {"average_return": scores.average_return}

    def state(self) -> dict[str, Any]:
        times = {"start": self.start, "start_seconds": self._start_seconds}
        return times | {"scores": self.scores.state(), "restarts": self.restarts}

    def load_state(self, state: dict[str, Any]) -> None:
        self.start, self._start_seconds, self.restarts = state["start"], state["start_seconds"], state["restarts"]
        self.scores.load_state(state["scores"])
