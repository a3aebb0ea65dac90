"""A run's page in Prefect: its progress, its scores, its verdict, and the link to MLflow.

A page that is opened before the run starts shows no artifacts until it is reloaded. Its log is live, so progress and
the link go there too.
"""

import time
from typing import TYPE_CHECKING, Any, Self

from prefect.client.orchestration import SyncPrefectClient
from prefect.settings import get_current_settings

from dqn_core.runs.outcome import RunOutcome
from dqn_core.runs.workspace import Workspace
from dqn_core.text.safe_text import without_passwords
from dqnflow.display import describe, progress_figures
from dqnflow.orchestration.flow_page import FlowPage, label_flow_run, log_to_page, mlflow_run_url
from dqnflow.orchestration.verdict_artifact import verdict_artifact

if TYPE_CHECKING:
    from dqn_core.session.session import Session
    from dqn_core.training.monitor import Progress

_LOG_SECONDS = (10.0, 600.0)


class RunPage(FlowPage):
    def __init__(self, workspace: Workspace, session: "Session", *, has_work: bool) -> None:
        super().__init__(session.control.request, session.control.seconds_left)
        self._workspace, self._session, self._has_work = workspace, session, has_work
        self._progress: Progress | None = None
        self._began = self._log_due = time.monotonic()
        self.is_finished = False
        """Whether all stages are done, so that the run's verdict stands."""

    def __enter__(self) -> Self:
        session, root = self._session, without_passwords(get_current_settings().ui_url or "").rstrip("/")
        # A start that finds nothing to do has an empty page, so the run keeps the link to the one where it trained.
        if self._has_work or "prefect_flow_run_id" not in session.run.tracking():
            url = f"{root}/runs/flow-run/{self.id}"
            session.run.update_tracking(prefect_flow_run_id=str(self.id), prefect_flow_run_url=url)
        session.on_progress.append(self._note)
        return super().__enter__()

    def link_late(self) -> None:
        """Add the link to MLflow once the tracker is done: a short run is over before MLflow has given it an id."""
        if "mlflow" not in self._shown:
            self.update_again()

    def _note(self, progress: "Progress") -> None:
        self._progress = progress

    def update(self, client: SyncPrefectClient, is_last: bool) -> None:
        session = self._session
        if not self._shown:
            label_flow_run(self._workspace, session.run.name)
        progress, total = None if is_last else self._progress, session.phase.max_run_steps
        summary = session.last_checkpoint.manifest["summary"]
        step = max(summary["step"], progress.step if progress else 0)
        if total:
            lines = [f"{min(step, total):,} of {total:,} steps", *(progress_figures(progress) if progress else ())]
            self.show(client, "progress", min(100.0, round(100 * step / total, 1)), "\n\n".join(lines))
        self.show(client, "scores", *self._scores(summary))
        if self.is_finished and (outcome := RunOutcome(summary["stages"])).sentences():
            self.show(client, "verdict", *verdict_artifact(outcome))
        else:
            self.remove(client, "verdict")
        if url := mlflow_run_url(self._workspace, session.run.tracking()):
            if "mlflow" not in self._shown:
                log_to_page(client, self.id, f"This run in MLflow: {url}")
            link = f"[Open this run in MLflow]({url})"
            self.show(client, "mlflow", link, link)
        if progress and (now := time.monotonic()) >= self._log_due:
            log_to_page(client, self.id, f"{progress.stage}  {describe(progress)}")
            shortest, longest = _LOG_SECONDS
            self._log_due = now + min(max((now - self._began) / 10, shortest), longest)

    def _scores(self, summary: dict[str, Any]) -> tuple[str, str]:
        """The Markdown of the scores' artifact, and the text of its card."""

        def score(value: float | None) -> str:
            return "none yet" if value is None else f"{value:,.2f}"

        best = summary["best"]
        rows = {
            "Last checkpoint": f"step {summary['step']:,}",
            "Episodes": f"{summary['episodes']:,}",
            "Average training return": score(summary["average_return"]),
            "Last evaluation": score(summary["eval_return"]),
            "Best evaluation": f"{score(best['return_mean'])} at step {int(best['step']):,}" if best else score(None),
        }
        table = "".join(f"| {name} | {value} |\n" for name, value in rows.items())
        card = f"Last {rows['Last evaluation']}\n\nBest {score(best['return_mean'])}" if best else "No evaluation yet"
        return f"| Run | `{self._session.run.name}` |\n|---|---|\n{table}", card
