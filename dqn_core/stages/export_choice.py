"""Which policy `dqnflow export` writes, and whether the run's gates allow it. Nothing here imports torch."""

from collections.abc import Iterator, Sequence
from contextlib import suppress

from dqn_core.errors import InputError, RunError
from dqn_core.policy.file import PolicyFile, read_policy_file
from dqn_core.runs.checkpoints import Checkpoint
from dqn_core.runs.documents import Json
from dqn_core.runs.migrations import UNKNOWN_TERMS
from dqn_core.runs.run import Run
from dqn_core.runs.signoff import trial_verdict
from dqn_core.runs.verdicts import Verdict
from dqn_core.spec.graph import Graph
from dqn_core.spec.model import Spec
from dqn_core.stages.shipping import gates_of


def choose_export(run: Run, which: str | None, *, force: bool) -> tuple[str, str | None]:
    """The checkpoint, by default the one that the gates judged last, and the caution that its file must carry."""
    graph, checkpoint = Spec.model_validate(run.record()["spec"]).graph, run.checkpoints.latest()
    gated = [name for name in graph.order if graph.stages[name].ships and gates_of(graph, name)]
    trials = [] if gated else graph.deciding_trials  # a stage that ships is gated on them
    if not ((gated or trials) and checkpoint):
        return which or "best", None
    verdicts = [Verdict(**stored) for stored in checkpoint.state()["verdicts"] if stored["stage"] in gated]
    verdicts += _of_trials(trials, checkpoint)
    choices = [which] if which else ["best", "last", *map(str, checkpoint.manifest["saved"])]
    policies = {choice: read_policy_file(run.policy_path(choice, checkpoint)) for choice in choices}
    judged = (c for verdict in reversed(verdicts) for c in choices if policies[c].sha256 == verdict.weights_sha256)
    which = next(judged, choices[0])
    subject = f"The policy of step {policies[which].step:,} of run '{run.name}'"
    has_changed = Spec.model_validate(checkpoint.manifest["run"]["spec"]).pipeline != graph.stages
    verdicts = [each for each in verdicts if each.refusal or not (has_changed or each.terms == UNKNOWN_TERMS)]
    own = [verdict for verdict in verdicts if verdict.weights_sha256 == policies[which].sha256]
    anew = _decided_anew(graph, gated, checkpoint, policies[which])
    own = own or [verdict for verdict in anew if verdict.refusal or not _refusal(verdicts)]
    if not (failed := _refusal(own or verdicts)):
        return which, None if own else f"{subject} was not tested by the gate of stage '{(gated or trials)[0]}'."
    what = "failed" if own else "was not tested, and the run failed"
    objection = f"{subject} {what} the gate of stage '{failed.stage}': {failed.refusal}."
    if not force:
        raise InputError(f"{objection} Nothing was written. --force writes it all the same, and the file then says so.")
    return which, objection


def conditions_on(policy: PolicyFile, run: Run) -> list[Json]:
    """The conditions, with their values, of the gates through which the run's stages have shipped this policy."""
    graph, stages = Spec.model_validate(run.record()["spec"]).graph, run.status()["stages"]
    return [
        condition
        for name, stage in stages.items()
        if name in graph.stages and graph.stages[name].ships and stage["outputs"].get("weights_sha256") == policy.sha256
        for condition in stage.get("conditions", ())
    ]


def _of_trials(trials: Sequence[str], checkpoint: Checkpoint) -> Iterator[Verdict]:
    """What the trials that have ended say of their policies, in a run that has no stage to ship one."""
    for name in trials:
        if (stage := checkpoint.manifest["summary"]["stages"].get(name)) and stage["state"] != "waiting":
            passed, sentence = trial_verdict(name, stage)
            weights = stage["outputs"].get("weights_sha256")
            yield Verdict(name, checkpoint.step, 0, weights, None, refusal=None if passed else sentence)


def _decided_anew(graph: Graph, gated: Sequence[str], checkpoint: Checkpoint, policy: PolicyFile) -> Iterator[Verdict]:
    """What the present gates say of the figures that the run holds for this policy, where no stage has decided yet."""
    outputs = {name: stage["outputs"] for name, stage in checkpoint.manifest["summary"]["stages"].items()}
    for name in gated:
        gates, reasons = gates_of(graph, name), list[str | None]()
        for gate in gates:
            found = outputs.get(gate.stage) or {}
            if all(each.get("step") == policy.step for each in (found if isinstance(found, list) else [found])):
                with suppress(RunError):  # the gate names an output that is not there
                    reasons.append(gate.why_false(outputs))
        if (refusal := next(filter(None, reasons), None)) or len(reasons) == len(gates):
            yield Verdict(name, checkpoint.step, 0, policy.sha256, None, refusal=refusal)


def _refusal(verdicts: Sequence[Verdict]) -> Verdict | None:
    """The first verdict that refuses, among each stage's latest."""
    latest = {verdict.stage: verdict for verdict in verdicts}
    return next((verdict for verdict in latest.values() if verdict.refusal), None)
