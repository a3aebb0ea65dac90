"""Putting fitted parameters into a spec, before its run is created or resumed.

So all that follows from the plant, from training to the policy file and its exports, has the fitted values.
"""

import logging
from pathlib import Path
from typing import Any

from dqn_core.control.fitting.fit import fit_parameters, open_log, plant_to_fit
from dqn_core.control.plants.parameters import Parameters
from dqn_core.spec.env import EnvSpec
from dqn_core.spec.fit import FitArguments
from dqn_core.spec.model import Spec
from dqn_core.spec.plant import Distribution, Plant
from dqn_core.spec.stage_specs import about_stage
from dqn_core.stages.data_files import file_digest
from dqn_core.stages.fingerprints import digest
from dqn_core.training.provenance import code_of

logger = logging.getLogger(__name__)

_MODEL_KEYS = {"ode", "output", "state_space", "transfer_function", "fmu", "sample_time", "solver", "substeps"}
_MODEL_KEYS |= {"tolerance", "parameters", "states", "inputs", "outputs", "disturbances"}


def with_fitted_parameters(spec: Spec, folder: Path) -> Spec:
    """The spec with the result of its `fit` stage, if it has one, and with the fitted values as the nominal ones.

    A result that the spec holds already stays while the model is the same, and the log is too or is gone.
    """
    name = next((name for name, stage in spec.pipeline.items() if stage.fits), None)
    if name is None:
        return spec
    data, stated = spec.to_json(), spec.arguments_of(name, spec.pipeline[name].arguments)
    path = (folder / Path(stated.file).expanduser()).resolve()
    arguments, log_digest = stated.model_copy(update={"file": str(path)}), file_digest(path)
    data["pipeline"][name]["with"]["file"] = arguments.file
    with about_stage(name):
        plant = plant_to_fit(spec.env, arguments.parameters)
        if (stored := stated.result) and stored.model_digest == _model_digest(plant, arguments):
            is_gone = not log_digest and arguments.file == stated.file
            if is_gone or log_digest == stored.log_digest:
                return spec if arguments == stated else Spec.model_validate(data)
        log = open_log(plant, arguments, f"pipeline.{name}.with.columns")
        result = fit_parameters(plant, log, arguments.parameters)
    for parameter, value in result.parameters.items():
        declared = data["env"]["kwargs"] if parameter in spec.env.kwargs else data["env"]["plant"]["parameters"]
        declared[parameter] = _centred_on(value, plant, parameter)
    fitted = plant_to_fit(EnvSpec.model_validate(data["env"]), [])
    result = result.model_copy(update={"log_digest": log_digest, "model_digest": _model_digest(fitted, arguments)})
    data["pipeline"][name]["with"]["result"] = result.model_dump(mode="json")
    if stored:
        values = ", ".join(map(result.describe, result.parameters))
        logger.warning(
            "Stage '%s' has fitted again, since its log or model has changed. From now on, %s.", name, values
        )
    return Spec.model_validate(data)


def _model_digest(plant: Plant, arguments: FitArguments) -> str:
    """Digest all that a fit depends on but its log. A model's file counts by its content, so that it can move."""
    model = plant.model_dump(mode="json", include=_MODEL_KEYS, exclude_defaults=True)
    model |= {key: file_digest(Path(file).expanduser()) for key, file in plant.files.items()}
    how = arguments.model_dump(mode="json", exclude={"file", "result"})
    return digest([model, how, sorted(code_of(plant.ode, plant.output).items())])


def _centred_on(value: float, plant: Plant, name: str) -> float | dict[str, Any]:
    """A parameter's declaration with another nominal value. A range that keeps to one sign is scaled, and one that
    holds 0 is shifted."""
    declared, p = plant.parameters[name], Parameters(plant.parameters)
    if not isinstance(declared, Distribution):
        return value
    stated = declared.model_dump(mode="json")
    if declared.min is None or declared.max is None:
        return stated | {"nominal": value}
    low, high = p[declared.min], p[declared.max]
    reach = (high - low) / 2 * (abs(value / p[name]) if low * high > 0 else 1)
    return stated | {"min": value - reach, "max": value + reach}
