"""A pipeline's stages as a graph: their edges, their order, and when each of them runs.

The graph is part of the spec, so that a bad one is refused before torch is imported.
"""

import graphlib
from collections.abc import Mapping
from itertools import pairwise
from typing import Literal

from dqn_core.errors import suggest
from dqn_core.spec.edges import Condition, TrialPassed, referenced_stages
from dqn_core.spec.pipeline import Stage

Timing = Literal["start", "between", "loop", "end"]
"""`between` is once, before the phase that needs it. Phases themselves, and all that repeats, are `loop`."""


class Graph:
    """The order and timing of a spec's stages. Building one raises ValueError if they cannot run."""

    def __init__(self, stages: Mapping[str, Stage]) -> None:
        self.stages = stages
        trials = [name for name, stage in stages.items() if stage.has_requirements]
        self.deciding_trials = [name for name in trials if stages[name].at == "end"] or trials
        """The trials whose requirements decide whether the run has passed: those at the end, or else all."""
        self.needs = {name: self._needs_of(name) for name in stages}
        """The stages that each stage names in its `needs`, its `when` and its `with`. One that ships at the end also
        needs the deciding trials there."""
        self.conditions = {name: self._conditions_of(name) for name in stages}
        """Each stage's gate: that the trials which it needs have met their requirements, and its `when`."""
        self.ancestors: dict[str, set[str]] = {}
        self.sources: dict[str, set[str]] = {}
        """The ancestors that are reached without passing through a stage that fills replay, and do not fill it."""
        for name in self._sorted(self.needs):
            self.ancestors[name] = {found for need in self.needs[name] for found in (need, *self.ancestors[need])}
            direct = (need for need in self.needs[name] if not stages[need].fills_replay)
            self.sources[name] = {found for need in direct for found in (need, *self.sources[need])}
        self.main_evaluation = self._main_evaluation()
        """The stage that logs to `eval/`, picks the best policy, and gives rules their `eval_return`."""
        self.order = self._sorted({name: [*needs, *self._needs_for_best(name)] for name, needs in self.needs.items()})
        self.phases = [name for name in self.order if stages[name].is_phase]
        self._check_phases()
        self.timing = self._timings()
        self._check_timings()

    def phases_of(self, name: str) -> list[str]:
        """The phases during which a repeating stage runs."""
        needs = self.needs[name]
        phases = [phase for phase in self.phases if phase in needs] or self.phases
        for need in needs:
            if self.timing[need] == "between":
                phases = [phase for phase in phases if need in self.ancestors[phase]]
            elif self.timing[need] == "loop" and need not in self.phases:
                phases = [phase for phase in phases if phase in self.phases_of(need)]
        return phases

    def _needs_of(self, name: str) -> list[str]:
        stage = self.stages[name]
        gates = [condition.stage for condition in stage.conditions]
        for relation, others in (("needs", stage.needs), ("has a 'when' about", gates)):
            for other in others:
                if other not in self.stages:
                    hint = suggest(other, self.stages)
                    raise ValueError(f"stage '{name}' {relation} the unknown stage '{other}'.{hint}")
        trials = [trial for trial in self.deciding_trials if stage.ships and stage.at == self.stages[trial].at == "end"]
        return list(dict.fromkeys([*stage.needs, *gates, *referenced_stages(stage.arguments, self.stages), *trials]))

    def _conditions_of(self, name: str) -> list[Condition]:
        """A stage that ships nothing may ask for a trial's failure instead, with a `when` about its `passed`."""
        stage = self.stages[name]
        stated = stage.conditions
        asked = set() if stage.ships else {each.stage for each in stated if each.key == "passed"}
        trials = [need for need in self.needs[name] if self.stages[need].has_requirements and need not in asked]
        implied = list(map(TrialPassed.of, trials))
        return [*implied, *(each for each in stated if each not in implied)]

    def _main_evaluation(self) -> str | None:
        """The first stage that scores the present policy. One that a phase needs gives way to one that repeats."""
        stages = self.stages
        plain = [name for name, s in stages.items() if s.row.evaluates and not s.for_each and not s.checkpoint]
        needed = {need for name, stage in stages.items() if stage.is_phase for need in self.ancestors[name]}
        if plain and plain[0] in needed and not (stages[plain[0]].at or stages[plain[0]].every):
            return next((name for name in plain if name not in needed and not stages[name].at), plain[0])
        return next(iter(plain), None)

    def _needs_for_best(self, name: str) -> list[str]:
        """Whatever tests or ships a kept policy comes after the evaluation that may still replace the best one."""
        main, stage = self.main_evaluation, self.stages[name]
        may_take_best = stage.checkpoint or (stage.is_users and stage.at == "end")
        return [main] if main and may_take_best and name not in self.ancestors[main] else []

    def _sorted(self, needs: Mapping[str, list[str]]) -> list[str]:
        """The stages, each after its needs and otherwise in the order of the spec."""
        order: list[str] = []
        ready: list[str] = []
        sorter = graphlib.TopologicalSorter(needs)
        try:
            sorter.prepare()
        except graphlib.CycleError as error:
            cycle = " -> ".join(error.args[1])
            raise ValueError(f"the stages form a cycle: {cycle}. Remove one of these from 'needs'") from None
        while sorter.is_active():
            ready = sorted([*ready, *sorter.get_ready()], key=list(self.stages).index)
            order.append(ready.pop(0))
            sorter.done(order[-1])
        return order

    def _check_phases(self) -> None:
        if not self.phases or sum(stage.prefills for stage in self.stages.values()) > 1:
            raise ValueError("there must be at least one train_epoch stage, and at most one prefill stage")
        for earlier, later in pairwise(self.phases):
            if earlier not in self.ancestors[later]:
                raise ValueError(f"the phases '{earlier}' and '{later}' have no order. Make one need the other")
            if not self.stages[earlier].until:
                raise ValueError(f"phase '{earlier}' has no 'until', so '{later}' would never start")

    def _timings(self) -> dict[str, Timing]:
        timing: dict[str, Timing] = {}
        once = {need for phase in self.phases for need in self.needs[phase]}
        for name in reversed(self.order):
            stage = self.stages[name]
            if stage.at or stage.row.timing == "start":
                timing[name] = stage.at or "start"
            elif stage.row.timing == "once" or (
                name in once and not (stage.is_phase or stage.every or name == self.main_evaluation)
            ):
                is_needed = any(name in self.ancestors[phase] for phase in self.phases)
                timing[name] = "between" if is_needed and name not in self.ancestors[self.phases[0]] else "start"
                once.update(self.needs[name])
            else:
                timing[name] = "loop"
        return timing

    def _check_timings(self) -> None:
        for name, needs in self.needs.items():
            is_first = self.timing[name] == "start" or name == self.phases[0]
            for need in needs:
                if (is_first and self.timing[need] != "start") or self.timing[need] == "end" != self.timing[name]:
                    cure = "" if self.stages[name].fills_replay else f". Give '{name}' `at: end`"
                    raise ValueError(f"stage '{name}' cannot need '{need}', which runs later than it{cure}")
        for name in self.order:
            if self.timing[name] == "loop" and name not in self.phases and not self.phases_of(name):
                raise ValueError(f"stage '{name}' would never run, since its needs run in different phases")
