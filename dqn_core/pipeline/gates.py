"""Whether a stage that is due may run."""

from collections.abc import Mapping

from dqn_core.config.graph import Graph
from dqn_core.errors import RunError
from dqn_core.pipeline.records import Record


def outputs_of(records: Mapping[str, Record]) -> dict[str, object]:
    return {name: record.outputs for name, record in records.items()}


def skip_reason(graph: Graph, name: str, upstream: Mapping[str, Record]) -> str | None:
    """Raises `RunError` if a condition names an output that is not there."""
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
