"""A run that is open in this process: its trainer, and the checkpoints that make it safe to kill."""

import logging
import shutil
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from dataclasses import replace
from typing import Any, Self

import numpy as np
import torch

from dqn_core.algorithms.build import build_algorithm, build_network, make_setup
from dqn_core.config.spec import Spec
from dqn_core.datasets.sources import import_replay, open_source
from dqn_core.diagnostics.curve import Curve
from dqn_core.diagnostics.probe import write_probe
from dqn_core.diagnostics.watches import release_freed_memory
from dqn_core.envs.factory import EnvFactory
from dqn_core.envs.pool import EnvPool
from dqn_core.envs.spaces import Spaces
from dqn_core.errors import StorageError, require_finite
from dqn_core.networks.base import PolicyNetwork
from dqn_core.networks.tensors import load_weights, weights_of
from dqn_core.pipeline.schedule import Schedule
from dqn_core.pipeline.warm_start import initial_weights
from dqn_core.policy.file import PolicyFile, read_policy_file
from dqn_core.policy.policy import Policy
from dqn_core.replay import ReplayLog
from dqn_core.runs.checkpoints import KEEP, Checkpoint
from dqn_core.runs.journal import Journal, read_journal
from dqn_core.runs.run import Run
from dqn_core.runs.verify import choose_checkpoint, file_sha256
from dqn_core.seeds import derive_seed
from dqn_core.training import rules
from dqn_core.training.machine import probe_machine
from dqn_core.training.monitor import Monitor, Progress
from dqn_core.training.saved_policies import SavedPolicies
from dqn_core.training.scores import Scores
from dqn_core.training.stopping import StopControl
from dqn_core.training.trainer import Event, Trainer

logger = logging.getLogger(__name__)

CURVE = "curve.png"
_CURVE_SECONDS = 60.0
_PROGRESS_SECONDS = 0.5


class Session:
    """Opens at the newest intact checkpoint, which the caller may have found already. It holds the run's lock."""

    def __init__(self, run: Run, control: StopControl, checkpoint: Checkpoint | None = None) -> None:
        self.run = run
        self.control = control
        self.stage = ""
        self.handed_over_at = time.perf_counter()
        """When control last went to whatever runs the stages; the time until it comes back is overhead."""
        self.latest_metrics: dict[str, float] = {}
        self.on_checkpoint: list[Callable[[Checkpoint], None]] = []
        self.on_progress: list[Callable[[Progress], None]] = []
        self._record = run.record()
        self.spec = Spec.model_validate(self._record["spec"])
        self.spaces = Spaces.from_json(self._record["spaces"])
        self.schedule = Schedule(self.spec.pipeline, self.spec.epoch_steps)
        self.saved_policies = SavedPolicies(run, self.spec.save, self.policy_file)
        self.scores = Scores(self.spec.stop.window)
        self.curve = Curve(f"{run.name}: {self.spec.env.name or 'offline'}")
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
        log = cleanup.enter_context(self._open_replay(manifest.get("replay")))
        state = checkpoint.state() if checkpoint else {}
        prefill = state["trainer"]["prefill"] if state else 0 if spec.init.offline else spec.replay.prefill - len(log)
        self.trainer = self._build_trainer(network, log, max(0, prefill), cleanup)
        with self.control.interruptible():
            self.trainer.start(state.get("trainer"))
        self.monitor = Monitor(self.trainer, self.scores, self.record, run.artifacts_path)
        if checkpoint:
            self.schedule.load_state(state["schedule"])
            self.saved_policies.load_state(state["saved_policies"])
            self.scores.load_state(state["scores"])
            self.probe_sha256 = manifest["probe_sha256"]
            for entry in read_journal(run.journal_path, manifest["journal"]["bytes"]):
                self._note(entry.step, entry.metrics)
        else:
            self.checkpoint()

    def _build_trainer(self, network: PolicyNetwork, log: ReplayLog, prefill: int, cleanup: ExitStack) -> Trainer:
        spec, machine = self.spec, self.machine
        device = torch.device(machine.device)
        setup = replace(make_setup(spec, self.spaces), device=device, dtype=machine.dtype, prefill=prefill)
        algorithm, environments = build_algorithm(network, setup), None
        if not spec.init.offline:
            seeds = [derive_seed(spec.seed, "env", index) for index in range(spec.env.count)]
            environments = cleanup.enter_context(EnvPool(EnvFactory(spec.env), seeds, spec.env.workers))
        # torch keeps its CUDA graphs by thread. A GPU works beside the CPU without a second thread, too.
        parallel = spec.train.overlap and machine.cores > 1 and not (spec.train.compile and device.type == "cuda")
        if parallel and not getattr(algorithm, "can_overlap", True):
            logger.info("'%s' acts or updates with code of its own, so the two take turns.", spec.agent.kind)
            parallel = False
        trainer = Trainer(algorithm, network, setup, environments, log, parallel=parallel)
        cleanup.callback(trainer.close)
        return trainer

    def _open_replay(self, state: dict[str, Any] | None) -> ReplayLog:
        spec, path = self.spec, self.run.replay_path
        # On a CPU the other cores are busy with the updates.
        threads = 1 if self.machine.device == "cpu" else min(max(1, self.machine.cores - spec.env.workers), 4)
        if state:
            return ReplayLog.open(path, state, cache_bytes=spec.replay.cache_mb << 20, threads=threads)
        shutil.rmtree(path, ignore_errors=True)  # left by a start that never reached its first checkpoint
        log = ReplayLog.create(
            path,
            observation=self.spaces.fields,
            action=self.spaces.action_field,
            capacity=spec.replay.capacity,
            streams=1 if spec.init.offline else spec.env.count,
            # Batches are drawn a round before they are loaded, and the window moves on meanwhile.
            history=spec.env.stack + spec.round_steps // spec.env.count,
            cache_bytes=spec.replay.cache_mb << 20,
            threads=threads,
        )
        if spec.init.replay:
            with self.control.interruptible():
                import_replay(open_source(spec.init.replay, self.run.path.parent), self.spaces, log)
        return log

    @property
    def step(self) -> int:
        return self.trainer.step

    @property
    def last_checkpoint(self) -> Checkpoint:
        return self._kept[0]

    def figures(self) -> rules.Figures:
        return rules.figures(self.step, self.scores, self.trainer.clock.seconds)

    def stop_reason(self) -> str | None:
        """The stop rule that is met, if any."""
        return rules.stop_reason(self.spec.stop, self.figures())

    def record(self, step: int, metrics: Mapping[str, float]) -> None:
        self._note(step, self._journal.add(step, metrics))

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
        until = min(until, self.spec.stop.steps or until)
        if not self._goes_on(until):
            return
        for event in self.trainer.run(until):
            if event.episodes:
                self.monitor.log_episodes(event.episodes)
            if event.ends_round or event.step >= until or self._cannot_wait(event):
                self.trainer.finish_updates()
                self.monitor.log_if_due()
                self.saved_policies.save_if_due(self.figures())
                self.report_progress()
                if not self._goes_on(until):
                    return

    def _goes_on(self, until: int) -> bool:
        """Whether to take another step. If so, do first what is due before it."""
        if self.step >= until or self.stop_reason():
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
        return bool(event.episodes and (self.stop_reason() or self.saved_policies.is_due(self.figures())))

    def keep_responsive(self) -> None:
        """For long stages to call now and then: it obeys a request to stop, and updates the progress bar."""
        self.control.check()
        self.report_progress()

    def report_progress(self) -> None:
        if self.on_progress and (now := time.monotonic()) - self._reported_at > _PROGRESS_SECONDS:
            self._reported_at = now
            for listener in self.on_progress:
                listener(self.monitor.progress(self.stage))

    def checkpoint(self) -> Checkpoint:
        """Data first, then the manifest; only then is anything deleted."""
        trainer, mark = self.trainer, time.perf_counter()
        policy = self.policy_file()
        state = {
            "trainer": trainer.state(),
            "scores": self.scores.state(),
            "schedule": self.schedule.state(),
            "saved_policies": self.saved_policies.state(),
        }
        replay = trainer.log.commit()
        manifest = {
            "summary": {
                "step": self.step,
                "updates": trainer.learner.updates,
                "episodes": self.scores.episodes,
                "seconds": round(trainer.clock.seconds, 1),
                "weights_sha256": policy.sha256,
                "average_return": self.scores.average_return,
                "eval_return": self.scores.eval_return,
                "best": self.saved_policies.best,
                "replay": {"size": len(trainer.log), "bytes": trainer.log.disk_bytes},
            },
            "run": self._record,
            "machine": self.machine.to_json(),
            "replay": replay,
            "journal": self._journal.commit(),
            "probe_sha256": self.probe_sha256,
            "saved": self.saved_policies.saved,
        }
        checkpoint = self.run.checkpoints.write(policy.to_bytes(), state, manifest)
        self._kept = [checkpoint, *self._kept][:KEEP]
        self.run.checkpoints.delete_all_but(self._kept)
        trainer.log.prune(self._kept[-1].manifest["replay"])
        self.saved_policies.prune(self._kept)
        if time.monotonic() - self._drawn_at > _CURVE_SECONDS and not self.control.reason:
            with suppress(StorageError):
                self.draw_curve()
        for listener in self.on_checkpoint:
            listener(checkpoint)
        release_freed_memory()
        self._checkpointed_at = time.monotonic()
        trainer.clock.charge("checkpoint", mark)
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
