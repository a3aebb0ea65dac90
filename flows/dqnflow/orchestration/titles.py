"""What a flow run is called. Prefect makes a name up unless one is typed, and does not say which it did."""

import re
from typing import Any, cast

from coolname.data import config
from prefect.client.schemas.objects import FlowRun

_MADE_UP_BY_THE_FORM = re.compile(
    "(Awesome|Ergonomic|Fantastic|Generic|Gorgeous|Handcrafted|Handmade|Incredible|Intelligent|Licensed|Practical|"
    r"Refined|Rustic|Sleek|Small|Tasty|Unbranded)-[A-Z]\S*"
)
_SERVERS_WORDS = {word for part in cast(dict[str, Any], config).values() for word in part.get("words", ())}


def typed_name(flow_run: FlowRun) -> str | None:
    """What was typed as the Run Name, in the characters that a run's name may have."""
    name, words = flow_run.name, flow_run.name.split("-")
    is_made_up = _MADE_UP_BY_THE_FORM.fullmatch(name) or (len(words) == 2 and _SERVERS_WORDS.issuperset(words))
    if is_made_up or flow_run.auto_scheduled or name == _unnamed(flow_run):
        return None
    return re.sub(r"[^\w.=+-]+", "-", name)[:100].strip(".=+-") or None


def title(deployment: str, flow_run: FlowRun) -> str:
    """The title of a flow run that has yet to start, or that fails before it has a run."""
    name = str(flow_run.parameters.get("name") or "").strip()
    if deployment in ("evaluate", "sweep"):
        return flow_run.name if typed_name(flow_run) else f"{deployment} {name or flow_run.parameters.get('spec')}"
    return name or (flow_run.name if typed_name(flow_run) else _unnamed(flow_run))


def _unnamed(flow_run: FlowRun) -> str:
    return f"train {flow_run.parameters.get('spec', 'cartpole')}"
