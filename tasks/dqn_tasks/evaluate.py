"""Score a policy."""

import logging

from dqn_core.diagnostics.probe import average_max_q
from dqn_core.errors import CorruptError
from dqn_core.policy import evaluation
from dqn_core.seeds import derive_seed
from dqn_core.stages.calls import Call, Result

logger = logging.getLogger(__name__)


def evaluate(call: Call) -> Result:
    """The main evaluation logs to `eval/`, and others under their own names. All combinations get the same seeds."""
    options = call.checked_arguments()
    policy = call.policy(call.checkpoint)
    scores = {}
    if call.has_probe:
        try:
            scores["avg_max_q"] = average_max_q(call.run.probe_path, policy)
        except CorruptError as error:
            logger.warning("%s There will be no avg_max_q.", error)
    if call.spec.env.name:
        # A plant's episodes differ more than bptt's policies do, so only equal ones show which is the best.
        seed = derive_seed(call.spec.seed, "eval", 0 if call.spec.learns_through_plant else call.step)
        if call.stage.checkpoint:  # on the episodes that chose it, the best policy would score too well
            seed = derive_seed(seed, "test")
        result = evaluation.evaluate(policy, options, seed, lambda _: call.on_progress())
        scores |= result.metrics()
        played = result.count + (f", with {scores['success_rate']:.0%} success" if "success_rate" in scores else "")
        logger.info("Step %s: %s scored %.2f over %s.", f"{call.step:,}", call.label, result.return_mean, played)
    prefix = "eval" if call.name == call.trained.graph.main_evaluation else call.name
    return Result({**scores, "step": call.policy_step}, {f"{prefix}/{key}": value for key, value in scores.items()})
