"""A sweep's page in Prefect: a table of its runs, and a link to their comparison."""

from collections.abc import Mapping

from prefect.client.orchestration import SyncPrefectClient

from dqn_core.sweeps.run_status import RunStatus, RunStatuses
from dqn_core.sweeps.sweep import Sweep
from dqn_core.text.markdown import as_markdown, markdown_table
from dqnflow.orchestration.flow_page import FlowPage, log_to_page, mlflow_root, mlflow_run_url
from dqnflow.serving.addresses import mlflow_page
from dqnflow.sweeps.driver import SweepStop

_HEADER = ("Run", "State", "Step", "Last evaluation", "Best", "Curves")


class SweepPage(FlowPage):
    def __init__(self, sweep: Sweep, stop: SweepStop) -> None:
        super().__init__(stop.request)
        self._sweep = sweep

    def update(self, client: SyncPrefectClient, is_last: bool) -> None:
        statuses, runs = RunStatuses(self._sweep.workspace), self._sweep.record()["runs"]
        found = {name: statuses.of(name, entry["mirror"]) for name, entry in runs.items()}
        parts, card = [markdown_table(_HEADER, (self._row(*run) for run in found.items()))], ["Scores and links"]
        for name, status in found.items():
            if status and False in (status.outcome.requirements_passed, status.outcome.gate_passed):
                parts.append(f"`{name}`: {as_markdown(' '.join(status.outcome.sentences()))}")
        if url := self._comparison_url([_links(status) for status in found.values() if status]):
            card.append(link := f"[Compare them in MLflow]({url})")
            parts.insert(0, f"{link}, or with their seeds as samples by `dqnflow compare {self._sweep.name}`.")
            if is_last:
                log_to_page(client, self.id, f"Compare these runs in MLflow: {url}")
        self.show(client, "runs", "\n\n".join(parts), "\n\n".join(card))

    def _comparison_url(self, links: list[Mapping[str, str]]) -> str | None:
        if not (tracked := [each for each in links if "mlflow_experiment_id" in each]):
            return None
        runs = [each["mlflow_run_id"] for each in tracked]
        experiments = sorted({each["mlflow_experiment_id"] for each in tracked})
        return mlflow_page(mlflow_root(self._sweep.workspace), "compare-runs", runs=runs, experiments=experiments)

    def _row(self, name: str, status: RunStatus | None) -> tuple[str, ...]:
        if status is None:
            return f"`{name}`", "waiting", "", "", "", ""
        summary, links, result = status.summary, _links(status), status.outcome.result
        page, curves = links.get("prefect_flow_run_url"), mlflow_run_url(self._sweep.workspace, links)
        scores = summary.get("eval_return"), (summary.get("best") or {}).get("return_mean")
        return (
            f"[`{name}`]({page})" if page else f"`{name}`",
            f"{status.state}, **{result}**" if result else status.state,
            f"{status.step:,}",
            *("" if score is None else f"{score:,.2f}" for score in scores),
            f"[MLflow]({curves})" if curves else "",
        )


def _links(status: RunStatus) -> Mapping[str, str]:
    return status.remote[1].tracking if status.remote else status.summary
