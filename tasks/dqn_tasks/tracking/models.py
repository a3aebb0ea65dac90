"""A policy as an MLflow model. It carries `dqn_core` and a safetensors file: no pickle, and no need for dqnflow."""

import shutil
import tempfile
import warnings
from importlib.metadata import version
from pathlib import Path
from typing import Any

import mlflow
import mlflow.utils.environment
import numpy as np
from gymnasium.spaces import Dict, Discrete
from mlflow.exceptions import MlflowException
from mlflow.models import ModelSignature
from mlflow.types.schema import AnyType, ColSpec, Schema, TensorSpec

import dqn_core
from dqn_core.envs.actor import MEMORY
from dqn_core.envs.spaces import MASK_KEY, Spaces
from dqn_core.policy.file import PolicyFile, read_policy_file
from dqn_core.policy.named_inputs import column_names
from dqn_core.replay.log import OBSERVATION
from dqn_core.spec.model import Spec
from dqn_tasks.tracking.mlflow_store import MlflowStore

_MODEL_NEEDS = (
    "torch",
    "numpy",
    "gymnasium",
    "ale-py",
    "opencv-python-headless",
    "pydantic",
    "pyyaml",
    "ftfy",
    "pillow",
    "safetensors",
    "psutil",
    "tenacity",
    "zstandard",
    "google-crc32c",
)


def model_options(policy: Path, folder: Path) -> dict[str, Any]:
    """The arguments of `log_model` and `save_model`. `folder` must last until they return."""
    # MLflow asks for an example beside a signature, and would then load the model to try it.
    warnings.filterwarnings("ignore", ".*An input example was not provided", UserWarning)
    # It would also list the files of every installed package, only to compare the versions below with themselves.
    vars(mlflow.utils.environment)["warn_dependency_requirement_mismatches"] = lambda _: None
    return {
        "loader_module": "dqn_core.policy.pyfunc",
        "data_path": shutil.copyfile(policy, str(folder / "policy.safetensors")),
        "signature": _signature(read_policy_file(policy)),
        "code_paths": [str(Path(dqn_core.__file__).parent)],
        # Inferring these takes 7 s, and pins a `+cpu` torch that an index may not have.
        "pip_requirements": [f"{name}=={version(name).partition('+')[0]}" for name in _MODEL_NEEDS],
    }


def _signature(file: PolicyFile) -> ModelSignature:
    spec, spaces = Spec.model_validate(file.spec), Spaces.from_json(file.spaces)
    action = spaces.action_field
    dtype = np.dtype("int64" if isinstance(spaces.action, Discrete) else action.dtype)
    if spec.network.recurrent:  # its first call has other inputs than the rest
        outputs = TensorSpec(dtype, (-1, *action.shape), "action"), TensorSpec(np.dtype("float32"), (-1, -1), MEMORY)
        return ModelSignature(None, Schema([*outputs]))
    inputs = _input_columns(spec, spaces)
    return ModelSignature(Schema([*inputs]) if inputs else None, Schema([TensorSpec(dtype, (-1, *action.shape))]))


def _input_columns(spec: Spec, spaces: Spaces) -> list[ColSpec]:
    """The inputs that MLflow can be told of. It enforces them before the policy sees a call.

    A schema of tensors would refuse lists and float64, and read a table by position. One of columns refuses an array
    of three axes. So where the observation has no names, or is a stack, the policy alone checks its input.
    """
    space, names = spaces.observation, column_names(spec, spaces)
    if isinstance(space, Dict) and not names and all(len(part.path) == 1 for part in spaces.observation_parts.values()):
        return [ColSpec(AnyType(), name) for name in [*space, *[MASK_KEY] * spaces.masked]]
    signals = names.get(OBSERVATION, [])
    if spec.env.stack > 1 or spaces.masked or not signals or space.shape != (len(signals),):
        return []
    # An array arrives as numbered columns, so each input may come by its position or by its name. MLflow drops other
    # columns, so one position more lets the policy see that an array is too wide. It finds column 0 only if first.
    labels: list[Any] = [*range(len(signals) + 1), *dict.fromkeys(signals)]
    return [ColSpec("double", label, required=False) for label in labels]


def register_policy(store: MlflowStore, run_id: str, path: Path, name: str, alias: str) -> int:
    """Return the version that `alias` now names. A run's policy gets one version, however often this is repeated."""
    client, policy = store.client, read_policy_file(path)
    try:
        client.create_registered_model(name)
    except MlflowException as error:
        if error.error_code != "RESOURCE_ALREADY_EXISTS":
            raise
    artifact = f"models/{policy.sha256[:16]}"
    source = f"runs:/{run_id}/{artifact}"  # unlike a path, it survives a move of the workspace
    versions = client.search_model_versions(f"run_id = '{run_id}'")
    found = next((each for each in versions if (each.name, each.source) == (name, source)), None)
    if found is None:
        with tempfile.TemporaryDirectory() as folder:
            mlflow.pyfunc.save_model(f"{folder}/model", **model_options(path, Path(folder)))
            client.log_artifacts(run_id, f"{folder}/model", artifact)
        tags = {"dqnflow.step": str(policy.step), "dqnflow.weights_sha256": policy.sha256}
        found = client.create_model_version(name, source, run_id, tags)
    client.set_registered_model_alias(name, alias, found.version)
    return int(found.version)
