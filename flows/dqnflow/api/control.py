"""Functions for plants and their controllers: trials, fits and linear models."""

import os
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Any

from dqn_core.errors import InputError
from dqn_core.runs.documents import Json
from dqn_core.runs.signoff import pass_rate_line, requirement_rows, result_word
from dqn_core.runs.workspace import Workspace
from dqn_core.spec.reading.python_values import plain
from dqn_core.text.foreign import described
from dqn_core.text.safe_text import printable
from dqnflow.api.arguments import (
    Overrides,
    PathLike,
    RunLike,
    SpecLike,
    checked,
    grid_of,
    locate,
    running_own_code,
    settings,
    source_of,
)
from dqnflow.api.report import Report, read_images
from dqnflow.api.result import RunResult
from dqnflow.api.text import table
from dqnflow.presets import PRESETS

if TYPE_CHECKING:
    import pandas

    from dqn_core.control.plants.model import Matrices
    from dqn_core.spec.fit import FitArguments
    from dqn_core.spec.model import Spec
    from dqn_core.spec.reading.load import SpecSource
    from dqn_core.stages.simulate_command import Simulation


@checked(name="run or spec")
def simulate(
    name: RunLike | SpecLike,
    overrides: Overrides = None,
    *,
    stage: str | None = None,
    grid: Mapping[str, Sequence[Any]] | None = None,
    seed: int | None = None,
    output: PathLike | None = None,
    home: PathLike | None = None,
    **arguments: Any,
) -> Report:
    """Play a run's policy and baseline controllers through scenarios. Given a spec, its baselines play alone.

    `arguments` are those of a `simulate` stage's `with`, such as `baselines`, `requirements` and `episodes`.
    """
    if isinstance(baselines := arguments.get("baselines"), str | list | tuple):
        arguments["baselines"] = _by_name([baselines] if isinstance(baselines, str) else baselines)
    workspace, source = locate(name, home) if isinstance(name, RunResult) else (Workspace(home), source_of(name))
    with running_own_code():
        arguments, overrides = plain(arguments, "pipeline.trial.with"), settings(overrides, {"seed": seed})
        simulation = _plan(workspace, source, stage, grid_of(grid), arguments, overrides)
        found = simulation.run(Path(output) if output else None)
    from dqn_core.control.trials.plot import bode_name

    title = source if isinstance(source, str) else simulation.name
    plots = [Path(each["plot"]) for each in found["scenarios"]]
    plots += [plot.with_name(bode_name(number)) for number, plot in enumerate(plots)]
    return Report({"name": title, **found}, _describe(title, found), read_images(plots))


def _by_name(baselines: Sequence[Any]) -> Json:
    """Name each of a list of baselines after its kind, its function or its class."""
    found = {str(getattr(each, "__name__", each)).rpartition(":")[2].strip("<>"): each for each in baselines}
    if len(found) < len(baselines):
        raise InputError("Two baselines have the same name. Give them as a mapping, with a name for each.")
    return found


def _plan(
    workspace: Workspace,
    source: "SpecSource",
    stage: str | None,
    grid: dict[str, list[Any]],
    arguments: Json,
    overrides: Json,
) -> "Simulation":
    """Prepare the simulation of a run, or of a spec. A spec's overrides also hold for the tuning of baselines."""
    from dqn_core.spec.defaults import likely_defaults
    from dqn_core.spec.reading.load import load_spec, names_a_simulator, title_of
    from dqn_core.stages.simulate_command import plan_baselines, plan_simulation

    if isinstance(source, str):
        needs_baselines = source.lower() in PRESETS or names_a_simulator(source)
        is_spec = source.lower().endswith((".yaml", ".yml")) or (needs_baselines and bool(arguments.get("baselines")))
        if source in workspace.names() or not is_spec:
            return plan_simulation(workspace.run(source), stage, grid, arguments, overrides)
    spec = load_spec(source, overrides, presets=PRESETS, defaults=likely_defaults)
    return plan_baselines(spec, title_of(source) or "spec", workspace.home, stage, grid, arguments, overrides)


def _describe(name: str, found: Json) -> str:
    """The figures of each scenario and of all together, and last the requirements of those who are judged."""
    from dqn_core.control.trials.tables import figure_rows, gain_lines, margin_lines, scenario_title

    scenarios, has_policy = found["scenarios"], "step" in found
    tables = [(scenario_title(n, each["settings"]), each) for n, each in enumerate(scenarios)]
    if len(scenarios) > 1:
        tables.append((f"All {len(scenarios)} scenarios", found))
    parts = [f"{printable(title)}\n{table(figure_rows(figures))}" for title, figures in tables]
    judged = {"the policy": found} if has_policy else found["baselines"]
    for whose, figures in judged.items() if "passed" in found else ():
        title = f"Requirements of {whose}: {result_word(figures['passed'])}"
        rate = pass_rate_line(figures | {"scenarios": scenarios})
        parts.append("\n".join([title, table(requirement_rows(figures)), rate]))
    played = f"{found['checkpoint']}, step {found['step']:,}" if has_policy else "baselines alone"
    notes = [*margin_lines(found), *gain_lines(found)]
    ending = [*map(printable, notes), f"{name} ({played}). The report is {found['file']}."]
    return "\n\n".join([*parts, "\n".join(ending)])


@checked()
def fit(
    spec: SpecLike,
    file: "PathLike | pandas.DataFrame",
    parameters: str | Sequence[str] = (),
    overrides: Overrides = None,
    *,
    columns: Mapping[str, str | None] | None = None,
    decimal: str | None = None,
    output: PathLike | None = None,
) -> Report:
    """Fit parameters of a spec's plant to a log, which is a file or a DataFrame, and plot the model against it."""
    from dqnflow.launch import read_spec

    with running_own_code(), tempfile.TemporaryDirectory() as folder:
        log_path = _log_file(file, Path(folder))
        plot = Path(output or f"{log_path.stem}-fit.png")
        if plot.suffix.lower() != ".png":
            raise InputError(f"--output must end in .png, but is {plot}.")
        found = read_spec(source_of(spec), settings(overrides))
        names = parameters if isinstance(parameters, str) else ",".join(parameters or ())
        arguments = _fit_arguments(found, columns or {}, parameters=names, decimal=decimal, file=str(log_path))
        from dqn_core.control.fitting.fit import fit_parameters, open_log, plant_to_fit
        from dqn_core.control.fitting.plot import draw_fit

        plant = plant_to_fit(found.env, arguments.parameters)
        log = open_log(plant, arguments, "--column")
        result = fit_parameters(plant, log, arguments.parameters)
        draw_fit(plot, plant, log, result)
    errors = {name: "not determined" if e is None else f"{e:.2g}" for name, e in result.standard_errors.items()}
    rows = [(name, f"{value:.6g}", errors[name]) for name, value in result.parameters.items()]
    percents = ", ".join(f"{percent:.1f}% of {name}" for name, percent in result.fit_percent_by_output.items())
    ending = f"On rows that were held out, the model fits {percents}. The plot is {plot}."
    text = f"{table([('parameter', 'value', 'standard error'), *rows])}\n\n{ending}"
    return Report(result.outputs | {"file": str(plot)}, text, read_images([plot]))


def _log_file(log: Any, folder: Path) -> Path:
    """The log's file. A DataFrame is written to `folder`, so that it is read and checked as any log is."""
    if isinstance(log, str | os.PathLike):
        return Path(log)
    if not hasattr(log, "to_csv"):
        raise InputError(f"dqnflow.fit: file must be a path or a DataFrame, but is {described(log)}.")
    log.to_csv(path := folder / "log.csv", index=log.index.name is not None)
    return path


def _fit_arguments(spec: "Spec", columns: Mapping[str, str | None], **options: str | None) -> "FitArguments":
    """The `with` of the spec's `fit` stage, if it has one, under the options that were given."""
    from pydantic import ValidationError

    from dqn_core.spec.fit import FitArguments
    from dqn_core.spec.reading.messages import explain_section

    stated: Json = next((stage.arguments for stage in spec.pipeline.values() if stage.fits), {})
    flags = {"columns": {**(stated.get("columns") or {}), **columns}, **options}
    given = stated | {key: value for key, value in flags.items() if value}
    if not given.get("parameters"):
        raise InputError("Name the parameters to fit, as in --parameters gain,lag.")
    try:
        return FitArguments.model_validate(given)
    except ValidationError as error:
        raise InputError(f"--{explain_section(error, FitArguments, '')[1:]}") from None


@checked()
def linearize(spec: SpecLike, overrides: Overrides = None) -> "Matrices":
    """A, B, C and D of a spec's plant at its operating point, discrete at its `sample_time`."""
    from dqnflow.launch import read_spec

    with running_own_code():
        env = read_spec(source_of(spec), settings(overrides)).env
        if not env.plant:
            raise InputError(f"Only an env.plant can be linearised, and '{env.name}' is none.")
        from dqn_core.control.plants.env import PlantBuilder

        with closing(PlantBuilder(env.plant.model_copy(update={"compile": False}), env.kwargs)(False)) as plant:
            return plant.linearize()
