"""A study's trials as a queue of runs, for the sweep's driver to train."""

import logging
import time
from collections.abc import Callable
from dataclasses import dataclass, replace

from dqn_core.errors import CorruptError, DqnflowError, InputError
from dqn_core.mirror.store import MirrorError
from dqn_core.runs.documents import Json
from dqn_core.spec.model import Spec
from dqn_core.sweeps.grid import describe
from dqn_core.sweeps.objective import Curve, NoScore, UnknownScore
from dqn_core.sweeps.run_status import RunStatus, RunStatuses
from dqn_core.sweeps.study import Study, Trial, changed_keys
from dqn_core.sweeps.sweep import PRUNED
from dqnflow.sweeps.driver import SweepStop, save_record
from dqnflow.sweeps.members import Member, Request, find_member, plan_runs

logger = logging.getLogger(__name__)

_SCORE_SECONDS = 1.0


@dataclass
class _TrialRun:
    trial: Trial
    member: Member
    is_training: bool = False
    has_crashed: bool = False
    seen: tuple[str, Json] | None = None
    """The state and summary that its curve was last read at."""


class TrialQueue:
    """The `RunQueue` of a study, which begins and scores its trials. `read_spec` reads the study's spec afresh."""

    def __init__(self, study: Study, request: Request, total: int, stop: SweepStop, read_spec: Callable[[], Spec]):
        self.error: InputError | None = None
        """Why no more trials begin. Trials that have begun go on."""
        self.failures: dict[str, str] = {}
        """The runs that failed through no fault of their values, such as on a worker that is set up wrongly."""
        self.waiting: list[Member] = []
        self._study, self._request, self._total, self._stop, self._read_spec = study, request, total, stop, read_spec
        self._workspace = study.sweep.workspace
        self._statuses = RunStatuses(self._workspace)
        self._runs: dict[str, _TrialRun] = {}
        self._unwanted: dict[str, str] = {}
        self._due = 0.0
        for trial in study.running:
            self._open(trial)

    def peek(self) -> Member | None:
        while not (self.waiting or self.error or self._stop.reason) and len(self._study.trials) < self._total:
            try:
                self._begin_trial()
            except InputError as error:
                self.error = error
        return next(iter(self.waiting), None)

    def take(self) -> Member:
        member = self.waiting.pop(0)
        save_record(self._study.sweep, self._study.spec, [member])
        run = self._runs[member.name]
        run.is_training = True
        logger.info("Starting %s, with %s.", member.name, describe(run.trial.values))
        return member

    def review(self, ended: dict[str, str | None]) -> dict[str, str]:
        if ended:
            self._statuses = RunStatuses(self._workspace)  # it gives up on a mirror that has failed once
        for name, failure in ended.items():
            self._note_end(self._runs[name], failure)
        if self._study.can_prune and time.monotonic() >= self._due:
            for trial in self._study.running:
                names = [name for name, run in self._runs.items() if run.trial is trial and run.is_training]
                self._score(trial, {name: self._status(name) for name in names})
            self._due = time.monotonic() + _SCORE_SECONDS
        unwanted, self._unwanted = self._unwanted, {}
        return unwanted

    def _begin_trial(self) -> None:
        study = self._study
        if changed := changed_keys(study.spec, self._read_spec()):
            raise InputError(f"The spec's {', '.join(changed)} changed during the study. Undo that, and repeat this.")
        trial = study.ask()
        study.save()
        self._open(trial)

    def _open(self, trial: Trial) -> None:
        """Queue a trial's unfinished runs, and score what they have done so far."""
        study, known = self._study, self._study.sweep.record()["runs"]
        combinations = [trial.values | {"seed": seed} for seed in study.seeds]
        try:
            plans = plan_runs(self._workspace, self._request, combinations)
        except DqnflowError as error:
            if any(name in known for name in study.run_names(trial)):  # its values have worked before
                raise
            return self._fail(trial, str(error))
        members = []
        for name, values, plan in zip(study.run_names(trial), combinations, plans, strict=True):
            members.append(member := find_member(self._statuses, self._request, name, values, plan, known))
            if member.status and changed_keys(Spec.model_validate(member.first_spec), member.spec):
                raise InputError(f"'{name}' exists with other settings, and is left as it is. Rename the study.")
        self._runs |= {member.name: _TrialRun(trial, member) for member in members}
        self.waiting += [member for member in members if not member.is_done]
        if found := [member for member in members if member.status]:
            save_record(study.sweep, study.spec, found)
            self._score(trial, {member.name: member.status for member in found})
        return None

    def _note_end(self, run: _TrialRun, failure: str | None) -> None:
        run.is_training, name = False, run.member.name
        if run.trial.state != "running":
            return
        status = self._status(name)
        state = status.state if status else None
        # A signal that stops the study may have reached the simulator's processes too.
        if not failure or state == "finished" or self._stop.reason:
            self._score(run.trial, {name: status})
        elif state == "failed" or (state == "crashed" and run.has_crashed):
            self._fail(run.trial, f"{name}: {failure}")
        elif state == "crashed":
            logger.info("%s gets one more try, from its checkpoint.", name)
            run.has_crashed = True
            self.waiting.insert(0, replace(run.member, status=status))
        else:
            self.failures[name] = failure

    def _status(self, name: str) -> RunStatus | None:
        return self._statuses.of(name, self._study.spec.storage.mirror if self._request.pool else None)

    def _score(self, trial: Trial, statuses: dict[str, RunStatus | None]) -> None:
        study, curves = self._study, list(trial.curves)
        for seed, name in enumerate(study.run_names(trial)):
            try:
                curves[seed] = self._read_new_curve(name, statuses.get(name)) or curves[seed]
            except NoScore as error:
                if isinstance(error, UnknownScore) and not (
                    study.has_scores or study.objective.is_built_in(study.spec)
                ):
                    self.error = InputError(f"Cannot score {name}: {error} Give the right name with the same --name.")
                return self._fail(trial, f"{name} has no score: {error}")
            if (status := statuses.get(name)) and status.state == "finished":
                trial.verdicts[name] = status.verdict
        if curves != trial.curves:
            study.tell(trial, curves)
            if trial.state != "running":
                self._close(trial)
        return None

    def _read_new_curve(self, name: str, status: RunStatus | None) -> Curve | None:
        """Read a run's curve, or return None if the run has not changed since the last time."""
        if status is None or (status.state, status.summary) == self._runs[name].seen:
            return None
        try:
            curve = self._study.objective.curve(status, self._statuses.journal(name, status), self._study.milestones)
        except (CorruptError, MirrorError) as error:  # a live run may have just replaced that commit
            logger.log(logging.DEBUG if status.state == "running" else logging.WARNING, "%s", error)
            return None
        self._runs[name].seen = (status.state, status.summary)
        return curve

    def _fail(self, trial: Trial, reason: str) -> None:
        trial.state, trial.reason = "failed", reason
        self._close(trial)

    def _close(self, trial: Trial) -> None:
        study, names = self._study, self._study.run_names(trial)
        study.save()
        self.waiting = [member for member in self.waiting if member.name not in names]
        if trial.state == "finished":
            is_best = trial is study.best
            logger.info("Trial %d scored %.6g%s.", trial.number, trial.score, ", the best so far" * is_best)
            if is_best:
                study.write_best(study.sweep.best_path)
        else:
            logger.info("Trial %d is marked %s: %s.", trial.number, trial.state, str(trial.reason).rstrip("."))
            self._unwanted |= dict.fromkeys(names, PRUNED if trial.state == "pruned" else "its trial has failed")
