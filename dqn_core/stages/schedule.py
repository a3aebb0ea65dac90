"""Which stage is due next. The answer depends only on state that every checkpoint holds."""

from typing import Any

from dqn_core.spec.graph import Graph


class Schedule:
    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self.phase_number = -1
        """That of the present phase, or −1 before the first."""
        self.done: dict[str, int] = {}
        """The step at which each stage was last handed out. Of the phases, only skipped ones are here."""
        self.epoch = (0, 0)
        """Where the last complete epoch began and ended."""

    @property
    def phase(self) -> str:
        """The present phase. The first one's settings hold during the start stages too."""
        return self._graph.phases[max(0, self.phase_number)]

    def epoch_end(self, epoch_steps: int, prefill: int) -> int:
        """The step at which the current epoch ends. A stage that is due sooner shortens it."""
        start = max(self.epoch[1], prefill)
        periods = [epoch_steps, *filter(None, (self._graph.stages[name].every for name in self._repeating()))]
        return min(start - start % period + period for period in periods)

    def next(self, step: int, *, is_over: bool) -> str | None:
        """The stage to run now, or None if the pipeline is through. `is_over` is whether the present phase has met
        a rule of its `until` or of `stop`."""
        graph = self._graph
        if missing := self._first_missing({name for name in graph.order if graph.timing[name] == "start"}, step):
            return missing
        if self.phase_number >= 0:
            if step > self.epoch[1]:
                return self.phase
            if missing := self._first_missing(self._due_after_epoch(), step):
                return missing
            if not is_over:
                return self.phase
        for phase in graph.phases[self.phase_number + 1 :]:
            if missing := self._first_missing({phase}, step):
                return missing
        return self._first_missing({name for name in graph.order if graph.timing[name] == "end"}, step)

    def begin_phase(self, step: int) -> None:
        self.phase_number += 1
        if self.phase_number:
            self.epoch = (step, step)

    def end_epoch(self, step: int) -> None:
        self.epoch = (self.epoch[1], step)

    def state(self) -> dict[str, Any]:
        return {"phase": self.phase_number, "done": self.done, "epoch": list(self.epoch)}

    def load_state(self, state: dict[str, Any]) -> None:
        self.phase_number, self.done, self.epoch = state["phase"], dict(state["done"]), tuple(state["epoch"])

    def _repeating(self) -> list[str]:
        """The stages that repeat during the present phase."""
        graph = self._graph
        names = (name for name in graph.order if graph.timing[name] == "loop" and name not in graph.phases)
        return [name for name in names if self.phase_number >= 0 and self.phase in graph.phases_of(name)]

    def _due_after_epoch(self) -> set[str]:
        (start, end), repeating = self.epoch, self._repeating()
        due: set[str] = set()
        for name in repeating if end > start else ():
            if every := self._graph.stages[name].every:
                if end // every > start // every:
                    due.add(name)
            elif all(need in due for need in self._graph.needs[name] if need in repeating):
                due.add(name)
        return due

    def _first_missing(self, wanted: set[str], step: int) -> str | None:
        """Of `wanted` and all that they need, the first that has yet to run: at this step, or if it runs once, ever."""
        graph, repeating = self._graph, self._repeating()
        for name in reversed(graph.order):
            if name in wanted:
                wanted = wanted | {
                    need for need in graph.needs[name] if graph.timing[need] != "loop" or need in repeating
                }
        for name in (name for name in graph.order if name in wanted):
            if name not in self.done or (self.done[name] != step and not self._runs_once(name)):
                return name
        return None

    def _runs_once(self, name: str) -> bool:
        """A stage between phases runs again if a resume has lengthened the phase before it."""
        graph = self._graph
        if graph.timing[name] == "between":
            return name in graph.ancestors[self.phase] or graph.stages[name].task == "import_data"
        return graph.timing[name] == "start" or name in graph.phases
