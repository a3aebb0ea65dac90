"""What decides whether two scores of the main evaluation can be compared."""

from typing import Any, NamedTuple

from dqn_core.spec.env import EnvSpec
from dqn_core.spec.graph import Graph
from dqn_core.spec.model import Spec
from dqn_core.spec.stage_specs import stage_spec
from dqn_core.spec.traits import INCIDENTAL, keys_with


class Scoring(NamedTuple):
    simulator: dict[str, Any]
    rules: tuple[Any, ...]


def scoring_of(spec: Spec, phase_number: int) -> Scoring | None:
    """None if there is no main evaluation, or if it runs in neither this phase nor a later one."""
    graph = Graph(spec.pipeline)
    main, ahead = graph.main_evaluation, graph.phases[max(0, phase_number) :]
    if not main or (graph.timing[main] == "loop" and set(ahead).isdisjoint(graph.phases_of(main))):
        return None
    found = stage_spec(spec, graph.phases[max(0, phase_number)], main, {})
    simulator = found.env.model_dump(mode="json", exclude=set(keys_with(INCIDENTAL, EnvSpec)))
    return Scoring(simulator, (found.eval, spec.pipeline[main].arguments))
