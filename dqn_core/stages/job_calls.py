"""Working out a job's calls, and keeping their results on disk until a checkpoint holds them."""

import copy
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

from dqn_core.errors import CorruptError, RunError
from dqn_core.runs.documents import read_document, write_document
from dqn_core.spec.edges import substitute
from dqn_core.spec.graph import Graph
from dqn_core.spec.stage_specs import stage_spec
from dqn_core.stages.calls import Call, Result
from dqn_core.stages.data_files import are_unchanged
from dqn_core.stages.job import Fingerprint, Job, hold_weights, outputs_of
from dqn_core.stages.shipments import checkpoint_to_ship
from dqn_core.stages.shipping import phase_followed
from dqn_core.stages.training import Training


def policies_of(training: Training, job: Job) -> dict[str, Path]:
    """The files of the policies that the job may take."""
    is_kept = training.spec.pipeline[job.name].has_process
    present = training.run.saved_policy_path(job.step, "pending") if is_kept else training.last_checkpoint.policy_path
    return training.saved_policies.paths(present, job.saved)


def calls_of(training: Training, graph: Graph, job: Job) -> list[Call]:
    spec, run = training.spec, training.run
    stage, inputs = spec.pipeline[job.name], outputs_of(job.upstream)
    try:
        arguments = substitute(stage.arguments, spec.pipeline, inputs)
    except RunError as error:
        raise RunError(f"Stage '{job.name}' cannot fill in its 'with': {error}") from None
    policies = policies_of(training, job)
    if stage.ships:
        stated = spec.arguments_of(job.name, arguments).checkpoint if "checkpoint" in arguments else None
        arguments["checkpoint"] = checkpoint_to_ship(graph, job, stated, policies)
    # A small network plays faster on a CPU than a GPU starts.
    stays_on_cpu = stage.has_process and not training.sees_images
    return [
        Call(
            run=run,
            name=job.name,
            step=job.step,
            spec=stage_spec(spec, phase_followed(graph, job.name, job.phase_number), job.name, combination),
            trained=spec,
            arguments=arguments,
            index=index if stage.for_each else None,
            inputs=copy.deepcopy(inputs),
            metrics=dict(job.metrics),
            policies=policies,
            has_probe=job.has_probe,
            device="cpu" if stays_on_cpu else training.machine.device,
        )
        for index, combination in enumerate(stage.combinations)
    ]


def saving_result(call: Call, fingerprint: Fingerprint, work: Callable[[], Result]) -> Result:
    """Do the work and save its result, so that a kill before the next checkpoint does not repeat it."""
    result = work()
    write_document(_result_path(call), {"key": [fingerprint.method, fingerprint.inputs], "result": asdict(result)})
    return result


def saved_result(call: Call, fingerprint: Fingerprint) -> Result | None:
    """The result that the call saved before a kill, if its fingerprint still holds.

    A stage that ships runs again in any case, since a resume withdraws what no checkpoint's verdict vouches for.
    """
    key = [fingerprint.method, fingerprint.inputs]
    with suppress(CorruptError):
        if not call.stage.ships and (stored := read_document(_result_path(call)))["key"] == key:
            result = Result(**stored["result"])
            if hold_weights(call.policies, result.policies) and are_unchanged(result.files, call.run.home):
                return result
    return None


def _result_path(call: Call) -> Path:
    return call.run.results_path / f"{call.name}.{call.step}.{call.index or 0}.json"
