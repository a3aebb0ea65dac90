"""The policies that a run keeps beside its checkpoints: the best, those that save rules ask for, and those that
unfinished stages play."""

import logging
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from dqn_core.errors import CorruptError
from dqn_core.policy.file import PolicyFile, read_policy_file
from dqn_core.runs.checkpoints import Checkpoint
from dqn_core.runs.files import sync_folder, write_atomic
from dqn_core.runs.run import Run
from dqn_core.spec.rules import SaveRules
from dqn_core.training.rules import Figures, should_save

logger = logging.getLogger(__name__)


class SavedPolicies:
    """Files are named by step and never rewritten, so each checkpoint finds the ones that it lists."""

    def __init__(self, run: Run, rules: SaveRules, snapshot: Callable[[], PolicyFile]) -> None:
        self.best: dict[str, Any] | None = None
        self.best_is_outdated = False
        """Whether its score was reached under other rules, and it waits for a new one."""
        self.saved: list[int] = []
        self._run = run
        self._rules = rules
        self._snapshot = snapshot
        self._seen: Figures = dict.fromkeys(("steps", "episodes", "seconds", "evaluations"), 0)

    def offer_best(self, score: float, path: Path) -> None:
        """Keep this policy if its score is the best. The later of two equal ones wins, having trained longer."""
        if self.best is None or self.best_is_outdated or score >= self.best["return_mean"]:
            self.best = {"step": self._write(read_policy_file(path), "best"), "return_mean": score}
            self.best_is_outdated = False

    def forget_best(self) -> None:
        self.best = None

    def outdate_best(self) -> int | None:
        """Keep the best policy for a stage that scores it again, and return its step."""
        if self.best is None or self.best_is_outdated:
            return None
        self.best_is_outdated = True
        return self._write(read_policy_file(self._run.saved_policy_path(self.best["step"], "best")), "pending")

    def keep_for_stages(self) -> None:
        """Write the present policy to a file, for the stages that are due now and run beside training."""
        self._write(self._snapshot(), "pending")

    def paths(self, last: Path, saved: list[int]) -> dict[str, Path]:
        """The policy files, by the names that a stage's `checkpoint` may give."""
        best = self._run.saved_policy_path(self.best["step"], "best") if self.best else last
        return {"best": best, "last": last} | {str(step): self._run.saved_policy_path(step) for step in saved}

    def is_due(self, now: Figures) -> bool:
        return should_save(self._rules, self._seen, now)

    def save_if_due(self, now: Figures) -> None:
        if self.is_due(now) and now["steps"] not in self.saved:
            self.saved = [*self.saved, self._write(self._snapshot(), "step")][-self._rules.keep :]
        self._seen = {key: now[key] for key in self._seen}

    def prune(self, kept: Sequence[Checkpoint]) -> None:
        run = self._run
        listed = {run.policy_path(which, c) for c in kept for which in ("best", *map(str, c.manifest["saved"]))}
        listed |= {run.saved_policy_path(step, "pending") for c in kept for step in c.manifest["pending"]}
        listed |= {run.saved_policy_path(step) for c in kept for step in c.manifest["saved_for_stages"]}
        for path in set(run.policies_path.glob("*.safetensors")) - listed:
            with suppress(OSError):
                path.unlink()

    def state(self) -> dict[str, Any]:
        return {"best": self.best, "best_is_outdated": self.best_is_outdated, "saved": self.saved, "seen": self._seen}

    def load_state(self, state: dict[str, Any]) -> None:
        self.best, self.saved, self._seen = state["best"], state["saved"], state["seen"]
        self.best_is_outdated = state["best_is_outdated"]
        if self.best:
            try:
                read_policy_file(self._run.saved_policy_path(self.best["step"], "best"))
            except CorruptError as error:
                logger.warning("%s The best policy is chosen anew from here on.", error)
                self.best = None

    def _write(self, policy: PolicyFile, kind: str) -> int:
        write_atomic(self._run.saved_policy_path(policy.step, kind), policy.to_bytes())
        sync_folder(self._run.policies_path)
        return policy.step
