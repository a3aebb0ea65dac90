"""`dqnflow tune`: checking a study, running it as a sweep, and reporting on it."""

import logging
from collections.abc import Mapping
from contextlib import closing
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

from dqn_core.errors import InputError
from dqn_core.processes.stopping import handling_signals
from dqn_core.runs.documents import Json
from dqn_core.runs.workspace import Workspace
from dqn_core.spec.idle_keys import refuse_idle_variation
from dqn_core.spec.model import Spec
from dqn_core.sweeps.grid import MAX_RUNS, canonical
from dqn_core.sweeps.objective import StudyObjective
from dqn_core.sweeps.ranges import Range, check_keys, try_extremes, with_integer_keys
from dqn_core.sweeps.study import Strategy, Study, Trial, require_optuna
from dqnflow.sweeps.driver import SweepStop, make_executor, save_record, supervise
from dqnflow.sweeps.members import Member, Request, open_sweep, plan_runs, read_specs, warn_of_costs
from dqnflow.sweeps.tracker import SweepTracker
from dqnflow.sweeps.trials import TrialQueue

logger = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class TuneRequest(Request):
    ranges: Mapping[str, Range]
    trials: int = 20
    seeds: int = 3
    objective: StudyObjective = field(default_factory=StudyObjective)
    strategy: Strategy = field(default_factory=Strategy)
    output: Path | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        check_keys(self.ranges, self.overrides)
        counts = {"trials": self.trials, "seeds": self.seeds, "startup-trials": self.strategy.startup_trials}
        for option, count in counts.items():
            if count < 1:
                raise InputError(f"--{option} must be 1 or more, but is {count}.")
        if (runs := self.trials * self.seeds) > MAX_RUNS:
            raise InputError(f"This study may take {runs:,} runs, more than the limit of {MAX_RUNS:,}.")
        if self.output and self.output.is_dir():
            raise InputError(f"{self.output} is a folder. Name a file for the best spec, such as best.yaml.")
        if self.output and not isinstance(self.spec, Mapping) and self.output.resolve() == Path(self.spec).resolve():
            raise InputError(f"The best spec cannot replace {self.output}, which the study needs in order to go on.")


def run_tune(workspace: Workspace, request: TuneRequest) -> Json:
    """Run a study, and return what `dqnflow tune --json` prints."""
    stop = SweepStop(request.budget_seconds)
    require_optuna()

    def read_spec(values: Json) -> Spec:
        return read_specs(workspace, request, [values])[0]

    ranges = with_integer_keys(request.ranges, read_spec)
    points, specs = zip(*try_extremes(ranges, lambda values: (values, read_spec(values))), strict=True)
    request.objective.check(specs)
    refuse_idle_variation(specs)
    question = [{key: str(found) for key, found in ranges.items()}, request.seeds, asdict(request.objective)]
    sweep = open_sweep(workspace, request, question)
    study = Study(sweep, specs[0], ranges, request.seeds, request.objective, request.strategy)
    typical = _largest_run(workspace, request, study)
    total = int(min(request.trials, study.size))
    with sweep.hold(), handling_signals(stop.on_signal):
        study.load()
        queue = TrialQueue(study, request, total, stop, lambda: read_spec(points[0]))
        expected = queue.waiting + [typical] * (total - len(study.trials)) * request.seeds
        warn_of_costs(expected, request)
        # A pool would take all trials at once, and none could learn from another.
        jobs = request.jobs or (request.seeds if request.pool else 1)
        executor = make_executor(sweep, replace(request, jobs=jobs), expected)
        study.save()
        save_record(sweep, study.spec, [])
        ended = len(study.trials) - len(study.running)
        logger.info("Study '%s' has ended %d of %d trials.", sweep.name, ended, max(total, len(study.trials)))
        if total < request.trials:
            logger.info("The ranges hold only %d combinations, and none is tried twice.", total)
        with closing(SweepTracker(sweep, is_on=request.services)) as tracker:
            parent = supervise(executor, queue, tracker, stop)
            study.save()
            for path in filter(None, (sweep.best_path, request.output)) if study.best else ():
                study.write_best(path)
            state, reason = _outcome(study, queue, total, stop)
            passed, verdict = study.verdict(study.best) if study.best and state == "finished" else (None, None)
            tracker.tell(state, reason, passed, verdict)
    if queue.error:
        raise queue.error
    trials = _report(study, queue)
    best = study.best and trials[study.best.number] | {"file": str((request.output or sweep.best_path).resolve())}
    return {
        "name": sweep.name,
        "state": state,
        "reason": reason,
        "passed": passed,
        "verdict": verdict,
        "mlflow_run_id": parent,
        "objective": asdict(study.objective),
        "seeds": list(study.seeds),
        "best": best,
        "trials": trials,
    }


def _largest_run(workspace: Workspace, request: Request, study: Study) -> Member:
    """Plan each end and choice of the ranges. The one that needs most RAM stands for the runs to come."""
    members: dict[str, Member] = {}

    def plan(values: Json) -> Member:
        if (key := canonical(values)) not in members:
            (found,) = plan_runs(workspace, request, [values])
            members[key] = Member(study.sweep.name, values, found, found.spec.to_json(), {}, None)
        return members[key]

    return max(try_extremes(study.ranges, plan), key=lambda member: member.plan.ram_bytes)


def _outcome(study: Study, queue: TrialQueue, total: int, stop: SweepStop) -> tuple[str, str | None]:
    if queue.error:
        return "failed", str(queue.error)
    if blocked := [name for trial in study.running for name in study.run_names(trial) if name in queue.failures]:
        return "failed", f"{', '.join(blocked)} could not train"
    if study.running or len(study.trials) < total:
        return "stopped", stop.first_reason or "one of its runs was stopped"
    return ("finished", None) if study.best else ("failed", "no trial has a score")


def _report(study: Study, queue: TrialQueue) -> list[Json]:
    known = study.sweep.record()["runs"]

    def describe(trial: Trial) -> Json:
        names = study.run_names(trial)
        passed, verdict = study.verdict(trial)
        return {
            "number": trial.number,
            "values": trial.values,
            "state": "stopped" if trial.state == "running" else trial.state,
            "reason": trial.reason or next(filter(None, map(queue.failures.get, names)), None),
            "score": trial.score,
            "scores": trial.scores,
            "runs": [name for name in names if name in known],
            "passed": passed,
            "verdict": verdict,
        }

    return [describe(trial) for trial in study.trials]
