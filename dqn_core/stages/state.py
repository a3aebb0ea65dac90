"""The state of a run's stages: the schedule, each stage's record, the open jobs and the verdicts."""

import json
import logging
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict
from typing import Any

from dqn_core.session.metrics import time_metrics
from dqn_core.session.stage_state import StageState
from dqn_core.stages.fingerprints import Fingerprints
from dqn_core.stages.gates import Gates
from dqn_core.stages.job import STORED_FIELDS, Fingerprint, Job, Record
from dqn_core.stages.schedule import Schedule
from dqn_core.stages.shipments import Shipments
from dqn_core.stages.shipping import shipping_guards
from dqn_core.stages.training import Training

logger = logging.getLogger(__name__)


class PipelineState:
    """Takes its state from training's checkpoint, and hands it over for the next. Stages that have left the pipeline
    are forgotten."""

    def __init__(self, training: Training) -> None:
        self.training, self.graph = training, training.spec.graph
        stored, content = training.stage_state, json.loads(training.stage_state.records)
        self.fingerprints = Fingerprints(training.spec, self.graph, training.run.home)
        self.gates = Gates(self.graph, self.fingerprints)
        self.schedule = Schedule(self.graph, stored.schedule)
        self.shipments = Shipments(training.run, self.graph, self.fingerprints, stored.verdicts)
        self.records = self._read_records(content["records"])
        self.jobs = [
            Job(**job | {"upstream": self._read_records(job["upstream"])})
            for job in content["jobs"]
            if job["name"] in self.graph.stages
        ]
        """The open jobs in the order in which they were due, which is also that in which they are closed."""
        self.outdated: dict[str, int] = content["outdated"]
        """The step of each record that a resume has dropped. The stage's new metrics replace those of that step."""
        self._stored_counts = (len(content["records"]), len(stored.verdicts))
        self.has_uncommitted_results = False

    def _read_records(self, stored: dict[str, Any]) -> dict[str, Record]:
        return {
            name: Record(**record | {"fingerprint": record["fingerprint"] and Fingerprint(**record["fingerprint"])})
            for name, record in stored.items()
            if name in self.graph.stages
        }

    def hand_over(self) -> None:
        """Give training this state. Call it before training goes on, since that takes checkpoints of its own."""
        jobs = [{key: getattr(job, key) for key in STORED_FIELDS} for job in self.jobs]
        state = StageState(
            schedule=self.schedule.state(),
            records=json.dumps({"records": self.records, "jobs": jobs, "outdated": self.outdated}, default=asdict),
            verdicts=self.shipments.state(),
            statuses=self._statuses(),
            pending_steps=self._pending_steps(),
            saved_steps=sorted({step for job in self.jobs for step in job.saved}),
        )
        self.training.keep_stage_state(state)

    def _statuses(self) -> dict[str, Any]:
        """What `status` shows of each stage. The trials that decide the run are marked, whether or not they ran,
        and so are the gates on the way to shipping at the end."""
        statuses = {name: record.to_status() for name, record in self.records.items()}
        for name in self.graph.deciding_trials:
            statuses[name] = statuses.get(name, Record("waiting", 0).to_status()) | {"signs_off": True}
        for name in shipping_guards(self.graph) & self.records.keys():
            statuses[name] |= {"guards_shipping": True} if self.records[name].conditions else {}
        return statuses

    def commit(self) -> None:
        """Take a checkpoint, and delete the saved results of the jobs that it holds as closed."""
        self.hand_over()
        self.training.checkpoint()
        self.has_uncommitted_results = False
        still_open = {(job.name, str(job.step)) for job in self.jobs}
        for path in self.training.run.results_path.glob("*.*.*.json"):
            name, step, *_ = path.name.split(".")
            if (name, step) not in still_open and step.isdecimal() and self.schedule.was_handed_out(name, int(step)):
                with suppress(OSError):
                    path.unlink()

    def has_dropped_results(self) -> bool:
        """Whether opening the run has dropped records or verdicts that its checkpoint, and so `status`, still shows."""
        return (len(self.records), len(self.shipments.state())) != self._stored_counts

    def upstream_of(self, name: str) -> dict[str, Record]:
        """The records of a stage's ancestors, with that of the present phase as it stands now."""
        records = self.records | self._present_phase()
        return {other: record for other, record in records.items() if other in self.graph.ancestors[name]}

    def _present_phase(self) -> dict[str, Record]:
        now = self.training.position()
        name = self.graph.phases[now.phase_number]
        record = Record("done" if now.phase_finished else "waiting", now.step, now.phase_outputs)
        record.conditions = self.records[name].conditions if name in self.records else []
        return {name: record} if now.phase_number >= 0 else {}

    def begin_phase(self, job: Job) -> None:
        """Begin the next phase, and keep what its gate has found."""
        now = self.training.position()
        self.records |= self._present_phase()
        if job.conditions:
            self.records[job.name] = Record("waiting", job.step, conditions=job.conditions)
        self.schedule.begin_phase(now.step, now.phase_number + 1)
        self.training.begin_phase()

    def _pending_steps(self) -> list[int]:
        return sorted({job.step for job in self.jobs if self.graph.stages[job.name].has_process})

    def open_job(self, name: str) -> Job:
        """Queue the stage with the policy, metrics and records of the present step."""
        training, now = self.training, self.training.position()
        if self.graph.stages[name].has_process and now.step not in self._pending_steps():
            with training.clock.charging("checkpoint"):
                training.saved_policies.keep_for_stages()
        metrics, saved = training.metrics.latest | time_metrics(training.clock), list(training.saved_policies.saved)
        self.schedule.hand_out(name, now.step)
        self.jobs.append(Job(name, now.step, now.phase_number, now.has_probe, saved, metrics, self.upstream_of(name)))
        return self.jobs[-1]

    def open_job_for_best(self, name: str, step: int) -> None:
        """Queue the main evaluation before all else, to score the best policy, which is that of `step`."""
        now = self.training.position()
        self.jobs.insert(0, Job(name, step, now.phase_number, now.has_probe, upstream=self.upstream_of(name)))

    def drop_job(self, job: Job) -> None:
        self.jobs = [other for other in self.jobs if other is not job]

    def close_job(self, job: Job, record: Record, metrics: Mapping[str, float]) -> None:
        """Keep the job's record and log its metrics, and show both to the jobs behind it."""
        logged = self._log_metrics(job, metrics)
        self.records[job.name], self.has_uncommitted_results = record, True
        if self.outdated.get(job.name, record.step) <= record.step:
            self.outdated.pop(job.name, None)
        self.drop_job(job)
        for later in self.jobs:
            later.metrics |= logged
            if job.name in self.graph.ancestors[later.name]:
                later.upstream[job.name] = record

    def make_due_again(self, name: str) -> None:
        """Drop a stage's result, and let the schedule hand the stage out once more."""
        if record := self.records.pop(name, None):
            self.outdated[name] = record.step
        step = self.training.position().step
        self.jobs = [job for job in self.jobs if (job.name, job.step) != (name, step)]
        self.schedule.take_back(name)

    def _log_metrics(self, job: Job, metrics: Mapping[str, float]) -> dict[str, float]:
        """Return what was logged. A metric has one point a step, so a user's second one goes under its stage's name."""
        log = self.training.metrics
        logged = log.revise(job.step, metrics) if job.name in self.outdated else {}
        logged |= log.record(job.step, metrics)
        for name in [name for name in metrics if name not in logged and self.graph.stages[job.name].is_users]:
            if metrics[name] != log.latest.get(name):
                renamed = log.record(job.step, {f"{job.name}/{name}": metrics[name]})
                logger.warning(
                    "Stage '%s' logged '%s' = %g, which already has a point at step %s. It is %s. Give each stage's "
                    "metrics names of their own.",
                    *(job.name, name, metrics[name], f"{job.step:,}"),
                    f"kept as '{job.name}/{name}'" if renamed else "dropped",
                )
                logged |= renamed
        return logged
