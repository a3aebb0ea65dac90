"""Where a gate is decided: whether a stage that is due may run, or why it is skipped.

A gate is a stage's `when`, and the requirements of the trials that it needs. `Condition` in `spec/edges.py` compares
them, and `shipping.py` says which stages a gate rests on.
"""

import logging
from collections.abc import Mapping

from dqn_core.errors import RunError
from dqn_core.runs.documents import Json
from dqn_core.runs.signoff import condition_line
from dqn_core.session.phase import Position
from dqn_core.spec.graph import Graph
from dqn_core.stages.fingerprints import Fingerprints
from dqn_core.stages.job import Job, Record, outputs_of
from dqn_core.stages.shipping import gates_of, judges_of

logger = logging.getLogger(__name__)


class Gates:
    def __init__(self, graph: Graph, fingerprints: Fingerprints) -> None:
        self._graph, self._fingerprints = graph, fingerprints

    def decide(self, job: Job, now: Position) -> None:
        """Give the job its conditions' values, and the reason for skipping it if there is one."""
        job.conditions = self.conditions(job.name, job.upstream)
        job.skip_reason = self.skip_reason(job.name, job.upstream, now)
        if job.conditions and not job.skip_reason:
            lines = "; ".join(map(condition_line, job.conditions))
            logger.info("Step %s: stage '%s' passes its gate. %s.", f"{job.step:,}", job.name, lines)

    def skip_reason(self, name: str, upstream: Mapping[str, Record], now: Position) -> str | None:
        """Why the stage may not run, or None if it may. Raises `RunError` if a `when` names a missing output."""
        reason = self.why_not_reached(name, now) or self._why_unmet(name, upstream)
        return reason or (self._why_not_shipped(name, upstream, now) if self._graph.stages[name].ships else None)

    def conditions(self, name: str, upstream: Mapping[str, Record]) -> list[Json]:
        """Each condition of the stage's gate, with its value and its result."""
        return [condition.check(outputs_of(upstream)) for condition in self._graph.conditions[name]]

    def why_not_reached(self, name: str, now: Position) -> str | None:
        """Why training does not get to a later phase, or to a stage that prepares one."""
        graph = self._graph
        later = graph.phases[now.phase_number + 1 :]
        if name == graph.phases[0] or not (name in later or graph.timing[name] == "between"):
            return None
        if now.stop_reason:
            return f"the run {now.stop_reason} first"
        return f"it needs '{later[0]}', which was skipped" if name in later[1:] else None

    def _why_unmet(self, name: str, upstream: Mapping[str, Record]) -> str | None:
        """The first of the stage's `needs` and `when` that does not hold."""
        graph = self._graph
        repeats = graph.timing[name] == "loop" and name not in graph.phases
        for need in graph.needs[name]:
            if repeats and need in graph.phases:  # that only says during which phases it runs
                continue
            if need not in upstream:
                return f"it needs '{need}', which has not run"
            if upstream[need].state == "skipped":
                return f"it needs '{need}', which was skipped"
        for condition in graph.conditions[name]:
            try:
                if reason := condition.why_false(outputs_of(upstream)):
                    return reason
            except RunError as error:
                raise RunError(f"Stage '{name}' cannot decide '{condition.text}': {error}") from None
        return None

    def _why_not_shipped(self, name: str, upstream: Mapping[str, Record], now: Position) -> str | None:
        """A policy does not ship untested from a run that was cut short, or on the word of a test that has changed."""
        graph, phase = self._graph, now.phase_cut_short
        if graph.timing[name] == "end" and not gates_of(graph, name) and phase:
            return f"the run {now.stop_reason} before phase '{phase}' was through, and no gate has tested the policy"
        for judge in judges_of(graph, name):
            record = upstream.get(judge)
            if record and record.state == "done" and not self._fingerprints.is_current(judge, record):
                return f"'{judge}', on which its gate rests, has changed since it ran at step {record.step:,}"
        return None
