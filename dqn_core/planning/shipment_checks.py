"""Finding the stages that would ship another policy than the one that their gates judged."""

from collections.abc import Iterator

from dqn_core.spec.edges import references
from dqn_core.spec.graph import Graph
from dqn_core.stages.shipping import gates_of, testers_of


def untested_shipments(graph: Graph) -> Iterator[str]:
    """One message for each way in which a stage would ship another policy than its gates judged."""
    for name in (name for name in graph.order if graph.stages[name].ships):
        for gate in gates_of(graph, name):
            if graph.stages[gate.stage].is_phase and gate.key == "average_return":
                yield (
                    f"pipeline.{name}: '{gate.text}' reads training episodes, which many exploring policies played, "
                    "not the one that would be shipped. Gate it on an evaluate or simulate stage."
                )
        testers = [other for other in testers_of(graph, name) if graph.stages[other].takes_a_policy]
        for tester in (tester for tester in testers if not _runs_with(graph, tester, name)):
            yield (
                f"pipeline.{name}: its gate reads '{tester}', which tests the policy of an earlier step. Gate it on a "
                f"stage that runs when '{name}' does, such as one with `at: end`."
            )
        taken = {other: which for other in (*testers, name) if (which := _stated_checkpoint(graph, other))}
        if len(set(taken.values())) > 1:
            listed = ", ".join(f"'{other}' takes {which}" for other, which in taken.items())
            yield (
                f"pipeline.{name}: it must ship the policy that was tested, but {listed}. Give the tests one "
                f"`with: {{checkpoint: ...}}`, and leave it out of '{name}', which then ships that one."
            )


def _stated_checkpoint(graph: Graph, name: str) -> str | None:
    """The policy that a built-in stage takes, if that is known before the run."""
    stage = graph.stages[name]
    if references(stage.arguments.get("checkpoint")) or (stage.ships and "checkpoint" not in stage.arguments):
        return None
    return stage.checkpoint or "last"


def _runs_with(graph: Graph, tester: str, name: str) -> bool:
    """Whether no training comes between the two stages."""
    if graph.timing[name] == "end" and graph.timing[tester] == "loop":
        return graph.phases[-1] in graph.phases_of(tester)
    return graph.timing[tester] == graph.timing[name] or graph.timing[name] == "between"
