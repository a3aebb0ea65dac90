"""Which stage is due next. The answer depends only on state that every checkpoint holds."""

from typing import Any

from dqn_core.spec.graph import Graph


class Schedule:
    """A `phase_number` is that of the present phase, or −1 before the first."""

    def __init__(self, graph: Graph, state: dict[str, Any]) -> None:
        self._graph = graph
        self._handed_out: dict[str, int] = dict(state["done"])
        """The step at which each stage was last handed out. Of the phases, only skipped ones are here."""
        self.epoch: tuple[int, int] = tuple(state["epoch"])
        """Where the last complete epoch began and ended."""

    def state(self) -> dict[str, Any]:
        return {"done": dict(self._handed_out), "epoch": list(self.epoch)}

    def next(self, step: int, phase_number: int, *, phase_finished: bool) -> str | None:
        """The stage to run now, or None if all stages are done."""
        graph = self._graph

        def first_missing(*names: str) -> str | None:
            return self._first_missing(set(names), step, phase_number)

        if missing := first_missing(*(name for name in graph.order if graph.timing[name] == "start")):
            return missing
        if phase_number >= 0:
            if step > self.epoch[1]:
                return graph.phases[phase_number]
            if missing := first_missing(*self._due_after_epoch(phase_number)):
                return missing
            if not phase_finished:
                return graph.phases[phase_number]
        for phase in graph.phases[phase_number + 1 :]:
            if missing := first_missing(phase):
                return missing
        return first_missing(*(name for name in graph.order if graph.timing[name] == "end"))

    def epoch_end(self, phase_number: int, epoch_steps: int, prefill: int) -> int:
        """The step at which the current epoch ends. A stage that is due sooner shortens it."""
        start, stages = max(self.epoch[1], prefill), self._graph.stages
        periods = [epoch_steps, *filter(None, (stages[name].every for name in self._repeating(phase_number)))]
        return min(start - start % period + period for period in periods)

    def hand_out(self, name: str, step: int) -> None:
        self._handed_out[name] = step

    def take_back(self, name: str) -> None:
        self._handed_out.pop(name, None)

    def was_handed_out(self, name: str, step: int) -> bool:
        return self._handed_out.get(name, -1) >= step

    def begin_phase(self, step: int, phase_number: int) -> None:
        if phase_number:
            self.epoch = (step, step)

    def end_epoch(self, step: int) -> None:
        self.epoch = (self.epoch[1], step)

    def _repeating(self, phase_number: int) -> list[str]:
        """The stages that repeat during the present phase."""
        graph = self._graph
        names = (name for name in graph.order if graph.timing[name] == "loop" and name not in graph.phases)
        return [name for name in names if phase_number >= 0 and graph.phases[phase_number] in graph.phases_of(name)]

    def _due_after_epoch(self, phase_number: int) -> set[str]:
        (start, end), repeating = self.epoch, self._repeating(phase_number)
        due: set[str] = set()
        for name in repeating if end > start else ():
            if every := self._graph.stages[name].every:
                if end // every > start // every:
                    due.add(name)
            elif all(need in due for need in self._graph.needs[name] if need in repeating):
                due.add(name)
        return due

    def _first_missing(self, wanted: set[str], step: int, phase_number: int) -> str | None:
        """The first among `wanted` and their needs that has yet to run: at this step or, if it runs once, ever."""
        graph, repeating = self._graph, self._repeating(phase_number)
        for name in reversed(graph.order):
            if name in wanted:
                wanted |= {need for need in graph.needs[name] if graph.timing[need] != "loop" or need in repeating}
        for name in (name for name in graph.order if name in wanted):
            last = self._handed_out.get(name)
            if last is None or (last != step and not self._runs_once(name, phase_number)):
                return name
        return None

    def _runs_once(self, name: str, phase_number: int) -> bool:
        """A stage between phases runs again if a resume has lengthened the phase before it."""
        graph = self._graph
        if graph.timing[name] == "between":
            return name in graph.ancestors[graph.phases[max(0, phase_number)]] or graph.stages[name].imports
        return graph.timing[name] == "start" or name in graph.phases
