"""Drawing a pipeline, as text and as Mermaid."""

import json
import re

from dqn_core.spec.graph import Graph
from dqn_core.spec.model import Spec
from dqn_core.spec.reading.merging import flatten
from dqn_core.spec.stage_specs import phase_spec
from dqn_core.text.safe_text import printable

_ENTITIES = {'"': "#quot;", "<": "#lt;", ">": "#gt;"}
# Within a label Mermaid reads HTML, Markdown, KaTeX, icons (`fa:fa-user`), and its own comments and directives.
_MARKUP = re.compile(r"""["<>#&`*~$%\\]|(?<![^\W_])_|_(?![^\W_])|:(?=\S)|(?<=\])\(|(?<=direction)\s""")


def _timing(name: str, spec: Spec, graph: Graph) -> str:
    stage, timing = spec.pipeline[name], graph.timing[name]
    if timing == "between":
        return f"once, before {next(phase for phase in graph.phases if name in graph.ancestors[phase])}"
    if timing != "loop":
        return f"at the {timing}"
    if stage.is_phase:
        number = f"phase {graph.phases.index(name) + 1}, " if len(graph.phases) > 1 else ""
        return f"{number}every {phase_spec(spec, name).epoch_steps:,} steps"
    phases = graph.phases_of(name)
    if stage.every:
        return f"every {stage.every:,} steps" + ("" if phases == graph.phases else f" of {' and '.join(phases)}")
    repeating = [need for need in graph.needs[name] if graph.timing[need] == "loop"]
    if len(graph.phases) > 1 and set(repeating) & set(graph.phases):
        repeating = [f"epoch of {' and '.join(phases)}", *(need for need in repeating if need not in graph.phases)]
    return f"after each {' and '.join(repeating) or 'epoch'}"


def _details(name: str, spec: Spec, graph: Graph) -> list[str]:
    stage, lines = spec.pipeline[name], []
    if stage.settings:
        lines.append("set " + ", ".join(f"{key}={json.dumps(v)}" for key, v in flatten(stage.settings).items()))
    if stage.until:
        rules = stage.until.model_dump(exclude_none=True, exclude={"window"})
        lines.append("until " + " or ".join(f"{rule} {value:,.10g}" for rule, value in rules.items()))
    if stage.has_requirements:
        stated = stage.arguments["requirements"]
        lines += (f"requires {each}" for each in (stated if isinstance(stated, list) else [stated]))
    if conditions := graph.conditions[name]:
        lines.append("when " + " and ".join(each.text for each in conditions))
    if stage.for_each:
        grid = " × ".join(f"{len(values)} {key}" for key, values in stage.for_each.items())
        lines.append(f"for each of {len(stage.combinations)}: {grid}")
    if stage.background:
        lines.append("in the background")
    return [printable(line) for line in lines]


def _as_label(text: str) -> str:
    return _MARKUP.sub(lambda found: _ENTITIES.get(found[0], f"#{ord(found[0])};"), text)


def as_text(spec: Spec) -> str:
    graph = spec.graph
    rows: list[tuple[str, str, str, str]] = []
    for name in graph.order:
        needs = f"{', '.join(graph.needs[name])} ->" if graph.needs[name] else ""
        rows.append((needs, name, spec.pipeline[name].task, _timing(name, spec, graph)))
        rows += [("", "", "", line) for line in _details(name, spec, graph)]
    left, names, tasks = (max(len(row[column]) for row in rows) for column in range(3))
    return "\n".join(f"  {a:>{left}} {b:<{names}}  {c:<{tasks}}  {d}" for a, b, c, d in rows)


def as_mermaid(spec: Spec) -> str:
    """A gate is a hexagon, and a fan-out has double sides."""
    graph = spec.graph
    # Numbered ids, because names such as `end` are Mermaid keywords.
    ids = {name: f"s{number}" for number, name in enumerate(graph.order)}
    nodes = []
    for name, node in ids.items():
        stage = spec.pipeline[name]
        left, right = ("{{", "}}") if graph.conditions[name] else ("[[", "]]") if stage.for_each else ("[", "]")
        lines = (_as_label(line) for line in (name, _timing(name, spec, graph), *_details(name, spec, graph)))
        nodes.append(f'  {node}{left}"{"<br/>".join(lines)}"{right}')
    edges = [f"  {ids[need]} --> {node}" for name, node in ids.items() for need in graph.needs[name]]
    return "\n".join(["flowchart LR", *nodes, *edges])
