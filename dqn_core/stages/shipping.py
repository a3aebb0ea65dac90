"""Which conditions gate a stage that ships a policy, and which stages' figures they read."""

from collections.abc import Iterator

from dqn_core.spec.edges import Condition, references
from dqn_core.spec.graph import Graph

_OF_THE_LEARNER = "average_return"


def gates_of(graph: Graph, name: str) -> list[Condition]:
    """The conditions of a stage and of those that it needs, leaving out the ones that only let training go on."""
    path = [other for other in graph.order if other == name or other in graph.sources[name]]
    timings = ("loop", "end", graph.timing[name])
    return [gate for other in path if graph.timing[other] in timings for gate in graph.stages[other].conditions]


def judges_of(graph: Graph, name: str) -> list[str]:
    """The stages whose outputs a stage's gates read, and all that these were worked out from.

    One that ran before training, or between phases, counts only if it can be run again: a user's, at the start.
    """
    read = {gate.stage for gate in gates_of(graph, name) if not graph.stages[gate.stage].fills_replay}
    found = read.union(*(graph.sources[other] for other in read))
    timings = ("loop", "end", graph.timing[name])
    return [
        other
        for other in graph.order
        if other in found
        and (graph.timing[other] in timings or (graph.timing[other] == "start" and graph.stages[other].is_users))
    ]


def testers_of(graph: Graph, name: str) -> list[str]:
    """The stages that must have taken the policy which `name` ships: those that its gates read or, if there are
    none, the simulations that it needs."""
    read = {gate.stage for gate in gates_of(graph, name) if not graph.stages[gate.stage].fills_replay}
    trials = {o for o in graph.sources[name] if graph.stages[o].simulates and graph.timing[o] == graph.timing[name]}
    return [other for other in graph.order if other in (read or trials)]


def phase_followed(graph: Graph, name: str, phase_number: int) -> str:
    """The phase whose settings a stage sees. A final test that gates a shipment sees the last one's even if training
    never got there, since passing on an easier simulator says nothing about the real one."""
    is_final_test = graph.timing[name] == "end" and name != graph.main_evaluation
    if is_final_test and any(name in judges_of(graph, other) for other in graph.order if graph.stages[other].ships):
        return graph.phases[-1]
    return graph.phases[max(0, phase_number)]


def untested_shipments(graph: Graph) -> Iterator[str]:
    """One message for each way in which a stage would ship another policy than its gates judged."""
    for name in (name for name in graph.order if graph.stages[name].ships):
        for gate in gates_of(graph, name):
            if graph.stages[gate.stage].is_phase and gate.key == _OF_THE_LEARNER:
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
