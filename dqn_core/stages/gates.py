"""Whether a stage that is due may run."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

from dqn_core.errors import RunError
from dqn_core.spec.graph import Graph
from dqn_core.stages.records import Record
from dqn_core.stages.shipping import gates_of, judges_of

if TYPE_CHECKING:
    from dqn_core.session.session import Session


def outputs_of(records: Mapping[str, Record]) -> dict[str, object]:
    return {name: record.outputs for name, record in records.items()}


def skip_reason(session: "Session", name: str, upstream: Mapping[str, Record]) -> str | None:
    """Raises `RunError` if a condition names an output that is not there."""
    reason = why_training_is_over(session, name) or _why_unmet(session.graph, name, upstream)
    return reason or (_why_not_shipped(session, name, upstream) if session.graph.stages[name].ships else None)


def why_training_is_over(session: "Session", name: str) -> str | None:
    """Why a later phase, or a stage that prepares one, is not reached."""
    graph = session.graph
    later = graph.phases[session.schedule.phase_number + 1 :]
    if name == graph.phases[0] or not (name in later or graph.timing[name] == "between"):
        return None
    if reason := session.stop_reason():
        return f"the run {reason} first"
    return f"it needs '{later[0]}', which was skipped" if name in later[1:] else None


def _why_unmet(graph: Graph, name: str, upstream: Mapping[str, Record]) -> str | None:
    repeats = graph.timing[name] == "loop" and name not in graph.phases
    for need in graph.needs[name]:
        if repeats and need in graph.phases:  # that only says during which phases it runs
            continue
        if need not in upstream:
            return f"it needs '{need}', which has not run"
        if upstream[need].state == "skipped":
            return f"it needs '{need}', which was skipped"
    for condition in graph.stages[name].conditions:
        try:
            if reason := condition.why_false(outputs_of(upstream)):
                return reason
        except RunError as error:
            raise RunError(f"Stage '{name}' cannot decide '{condition.text}': {error}") from None
    return None


def _why_not_shipped(session: "Session", name: str, upstream: Mapping[str, Record]) -> str | None:
    graph = session.graph
    if graph.timing[name] == "end" and not gates_of(graph, name) and (phase := session.phase_cut_short()):
        return f"the run {session.stop_reason()} before phase '{phase}' was through, and no gate has tested the policy"
    for judge in judges_of(graph, name):
        record = upstream.get(judge)
        if record and record.state == "done" and not session.is_current(judge, record):
            return f"'{judge}', on which its gate rests, has changed since it ran at step {record.step:,}"
    return None
