"""The flows behind the deployments. Their parameters are the run forms, and their docstrings the forms' text."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, NoReturn

import httpx
from prefect import flow, get_client, get_run_logger
from prefect.artifacts import create_markdown_artifact
from prefect.client.schemas.objects import FlowRun, State
from prefect.runtime import flow_run
from prefect.states import Completed, Failed
from pydantic import Field

from dqn_core.errors import DqnflowError, InputError
from dqn_core.runs.run import Run
from dqn_core.runs.workspace import Workspace
from dqn_core.spec.resuming import without_earlier_values
from dqnflow.launch import Launcher, find_or_create_run, read_spec
from dqnflow.orchestration.flow_page import RUN_LABEL, end_flow, label_flow_run, this_flow_run
from dqnflow.orchestration.pipeline import in_this_flow
from dqnflow.orchestration.titles import title, typed_name

FLOW_NAME = "dqnflow"
DEFAULT_SPEC = "cartpole"
_KEYS_OF_FIELDS = {
    "env_id": "env.id",
    "steps": "stop.steps",
    "seed": "seed",
    "learning_rate": "optimizer.lr",
    "episodes": "eval.episodes",
}

Steps = Annotated[int, Field(gt=0)]
Positive = Annotated[float, Field(gt=0)]


@flow(name=FLOW_NAME, persist_result=False, retries=0)
def train(
    spec: str = DEFAULT_SPEC,
    name: str | None = None,
    env_id: str | None = None,
    steps: Steps | None = None,
    seed: Annotated[int, Field(ge=0)] | None = None,
    learning_rate: Positive | None = None,
    budget_hours: Positive | None = None,
    resume_if_exists: bool = False,
    overrides: dict[str, Any] | None = None,
) -> State[Any]:
    """Train a new run from a preset or a YAML file. A field that is left empty keeps the spec's value.

    Args:
        spec: What to train: a built-in preset, or a YAML file in the workspace.
        name: Names the run everywhere. Empty: a Run Name that you have typed, or else the spec's name with the time.
        env_id: Another Gymnasium simulator, such as ALE/Breakout-v5.
        steps: How many steps to train for, in all.
        seed: Another seed gives an independent run.
        learning_rate: The optimiser's learning rate, such as 0.0003.
        budget_hours: Stop at a checkpoint after this many hours, ready to go on.
        resume_if_exists: If a run of this name exists, carry it on. With a budget, this makes a nightly schedule.
        overrides: Any other keys of the spec, such as {"agent.gamma": 0.95}.
    """

    def work(launcher: Launcher) -> Run:
        workspace, source, this = launcher.workspace, spec.strip(), _stored_flow_run()
        fields = {"env_id": env_id, "steps": steps, "seed": seed, "learning_rate": learning_rate}
        changes = form_overrides(fields | {"overrides": overrides})
        wanted = (name or "").strip() or typed_name(this)
        # Retry keeps the flow run and its labels.
        if isinstance(retried := this.labels.get(RUN_LABEL), str) and workspace.has(retried):
            return _repeat(launcher, retried, changes)
        if wanted and workspace.has(wanted):
            if not resume_if_exists and name:
                refuse_taken_name(wanted)
            if not resume_if_exists:  # flow runs may share a name
                wanted = workspace.new_name(wanted)
            elif _is_source_of(workspace.run(wanted), source, changes, workspace):
                return _repeat(launcher, _name_flow_run(workspace, wanted), changes)
        run, amended = find_or_create_run(
            workspace, source, wanted, changes, workspace.home, resume_if_exists=resume_if_exists
        )
        _name_flow_run(workspace, run.name)
        return launcher.run(run, amended)

    return _launch(budget_hours, work)


@flow(name=FLOW_NAME, persist_result=False, retries=0)
def resume(
    name: str, steps: Steps | None = None, budget_hours: Positive | None = None, overrides: dict[str, Any] | None = None
) -> State[Any]:
    """Carry a run on from its last checkpoint. Runs that train in a terminal are listed here too.

    Args:
        name: The run's name, as `dqnflow ls` shows it.
        steps: A new total number of steps. A higher one extends a finished run.
        budget_hours: Stop at a checkpoint after this many hours, ready to go on.
        overrides: Other keys that may change, such as {"eval.episodes": 30}.
    """

    def work(launcher: Launcher) -> Run:
        changes, this = form_overrides({"steps": steps, "overrides": overrides}), _stored_flow_run()
        wanted = _name_flow_run(launcher.workspace, name.strip())
        is_repeated = this.auto_scheduled or this.run_count > 1
        return _repeat(launcher, wanted, changes) if is_repeated else launcher.resume(wanted, changes)

    return _launch(budget_hours, work)


@flow(name=FLOW_NAME, flow_run_name=lambda: title("evaluate", this_flow_run()), persist_result=False)
def evaluate(
    name: str, episodes: Steps | None = None, checkpoint: str = "best", overrides: dict[str, Any] | None = None
) -> State[Any]:
    """Score a run's policy on fresh episodes. The run is not changed, and may be training.

    Args:
        name: The run's name, as `dqnflow ls` shows it.
        episodes: How many episodes to play. Empty: as many as during training.
        checkpoint: best, last, or the step of an agent that a save rule kept.
        overrides: Other keys for this evaluation, such as {"eval.epsilon": 0.05}.
    """
    from dqn_core.policy.opening import open_policy

    try:
        changes = form_overrides({"episodes": episodes, "overrides": overrides})
        run = Workspace().run(name.strip())
        policy, step = open_policy(run.policy_path(checkpoint.strip()), run.record()["spec"], changes)
        from dqn_core.policy import evaluation
        from dqn_core.seeds import fresh_seed

        result = evaluation.evaluate(policy, policy.spec.eval, fresh_seed())
    except DqnflowError as error:
        return _failed(error)
    message = f"The policy of step {step:,} scored {result.return_mean:,.2f} over {result.count}."
    get_run_logger().info(message)
    episodes_played = enumerate(zip(result.returns, result.lengths, strict=True), 1)
    rows = "".join(f"| {number} | {score:,.6g} | {length:,} |\n" for number, (score, length) in episodes_played)
    create_markdown_artifact(f"{message}\n\n| Episode | Return | Steps |\n|---|---|---|\n{rows}", key="evaluation")
    return Completed(message=message)


def refuse_taken_name(name: str) -> NoReturn:
    raise InputError(f"Run '{name}' already exists. Choose another name, or turn on resume_if_exists.")


def form_overrides(form: Mapping[str, Any]) -> dict[str, Any]:
    """A form's overrides, with those of its fields that were filled in."""
    combined = dict(form.get("overrides") or {})
    for field, key in _KEYS_OF_FIELDS.items():
        value = (form.get(field) or "").strip() or None if field == "env_id" else form.get(field)
        if value is not None and combined.setdefault(key, value) != value:
            raise InputError(f"{key} is {value} in its own field, but {combined[key]} in overrides. Give it once.")
    return combined


def _stored_flow_run() -> FlowRun:
    with get_client(sync_client=True) as client:
        return client.read_flow_run(flow_run.id)


def _is_source_of(run: Run, source: str, changes: dict[str, Any], workspace: Workspace) -> bool:
    """Whether the run was made from `source`. Only names are compared, so that a schedule outlasts an edit of its file
    or a retuned preset. The form's default spec fits any run, since the form cannot show whether it was meant."""
    record = run.record()
    if source == DEFAULT_SPEC:
        if record.get("source", source) != source:
            get_run_logger().info("Run '%s' was made from %s, and goes on as that.", run.name, record["source"])
        return True
    if "source" in record:
        return bool(record["source"] == Path(source).name)
    with suppress(InputError):
        return bool(read_spec(source, changes, workspace.home).env.name == run.status()["env"])
    return True


def _repeat(launcher: Launcher, name: str, changes: dict[str, Any]) -> Run:
    """Resume for a retry or a schedule, whose parameters must not undo a change that was made to the run since."""
    # What a run started from is settled, and is stored in another form than it was given in.
    changes = {key: value for key, value in changes.items() if key.partition(".")[0] != "init"}
    news = without_earlier_values(launcher.workspace.run(name).record(), changes)
    if stale := sorted(changes.keys() - news.keys()):
        get_run_logger().info("The run keeps its later change of %s. Use `resume` to undo it.", ", ".join(stale))
    return launcher.resume(name, news)


def _name_flow_run(workspace: Workspace, name: str) -> str:
    workspace.has(name)  # which refuses a name that no run can have
    # A busy server is no reason not to train, and the page sets the labels again.
    with suppress(httpx.HTTPError), get_client(sync_client=True) as client:
        label_flow_run(workspace, name)
        client.set_flow_run_name(flow_run.id, name)
    return name


def _launch(budget_hours: float | None, work: Callable[[Launcher], Run]) -> State[Any]:
    budget = None if budget_hours is None else budget_hours * 3600
    try:
        run = work(Launcher(Workspace(), budget, owns_process=True, orchestrator=in_this_flow))
    except DqnflowError as error:
        return _failed(error)
    return end_flow(run, *run.recorded_state())


def _failed(error: DqnflowError) -> State[Any]:
    message = " ".join([str(error), *getattr(error, "__notes__", ())])
    get_run_logger().error("%s", message)
    return Failed(message=message)
