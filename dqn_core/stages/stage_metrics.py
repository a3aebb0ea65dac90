"""Logging the metrics of a stage that has ended."""

import logging
from collections.abc import Mapping

from dqn_core.session.session import Session
from dqn_core.stages.records import Job

logger = logging.getLogger(__name__)


def record_stage_metrics(session: Session, job: Job, metrics: Mapping[str, float]) -> dict[str, float]:
    """Return what was logged. A metric has one point a step, so a user's second one goes under its stage's name."""
    logged = session.revise(job.step, metrics) if job.name in session.stages.outdated else {}
    logged |= session.record(job.step, metrics)
    for name in [name for name in metrics if name not in logged and session.spec.pipeline[job.name].is_users]:
        if metrics[name] != session.latest_metrics.get(name):
            renamed = session.record(job.step, {f"{job.name}/{name}": metrics[name]})
            logger.warning(
                "Stage '%s' logged '%s' = %g, which already has a point at step %s. It is %s. Give each stage's "
                "metrics names of their own.",
                *(job.name, name, metrics[name], f"{job.step:,}"),
                f"kept as '{job.name}/{name}'" if renamed else "dropped",
            )
            logged |= renamed
    return logged
