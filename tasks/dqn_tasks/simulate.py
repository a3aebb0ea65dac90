"""Play a policy and baseline controllers through scenarios, and report their signals and figures."""

import logging
from collections.abc import Sequence

from dqn_core.control.trials.figures import summarize
from dqn_core.control.trials.plot import plot_name
from dqn_core.control.trials.report import REPORT, write_report
from dqn_core.control.trials.scenario import Player, check_scenario, simulate_scenario
from dqn_core.control.trials.signal_files import signal_file
from dqn_core.control.trials.tables import gain_lines, margin_lines
from dqn_core.envs.factory import EnvFactory
from dqn_core.envs.spaces import Spaces
from dqn_core.errors import InputError
from dqn_core.policy.network_law import bare_plant
from dqn_core.runs.documents import Json
from dqn_core.runs.signoff import result_word
from dqn_core.spec.edges import referenced_stages
from dqn_core.spec.env import EnvSpec
from dqn_core.spec.model import Spec
from dqn_core.spec.requirements import MARGIN_UNITS, MARGINS
from dqn_core.spec.simulation import OwnController
from dqn_core.spec.stage_specs import stage_spec
from dqn_core.spec.task_arguments import Simulate
from dqn_core.stages.calls import Call, Result

logger = logging.getLogger(__name__)

_NUMBERED = ("episodes", "stepinfo", "bode")


def _folder(call: Call) -> str:
    return f"simulations/{call.name}-{call.policy_step:09d}"


def check_first_scenario(spec: Spec, name: str, spaces: Spaces) -> None:
    """Refuse signals, requirements and baselines that do not fit the simulator, leaving out those that another stage
    has yet to supply."""
    stage = spec.pipeline[name]
    known = {key: value for key, value in stage.arguments.items() if not referenced_stages(value, spec.pipeline)}
    if "step_response" in known or "step_response" not in stage.arguments:  # baselines and requirements rest on it
        played = stage_spec(spec, spec.graph.phases[-1], name, stage.combinations[0]).env
        _check_margins(spec, name, played, options := spec.arguments_of(name, known))
        with EnvFactory(played).opened(raw=True) as env:
            check_scenario(Player(env, str(played.name), spec.env, spaces, options))


def _check_margins(spec: Spec, name: str, played: EnvSpec, options: Simulate) -> None:
    """Refuse a requirement or a `when` on margins that the trial `name` can never have."""
    asked = {each.text: each.name for each in options.requirements}
    conditions = (each for stage in spec.pipeline.values() for each in stage.conditions)
    asked |= {each.text: each.key for each in conditions if each.stage == name}
    for text, key in asked.items():
        *path, figure = key.split(".")
        if path[-1:] != [MARGINS] or figure not in MARGIN_UNITS:
            continue
        if not bare_plant(played):
            raise InputError(f"in '{text}', {MARGINS} need the model of an env.plant, without env.wrappers.")
        if path[-3:-2] == ["baselines"] and isinstance(options.baselines.get(path[-2]), OwnController):
            raise InputError(f"in '{text}', a baseline of your own has no {MARGINS}, since its state is not known.")


def simulate(call: Call) -> Result:
    """Play one scenario. Its seeds do not depend on the step, so a stage that repeats plays the same episodes."""
    options, number = call.checked_arguments(), call.index or 0
    policy, folder, artifacts = call.policy(options.checkpoint), _folder(call), call.run.artifacts_path
    settings = call.stage.combinations[number]
    signals = f"{folder}/scenario-{number}.{options.format}" if options.format else None
    with signal_file(artifacts / signals if signals else None) as write:
        figures = simulate_scenario(
            policy.spec,
            policy,
            call.trained.env,
            options,
            number,
            settings,
            artifacts / folder,
            write,
            call.on_progress,
        )
    files = {"plot": f"{folder}/{plot_name(number)}", "signals": signals}
    return Result(figures | files)


def merge_scenarios(call: Call, results: Sequence[Result]) -> Result:
    """Merge the scenarios' results into one, and write the report. `call` may be any scenario's."""
    policy = call.policy_file(call.checked_arguments().checkpoint)
    summary = summarize([result.outputs for result in results])
    summary |= {"file": f"{_folder(call)}/{REPORT}", "step": policy.step, "weights_sha256": policy.sha256}
    folder = call.run.artifacts_path / _folder(call)
    written = {result.outputs[key] for result in results for key in ("plot", "signals")}
    for path in folder.glob("*-*.*"):  # the stage may have run before, with other scenarios
        kind, _, number = path.stem.partition("-")
        is_unwritten = kind == "scenario" and f"{_folder(call)}/{path.name}" not in written
        if is_unwritten or (kind in _NUMBERED and number.isdecimal() and int(number) >= len(results)):
            path.unlink(missing_ok=True)
    write_report(folder / REPORT, call.run.name, summary, folder)
    logger.info(
        "Step %s: %s scored %.2f. See %s.", f"{call.step:,}", call.name, summary["return_mean"], folder / REPORT
    )
    if "passed" in summary:
        logger.info("Stage '%s' %s: %s.", call.name, result_word(summary["passed"]), summary["verdict"])
    for line in (*margin_lines(summary), *gain_lines(summary)):
        logger.info("%s", line)
    metrics = _metrics(call.name, summary)
    for name, figures in summary["baselines"].items():
        metrics |= _metrics(f"{call.name}/{name}", figures)
    return Result(summary, metrics)


def _metrics(prefix: str, figures: Json) -> dict[str, float]:
    measured = {key: value for key, value in figures.items() if key != "required_pass_rate"}
    measured |= {f"margins/{key}": value for key, value in figures.get("margins", {}).items()}
    return {f"{prefix}/{key}": value for key, value in measured.items() if isinstance(value, float)}
