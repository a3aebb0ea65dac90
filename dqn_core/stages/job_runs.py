"""The runs of one job, one for each combination: working out their calls, and keeping their results on disk."""

import copy
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from dqn_core.errors import CorruptError, RunError
from dqn_core.runs.documents import read_document, write_document
from dqn_core.session.session import Session
from dqn_core.spec.edges import substitute
from dqn_core.spec.stage_specs import stage_spec
from dqn_core.stages.calls import Call, Result, TaskRun
from dqn_core.stages.data_files import are_unchanged
from dqn_core.stages.fingerprints import Fingerprint
from dqn_core.stages.gates import outputs_of
from dqn_core.stages.records import Job, inputs_digest
from dqn_core.stages.shipments import checkpoint_to_ship
from dqn_core.stages.shipping import phase_followed


@dataclass
class JobRun:
    """One combination of a job."""

    call: Call
    task_run: TaskRun
    saved: "SavedResult"
    future: Future[Result] | None = None


def labels_of(session: Session, job: Job) -> list[str]:
    """The names of the job's task runs."""
    stage = session.spec.pipeline[job.name]
    if stage.trains:
        return [f"{job.name} from {session.step:,}"]
    if not stage.for_each:
        return [f"{job.name} at {job.step:,}"]
    return [f"{job.name}[{index}] at {job.step:,}" for index in range(len(stage.combinations))]


def policies_of(session: Session, job: Job) -> dict[str, Path]:
    """The files of the policies that the job may take."""
    is_kept = session.spec.pipeline[job.name].has_process
    present = session.run.saved_policy_path(job.step, "pending") if is_kept else session.last_checkpoint.policy_path
    return session.saved_policies.paths(present, job.saved)


def fingerprint_of(session: Session, job: Job, results: Sequence[Result] = ()) -> Fingerprint:
    """What the job depends on, with what the `results` of its runs say that they read. Shipping reads only a policy."""
    readers = () if session.graph.stages[job.name].ships else results
    return Fingerprint(
        session.methods.of(job.name, job.phase_number),
        inputs_digest(session.graph, job.name, job.step, job.upstream),
        {which: weights for result in results for which, weights in result.policies.items()},
        {path: found for result in readers for path, found in result.files.items()},
    )


def calls_of(session: Session, job: Job) -> list[Call]:
    spec, graph, run = session.spec, session.graph, session.run
    stage, inputs = spec.pipeline[job.name], outputs_of(job.upstream)
    try:
        arguments = substitute(stage.arguments, spec.pipeline, inputs)
    except RunError as error:
        raise RunError(f"Stage '{job.name}' cannot fill in its 'with': {error}") from None
    policies = policies_of(session, job)
    if stage.ships:
        stated = spec.arguments_of(job.name, arguments).checkpoint if "checkpoint" in arguments else None
        arguments["checkpoint"] = checkpoint_to_ship(graph, job, stated, policies)
    # A small network plays faster on a CPU than a GPU starts.
    stays_on_cpu = stage.has_process and not session.trainer.network.preprocess.images
    return [
        Call(
            run=run,
            name=job.name,
            step=job.step,
            spec=stage_spec(spec, phase_followed(graph, job.name, job.phase_number), job.name, combination),
            trained=spec,
            arguments=arguments,
            index=index if stage.for_each else None,
            is_main_evaluation=job.name == graph.main_evaluation,
            inputs=copy.deepcopy(inputs),
            metrics=dict(job.metrics),
            policies=policies,
            has_probe=job.has_probe,
            device="cpu" if stays_on_cpu else session.machine.device,
        )
        for index, combination in enumerate(stage.combinations)
    ]


class SavedResult:
    """A run that has finished is not repeated after a kill, although no checkpoint has taken its result up yet.

    A stage that ships is, since a resume withdraws what no checkpoint's verdict vouches for.
    """

    def __init__(self, call: Call, fingerprint: Fingerprint) -> None:
        self._call, self._fingerprint = call, fingerprint
        self._path = call.run.results_path / f"{call.name}.{call.step}.{call.index or 0}.json"
        self._key = [fingerprint.method, fingerprint.inputs]

    def read(self) -> Result | None:
        """None unless its fingerprint still holds."""
        with suppress(CorruptError):
            if not self._call.stage.ships and (stored := read_document(self._path))["key"] == self._key:
                result = Result(**stored["result"])
                took = replace(self._fingerprint, policies=result.policies).took(self._call.policies)
                return result if took and are_unchanged(result.files, self._call.run.home) else None
        return None

    def saving(self, work: Callable[[], Result]) -> Result:
        result = work()
        write_document(self._path, {"key": self._key, "result": asdict(result)})
        return result
