"""The runs of one job, one for each combination: working out their calls, and keeping their results on disk."""

import copy
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import asdict, dataclass

from dqn_core.config.edges import substitute
from dqn_core.config.stage_specs import stage_spec
from dqn_core.documents import read_document, write_document
from dqn_core.errors import CorruptError, RunError
from dqn_core.pipeline.calls import Call, Result, TaskRun
from dqn_core.pipeline.gates import outputs_of
from dqn_core.pipeline.records import Job, digest
from dqn_core.pipeline.session import Session
from dqn_core.policy.file import read_policy_file


@dataclass
class JobRun:
    """One combination of a job."""

    call: Call
    task_run: TaskRun
    future: Future[Result] | None = None


def labels_of(session: Session, job: Job) -> list[str]:
    """The names of the job's task runs."""
    stage = session.spec.pipeline[job.name]
    if stage.trains:
        return [f"{job.name} from {session.step:,}"]
    if not stage.for_each:
        return [f"{job.name} at {job.step:,}"]
    return [f"{job.name}[{index}] at {job.step:,}" for index in range(len(stage.combinations))]


def calls_of(session: Session, job: Job) -> list[Call]:
    spec, graph, run = session.spec, session.graph, session.run
    stage, inputs = spec.pipeline[job.name], outputs_of(job.upstream)
    try:
        arguments = substitute(stage.arguments, spec.pipeline, inputs)
    except RunError as error:
        raise RunError(f"Stage '{job.name}' cannot fill in its 'with': {error}") from None
    present = run.saved_policy_path(job.step, "pending") if stage.has_process else session.last_checkpoint.policy_path
    # A small network plays faster on a CPU than a GPU starts.
    stays_on_cpu = stage.has_process and not session.trainer.network.preprocess.images
    return [
        Call(
            run=run,
            name=job.name,
            step=job.step,
            spec=stage_spec(spec, graph.phases[max(0, job.phase_number)], job.name, combination),
            trained=spec,
            arguments=arguments,
            index=index if stage.for_each else None,
            is_main_evaluation=job.name == graph.main_evaluation,
            inputs=copy.deepcopy(inputs),
            metrics=dict(job.metrics),
            policies=session.saved_policies.paths(present, job.saved),
            has_probe=job.has_probe,
            device="cpu" if stays_on_cpu else session.machine.device,
        )
        for index, combination in enumerate(stage.combinations)
    ]


class SavedResult:
    """A run that has finished is not repeated after a kill, although no checkpoint has taken its result up yet."""

    def __init__(self, call: Call) -> None:
        self._path = call.run.results_path / f"{call.name}.{call.step}.{call.index or 0}.json"
        settings = [call.spec.to_json()[section] for section in ("seed", "env", "eval", "gif")]
        weights = read_policy_file(call.policies["last"]).sha256
        combination = call.stage.combinations[call.index or 0]
        self._key = digest(
            [call.stage.task, call.stage.settings, combination, call.arguments, call.inputs, settings, weights]
        )

    def read(self) -> Result | None:
        """None unless it came from the same policy and settings."""
        with suppress(CorruptError):
            if (stored := read_document(self._path))["key"] == self._key:
                return Result(**stored["result"])
        return None

    def saving(self, work: Callable[[], Result]) -> Result:
        result = work()
        write_document(self._path, {"key": self._key, "result": asdict(result)})
        return result
