"""Write a policy as a program that runs without dqnflow."""

import logging
from pathlib import Path

from dqn_core.envs.spaces import Spaces
from dqn_core.policy.export import check_exportable
from dqn_core.runs.run import EXPORTS
from dqn_core.spec.edges import referenced_stages
from dqn_core.spec.model import Spec
from dqn_core.stages.calls import Call, Result
from dqn_core.stages.releasing import RunExport
from dqn_core.stages.shipping import export_name, gates_of

logger = logging.getLogger(__name__)


def check_format(spec: Spec, name: str, spaces: Spaces) -> None:
    """Refuse a format that cannot hold this policy, unless another stage has yet to name the format."""
    stated = {key: value for key, value in spec.pipeline[name].arguments.items() if key == "format"}
    if not referenced_stages(stated, spec.pipeline):
        for format in spec.arguments_of(name, stated).formats:
            check_exportable(spec, spaces, format)


def export(call: Call) -> Result:
    options, folder = call.checked_arguments(), call.run.artifacts_path / EXPORTS
    call.device = "cpu"
    policy, file = call.policy(options.checkpoint), call.policy_file(options.checkpoint)
    conditions = [gate.check(call.inputs) for gate in gates_of(call.trained.graph, call.name)]
    writer, paths = RunExport(policy, call.trained, file, call.inputs, conditions), list[Path]()
    for format in options.formats:
        path = folder / export_name(call.file_stem, format)
        description = writer.write(path, format, call.on_progress)
        paths += [path, *(Path(description[key]) for key in ("header", "test_program") if key in description)]
        logger.info("Exported the policy of step %s to %s.", f"{file.step:,}", path)
    files = [f"{EXPORTS}/{path.name}" for path in paths]
    return Result({"file": files[0], "files": files, "step": file.step, "weights_sha256": file.sha256})
