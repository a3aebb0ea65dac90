"""Which policy `dqnflow export` writes, and whether the run's gates allow it. Nothing here imports torch."""

from collections.abc import Sequence

from dqn_core.config.graph import Graph
from dqn_core.config.shipping import gates_of
from dqn_core.config.spec import Spec
from dqn_core.errors import InputError
from dqn_core.policy.file import read_policy_file
from dqn_core.runs.run import Run
from dqn_core.runs.verdicts import Verdict


def choose_export(run: Run, which: str | None, *, force: bool) -> tuple[str, str | None]:
    """The checkpoint, by default the one that the gates judged last, and the caution that its file must carry."""
    graph, checkpoint = Graph(Spec.model_validate(run.record()["spec"]).pipeline), run.checkpoints.latest()
    gated = [name for name in graph.order if graph.stages[name].ships and gates_of(graph, name)]
    if not (gated and checkpoint):
        return which or "best", None
    verdicts = [Verdict(**stored) for stored in checkpoint.state()["verdicts"] if stored["stage"] in gated]
    choices = [which] if which else ["best", "last", *map(str, checkpoint.manifest["saved"])]
    policies = {choice: read_policy_file(run.policy_path(choice, checkpoint)) for choice in choices}
    judged = (c for verdict in reversed(verdicts) for c in choices if policies[c].sha256 == verdict.weights_sha256)
    which = next(judged, choices[0])
    subject = f"The policy of step {policies[which].step:,} of run '{run.name}'"
    own = [verdict for verdict in verdicts if verdict.weights_sha256 == policies[which].sha256]
    if not (failed := _refusal(own or verdicts)):
        return which, None if own else f"{subject} was not tested by the gate of stage '{gated[0]}'."
    what = "failed" if own else "was not tested, and the run failed"
    objection = f"{subject} {what} the gate of stage '{failed.stage}': {failed.refusal}."
    if not force:
        raise InputError(f"{objection} Nothing was written. --force writes it all the same, and the file then says so.")
    return which, objection


def _refusal(verdicts: Sequence[Verdict]) -> Verdict | None:
    """The first that refuses, among each stage's latest."""
    latest = {verdict.stage: verdict for verdict in verdicts}
    return next((verdict for verdict in latest.values() if verdict.refusal), None)
