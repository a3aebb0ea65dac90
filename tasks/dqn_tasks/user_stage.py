"""Call a user's `module:function`."""

from dqn_core.config.pipeline import Stage
from dqn_core.pipeline.context import StageContext
from dqn_core.pipeline.session import Session
from dqn_core.references import resolve


def user_stage(session: Session, stage: Stage) -> None:
    """Its metrics count only if it succeeds, so a retry doubles none."""
    context = StageContext(
        run_name=session.run.name,
        stage=session.stage,
        step=session.step,
        spec=session.spec,
        artifacts=session.run.artifacts_path,
        metrics=dict(session.latest_metrics),
        policy=session.policy,
    )
    context.artifacts.mkdir(exist_ok=True)
    with session.control.interruptible():
        resolve(stage.task, f"pipeline.{session.stage}.task")(context, **stage.arguments)
    session.record(session.step, context.logged)
