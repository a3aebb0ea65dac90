"""Enter a policy in MLflow's model registry under an alias, and take the alias back."""

import logging

from dqn_core.errors import RunError
from dqn_core.retrying import wait_for
from dqn_core.runs.run import Run
from dqn_core.runs.workspace import Workspace
from dqn_core.stages.calls import Call, Result

logger = logging.getLogger(__name__)

_TRACKER_WAIT_SECONDS = 120


def register(call: Call) -> Result:
    from dqn_tasks.tracking.mlflow_store import MlflowStore
    from dqn_tasks.tracking.models import register_policy

    options = call.checked_arguments()
    policy, name, uri = call.policy_file(options.checkpoint), options.name or call.run.name, call.alias_uri
    path, run_id = call.policies[options.checkpoint], _mlflow_run_id(call)
    version = register_policy(MlflowStore(Workspace(call.run.home)), run_id, path, name, options.alias)
    logger.info("Registered the policy of step %s as version %s, %s.", f"{policy.step:,}", version, uri)
    return Result({"name": name, "version": version, "uri": uri, "step": policy.step, "weights_sha256": policy.sha256})


def move_alias(run: Run, uri: str, version: int | None) -> None:
    """Point an alias at `version`, or delete it. One that another run has taken over is left alone."""
    from mlflow.exceptions import MlflowException

    from dqn_tasks.tracking.mlflow_store import MlflowStore
    from dqn_tasks.tracking.mlflow_sync import is_tracked_as

    name, _, alias = uri.removeprefix("models:/").rpartition("@")
    try:
        client = MlflowStore(Workspace(run.home)).client
        if not (holder := client.get_registered_model(name).aliases.get(alias)):
            return
        run_id = client.get_model_version(name, holder).run_id
        if not (run_id and is_tracked_as(run, client.get_run(run_id).data.tags)):
            return
        if version is None:
            client.delete_registered_model_alias(name, alias)
        else:
            client.set_registered_model_alias(name, alias, str(version))
        logger.info("%s is taken back from version %s, since no verdict stands for that one now.", uri, holder)
    except MlflowException as error:
        if error.error_code != "RESOURCE_DOES_NOT_EXIST":
            raise RunError(f"{uri} has lost its verdict, but MLflow cannot take it back: {error.message}") from error


def _mlflow_run_id(call: Call) -> str:
    """Wait for the id of the MLflow run. The tracker creates that run, and a short training can get here first."""

    def look() -> str | None:
        call.on_progress()
        return call.run.tracking().get("mlflow_run_id")

    if not (found := wait_for(look, _TRACKER_WAIT_SECONDS)):
        raise RunError(f"Stage '{call.name}' cannot register the policy, since MLflow cannot be written.")
    return str(found)
