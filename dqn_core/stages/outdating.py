"""Dropping the results that no longer hold after a resume or a change of phase, which makes their stages due again."""

import logging
from typing import Any

from dqn_core.errors import RunError
from dqn_core.spec.env import EnvSpec
from dqn_core.spec.graph import Graph
from dqn_core.spec.model import Spec
from dqn_core.spec.stage_specs import stage_spec
from dqn_core.spec.traits import INCIDENTAL, keys_with
from dqn_core.stages.job import Record, hold_weights
from dqn_core.stages.shipping import judges_of
from dqn_core.stages.state import PipelineState

logger = logging.getLogger(__name__)


def scoring_of(spec: Spec, phase_number: int) -> dict[str, Any] | None:
    """The simulator and the rules of the main evaluation. Two scores can be compared only if both are the same.

    None if there is no main evaluation, or if it runs in neither this phase nor a later one.
    """
    graph = spec.graph
    main, ahead = graph.main_evaluation, graph.phases[max(0, phase_number) :]
    if not main or (graph.timing[main] == "loop" and set(ahead).isdisjoint(graph.phases_of(main))):
        return None
    found = stage_spec(spec, ahead[0], main, {})
    simulator = found.env.model_dump(mode="json", exclude=set(keys_with(INCIDENTAL, EnvSpec)))
    return {"simulator": simulator, "rules": (found.eval, spec.pipeline[main].arguments)}


def drop_outdated_scores(state: PipelineState) -> None:
    """Forget the main evaluation's scores if a resume has changed it. On the same simulator, the best policy stays
    and is scored again."""
    training, main = state.training, state.graph.main_evaluation
    earlier = Spec.model_validate(training.last_checkpoint.manifest["run"]["spec"])
    then, now = (scoring_of(spec, training.position().phase_number) for spec in (earlier, training.spec))
    if not (then and now and main) or state.graph.timing[main] not in ("loop", "end"):
        return
    record = state.records.get(main)
    if then == now and (not (record and record.fingerprint) or state.fingerprints.is_current(main, record)):
        return
    state.make_due_again(main)
    if (step := training.forget_evaluations(rescore_best=then["simulator"] == now["simulator"])) is not None:
        logger.info("The evaluation has changed, so the best policy, of step %s, is scored again.", f"{step:,}")
        state.open_job_for_best(main, step)


def drop_outdated_results(state: PipelineState) -> None:
    """As a build tool would, run a stage again if its fingerprint or its gate's answer has changed, and so all that
    follows from it. Results of earlier steps are history, and stay."""
    graph, step, dropped = state.graph, state.training.position().step, set(state.outdated)
    for name in graph.order:
        record = state.records.get(name)
        if any((job.name, job.step) == (name, step) for job in state.jobs):
            is_outdated = bool(graph.sources[name] & dropped)
        else:
            is_outdated = bool(record and _is_outdated(state, name, record, dropped))
        if is_outdated:
            dropped.add(name)
            state.make_due_again(name)
        elif record and record.step == step and not graph.stages[name].fills_replay:
            _restate_conditions(state, name, record)


def _restate_conditions(state: PipelineState, name: str, record: Record) -> None:
    """Show the present gate on a result that stands under it."""
    if [each["condition"] for each in record.conditions] != [each.text for each in state.graph.conditions[name]]:
        record.conditions = state.gates.conditions(name, state.upstream_of(name))
        state.has_uncommitted_results = True


def _is_outdated(state: PipelineState, name: str, record: Record, dropped: set[str]) -> bool:
    graph, stage, fingerprint = state.graph, state.graph.stages[name], record.fingerprint
    now, is_current = state.training.position(), state.fingerprints.is_current
    if stage.fills_replay and record.state != "skipped":
        return False
    if graph.timing[name] == "start" and record.step != now.step:
        matters = stage.fits or _is_a_judge(graph, name)
        return matters and not ((fingerprint and fingerprint.policies) or is_current(name, record))
    if (record.step, record.phase_number) != (now.step, now.phase_number):
        return False
    upstream = state.upstream_of(name)
    try:
        reason = state.gates.skip_reason(name, upstream, now)
    except RunError:
        return record.state != "failed" or not is_current(name, record) or bool(graph.sources[name] & dropped)
    if stage.ships and record.state != "failed" and not state.shipments.has_verdict(name, now.step):
        return True
    if record.state == "skipped":
        awaits_a_phase = (stage.is_phase or graph.timing[name] == "between") and not now.phase_finished
        return reason != record.reason or awaits_a_phase or bool(graph.ancestors[name] & dropped)
    if reason or graph.sources[name] & dropped:
        return True
    earlier = dropped.intersection(graph.order[: graph.order.index(name)])
    if stage.is_users and any(graph.stages[other].plays for other in earlier) and _is_a_judge(graph, name):
        return True  # it may have read their figures in `context.metrics`
    if fingerprint is None:  # nothing says what an earlier format's result rests on, so no gate may trust it
        return _is_a_judge(graph, name)
    saved = state.training.saved_policies
    if "best" in fingerprint.policies and (graph.main_evaluation in dropped or saved.best_is_outdated):
        return True
    return not (
        is_current(name, record)
        and fingerprint.inputs == state.fingerprints.inputs(name, record.step, upstream)
        and hold_weights(saved.paths(state.training.last_checkpoint.policy_path, saved.saved), fingerprint.policies)
    )


def _is_a_judge(graph: Graph, name: str) -> bool:
    return any(name in judges_of(graph, other) for other in graph.order if not graph.stages[other].fills_replay)
