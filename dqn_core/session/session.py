"""A run in training in this process: its trainer, its phases, and the checkpoints that make it safe to kill."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Any, Self

import numpy as np

from dqn_core.algorithms.build import build_network
from dqn_core.algorithms.prefetcher import make_sampler
from dqn_core.datasets.sources import Source, import_replay
from dqn_core.diagnostics.curve import PHASE
from dqn_core.diagnostics.probe import write_probe
from dqn_core.diagnostics.watches import release_freed_memory
from dqn_core.envs.spaces import Spaces
from dqn_core.errors import SimulatorError, Stopped, require_finite
from dqn_core.networks.tensors import load_weights, weights_of
from dqn_core.own_code.pins import PINS
from dqn_core.policy.file import PolicyFile, read_policy_file
from dqn_core.processes.stopping import StopControl
from dqn_core.runs.checkpoints import KEEP, Checkpoint
from dqn_core.runs.run import Run
from dqn_core.session.metrics import MetricLog, time_metrics
from dqn_core.session.phase import Phase, Position
from dqn_core.session.replay import open_replay
from dqn_core.session.stage_state import StageState
from dqn_core.session.trainers import Trainers
from dqn_core.session.verify import choose_checkpoint, file_sha256
from dqn_core.session.warm_start import initial_weights
from dqn_core.spec.model import Spec
from dqn_core.spec.stage_specs import phase_spec
from dqn_core.training import rules
from dqn_core.training.clock import Clock
from dqn_core.training.machine import probe_machine
from dqn_core.training.monitor import Monitor, Progress
from dqn_core.training.provenance import pinned
from dqn_core.training.saved_policies import SavedPolicies
from dqn_core.training.scores import Scores
from dqn_core.training.trainer import Event

logger = logging.getLogger(__name__)

RESTARTS = "simulator/restarts"
_PROGRESS_SECONDS = 0.5


class Session:
    """A run that is open for training, at its newest intact checkpoint. The caller holds the run's lock."""

    def __init__(
        self, run: Run, control: StopControl, checkpoint: Checkpoint | None = None, *, insists_on_gpu: bool = False
    ) -> None:
        """A caller that has found the checkpoint already passes it, since finding it reads the whole store."""
        self.run = run
        self.control = control
        self.on_checkpoint: list[Callable[[Checkpoint], None]] = []
        self.on_progress: list[Callable[[Progress], None]] = []
        """Observers, such as the mirror and the progress bar."""
        self._record = run.record()
        self.spec = Spec.model_validate(self._record["spec"])
        """The run's own spec. `trainer.spec` is that of the present phase."""
        self.spaces = Spaces.from_json(self._record["spaces"])
        self.phase = Phase(self.spec)
        self.stage_state = StageState()
        self.saved_policies = SavedPolicies(run, self.spec.save, self.policy_file)
        self.scores = Scores(self.spec.stop.window)
        self.clock = Clock()
        self._shown_stage = ""
        self._probe_sha256: str | None = None
        self._kept: list[Checkpoint] = []
        self._checkpointed_at = self._reported_at = time.monotonic()
        with control.interruptible():
            checkpoint = checkpoint or choose_checkpoint(run)
        with ExitStack() as cleanup:
            self._open(checkpoint, cleanup, insists_on_gpu=insists_on_gpu)
            self._cleanup = cleanup.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    def _open(self, checkpoint: Checkpoint | None, cleanup: ExitStack, *, insists_on_gpu: bool) -> None:
        run, spec = self.run, self.spec
        manifest = checkpoint.manifest if checkpoint else {}
        cleanup.enter_context(pinned(spec))
        network = build_network(spec, self.spaces)
        self.machine = machine = probe_machine(spec, network, manifest.get("machine"), insists_on_gpu=insists_on_gpu)
        self.sees_images = bool(network.preprocess.images)
        machine.apply()
        if checkpoint:
            load_weights(network, read_policy_file(checkpoint.policy_path).weights)
            self._kept = [c for c in run.checkpoints.readable() if int(c.path.name) <= int(checkpoint.path.name)]
        elif spec.init.weights:
            load_weights(network, initial_weights(spec.init.weights, run.path.parent, network))
        run.checkpoints.delete_all_but(self._kept)
        run.delete_unfinished_files()
        self.metrics = MetricLog(run, spec, manifest.get("journal"))
        cleanup.callback(self.metrics.close)
        self._log = cleanup.enter_context(
            open_replay(run, spec, self.spaces, machine, self.control, manifest.get("replay"))
        )
        state = checkpoint.state() if checkpoint else {}
        restarts = state["simulator_restarts"] if checkpoint else 0
        self._trainers = Trainers(network, self.spaces, self._log, machine, self.clock, run.set_warning, restarts)
        cleanup.callback(self._trainers.close)
        if checkpoint:
            self._load(state, manifest)
        else:
            self._start_trainer(None)
            self.checkpoint()

    def _load(self, state: dict[str, Any], manifest: dict[str, Any]) -> None:
        self.phase = Phase.from_state(self.spec, state["schedule"]["phase"], state["phase"])
        self.saved_policies.load_state(state["saved_policies"])
        self.scores.load_state(state["scores"])
        self.clock.load_state(state["clock"])
        PINS.load_state(state["module_settings"])
        self.stage_state = StageState(
            schedule=state["schedule"],
            records=state["stages"],
            verdicts=state["verdicts"],
            statuses=manifest["summary"]["stages"],
            pending_steps=manifest["pending"],
            saved_steps=manifest["saved_for_stages"],
        )
        self._probe_sha256 = manifest["probe_sha256"]
        self._start_trainer(state["trainer"])

    def _start_trainer(self, state: dict[str, Any] | None) -> None:
        spec = phase_spec(self.spec, self.phase.name, self.phase.start)
        prefill = 0 if spec.init.offline else max(0, spec.replay.prefill - len(self._log))
        prefill = state["prefill"] if state and state["step"] else prefill
        self.trainer = self._trainers.build(spec, prefill, self.phase.restarts)
        with self.control.interruptible():
            self.trainer.start(state)
        self._monitor = Monitor(self.trainer, self.scores, self.metrics.record, self.run.artifacts_path)

    @property
    def step(self) -> int:
        return self.trainer.step

    @property
    def last_checkpoint(self) -> Checkpoint:
        return self._kept[0]

    def position(self) -> Position:
        trainer = self.trainer
        lengths = {"prefill": trainer.prefill, "epoch_steps": trainer.spec.epoch_steps}
        return self.phase.position(
            self.step, self.clock.seconds, self.scores, has_probe=bool(self._probe_sha256), **lengths
        )

    def phase_finished(self) -> bool:
        """`position().phase_finished`, cheaply enough to be asked after every episode."""
        stop_reason = rules.stop_reason(self.spec.stop, self._figures())
        return bool(stop_reason or self.phase.end_reason(self.step, self.clock.seconds))

    def _figures(self) -> rules.Figures:
        return rules.figures(self.step, self.scores, self.clock.seconds)

    def begin_phase(self) -> None:
        """Go on with the next phase. Episodes go on too, unless it has another simulator."""
        before = self.trainer.spec
        self.phase = phase = Phase(self.spec, self.phase.number + 1, self.step, self.clock.seconds, self.phase.restarts)
        if (after := phase_spec(self.spec, phase.name, phase.start)) != before:
            if restarts := (after.env, after.init.offline) != (before.env, before.init.offline):
                phase.note_restart()
            self._start_trainer(self._trainers.retire(with_environments=restarts))
        if phase.number or phase.later:
            logger.info("Step %s: phase '%s' begins.", f"{self.step:,}", phase.name)
            self.metrics.record(self.step, {PHASE: phase.number})

    def import_transitions(self, source: Source) -> None:
        """Append the source's transitions to replay. Episodes that are under way are cut, and new ones start."""
        if self.step:
            self.phase.note_restart()
        state = self._trainers.retire(with_environments=self.step > 0)
        with self.control.interruptible():
            import_replay(source, self.spaces, self._log)
        self._start_trainer(state)
        self.trainer.experience.draw(0, self.step)  # the window may have moved past the batches that were drawn

    def add_evaluation(self, step: int, score: float) -> None:
        """Take the main evaluation's score for the policy of `step`. It may become the best, or meet a rule."""
        is_second_score = self.saved_policies.best_is_outdated
        self.saved_policies.offer_best(score, self.run.saved_policy_path(step, "pending"))
        if not is_second_score:
            for scores in (self.scores, self.phase.scores):
                scores.add_evaluation(score)
            self.saved_policies.save_if_due(self._figures())

    def forget_evaluations(self, *, rescore_best: bool) -> int | None:
        """Drop the scores, which cannot be compared with those to come. The best policy goes too, or with
        `rescore_best` it waits for a new score, and its step is returned."""
        for scores in (self.scores, self.phase.scores):
            scores.forget_evaluation()
        if rescore_best:
            return self.saved_policies.outdate_best()
        self.saved_policies.forget_best()
        return None

    def policy_file(self) -> PolicyFile:
        self.trainer.finish_updates()
        weights = weights_of(self.trainer.network)
        require_finite(all(np.isfinite(array).all() for array in weights.values()))
        return PolicyFile(self._record["spec"], self._record["spaces"], self.step, weights)

    def train_until(self, until: int) -> None:
        for _ in self.train(until):
            pass

    def train(self, until: int) -> Iterator[None]:
        """Train to step `until` or to a rule, yielding between rounds. A request to stop raises `Stopped`, after a
        checkpoint."""
        until = min(until, self.spec.stop.steps or until, self.phase.last_step or until)
        try:
            with self.clock.charging("loop"), self.control.breaking_off(self._trainers.is_stuck):
                self._monitor.start_timing()
                while self.step < until and not self.phase_finished():
                    self._prepare_round()
                    self._run_round(until)
                    yield
                    self.report_progress()
        except (SimulatorError, Stopped) as error:
            if self.step > self.last_checkpoint.step:  # the steps before the one that broke off are kept
                self._log_if_due()
                self.checkpoint()
            if isinstance(error, SimulatorError) and self.control.seconds_left() is not None:
                logger.warning("%s The signal that stops the run may have ended it too.", error)
                self.control.check()
            raise

    def _prepare_round(self) -> None:
        """Take a checkpoint if one is due, obey a request to stop, and draw the probe states once replay has some."""
        if self._checkpoint_is_due():
            self.checkpoint()
            self.control.check()
        if self._probe_sha256 is None and self.step >= self.trainer.prefill and self.step % self.spec.round_steps == 0:
            sampler = make_sampler(self.trainer.spec, self._log)
            if self.spec.eval.q_states and sampler.ready:
                write_probe(self.run.probe_path, sampler, self.spec)
                self._probe_sha256 = file_sha256(self.run.probe_path)

    def _run_round(self, until: int) -> None:
        """Step to the round's end, or until something is due that cannot wait for it."""
        if save_steps := self.spec.save.steps:
            until = min(until, (self.step // save_steps + 1) * save_steps)
        for event in self.trainer.run(until, self._checkpoint_is_due):
            if event.episodes:
                self._monitor.log_episodes(event.episodes, self.phase.scores)
            if event.ends_round or self._cannot_wait(event):
                break
        self.control.note_progress()
        self._log_if_due()
        self.saved_policies.save_if_due(self._figures())

    def _cannot_wait(self, event: Event) -> bool:
        if self._checkpoint_is_due():
            return True
        return bool(event.episodes and (self.phase_finished() or self.saved_policies.is_due(self._figures())))

    def _log_if_due(self) -> None:
        self.trainer.finish_updates()
        self._monitor.log_if_due()
        if (restarts := self._trainers.simulator_restarts) > self.metrics.latest.get(RESTARTS, 0):
            self.metrics.record(self.step, {RESTARTS: restarts})

    def report_progress(self, stage: str | None = None) -> None:
        """Update the progress bar, which names `stage` from now on."""
        self._shown_stage = stage or self._shown_stage
        if self.on_progress and (now := time.monotonic()) - self._reported_at > _PROGRESS_SECONDS:
            self._reported_at = now
            for observer in self.on_progress:
                observer(self._monitor.progress(self._shown_stage, self.phase.max_run_steps))

    def keep_stage_state(self, state: StageState) -> None:
        """Store `state` in every checkpoint from now on."""
        self.stage_state = state

    def _checkpoint_is_due(self) -> bool:
        return (
            bool(self.control.reason) or time.monotonic() - self._checkpointed_at >= self.spec.train.checkpoint_seconds
        )

    def checkpoint(self) -> Checkpoint:
        """Commit the run. Data is written first, then the manifest, and only then is anything deleted."""
        self.trainer.finish_updates()
        with self.clock.charging("checkpoint"):
            policy, state = self.policy_file(), self._state()
            checkpoint = self.run.checkpoints.write(policy.to_bytes(), state, self._commit_data(policy))
            self._kept = [checkpoint, *self._kept][:KEEP]
            self.run.checkpoints.delete_all_but(self._kept)
            self._log.prune(self._kept[-1].manifest["replay"])
            self.saved_policies.prune(self._kept)
            if not self.control.reason:
                self.metrics.draw_curve_if_due()
            for observer in self.on_checkpoint:
                observer(checkpoint)
            release_freed_memory()
        self._checkpointed_at = time.monotonic()
        return checkpoint

    def _state(self) -> dict[str, Any]:
        return {
            "trainer": self.trainer.state(),
            "scores": self.scores.state(),
            "clock": self.clock.state(),
            "phase": self.phase.state(),
            "schedule": self.stage_state.schedule | {"phase": self.phase.number},
            "stages": self.stage_state.records,
            "verdicts": self.stage_state.verdicts,
            "simulator_restarts": self._trainers.simulator_restarts,
            "saved_policies": self.saved_policies.state(),
            "module_settings": PINS.state(),
        }

    def _commit_data(self, policy: PolicyFile) -> dict[str, Any]:
        """Flush replay and the journal, and return the manifest that describes them."""
        replay, now = self._log.commit(), self.position()
        phase = {"state": "done" if now.phase_finished else "waiting", "outputs": now.phase_outputs}
        phase = self.stage_state.statuses.get(self.phase.name, {}) | phase
        return {
            "summary": {
                "step": self.step,
                "most_steps": self.phase.max_run_steps,
                "updates": self.trainer.learner.updates,
                "episodes": self.scores.episodes,
                "simulator_restarts": self._trainers.simulator_restarts,
                "seconds": round(self.clock.seconds, 1),
                "weights_sha256": policy.sha256,
                "average_return": self.scores.average_return,
                "eval_return": self.scores.eval_return,
                "best": self.saved_policies.best,
                "replay": {"size": len(self._log), "bytes": self._log.disk_bytes},
                "stages": self.stage_state.statuses | ({self.phase.name: phase} if self.phase.number >= 0 else {}),
            },
            "run": self._record,
            "machine": self.machine.to_json(),
            "replay": replay,
            "journal": self.metrics.commit(),
            "probe_sha256": self._probe_sha256,
            "saved": self.saved_policies.saved,
            "pending": self.stage_state.pending_steps,
            "saved_for_stages": self.stage_state.saved_steps,
        }

    def finish(self) -> None:
        """Commit the last point of the `time/` metrics, which is logged after all other work."""
        if self.metrics.record(self.step, time_metrics(self.clock)):
            self.checkpoint()
