"""`dqnflow simulate`: a run's `simulate` stage outside its pipeline, or the baselines of a spec that has no run."""

from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dqn_core.control.plants.checks import check_new_plant
from dqn_core.errors import InputError, suggest
from dqn_core.policy.file import PolicyFile, read_policy_file
from dqn_core.runs.documents import Json
from dqn_core.runs.run import Run
from dqn_core.spec.edges import referenced_stages, substitute
from dqn_core.spec.env import EnvSpec
from dqn_core.spec.model import Spec
from dqn_core.spec.reading.load import load_spec
from dqn_core.spec.simulation import Pid
from dqn_core.spec.stage_specs import stage_spec
from dqn_core.spec.task_arguments import Simulate

_SIGNAL_SUFFIXES = (".csv", ".mat")


@dataclass(frozen=True)
class Simulation:
    name: str
    policy: PolicyFile | None
    nominal: EnvSpec
    options: Simulate
    scenarios: list[tuple[Json, Spec]]
    """Each scenario's settings, and the spec that they make."""
    default_folder: Path

    def run(self, output: Path | None = None) -> Json:
        """Return the outputs of a stage, but with whole paths. `output` is a folder, or one of the files."""
        import torch

        from dqn_core.control.trials.baselines import tunes_itself, with_tuned_gains
        from dqn_core.control.trials.figures import summarize
        from dqn_core.control.trials.plot import plot_name
        from dqn_core.control.trials.report import REPORT, write_report
        from dqn_core.control.trials.scenario import simulate_scenario
        from dqn_core.control.trials.signal_files import signal_file
        from dqn_core.policy.policy import Policy

        torch.set_num_threads(1)
        suffix, options, found = output.suffix.lower() if output else "", self.options, []
        report, all_signals = (output if suffix in wanted else None for wanted in ((".html",), _SIGNAL_SUFFIXES))
        folder = self.default_folder if report or all_signals or not output else output
        if folder.exists() and not folder.is_dir():
            raise InputError(f"--output must name a folder or an .html, .csv or .mat file, but is '{output}'.")
        tuned = {
            name: with_tuned_gains(baseline, self.nominal, f"baselines.{name}")
            for name, baseline in options.baselines.items()
            if tunes_itself(baseline)
        }
        options = options.model_copy(update={"baselines": options.baselines | tuned})  # once, for all scenarios
        with signal_file(all_signals) as write_all:
            for number, (settings, spec) in enumerate(self.scenarios):
                policy = Policy.with_spec(self.policy, spec) if self.policy else None
                signals = all_signals or (options.format and folder / f"scenario-{number}.{options.format}")
                with nullcontext(write_all) if all_signals else signal_file(signals) as write:
                    figures = simulate_scenario(spec, policy, self.nominal, options, number, settings, folder, write)
                files = {"plot": str(folder / plot_name(number)), "signals": signals and str(signals)}
                found.append(figures | files)
        summary, report, file = summarize(found), report or folder / REPORT, self.policy
        about = {"checkpoint": options.checkpoint, "step": file.step, "weights_sha256": file.sha256} if file else {}
        write_report(report, self.name, about | summary, folder)
        return about | {"file": str(report)} | summary


def plan_simulation(
    run: Run, stage: str | None, grid: dict[str, list[Any]], arguments: Json, overrides: Json
) -> Simulation:
    """Prepare a simulation: `grid` replaces `for_each`, `arguments` add to `with`, and `overrides` beat both."""
    stored = load_spec(run.record()["spec"])
    name = _choose_stage(f"Run '{run.name}'", stored, stage)
    spec, settings = _with_arguments(stored, name, grid, arguments, overrides)
    outputs = {other: found["outputs"] for other, found in run.status()["stages"].items()}
    options = spec.arguments_of(name, substitute(spec.pipeline[name].arguments, spec.pipeline, outputs))
    policy = read_policy_file(run.policy_path(options.checkpoint))
    trained, phase, scenarios = Spec.model_validate(policy.spec), _phase_of(run, spec, name), []
    for combination in spec.pipeline[name].combinations:
        found = stage_spec(spec, phase, name, settings | combination)
        check_new_plant(found.env, stored.env)
        played = trained.model_copy(update={key: getattr(found, key) for key in ("seed", "env", "eval")})
        scenarios.append((combination, played))
    # No stage's name has a dot, so no stage's report is overwritten.
    folder = run.artifacts_path / "simulations" / f"command.{policy.step:09d}"
    return Simulation(run.name, policy, stored.env, options, scenarios, folder)


def plan_baselines(
    stated: Spec,
    title: str,
    home: Path,
    stage: str | None,
    grid: dict[str, list[Any]],
    arguments: Json,
    overrides: Json,
) -> Simulation:
    """Prepare a simulation of a spec's baselines alone. If it names none, the loops of its `controller` are one."""
    name = _choose_stage(f"'{title}'", stated, stage)
    spec, settings = _with_arguments(stated, name, grid, arguments, overrides)
    if "checkpoint" in arguments:
        raise InputError(f"--checkpoint is for a run, and '{title}' is a spec.")
    if late := referenced_stages(spec.pipeline[name].arguments, spec.pipeline):
        raise InputError(f"pipeline.{name}.with takes values from '{min(late)}', so it can only be played in a run.")
    options = spec.arguments_of(name, spec.pipeline[name].arguments)
    if not options.baselines and spec.controller:
        options = options.model_copy(update={"baselines": {"pid": Pid(loops=spec.controller.pid)}})
    if not options.baselines:
        raise InputError(f"'{title}' has no run and no baselines. Add one, such as --baseline pid or --baseline lqr.")
    check_new_plant(stated.env)
    scenarios = []
    for combination in spec.pipeline[name].combinations:
        found = stage_spec(spec, spec.graph.phases[-1], name, settings | combination)
        check_new_plant(found.env, stated.env)
        scenarios.append((combination, found))
    return Simulation(title, None, stated.env, options, scenarios, home / "simulations" / title)


def _with_arguments(
    spec: Spec, name: str, grid: dict[str, list[Any]], arguments: Json, overrides: Json
) -> tuple[Spec, Json]:
    """The spec with the command's changes to its stage `name`, and the overrides that hold in every scenario."""
    data = spec.to_json()
    own = data["pipeline"].setdefault(name, {"task": "simulate", "at": "end", "for_each": {}})
    own["for_each"] = grid or {key: values for key, values in own["for_each"].items() if key not in overrides}
    if twice := grid.keys() & overrides.keys():
        raise InputError(f"{min(twice)} is both in the grid and set to one value. Leave it out of one.")
    of_pipeline = {key: value for key, value in overrides.items() if key.partition(".")[0] == "pipeline"}
    settings = {key: value for key, value in overrides.items() if key not in of_pipeline}
    found = load_spec(data, of_pipeline | {f"pipeline.{name}.with": arguments})
    if "pass_rate" in arguments and not found.pipeline[name].has_requirements:
        raise InputError("--pass-rate needs requirements, such as --requirement 'speed.overshoot < 5'.")
    return found, settings


def _choose_stage(owner: str, spec: Spec, wanted: str | None) -> str:
    """The `simulate` stage to repeat. If the spec has none, a name that is free for a new one."""
    names = [name for name in spec.graph.order if spec.pipeline[name].simulates]
    if wanted is not None and wanted not in names:
        raise InputError(f"{owner} has no simulate stage '{wanted}'.{suggest(wanted, names)}")
    free = "simulate"
    while free in spec.pipeline:
        free += "_"
    return wanted or (names[-1] if names else free)


def _phase_of(run: Run, spec: Spec, name: str) -> str:
    """The phase whose simulator the stage played last."""
    graph, checkpoint = spec.graph, run.checkpoints.latest()
    number = checkpoint.manifest["state"]["schedule"]["phase"] if checkpoint else 0
    begun = graph.phases[: max(0, number) + 1]
    if graph.timing[name] == "loop":
        begun = [phase for phase in begun if phase in graph.phases_of(name)] or begun
    elif graph.timing[name] != "end":
        begun = [phase for phase in begun if phase in graph.ancestors[name]] or begun[:1]
    return begun[-1]
