"""What each stage of a pipeline does."""

import logging
import time
from collections.abc import Callable

from dqn_core.config.pipeline import Stage
from dqn_core.config.spec import with_arguments
from dqn_core.errors import CorruptError, DqnflowError, RunError, Stopped
from dqn_core.references import resolve
from dqn_core.reports import evaluation
from dqn_core.reports.gif import CannotRender, record_gif
from dqn_core.runs.context import StageContext
from dqn_core.runs.session import Session
from dqn_core.seeds import derive_seed
from dqn_core.training.probe import average_max_q

logger = logging.getLogger(__name__)


def prefill(session: Session, stage: Stage) -> None:
    session.train_until(session.trainer.prefill)


def train_epoch(session: Session, stage: Stage) -> None:
    session.train_until(session.schedule.epoch_end(session.trainer.prefill))
    session.monitor.log_time_split()


def evaluate(session: Session, stage: Stage) -> None:
    """The pipeline's first `evaluate` stage logs to `eval/` and picks the best policy. Others log under
    their own names."""
    spec, step, name = session.spec, session.step, session.stage
    is_main = name == next(key for key, other in spec.pipeline.items() if other.task == "evaluate")
    policy = session.policy()
    metrics = {}
    if session.probe_sha256:
        try:
            metrics["avg_max_q"] = average_max_q(session.run.probe_path, policy)
        except CorruptError as error:
            logger.warning("%s There will be no avg_max_q.", error)
    if spec.env.name:
        options = with_arguments(spec.eval, stage.arguments)
        with session.control.interruptible():
            result = evaluation.evaluate(policy, options, derive_seed(spec.seed, "eval", step), _watch(session))
        metrics |= result.metrics()
        logger.info("Step %s: %s scored %.2f over %s.", f"{step:,}", name, result.return_mean, result.count)
        if is_main:
            session.keeper.offer_best(result.return_mean)
            session.trainer.scores.add_evaluation(result.return_mean)
            session.keeper.save_if_due(session.figures())
    session.record(step, {f"{'eval' if is_main else name}/{key}": value for key, value in metrics.items()})


def render_gif(session: Session, stage: Stage) -> None:
    spec, step = session.spec, session.step
    if not spec.env.name:
        logger.info("No GIF: this run has no simulator.")
        return
    path = session.run.artifacts_path / "gifs" / f"{session.stage}-{step:09d}.gif"
    options, seed = with_arguments(spec.gif, stage.arguments), derive_seed(spec.seed, "gif", step)
    try:
        with session.control.interruptible():
            record_gif(session.policy(), path, options, spec.eval, seed, _watch(session))
    except CannotRender as error:
        logger.warning("No GIF: %s", error)


def report(session: Session, stage: Stage) -> None:
    session.draw_curve()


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


def _watch(session: Session) -> Callable[[object], None]:
    def watch(_: object) -> None:
        session.control.check()
        session.report_progress()

    return watch


_BUILT_IN = {task.__name__: task for task in (prefill, train_epoch, evaluate, render_gif, report)}


def run_stage(session: Session, name: str) -> None:
    """One attempt at a stage."""
    stage, clock = session.spec.pipeline[name], session.trainer.clock
    mark = clock.charge("orchestration", session.handed_over_at)
    session.control.check()
    try:
        _BUILT_IN.get(stage.task, user_stage)(session, stage)
    except (DqnflowError, Stopped):
        raise
    except (Exception, SystemExit) as error:
        if stage.trains:
            raise
        raise RunError(f"Stage '{name}' failed with {type(error).__name__}: {error}") from error
    finally:
        session.handed_over_at = time.perf_counter() if stage.trains else clock.charge("stages", mark)
