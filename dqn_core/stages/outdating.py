"""On a resume: dropping the results that no longer hold, which makes their stages due again."""

from typing import TYPE_CHECKING

from dqn_core.errors import RunError
from dqn_core.stages.gates import skip_reason
from dqn_core.stages.records import Record, inputs_digest
from dqn_core.stages.shipping import judges_of

if TYPE_CHECKING:
    from dqn_core.session.session import Session


def drop_outdated_results(session: "Session") -> None:
    """As a build tool would: a stage runs again if its fingerprint or its gate's answer has changed, and so does
    all that follows from it. Results of earlier steps are history, and stay."""
    graph, stages, dropped = session.graph, session.stages, set(session.stages.outdated)
    for name in graph.order:
        record = stages.records.get(name)
        if any((job.name, job.step) == (name, session.step) for job in stages.jobs):
            is_outdated = bool(graph.sources[name] & dropped)
        else:
            is_outdated = bool(record and _is_outdated(session, name, record, dropped))
        if is_outdated:
            dropped.add(name)
            session.make_due_again(name)


def _is_outdated(session: "Session", name: str, record: Record, dropped: set[str]) -> bool:
    graph, stage, fingerprint = session.graph, session.graph.stages[name], record.fingerprint
    if stage.fills_replay and record.state != "skipped":
        return False
    if graph.timing[name] == "start" and record.step != session.step:
        return _is_a_judge(session, name) and not (
            (fingerprint and fingerprint.policies) or session.is_current(name, record)
        )
    if (record.step, record.phase_number) != (session.step, session.schedule.phase_number):
        return False
    upstream = session.upstream_of(name)
    try:
        reason = skip_reason(session, name, upstream)
    except RunError:
        return record.state != "failed" or not session.is_current(name, record) or bool(graph.sources[name] & dropped)
    if stage.ships and record.state != "failed" and not session.shipments.has_verdict(name, session.step):
        return True
    if record.state == "skipped":
        awaits_a_phase = (stage.is_phase or graph.timing[name] == "between") and not session.is_over()
        return reason != record.reason or awaits_a_phase or bool(graph.ancestors[name] & dropped)
    if reason or graph.sources[name] & dropped:
        return True
    earlier = dropped.intersection(graph.order[: graph.order.index(name)])
    if stage.is_users and any(graph.stages[other].plays for other in earlier) and _is_a_judge(session, name):
        return True  # it may have read their figures in `context.metrics`
    if fingerprint is None:  # nothing says what an earlier format's result rests on, so no gate may trust it
        return _is_a_judge(session, name)
    saved = session.saved_policies
    if "best" in fingerprint.policies and (graph.main_evaluation in dropped or saved.best_is_outdated):
        return True
    return not (
        session.is_current(name, record)
        and fingerprint.inputs == inputs_digest(graph, name, record.step, upstream)
        and fingerprint.took(saved.paths(session.last_checkpoint.policy_path, saved.saved))
    )


def _is_a_judge(session: "Session", name: str) -> bool:
    graph = session.graph
    return any(name in judges_of(graph, other) for other in graph.order if not graph.stages[other].fills_replay)
