"""A study: its trials, which values to try next, and which trials to prune.

Its record is the only state. Optuna's study is rebuilt from it in memory for each decision, so a kill loses nothing.
"""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING, Literal

from dqn_core.errors import InputError
from dqn_core.extras import import_extra
from dqn_core.runs.documents import Json, read_document, write_document
from dqn_core.runs.files import write_atomic
from dqn_core.runs.migrations import migrate_spec
from dqn_core.runs.signoff import joint_verdict
from dqn_core.seeds import derive_seed
from dqn_core.spec.model import Spec
from dqn_core.spec.reading.load import dump_spec
from dqn_core.spec.resuming import differing_keys
from dqn_core.sweeps.grid import canonical
from dqn_core.sweeps.objective import Curve, StudyObjective
from dqn_core.sweeps.ranges import Range
from dqn_core.sweeps.sweep import Sweep

if TYPE_CHECKING:
    import optuna

MILESTONES = 20
_MAY_DIFFER = ("description", "device", "storage.", "train.threads")
_GUIDED_DRAWS = 5  # after these, values that are new are drawn at random


@dataclass
class Trial:
    number: int
    values: Json
    curves: list[Curve]
    """The curve of each seed's run."""
    state: Literal["running", "finished", "pruned", "failed"] = "running"
    """A trial is `running` until it ends, whether or not any of its runs trains now."""
    reason: str | None = None
    verdicts: dict[str, tuple[bool | None, str | None]] = field(default_factory=dict)
    """Each finished run's verdict when it was scored. Like the score, it outlasts a later change to the run."""

    @property
    def scores(self) -> list[float | None]:
        """The final score of each seed's run, or None where that has yet to finish."""
        return [curve[-1] if len(curve) == MILESTONES else None for curve in self.curves]

    @property
    def score(self) -> float | None:
        return self.means(range(len(self.curves)))[MILESTONES - 1] if self.state == "finished" else None

    def run_prefix(self, study: str) -> str:
        return f"{study}-{self.number:03d}-"

    def means(self, seeds: Sequence[int]) -> dict[int, float]:
        """The mean score by milestone, over the seeds at these positions, wherever all of them have one."""
        columns = enumerate(zip(*(self.curves[seed] for seed in seeds), strict=False))
        return {milestone: fmean(column) for milestone, column in columns if None not in column}


@dataclass(frozen=True)
class Strategy:
    """How a study draws and prunes its trials. Unlike its ranges, this may change when it is resumed."""

    startup_trials: int = 5
    """How many trials must end before Optuna's model chooses values, and finish before any is pruned."""
    prune: bool = True
    prune_after: int | None = None
    """The first step at which a run may be pruned. Unset, a quarter of the run."""


@dataclass
class Study:
    sweep: Sweep
    spec: Spec
    """The spec that the trials vary, with one value from each range."""
    ranges: Mapping[str, Range]
    seed_count: int
    objective: StudyObjective
    strategy: Strategy = Strategy()
    trials: list[Trial] = field(default_factory=list)

    @property
    def seeds(self) -> range:
        return range(self.spec.seed, self.spec.seed + self.seed_count)

    @property
    def milestones(self) -> list[int]:
        """The steps at which trials are compared."""
        length = self.spec.max_steps or MILESTONES * self.spec.epoch_steps
        return [length * number // MILESTONES for number in range(1, MILESTONES + 1)]

    @property
    def size(self) -> float:
        """How many different trials there can be."""
        return math.prod(found.size for found in self.ranges.values())

    @property
    def best(self) -> Trial | None:
        pick = max if self.objective.direction == "maximize" else min
        return pick(self._finished(), key=lambda trial: trial.score or 0, default=None)

    @property
    def running(self) -> list[Trial]:
        return [trial for trial in self.trials if trial.state == "running"]

    @property
    def has_scores(self) -> bool:
        return any(score is not None for trial in self.trials for score in trial.scores)

    @property
    def can_prune(self) -> bool:
        return self.strategy.prune and len(self._finished()) >= self.strategy.startup_trials

    def verdict(self, trial: Trial) -> tuple[bool | None, str | None]:
        """Whether all of a trial's runs have met their requirements, and why."""
        return joint_verdict({name: trial.verdicts.get(name, (None, None)) for name in self.run_names(trial)})

    def run_names(self, trial: Trial) -> list[str]:
        return [f"{trial.run_prefix(self.sweep.name)}seed={seed}" for seed in self.seeds]

    def load(self) -> None:
        """Read the trials of earlier calls. Refuse if those had other ranges, seeds, settings or another score."""
        name = self.sweep.name
        if not self.sweep.study_path.exists():
            if self.sweep.record_path.exists():
                raise InputError(f"'{name}' is the name of a sweep. Give the study another.")
            return
        stored = read_document(self.sweep.study_path)
        self.trials = [Trial(**trial) for trial in stored["trials"]]
        definition = self._definition()
        changed = [f"--{key}" for key in ("range", "seeds") if stored[key] != definition[key]]
        if stored["objective"] != definition["objective"]:
            if self.has_scores:
                changed.append("score")
            # Until a run is scored, a wrong name can be mended, and what has trained still counts.
            self.trials = [Trial(trial.number, trial.values, [[] for _ in self.seeds]) for trial in self.trials]
        if changed := changed or changed_keys(Spec.model_validate(migrate_spec(stored["spec"])), self.spec):
            raise InputError(f"Study '{name}' exists with another {', '.join(changed)}. Give this one another --name.")

    def save(self) -> None:
        trials, best = [asdict(trial) for trial in self.trials], self.best
        write_document(self.sweep.study_path, self._definition() | {"trials": trials, "best": best and best.number})

    def write_best(self, path: Path) -> None:
        """Write the entire spec of the best trial's first run, as a file that depends on no other."""
        best = self.best
        assert best
        spec = Spec.model_validate(self.sweep.record()["runs"][self.run_names(best)[0]]["spec"])
        lines = [
            f"Trial {best.number} of study {self.sweep.name}, where {self.objective.name} was {best.score:.6g}:",
            *(f"  {key}: {canonical(value)}" for key, value in best.values.items()),
        ]
        write_atomic(path, ("".join(f"# {line}\n" for line in lines) + dump_spec(spec)).encode())

    def ask(self) -> Trial:
        """Add a trial with values that no other has. They depend only on the seed and the trials so far."""
        assert len(self.trials) < self.size
        study, number = self._optuna_study(range(self.seed_count)), len(self.trials)
        from optuna.samplers import RandomSampler, TPESampler

        tried = {canonical(trial.values) for trial in self.trials}
        for draw in itertools.count():
            seed = derive_seed(self.spec.seed, "trial", number, draw) % 2**32
            guided = TPESampler(n_startup_trials=self.strategy.startup_trials, constant_liar=True, seed=seed)
            study.sampler = guided if draw < _GUIDED_DRAWS else RandomSampler(seed)
            parameters = study.ask(self._distributions()).params
            values = {key: found.value_for(parameters[key]) for key, found in self.ranges.items()}
            if canonical(values) not in tried:
                break
        self.trials.append(trial := Trial(number, values, [[] for _ in self.seeds]))
        return trial

    def tell(self, trial: Trial, curves: Sequence[Curve]) -> None:
        """Record how far each seed's run has come. The trial may then be pruned, or finished."""
        trial.curves = list(curves)
        if (milestone := self._pruning_milestone(trial)) is not None:
            # What the runs did before they were stopped depends on timing, and must not steer later trials.
            begun = [seed for seed, curve in enumerate(curves) if curve]
            trial.curves[begun[-1]] = curves[begun[-1]][: milestone + 1]
            seeds = "one seed" if len(begun) == 1 else f"{len(begun)} seeds"
            trial.state = "pruned"
            trial.reason = f"it was behind the median at step {self.milestones[milestone]:,}, over {seeds}"
        elif None not in trial.scores:
            trial.state = "finished"

    def _pruning_milestone(self, trial: Trial) -> int | None:
        """The first milestone at which the trial's begun seeds are behind the same seeds of the finished trials."""
        seeds = [seed for seed, curve in enumerate(trial.curves) if curve]
        if not (self.can_prune and seeds):
            return None
        study = self._optuna_study(seeds)
        from optuna.pruners import MedianPruner
        from optuna.trial import TrialState, create_trial

        pruner, milestones = MedianPruner(self.strategy.startup_trials), self.milestones
        after = milestones[MILESTONES // 4 - 1] if self.strategy.prune_after is None else self.strategy.prune_after
        seen = {}
        for milestone, mean in trial.means(seeds).items():
            is_the_end = milestone == MILESTONES - 1 and len(seeds) == self.seed_count
            if milestones[milestone] >= after and not is_the_end:
                seen[milestone] = mean
                if pruner.prune(study, create_trial(state=TrialState.RUNNING, intermediate_values=seen)):
                    return milestone
        return None

    def _optuna_study(self, seeds: Sequence[int]) -> "optuna.Study":
        require_optuna()
        import optuna
        from optuna.trial import TrialState, create_trial

        optuna.logging.set_verbosity(optuna.logging.ERROR)
        # Optuna ignores failed trials, and would draw their values again. As pruned ones they rank last.
        states = {"running": TrialState.RUNNING, "finished": TrialState.COMPLETE}
        study, distributions = optuna.create_study(direction=self.objective.direction), self._distributions()
        for trial in self.trials:
            means = trial.means([seed for seed in seeds if trial.curves[seed]])
            if trial.state == "pruned":  # these rank by how far they came, over all their seeds
                means = {sum(map(len, trial.curves)): mean for mean in means.values()}
            frozen = create_trial(
                state=states.get(trial.state, TrialState.PRUNED),
                value=trial.score,
                params={key: found.parameter_for(trial.values[key]) for key, found in self.ranges.items()},
                distributions=distributions,
                intermediate_values={} if trial.state == "failed" else means,
            )
            study.add_trial(frozen)
        return study

    def _distributions(self) -> dict[str, "optuna.distributions.BaseDistribution"]:
        return {key: self.ranges[key].distribution() for key in sorted(self.ranges)}

    def _finished(self) -> list[Trial]:
        return [trial for trial in self.trials if trial.state == "finished"]

    def _definition(self) -> Json:
        ranges = {key: str(found) for key, found in self.ranges.items()}
        objective = asdict(self.objective)
        return {"spec": self.spec.to_json(), "range": ranges, "seeds": self.seed_count, "objective": objective}


def changed_keys(before: Spec, after: Spec) -> list[str]:
    """The keys in which two specs differ so that their scores cannot be compared."""
    return [key for key in differing_keys(before.to_json(), after.to_json()) if not key.startswith(_MAY_DIFFER)]


def require_optuna() -> None:
    import_extra("optuna", "tune", "`dqnflow tune`")
