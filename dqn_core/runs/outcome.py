"""What a finished run's requirements and gates came to, in the words that the terminal and both pages share."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

from dqn_core.runs.documents import Json
from dqn_core.runs.run import Run
from dqn_core.runs.signoff import condition_line, result_word, run_verdict


@dataclass(frozen=True)
class RunOutcome:
    """A view of the `stages` of a finished run's status."""

    stages: Mapping[str, Json]

    @classmethod
    def of(cls, run: Run, state: str) -> Self:
        """The outcome at the run's last checkpoint. It is empty unless `state` is `finished`."""
        checkpoint = run.checkpoints.latest() if state == "finished" else None
        return cls(checkpoint.manifest["summary"]["stages"] if checkpoint else {})

    @property
    def requirements_passed(self) -> bool | None:
        return run_verdict(self.stages)[0]

    @property
    def gate_passed(self) -> bool | None:
        """Whether every condition for shipping at the end holds. None if there is none."""
        guards = [stage for stage in self.stages.values() if stage.get("guards_shipping")]
        return all(each["passed"] for stage in guards for each in stage["conditions"]) if guards else None

    @property
    def result(self) -> str | None:
        """Two words, such as `gate FAILED`. A failure beats a pass, and otherwise requirements beat the gate."""
        results = {"requirements": self.requirements_passed, "gate": self.gate_passed}
        found = (
            f"{what} {result_word(value)}" for value in (False, True) for what in results if results[what] is value
        )
        return next(found, None)

    @property
    def headline(self) -> str | None:
        """The result, to begin a sentence with."""
        return result[0].upper() + result[1:] if (result := self.result) else None

    @property
    def trials(self) -> dict[str, Json]:
        """The outputs of each trial that has judged requirements."""
        outputs = {name: stage["outputs"] for name, stage in self.stages.items()}
        wanted = {"requirements", "pass_rate_interval"}
        return {name: found for name, found in outputs.items() if isinstance(found, dict) and found.keys() >= wanted}

    @property
    def gates(self) -> dict[str, str]:
        """For each stage with a gate, its conditions with their values and results."""
        gated = {name: stage["conditions"] for name, stage in self.stages.items() if stage.get("conditions")}
        return {name: "; ".join(map(condition_line, conditions)) for name, conditions in gated.items()}

    @property
    def skipped(self) -> dict[str, str]:
        """The reason of each stage that was skipped."""
        return {name: stage.get("reason", "") for name, stage in self.stages.items() if stage["state"] == "skipped"}

    def sentences(self) -> list[str]:
        """The result and all that led to it. There are none for a run that has judged and skipped nothing."""
        parts = [self.headline, run_verdict(self.stages)[1]]
        parts += [f"Gate of '{name}': {conditions}" for name, conditions in self.gates.items()]
        parts += [f"Skipped: {', '.join(self.skipped)}"] if self.skipped else []
        return [f"{part}." for part in parts if part]
