"""Write a policy as a program that runs without dqnflow."""

import logging

from dqn_core.envs.spaces import Spaces
from dqn_core.policy.export import check_exportable, export_policy
from dqn_core.runs.run import EXPORTS
from dqn_core.spec.edges import referenced_stages
from dqn_core.spec.model import Spec
from dqn_core.stages.calls import Call, Result

logger = logging.getLogger(__name__)


def check_format(spec: Spec, name: str, spaces: Spaces) -> None:
    """Refuse a format that cannot hold this policy, unless another stage has yet to name the format."""
    stated = {key: value for key, value in spec.pipeline[name].arguments.items() if key == "format"}
    if not referenced_stages(stated, spec.pipeline):
        check_exportable(spec, spaces, spec.arguments_of(name, stated).format)


def export(call: Call) -> Result:
    options = call.checked_arguments()
    call.device = "cpu"
    policy = call.policy(options.checkpoint)
    file = f"{EXPORTS}/{call.file_stem}.{options.format}"
    export_policy(policy, call.run.artifacts_path / file, options.format)
    logger.info("Exported the policy of step %s to %s.", f"{call.policy_step:,}", call.run.artifacts_path / file)
    return Result({"file": file, "step": call.policy_step, "weights_sha256": call.taken[options.checkpoint]})
