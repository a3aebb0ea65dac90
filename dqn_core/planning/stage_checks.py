"""Checking a spec's stages against each other, which needs neither the user's code nor a simulator."""

from collections.abc import Iterator

from dqn_core.errors import InputError, suggest
from dqn_core.spec.edges import TrialPassed, referenced_stages, references
from dqn_core.spec.graph import Graph
from dqn_core.spec.metric_names import BUILT_IN_PREFIXES
from dqn_core.spec.model import Spec
from dqn_core.spec.rules import EPISODE_RULES
from dqn_core.spec.stage_specs import phase_specs
from dqn_core.spec.task_arguments import PASS_FIGURES, STEP_FIGURES
from dqn_core.stages.shipping import gates_of, testers_of


def check_stages(spec: Spec, before: Spec | None = None) -> None:
    """Refuse stages that do not fit together. `before` is the spec that a resumed run has had so far."""
    graph = spec.graph
    if clashing := _named_like_built_in_metrics(spec) - (_named_like_built_in_metrics(before) if before else set()):
        raise InputError(
            f"pipeline.{min(clashing)}: this stage logs under its own name, but '{min(clashing)}/' holds built-in "
            "metrics. Give the stage another name."
        )
    _check_fits(graph)
    known = set(_edge_problems(before)) if before else set()  # a stored run goes on, and meets these when they are due
    if problems := [problem for problem in _edge_problems(spec) if problem not in known]:
        raise InputError("\n".join(problems))
    for name, stage in spec.pipeline.items():
        if stage.checkpoint and stage.checkpoint.isdecimal() and spec.save.is_empty:
            raise InputError(f"pipeline.{name}.with.checkpoint names a step, but no rule of `save` keeps any.")
    for name, phase in phase_specs(spec).items():
        _check_phase(graph, name, phase)


def _check_fits(graph: Graph) -> None:
    for number, name in enumerate(name for name, stage in graph.stages.items() if stage.fits):
        if number:
            raise InputError(f"pipeline.{name}: a run has one fit. Put all logs in one file, with an 'episode' column.")
        if graph.needs[name]:
            raise InputError(
                f"pipeline.{name}: the fit is made before the run is created, so it cannot wait for "
                f"'{graph.needs[name][0]}' or read its outputs. Make the log first."
            )


def _edge_problems(spec: Spec) -> Iterator[str]:
    """What is wrong with the values and conditions that pass between stages."""
    for name, stage in spec.pipeline.items():
        if referenced_stages([stage.settings, stage.for_each], spec.pipeline):
            yield f"pipeline.{name}: ${{…}} is filled in only in 'with', not in 'set' or 'for_each'."
        if stage.simulates and "pass_rate" in stage.arguments and not stage.has_requirements:
            yield f"pipeline.{name}.with.pass_rate needs requirements, such as ['speed.overshoot < 5']."
        for condition in stage.conditions:
            if (keys := spec.pipeline[condition.stage].output_keys(spec.env.log_info)) and condition.key not in keys:
                hint = suggest(condition.key, keys)
                if condition.key in STEP_FIGURES and spec.pipeline[condition.stage].simulates:
                    hint = " Give it `with: {step_response: {signal: ..., reference: ...}}`."
                if condition.key in PASS_FIGURES and spec.pipeline[condition.stage].simulates:
                    hint = " Give it `with: {requirements: [...]}`."
                yield f"pipeline.{name}.when: '{condition.stage}' has no output '{condition.key}'.{hint}"
    yield from _untested_shipments(spec.graph)


def _untested_shipments(graph: Graph) -> Iterator[str]:
    """One message for each way in which a stage would ship another policy than its gates judged."""
    for name in (name for name in graph.order if graph.stages[name].ships):
        for trial in (trial for trial in graph.deciding_trials if TrialPassed.of(trial) not in gates_of(graph, name)):
            yield (
                f"pipeline.{name}: it would ship a policy whether or not that meets the requirements of '{trial}'. "
                f"Give both stages `at: end`, or let both repeat and '{name}' need '{trial}'."
            )
        for gate in gates_of(graph, name):
            if graph.stages[gate.stage].is_phase and gate.key == "average_return":
                yield (
                    f"pipeline.{name}: '{gate.text}' reads training episodes, which many exploring policies played, "
                    "not the one that would be shipped. Gate it on an evaluate or simulate stage."
                )
        testers = [other for other in testers_of(graph, name) if graph.stages[other].takes_a_policy]
        for tester in (tester for tester in testers if not _runs_with(graph, tester, name)):
            yield (
                f"pipeline.{name}: its gate reads '{tester}', which tests the policy of an earlier step. Gate it on a "
                f"stage that runs when '{name}' does, such as one with `at: end`."
            )
        taken = {other: which for other in (*testers, name) if (which := _stated_checkpoint(graph, other))}
        if len(set(taken.values())) > 1:
            listed = ", ".join(f"'{other}' takes {which}" for other, which in taken.items())
            yield (
                f"pipeline.{name}: it must ship the policy that was tested, but {listed}. Give the tests one "
                f"`with: {{checkpoint: ...}}`, and leave it out of '{name}', which then ships that one."
            )


def _stated_checkpoint(graph: Graph, name: str) -> str | None:
    """The policy that a built-in stage takes, if that is known before the run."""
    stage = graph.stages[name]
    if references(stage.arguments.get("checkpoint")) or (stage.ships and "checkpoint" not in stage.arguments):
        return None
    return stage.checkpoint or "last"


def _runs_with(graph: Graph, tester: str, name: str) -> bool:
    """Whether no training comes between the two stages."""
    if graph.timing[name] == "end" and graph.timing[tester] == "loop":
        return graph.phases[-1] in graph.phases_of(tester)
    return graph.timing[tester] == graph.timing[name] or graph.timing[name] == "between"


def _named_like_built_in_metrics(spec: Spec) -> set[str]:
    logging = {name for name, stage in spec.pipeline.items() if stage.row.logs_metrics}
    return (logging - {spec.graph.main_evaluation}).intersection(BUILT_IN_PREFIXES)


def _check_phase(graph: Graph, name: str, spec: Spec) -> None:
    until, main = graph.stages[name].until, graph.main_evaluation
    imports = [other for other, stage in graph.stages.items() if stage.imports]
    has_data = spec.init.replay or name != graph.phases[0] or any(graph.timing[other] == "start" for other in imports)
    if spec.init.offline and not has_data:
        raise InputError(f"pipeline.{name} is offline, but no import_data stage or init.replay comes before it.")
    if not until:
        return
    evaluates = spec.env.name and main and graph.timing[main] == "loop" and name in graph.phases_of(main)
    if until.eval_return is not None and not evaluates:
        raise InputError(
            f"pipeline.{name}.until.eval_return needs a simulator, and the main evaluation to repeat during this phase."
        )
    for rule in EPISODE_RULES:
        if spec.init.offline and getattr(until, rule) is not None:
            raise InputError(f"pipeline.{name}.until.{rule} can never be met: offline training plays no episodes.")


def stage_warnings(spec: Spec) -> Iterator[str]:
    graph = spec.graph
    for name, stage in spec.pipeline.items():
        for other in set(references(stage.arguments)) - set(spec.pipeline):
            if (hint := suggest(other, spec.pipeline)).startswith(" Did"):
                yield f"pipeline.{name}.with: ${{{other}.…}} names no stage, and stays text.{hint}"
    lengths = [until.steps or 0 for name in graph.phases if (until := spec.pipeline[name].until)]
    if spec.stop.steps and sum(lengths) > spec.stop.steps:
        yield f"The phases may take {sum(lengths):,} steps, but stop.steps ends the run at {spec.stop.steps:,}."
    for name in graph.phases if spec.stop.steps is spec.stop.seconds is spec.stop.episodes is None else ():
        if (until := spec.pipeline[name].until) and until.steps is until.seconds is until.episodes is None:
            yield f"Phase '{name}' trains until it reaches its score, however long that takes. until.steps limits it."
