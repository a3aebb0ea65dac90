"""Keeping a run that learns from recorded data alone to the discrete actions in that data.

Nothing corrects the Q value of an action that was never taken, so a max would pick it sooner or later.
"""

import math
from dataclasses import replace

from dqn_core.datasets.sources import Source
from dqn_core.envs.spaces import Spaces, action_elements
from dqn_core.errors import InputError
from dqn_core.spec.model import Spec
from dqn_core.spec.stage_specs import is_always_offline


def with_logged_actions(spec: Spec, spaces: Spaces, sources: list[Source]) -> Spaces:
    """The spaces of a new run that imports the `sources`, which have been checked."""
    if not (spaces.discrete and is_always_offline(spec)):
        return spaces
    taken = {action for source in sources for action in source.actions()}
    restricts = 0 < len(taken) < math.prod(action_elements(spaces.action)[1])
    return replace(spaces, logged=tuple(sorted(taken)) if restricts else None)


def after_change(spec: Spec, spaces: Spaces) -> Spaces:
    """The spaces of a resumed run, which can try every action again if it has gained an online phase."""
    if not spaces.logged or is_always_offline(spec):
        return spaces
    if spaces.logged_outputs:
        raise InputError("This run's network has outputs for its logged actions alone, so it cannot go on online.")
    return replace(spaces, logged=None)


def require_logged(key: str, spaces: Spaces, source: Source) -> None:
    """Refuse data that arrives during a run with actions that the run would never pick."""
    if spaces.logged and (others := source.actions().difference(spaces.logged)):
        raise InputError(
            f"{key} has the action {', '.join(map(str, min(others)))}, but this run picks only those in the data that "
            "it began with. Start a new run whose spec names all the files."
        )
