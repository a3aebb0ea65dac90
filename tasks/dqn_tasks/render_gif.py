"""Record an episode of a policy as a GIF."""

import logging

from dqn_core.policy.gif import CannotRender, record_gif
from dqn_core.seeds import derive_seed
from dqn_core.stages.calls import Call, Result

logger = logging.getLogger(__name__)


def render_gif(call: Call) -> Result:
    spec = call.spec
    if not spec.env.name:
        logger.info("No GIF: this run has no simulator.")
        return Result()
    options = call.checked_arguments()
    policy = call.policy(call.checkpoint)
    file = f"gifs/{call.file_stem}.gif"
    path, seed = call.run.artifacts_path / file, derive_seed(spec.seed, "gif", call.step)
    try:
        recording = record_gif(policy, path, options, spec.eval, seed, lambda _: call.on_progress())
    except CannotRender as error:
        logger.warning("No GIF: %s", error)
        return Result()
    return Result({"file": file, "return": recording.score, "step": call.policy_step})
