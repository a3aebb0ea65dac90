"""Which conditions gate a stage that ships a policy, which stages' figures they read, and its files' names."""

import re

from dqn_core.spec.edges import Condition
from dqn_core.spec.graph import Graph


def gates_of(graph: Graph, name: str) -> list[Condition]:
    """The conditions of a stage and of those that it needs, leaving out the ones that only let training go on."""
    path = [other for other in graph.order if other == name or other in graph.sources[name]]
    timings = ("loop", "end", graph.timing[name])
    return [gate for other in path if graph.timing[other] in timings for gate in graph.conditions[other]]


def shipping_guards(graph: Graph) -> set[str]:
    """The stages at the end whose gates decide whether a policy ships there."""
    at_end = {name for name in graph.order if graph.timing[name] == "end"}
    paths = {other for name in at_end if graph.stages[name].ships for other in (name, *graph.sources[name])}
    return {name for name in paths & at_end if graph.conditions[name]}


def judges_of(graph: Graph, name: str) -> list[str]:
    """The stages whose outputs a stage's gates read, and all that these were worked out from.

    A stage that ran before training, or between phases, counts only if it can be run again: a fit, or a user's
    at the start.
    """
    read = {gate.stage for gate in gates_of(graph, name) if not graph.stages[gate.stage].fills_replay}
    found = read.union(*(graph.sources[other] for other in read))
    timings = ("loop", "end", graph.timing[name])
    repeatable = {other for other in found if graph.stages[other].is_users or graph.stages[other].fits}
    return [
        other
        for other in graph.order
        if other in found
        and (graph.timing[other] in timings or (graph.timing[other] == "start" and other in repeatable))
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


def export_name(stem: str, format: str) -> str:
    """The name of an export's file. MATLAB calls a function by that, so for `m` it is an identifier."""
    if format == "m":
        stem = re.sub(r"^(?=[^A-Za-z])", "x", re.sub(r"\W", "_", stem[-62:], flags=re.ASCII))
    return f"{stem}.{format}"
