"""Record an episode of the present policy as a GIF."""

import logging

from dqn_core.config.pipeline import Stage
from dqn_core.config.spec import with_arguments
from dqn_core.pipeline.session import Session
from dqn_core.policy.gif import CannotRender, record_gif
from dqn_core.seeds import derive_seed

logger = logging.getLogger(__name__)


def render_gif(session: Session, stage: Stage) -> None:
    spec, step = session.spec, session.step
    if not spec.env.name:
        logger.info("No GIF: this run has no simulator.")
        return
    path = session.run.artifacts_path / "gifs" / f"{session.stage}-{step:09d}.gif"
    options, seed = with_arguments(spec.gif, stage.arguments), derive_seed(spec.seed, "gif", step)
    try:
        with session.control.interruptible():
            record_gif(session.policy(), path, options, spec.eval, seed, lambda _: session.keep_responsive())
    except CannotRender as error:
        logger.warning("No GIF: %s", error)
