"""A run that is open in this process: its trainer, and the checkpoints that make it safe to kill."""

import logging
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from typing import Any, Self

import numpy as np

from dqn_core.algorithms.build import build_network
from dqn_core.datasets.sources import Source, import_replay
from dqn_core.diagnostics.curve import PHASE, Curve
from dqn_core.diagnostics.probe import write_probe
from dqn_core.diagnostics.watches import release_freed_memory
from dqn_core.envs.spaces import Spaces
from dqn_core.errors import SimulatorError, Stopped, StorageError, require_finite
from dqn_core.networks.tensors import load_weights, weights_of
from dqn_core.own_code.pins import PINS
from dqn_core.policy.file import PolicyFile, read_policy_file
from dqn_core.policy.policy import Policy
from dqn_core.processes.stopping import StopControl
from dqn_core.runs.checkpoints import KEEP, Checkpoint
from dqn_core.runs.journal import Journal, read_journal
from dqn_core.runs.run import Run
from dqn_core.seeds import derive_seed
from dqn_core.session.phase import Phase
from dqn_core.session.replay import open_replay
from dqn_core.session.scoring import scoring_of
from dqn_core.session.trainers import Trainers
from dqn_core.session.verify import choose_checkpoint, file_sha256
from dqn_core.session.warm_start import initial_weights
from dqn_core.spec.graph import Graph
from dqn_core.spec.model import Spec
from dqn_core.spec.stage_specs import phase_spec
from dqn_core.stages.fingerprints import Methods
from dqn_core.stages.outdating import drop_outdated_results
from dqn_core.stages.records import Job, Record, StageRecords
from dqn_core.stages.schedule import Schedule
from dqn_core.stages.shipments import Shipments
from dqn_core.training import rules
from dqn_core.training.clock import Clock
from dqn_core.training.machine import probe_machine
from dqn_core.training.monitor import Monitor, Progress
from dqn_core.training.provenance import pinned
from dqn_core.training.saved_policies import SavedPolicies
from dqn_core.training.scores import Scores
from dqn_core.training.trainer import Event

logger = logging.getLogger(__name__)

CURVE = "curve.png"
RESTARTS = "simulator/restarts"
_CURVE_SECONDS = 60.0
_PROGRESS_SECONDS = 0.5


class Session:
    """Opens at the newest intact checkpoint, which the caller may have found already. It holds the run's lock."""

    def __init__(self, run: Run, control: StopControl, checkpoint: Checkpoint | None = None) -> None:
        self.run = run
        self.control = control
        self.stage = ""
        """The one that the progress bar names."""
        self.latest_metrics: dict[str, float] = {}
        self.on_checkpoint: list[Callable[[Checkpoint], None]] = []
        self.on_progress: list[Callable[[Progress], None]] = []
        self.between_rounds: Callable[[], None] = lambda: None
        self._record = run.record()
        self.spec = Spec.model_validate(self._record["spec"])
        """The run's own. `trainer.spec` is that of the present phase."""
        self.spaces = Spaces.from_json(self._record["spaces"])
        self.graph = Graph(self.spec.pipeline)
        self.schedule = Schedule(self.graph)
        self.stages = StageRecords(self.graph)
        self.methods = Methods(self.spec, self.graph, run.home)
        self.shipments = Shipments(run, self.graph, self.methods)
        self.phase = Phase(self.spec, self.schedule.phase)
        self.saved_policies = SavedPolicies(run, self.spec.save, self.policy_file)
        self.scores = Scores(self.spec.stop.window)
        self.clock = Clock()
        self.curve = Curve(f"{run.name}: {self.spec.env.name or 'offline'}", self.graph.phases)
        self.probe_sha256: str | None = None
        self._kept: list[Checkpoint] = []
        self._checkpointed_at = self._drawn_at = self._reported_at = time.monotonic()
        with control.interruptible():  # it reads the whole store
            checkpoint = checkpoint or choose_checkpoint(run)
        with ExitStack() as cleanup:
            self._open(checkpoint, cleanup)
            self._cleanup = cleanup.pop_all()

    def _open(self, checkpoint: Checkpoint | None, cleanup: ExitStack) -> None:
        run, spec = self.run, self.spec
        manifest = checkpoint.manifest if checkpoint else {}
        cleanup.enter_context(pinned(spec))
        network = build_network(spec, self.spaces)
        self.machine = machine = probe_machine(spec, network, manifest.get("machine"))
        machine.apply()
        if checkpoint:
            load_weights(network, read_policy_file(checkpoint.policy_path).weights)
            self._kept = [c for c in run.checkpoints.readable() if int(c.path.name) <= int(checkpoint.path.name)]
        elif spec.init.weights:
            load_weights(network, initial_weights(spec.init.weights, run.path.parent, network))
        run.checkpoints.delete_all_but(self._kept)
        run.delete_unfinished_files()
        self._journal = Journal(run.journal_path, manifest.get("journal"))
        cleanup.callback(self._journal.close)
        self._log = cleanup.enter_context(
            open_replay(run, spec, self.spaces, machine, self.control, manifest.get("replay"))
        )
        self._trainers = Trainers(network, self.spaces, self._log, machine, self.clock, run.set_warning)
        cleanup.callback(self._trainers.close)
        if checkpoint:
            self._load(state := checkpoint.state())
            self._start_trainer(state["trainer"])
            self.probe_sha256 = manifest["probe_sha256"]
            self._follow_new_scoring(Spec.model_validate(manifest["run"]["spec"]))
            drop_outdated_results(self)
            for entry in read_journal(run.journal_path, manifest["journal"]["bytes"]):
                self._note(entry.step, entry.metrics)
        else:
            self._start_trainer(None)
            self.checkpoint()

    def _load(self, state: dict[str, Any]) -> None:
        self.schedule.load_state(state["schedule"])
        self.phase = Phase(self.spec, self.schedule.phase)
        self.phase.load_state(state["phase"])
        self.saved_policies.load_state(state["saved_policies"])
        self.scores.load_state(state["scores"])
        self.clock.load_state(state["clock"])
        PINS.load_state(state["module_settings"])
        self.stages.load_state(state["stages"])
        self.shipments.load_state(state["verdicts"])
        self._trainers.earlier_restarts = state["simulator_restarts"]

    def _follow_new_scoring(self, earlier: Spec) -> None:
        """After a resume that has changed the main evaluation, its old scores cannot be compared with those to come."""
        then, now = (scoring_of(spec, self.schedule.phase_number) for spec in (earlier, self.spec))
        main = self.graph.main_evaluation
        if not (then and now and main) or self.graph.timing[main] not in ("loop", "end"):
            return
        record = self.stages.records.get(main)
        if then == now and (not (record and record.fingerprint) or self.is_current(main, record)):
            return
        self.make_due_again(main)
        if then.simulator != now.simulator:
            return self._forget_best()
        self.scores.eval_return = self.phase.scores.eval_return = None
        if (step := self.saved_policies.outdate_best()) is not None:
            logger.info("The evaluation has changed, so the best policy, of step %s, is scored again.", f"{step:,}")
            job = Job(main, step, self.schedule.phase_number, bool(self.probe_sha256), [], {}, self.upstream_of(main))
            self.stages.jobs.insert(0, job)

    def is_current(self, name: str, record: Record) -> bool:
        """Whether a stage's keys, settings, code and data files are still those that gave this result."""
        return bool(record.fingerprint and self.methods.is_current(record.fingerprint, name, record.phase_number))

    def make_due_again(self, name: str) -> None:
        """Drop a stage's result, and let the schedule hand the stage out once more."""
        self.stages.outdate(name)
        self.stages.jobs[:] = [job for job in self.stages.jobs if (job.name, job.step) != (name, self.step)]
        self.schedule.done.pop(name, None)

    def commit_what_was_outdated(self) -> None:
        """Take a checkpoint if opening the run has dropped results or verdicts, so that `status` shows none."""
        stored = self.last_checkpoint.manifest["state"]
        if (stored["stages"], stored["verdicts"]) != (self.stages.state(), self.shipments.state()):
            self.checkpoint()

    def _phase_spec(self) -> Spec:
        return phase_spec(self.spec, self.schedule.phase, self.phase.start)

    def _start_trainer(self, state: dict[str, Any] | None) -> None:
        spec = self._phase_spec()
        prefill = 0 if spec.init.offline else max(0, spec.replay.prefill - len(self._log))
        prefill = state["prefill"] if state and state["step"] else prefill
        self.trainer = self._trainers.build(spec, prefill, self.phase.restarts)
        with self.control.interruptible():
            self.trainer.start(state)
        self.monitor = Monitor(self.trainer, self.scores, self.record, self.run.artifacts_path)

    def begin_phase(self) -> None:
        """Go on with the next phase. Episodes go on too, unless it has another simulator."""
        before, schedule = self.trainer.spec, self.schedule
        scoring = scoring_of(self.spec, schedule.phase_number)
        if schedule.phase_number >= 0:
            self.stages.records[schedule.phase] = self._records()[schedule.phase]
        schedule.begin_phase(self.step)
        self.phase = Phase(self.spec, schedule.phase, self.step, self.clock.seconds, self.phase.restarts)
        if (after := self._phase_spec()) != before:
            restarts = (after.env, after.init.offline) != (before.env, before.init.offline)
            self.phase.restarts += restarts
            self._start_trainer(self._trainers.retire(with_environments=restarts))
        if scoring != scoring_of(self.spec, schedule.phase_number):
            self._forget_best()
        if len(self.graph.phases) > 1:
            logger.info("Step %s: phase '%s' begins.", f"{self.step:,}", schedule.phase)
            self.record(self.step, {PHASE: schedule.phase_number})

    def _forget_best(self) -> None:
        """Scores on another simulator cannot be compared with those to come."""
        self.saved_policies.best = self.scores.eval_return = self.phase.scores.eval_return = None

    def import_transitions(self, source: Source) -> None:
        """Append them to replay. Training episodes that are under way are cut, and new ones start."""
        self.phase.restarts += self.step > 0
        state = self._trainers.retire(with_environments=self.step > 0)
        with self.control.interruptible():
            import_replay(source, self.spaces, self._log)
        drawn = state["prefetcher"]  # the window may have moved past them
        self._start_trainer(state | {"prefetcher": drawn | {"steps": drawn["steps"][:0], "weights": None}})

    @property
    def step(self) -> int:
        return self.trainer.step

    @property
    def last_checkpoint(self) -> Checkpoint:
        return self._kept[0]

    @property
    def most_steps(self) -> int | None:
        """The step at which the run ends at the latest, given the phases that have ended early."""
        number = self.schedule.phase_number
        lengths = [(until and until.steps) or 0 for until in (self.spec.pipeline[p].until for p in self.graph.phases)]
        if number < 0 or not all(lengths[number:]):
            return self.spec.most_steps
        return min(end := self.phase.start + sum(lengths[number:]), self.spec.stop.steps or end)

    def figures(self) -> rules.Figures:
        return rules.figures(self.step, self.scores, self.clock.seconds)

    def stop_reason(self) -> str | None:
        """The stop rule that is met, if any."""
        return rules.stop_reason(self.spec.stop, self.figures())

    def _phase_end_reason(self) -> str | None:
        if self.schedule.phase_number < 0 or not self.spec.pipeline[self.schedule.phase].until:
            return None
        return self.phase.end_reason(self.step, self.clock.seconds)

    def is_over(self) -> bool:
        """Whether the present phase has met a rule, of `stop` or of its own `until`."""
        return bool(self.stop_reason() or self._phase_end_reason())

    def phase_cut_short(self) -> str | None:
        """The phase that a rule of `stop` has kept from its end. A score that the last phase has reached is an end."""
        if not self.stop_reason():
            return None
        if later := self.graph.phases[self.schedule.phase_number + 1 :]:
            return later[0]
        is_open = self.spec.pipeline[self.schedule.phase].until and not self._phase_end_reason()
        return (
            self.schedule.phase if is_open and not rules.has_reached_a_score(self.spec.stop, self.figures()) else None
        )

    def is_through(self) -> bool:
        """Whether no stage is left to run."""
        return not self.stages.jobs and self.schedule.next(self.step, is_over=self.is_over()) is None

    def end_reason(self) -> str:
        """Why a run that is through its pipeline trains no further."""
        skipped = self.graph.phases[self.schedule.phase_number + 1 :]
        return self.stop_reason() or (
            f"phase '{skipped[0]}' was skipped" if skipped else self._phase_end_reason() or ""
        )

    def _records(self) -> dict[str, Record]:
        """With that of the present phase as it stands now."""
        if self.schedule.phase_number < 0:
            return self.stages.records
        present = Record("done" if self.is_over() else "waiting", self.step, self.phase.outputs(self.step))
        return self.stages.records | {self.schedule.phase: present}

    def upstream_of(self, name: str) -> dict[str, Record]:
        return {other: record for other, record in self._records().items() if other in self.graph.ancestors[name]}

    def add_evaluation(self, step: int, score: float) -> None:
        """The main evaluation has scored the policy of that step."""
        is_second_score = self.saved_policies.best_is_outdated
        self.saved_policies.offer_best(score, self.run.saved_policy_path(step, "pending"))
        if is_second_score:
            return
        for scores in (self.scores, self.phase.scores):
            scores.add_evaluation(score)
        self.saved_policies.save_if_due(self.figures())

    def log_time_split(self) -> bool:
        """Return whether this step had no such point yet."""
        return bool(self.record(self.step, self.time_split()))

    def time_split(self) -> dict[str, float]:
        return {f"time/{part}_s": seconds for part, seconds in self.clock.split().items()}

    def finish(self) -> None:
        """Commit the last point of the `time/` metrics, which is logged after all other work."""
        if self.log_time_split():
            self.checkpoint()

    def record(self, step: int, metrics: Mapping[str, float]) -> dict[str, float]:
        """Log the metrics that have no point at `step` yet, and return them."""
        self._note(step, new := self._journal.add(step, metrics))
        return new

    def revise(self, step: int, metrics: Mapping[str, float]) -> dict[str, float]:
        """Log the metrics that have another value at `step` in its place, and return them."""
        changed = {name: value for name, value in metrics.items() if value != self.latest_metrics.get(name)}
        self._note(step, revised := self._journal.revise(step, changed))
        return revised

    def _note(self, step: int, metrics: Mapping[str, float]) -> None:
        self.curve.add(step, metrics)
        self.latest_metrics.update(metrics)

    def policy_file(self) -> PolicyFile:
        self.trainer.finish_updates()
        weights = weights_of(self.trainer.network)
        require_finite(all(np.isfinite(array).all() for array in weights.values()))
        return PolicyFile(self._record["spec"], self._record["spaces"], self.step, weights)

    def policy(self) -> Policy:
        """A copy of the present policy. Using it cannot affect training."""
        return Policy(self.spec, self.spaces, self.policy_file().weights, self.machine.device)

    def train_until(self, until: int) -> None:
        """Train to step `until` or to a stop rule. Raise `Stopped`, after a checkpoint, if asked to stop."""
        phase_end = self.phase.last_step if self.schedule.phase_number >= 0 else None
        until = min(until, self.spec.stop.steps or until, phase_end or until)
        try:
            with self.clock.charging("loop"), self.control.breaking_off(self._trainers.is_stuck):
                self._train_until(until)
        except (SimulatorError, Stopped) as error:
            self._keep_steps_before(error)
            raise

    def _train_until(self, until: int) -> None:
        for event in self.trainer.run(until) if self._goes_on(until) else ():
            if event.episodes:
                self.monitor.log_episodes(event.episodes, self.phase.scores)
            if event.ends_round or event.step >= until or self._cannot_wait(event):
                self.control.has_progressed = True
                self._log_if_due()
                self.saved_policies.save_if_due(self.figures())
                self.between_rounds()
                self.report_progress()
                if not self._goes_on(until):
                    return

    def _log_if_due(self) -> None:
        self.trainer.finish_updates()
        self.monitor.log_if_due()
        if (restarts := self._trainers.simulator_restarts) > self.latest_metrics.get(RESTARTS, 0):
            self.record(self.step, {RESTARTS: restarts})

    def _keep_steps_before(self, error: Exception) -> None:
        """A simulator has failed, or a stop has broken its step off."""
        if self.step > self.last_checkpoint.step:
            self._log_if_due()
            self.checkpoint()
        if isinstance(error, SimulatorError) and self.control.seconds_left() is not None:
            logger.warning("%s The signal that stops the run may have ended it too.", error)
            self.control.check()

    def _goes_on(self, until: int) -> bool:
        """Whether to take another step. If so, do first what is due before it."""
        if self.step >= until or self.is_over():
            return False
        if self.control.reason or self._checkpoint_is_due():
            self.checkpoint()
            self.control.check()
        if self.probe_sha256 is None and self.step >= self.trainer.prefill and self.step % self.spec.round_steps == 0:
            self._draw_probe()
        return True

    def _cannot_wait(self, event: Event) -> bool:
        """Whether something is due before the round ends."""
        save_steps = self.spec.save.steps
        if self.control.reason or self._checkpoint_is_due():
            return True
        if save_steps and event.step % save_steps < self.spec.env.count:
            return True
        return bool(event.episodes and (self.is_over() or self.saved_policies.is_due(self.figures())))

    def keep_responsive(self) -> None:
        """For long stages to call now and then: it obeys a request to stop, and updates the progress bar."""
        self.control.check()
        self.report_progress()

    def report_progress(self) -> None:
        if self.on_progress and (now := time.monotonic()) - self._reported_at > _PROGRESS_SECONDS:
            self._reported_at = now
            for listener in self.on_progress:
                listener(self.monitor.progress(self.stage, self.most_steps))

    def checkpoint(self) -> Checkpoint:
        """Data first, then the manifest; only then is anything deleted."""
        self.trainer.finish_updates()
        with self.clock.charging("checkpoint"):
            return self._checkpoint()

    def _checkpoint(self) -> Checkpoint:
        trainer, policy = self.trainer, self.policy_file()
        state = {
            "trainer": trainer.state(),
            "scores": self.scores.state(),
            "clock": self.clock.state(),
            "phase": self.phase.state(),
            "schedule": self.schedule.state(),
            "stages": self.stages.state(),
            "verdicts": self.shipments.state(),
            "simulator_restarts": self._trainers.simulator_restarts,
            "saved_policies": self.saved_policies.state(),
            "module_settings": PINS.state(),
        }
        replay = trainer.log.commit()
        manifest = {
            "summary": {
                "step": self.step,
                "most_steps": self.most_steps,
                "updates": trainer.learner.updates,
                "episodes": self.scores.episodes,
                "simulator_restarts": self._trainers.simulator_restarts,
                "seconds": round(self.clock.seconds, 1),
                "weights_sha256": policy.sha256,
                "average_return": self.scores.average_return,
                "eval_return": self.scores.eval_return,
                "best": self.saved_policies.best,
                "replay": {"size": len(trainer.log), "bytes": trainer.log.disk_bytes},
                "stages": {name: record.to_status() for name, record in self._records().items()},
            },
            "run": self._record,
            "machine": self.machine.to_json(),
            "replay": replay,
            "journal": self._journal.commit(),
            "probe_sha256": self.probe_sha256,
            "saved": self.saved_policies.saved,
            "pending": self.stages.pending_steps,
            "saved_for_stages": self.stages.saved_steps,
        }
        checkpoint = self.run.checkpoints.write(policy.to_bytes(), state, manifest)
        self._kept = [checkpoint, *self._kept][:KEEP]
        self.run.checkpoints.delete_all_but(self._kept)
        trainer.log.prune(self._kept[-1].manifest["replay"])
        self.saved_policies.prune(self._kept)
        self.stages.prune_results(self.run.results_path, self.schedule.done)
        if time.monotonic() - self._drawn_at > _CURVE_SECONDS and not self.control.reason:
            with suppress(StorageError):
                self.draw_curve()
        for listener in self.on_checkpoint:
            listener(checkpoint)
        release_freed_memory()
        self._checkpointed_at = time.monotonic()
        return checkpoint

    def draw_curve(self) -> None:
        self._drawn_at = time.monotonic()
        self.curve.draw(self.run.artifacts_path / CURVE)

    def close(self) -> None:
        self._cleanup.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _checkpoint_is_due(self) -> bool:
        return time.monotonic() - self._checkpointed_at >= self.spec.train.checkpoint_seconds

    def _draw_probe(self) -> None:
        sampler, count = self.trainer.prefetcher.sampler, self.spec.eval.q_states
        if count and sampler.ready:
            write_probe(self.run.probe_path, sampler, count, derive_seed(self.spec.seed, "probe"))
            self.probe_sha256 = file_sha256(self.run.probe_path)
