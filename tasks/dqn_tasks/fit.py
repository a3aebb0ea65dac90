"""Report the fit of a plant's parameters, which planning has made, and plot the model against its log."""

import logging
from pathlib import Path

from dqn_core.control.fitting.fit import open_log, plant_to_fit
from dqn_core.control.fitting.plot import draw_fit
from dqn_core.errors import RunError
from dqn_core.stages.calls import Call, Result
from dqn_core.stages.data_files import file_digest

logger = logging.getLogger(__name__)


def fit(call: Call) -> Result:
    arguments, file = call.checked_arguments(), f"fits/{call.name}.png"
    result, path = arguments.result, call.run.artifacts_path / file
    if (found := file_digest(Path(arguments.file))) == result.log_digest:
        plant = plant_to_fit(call.trained.env, arguments.parameters)
        draw_fit(path, plant, open_log(plant, arguments, "with.columns"), result)
    elif found:
        raise RunError(f"{arguments.file} has changed since it was fitted. A resume fits it again.")
    values = ", ".join(map(result.describe, result.parameters))
    logger.info("The model fits %.1f%% of %s, with %s.", result.fit_percent, Path(arguments.file).name, values)
    outputs = result.outputs | {"file": file if path.exists() else None}
    return Result(outputs, {f"{call.name}/fit_percent": result.fit_percent})
