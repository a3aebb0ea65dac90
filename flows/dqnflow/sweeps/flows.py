"""The flows of sweeps: the one behind the `sweep` deployment, and the one that a work pool runs."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Annotated, Any
from uuid import UUID

from prefect import flow
from prefect.client.schemas.objects import State
from prefect.runtime import flow_run
from prefect.states import Cancelled, Completed, Failed
from pydantic import Field

from dqn_core.errors import DqnflowError, Stopped
from dqn_core.processes.stopping import BUDGET_SPENT, StopControl
from dqn_core.runs.workspace import Workspace
from dqnflow.display import showing_notices
from dqnflow.launch import Launcher, Orchestrate
from dqnflow.orchestration.flow_page import REQUIREMENTS_FAILED, final_state, this_flow_run
from dqnflow.orchestration.pipeline import in_this_flow, logs_in_prefect
from dqnflow.orchestration.titles import title
from dqnflow.sweeps.driver import run_sweep
from dqnflow.sweeps.members import Request
from dqnflow.sweeps.page import SweepPage
from dqnflow.sweeps.pool import FLOW_NAME, planned_stop, require_shared_mlflow

if TYPE_CHECKING:
    from dqn_core.session.session import Session
    from dqn_core.stages.calls import Tasks


@flow(name="dqnflow-sweep", flow_run_name=lambda: title("sweep", this_flow_run()), persist_result=False)
def sweep_flow(
    spec: str,
    grid: dict[str, list[Any]] | None = None,
    variants: list[dict[str, Any]] | None = None,
    name: str | None = None,
    overrides: dict[str, Any] | None = None,
    jobs: Annotated[int, Field(ge=1)] | None = None,
    budget_hours: Annotated[float, Field(gt=0)] | None = None,
    pool: str | None = None,
) -> State[Any]:
    """Train one run for each combination of settings. The same parameters again resume what is unfinished.

    Args:
        spec: What to train: a built-in preset, or the path of a YAML file.
        grid: Dotted keys and their values, such as {"seed": [0, 1, 2]}. Every combination becomes a run.
        variants: Settings that go together, such as [{"agent.double": true}, {"agent.n_step": 5}]. Each is run
            with the whole grid.
        name: The sweep's name, with which its runs' names start. Empty: it derives from the other settings.
        overrides: Dotted keys for all runs, such as {"stop.steps": 20000}.
        jobs: How many runs train at a time. Empty: one, or all of them on a work pool.
        budget_hours: Stop at checkpoints after this many hours, ready to go on next time.
        pool: Send the runs to this work pool. They need storage.mirror and a shared MLflow server.
    """
    try:
        workspace = Workspace()
        request = Request(
            spec=spec.strip(),
            grid=grid or {},
            variants=variants or [],
            overrides=overrides or {},
            name=(name or "").strip() or None,
            jobs=jobs,
            pool=(pool or "").strip() or None,
            budget_seconds=None if budget_hours is None else budget_hours * 3600,
        )
        with showing_notices(), logs_in_prefect():
            result = run_sweep(workspace, request, SweepPage)
    except DqnflowError as error:
        return Failed(message=str(error))
    finished = sum(run["state"] == "finished" for run in result["runs"])
    message = f"Sweep '{result['name']}': {finished} of {len(result['runs'])} runs are finished."
    results = Counter(run["result"] for run in result["runs"] if run["result"])
    message += f" Of these, {', '.join(f'{what} in {count}' for what, count in results.items())}." if results else ""
    if result["state"] == "failed":
        failed = (run["name"] for run in result["runs"] if run["state"] in ("failed", "crashed"))
        return Failed(message=f"{message} Failed: {', '.join(failed)}.")
    if result["passed"] is False:
        return Failed(name=REQUIREMENTS_FAILED, message=message)
    as_planned = result["state"] == "finished" or result["reason"] == BUDGET_SPENT
    return Completed(message=message) if as_planned else Cancelled(message=message)


@contextmanager
def _in_pooled_flow(workspace: Workspace, control: StopControl) -> Iterator[Orchestrate]:
    """Orchestrate as `in_this_flow` does, but record pruning or the sweep's budget as the reason of a stop."""
    with in_this_flow(workspace, control) as run_pipeline:

        def orchestrate(session: "Session", tasks: "Tasks") -> object:
            try:
                return run_pipeline(session, tasks)
            except Stopped as stop:
                raise Stopped(planned_stop(UUID(flow_run.id)) or str(stop)) from None

        yield orchestrate


@flow(name=FLOW_NAME, persist_result=False, retries=0)
def pooled_run(name: str, mirror: str, overrides: dict[str, Any], links: dict[str, str]) -> State[Any]:
    """Pull a run into the worker's own workspace, `DQNFLOW_HOME`, and go on with it."""
    try:
        require_shared_mlflow("in this worker's environment")
        # On the CPU, this run would differ from the sweep's others.
        launcher = Launcher(Workspace(), owns_process=True, orchestrator=_in_pooled_flow, insists_on_gpu=True)
        with showing_notices():
            run = launcher.resume(name, overrides, mirror=mirror, links=links)
    except DqnflowError as error:
        return Failed(message=str(error))
    return final_state(run, *run.recorded_state())
