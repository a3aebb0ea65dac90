"""Telling Prefect about the deployments, without touching what a user has set on them."""

from typing import Any
from uuid import UUID

from prefect import Flow
from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.actions import DeploymentUpdate
from prefect.exceptions import ObjectNotFound

from dqnflow.orchestration import deployments
from dqnflow.presets import PRESETS
from dqnflow.sweeps.flows import sweep_flow

_SPEC_CHOICES = [
    {"title": "Preset", "type": "string", "enum": list(PRESETS)},
    {"title": "YAML file", "type": "string"},
]


def flows() -> dict[str, Flow[..., Any]]:
    return {
        "train": deployments.train,
        "resume": deployments.resume,
        "evaluate": deployments.evaluate,
        "sweep": sweep_flow,
    }


def form(flow: Flow[..., Any]) -> dict[str, Any]:
    """The schema from which Prefect draws a run form, and against which it checks parameters."""
    schema = flow.parameters.model_dump_for_openapi()
    fields = {name: dict(field) for name, field in schema["properties"].items()}
    for field in fields.values():
        # `int | None` is drawn as two tabs, with the input behind one. An optional `int` takes null as well.
        if len(kinds := [kind for kind in field.get("anyOf", ()) if kind != {"type": "null"}]) == 1:
            del field["anyOf"]
            field |= kinds[0]
        if "default" in field and field["default"] is None:
            del field["default"]
    if "spec" in fields:
        fields["spec"].pop("type", None)
        fields["spec"]["anyOf"] = _SPEC_CHOICES
    return schema | {"properties": fields}


def register(client: SyncPrefectClient) -> dict[UUID, str]:
    """Create or update the deployments, and return their names by id.

    Prefect's `serve` would delete schedules and defaults that were set in the UI.
    """
    registered = {}
    for name, flow in flows().items():
        ours: dict[str, Any] = {
            "description": (flow.description or "").partition("Args:")[0].strip(),
            "entrypoint": f"{flow.fn.__module__}.{flow.fn.__name__}",
            "parameter_openapi_schema": form(flow),
            "enforce_parameter_schema": True,
        }
        try:
            found = client.read_deployment_by_name(f"{deployments.FLOW_NAME}/{name}")
        except ObjectNotFound:
            flow_id = client.create_flow_from_name(deployments.FLOW_NAME)
            registered[client.create_deployment(flow_id, name, **ours)] = name
            continue
        if any(getattr(found, key) != value for key, value in ours.items()):
            client.update_deployment(found.id, DeploymentUpdate(**ours))
        registered[found.id] = name
    return registered
