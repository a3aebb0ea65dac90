"""Score the present policy."""

import logging

from dqn_core.config.pipeline import Stage
from dqn_core.config.spec import with_arguments
from dqn_core.diagnostics.probe import average_max_q
from dqn_core.errors import CorruptError
from dqn_core.pipeline.session import Session
from dqn_core.policy import evaluation
from dqn_core.seeds import derive_seed

logger = logging.getLogger(__name__)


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
            result = evaluation.evaluate(
                policy, options, derive_seed(spec.seed, "eval", step), lambda _: session.keep_responsive()
            )
        metrics |= result.metrics()
        logger.info("Step %s: %s scored %.2f over %s.", f"{step:,}", name, result.return_mean, result.count)
        if is_main:
            session.saved_policies.offer_best(result.return_mean)
            session.scores.add_evaluation(result.return_mean)
            session.saved_policies.save_if_due(session.figures())
    session.record(step, {f"{'eval' if is_main else name}/{key}": value for key, value in metrics.items()})
