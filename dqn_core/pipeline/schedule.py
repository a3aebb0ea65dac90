"""Which stage runs next. The answer depends only on state that every checkpoint holds."""

from collections.abc import Mapping
from typing import Any

from dqn_core.config.pipeline import Stage, stage_order


class Schedule:
    def __init__(self, stages: Mapping[str, Stage], epoch_steps: int) -> None:
        self._stages = {name: stages[name] for name in stage_order(stages)}
        self._epoch_steps = epoch_steps
        self._train = next(name for name, stage in stages.items() if stage.task == "train_epoch")
        self._done: dict[str, int] = {}
        """The step at which each stage last ended."""
        self._epoch = (0, 0)
        """Where the last complete epoch began and ended."""

    def epoch_end(self, prefill: int) -> int:
        """The step at which the current epoch ends. A stage that is due sooner shortens it."""
        start = max(self._epoch[1], prefill)
        periods = [self._epoch_steps, *(stage.every for stage in self._stages.values() if stage.every)]
        return min(start - start % period + period for period in periods)

    def next(self, step: int, *, finished: bool) -> str | None:
        """The stage to run now, or None if the pipeline is through. `finished` is whether a stop rule is met."""
        for name, stage in self._stages.items():
            if stage.phase == "start" and name not in self._done:
                return name
        if step > self._epoch[1]:
            return self._train
        due = self._due_after_epoch() if step else set()
        if missing := self._first_missing(due, step):
            return missing
        if not finished:
            return self._train
        return self._first_missing({name for name, stage in self._stages.items() if stage.phase == "end"}, step)

    def mark_done(self, name: str, step: int) -> None:
        self._done[name] = step
        if name == self._train:
            self._epoch = (self._epoch[1], step)

    def state(self) -> dict[str, Any]:
        return {"done": self._done, "epoch": list(self._epoch)}

    def load_state(self, state: dict[str, Any]) -> None:
        self._done, self._epoch = dict(state["done"]), tuple(state["epoch"])

    def _due_after_epoch(self) -> set[str]:
        start, end = self._epoch
        due = {self._train}
        for name, stage in self._stages.items():
            if stage.every:
                if end // stage.every > start // stage.every:
                    due.add(name)
            elif stage.phase == "loop" and due.issuperset(self._repeating_needs(name)):
                due.add(name)
        return due - {self._train}

    def _repeating_needs(self, name: str) -> list[str]:
        return [need for need in self._stages[name].needs if self._stages[need].phase != "start"]

    def _first_missing(self, wanted: set[str], step: int) -> str | None:
        """Of `wanted` and all that they need, the first that has not run at this step."""
        for name in reversed(self._stages):
            if name in wanted:
                wanted = wanted | set(self._repeating_needs(name))
        missing = (name for name in self._stages if name in wanted and self._done.get(name) != step)
        return next((name for name in missing if name != self._train), None)
