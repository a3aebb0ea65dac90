"""Finding the mistakes in a form that has to wait for its turn.

Nothing here builds a simulator or imports a user's code, since a run that is training may be using the same rig.
Whatever needs that is found when the flow run starts.
"""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from prefect.client.schemas.objects import FlowRun

from dqn_core.runs.workspace import Workspace
from dqn_core.spec.edges import texts_in
from dqn_core.spec.model import AS_STATED, Spec
from dqn_core.spec.reading.load import check_spec, merged_document
from dqn_core.spec.resuming import change_spec
from dqn_core.sweeps.grid import combinations
from dqnflow.orchestration.deployments import DEFAULT_SPEC, form_overrides, refuse_taken_name
from dqnflow.orchestration.titles import typed_name
from dqnflow.presets import PRESETS


def check_form(workspace: Workspace, deployment: str, flow_run: FlowRun, ahead: Sequence[FlowRun]) -> None:
    """Raise the `InputError` that the flow run is sure to end with, whatever the flow runs `ahead` of it do."""
    form, name = flow_run.parameters, _name_in(flow_run)
    source = str(form.get("spec", DEFAULT_SPEC)).strip()
    if deployment == "sweep":
        for values in combinations(form.get("grid") or {}, form.get("variants") or []):
            _check_spec(workspace, source, {**(form.get("overrides") or {}), **values})
        return
    changes = form_overrides(form)
    exists = bool(name) and workspace.has(name)
    if deployment == "train" and not (exists and form.get("resume_if_exists")):
        if exists and form.get("name"):
            refuse_taken_name(name)
        _check_spec(workspace, source, changes)
    elif exists:
        record = workspace.run(name).record()
        queued = [other for other in ahead if other.state and other.state.is_scheduled() and _name_in(other) == name]
        will_change = any(other.parameters.get("overrides") for other in queued)
        if deployment != "evaluate" and source in (DEFAULT_SPEC, record.get("source")) and not will_change:
            changes = {key: value for key, value in changes.items() if key.partition(".")[0] != "init"}
            change_spec(Spec.model_validate(record["spec"]), changes)
    elif not any(_may_create(other, name) for other in ahead):
        workspace.run(name)


def _name_in(flow_run: FlowRun) -> str:
    return str(flow_run.parameters.get("name") or "").strip() or typed_name(flow_run) or ""


def _may_create(flow_run: FlowRun, name: str) -> bool:
    """Whether a flow run may yet create the run. The names of a sweep's runs start with its own, or its spec's."""
    form = flow_run.parameters
    if form.get("grid") or form.get("variants"):
        return name.lower().startswith((form.get("name") or Path(form["spec"]).stem[:1]).strip().lower())
    return _name_in(flow_run) == name


def _check_spec(workspace: Workspace, source: str, overrides: Mapping[str, Any]) -> None:
    spec = check_spec(merged_document(source, overrides, PRESETS, workspace.home), source, AS_STATED)
    names_a_module = any(":" in text for text in texts_in(spec.to_json() | {"description": None, "storage": None}))
    if spec.env.id and not names_a_module:  # which could register the id
        from dqn_core.envs.registry import find_registration

        find_registration("", spec.env.id, None)
