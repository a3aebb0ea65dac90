"""A spec's recorded transitions: how many there are, and the spaces that they give a run."""

import math
from contextlib import suppress
from dataclasses import replace

from dqn_core.datasets.blocks import ENDS
from dqn_core.datasets.recording import RecordedData
from dqn_core.datasets.sources import Source, open_source
from dqn_core.envs.factory import EnvFactory
from dqn_core.envs.spaces import Spaces, action_elements, space_from_json
from dqn_core.errors import InputError
from dqn_core.runs.workspace import Workspace
from dqn_core.spec.edges import referenced_stages
from dqn_core.spec.init import ImportData
from dqn_core.spec.kinds import kind_of
from dqn_core.spec.model import Spec
from dqn_core.spec.replay import ReplaySpec
from dqn_core.spec.stage_specs import is_always_offline, phase_specs

_ROWS_TO_JUDGE_ORDER = 10_000


def sources_of(spec: Spec) -> dict[str, ImportData]:
    """The recorded transitions that are known before the run, by the key that names them."""
    found = {"init.replay": spec.init.data} if spec.init.data else {}
    for name, stage in spec.pipeline.items():
        if stage.imports and not referenced_stages(stage.arguments, spec.pipeline):
            found[f"pipeline.{name}.with.file"] = spec.arguments_of(name, stage.arguments)
    return found


def keeps_all_imports(spec: Spec) -> bool:
    """Whether replay has to hold all that is imported. Only an online run with a capacity of its own takes less."""
    is_offline = any(phase.init.offline for phase in phase_specs(spec).values())
    return is_offline or spec.replay.capacity == ReplaySpec().capacity


def spaces_and_rows(spec: Spec, workspace: Workspace) -> tuple[Spaces, int]:
    """The run's spaces, and how many transitions it imports."""
    sources = [open_source(data, spec.env, workspace.runs_path, key) for key, data in sources_of(spec).items()]
    has_simulator = spec.env.name or not sources
    spaces = EnvFactory(spec.env).spaces() if has_simulator else _spaces_of(sources[0], spec, spec.agent.kind)
    rows = sum(source.check(spaces) for source in sources)
    for key, source in zip(sources_of(spec), sources, strict=True) if spec.network.recurrent else ():
        _require_order(key, source, spaces)
    # Data that a stage has yet to name may hold any action of the simulator.
    is_all_known = len(sources) == bool(spec.init.data) + sum(s.imports for s in spec.pipeline.values())
    if is_all_known or not spec.env.name:
        spaces = _with_logged_actions(spec, spaces, sources)
    return spaces, rows


def _require_order(key: str, source: Source, spaces: Spaces) -> None:
    """Refuse shuffled transitions, from which a recurrent network would learn only episodes' first steps."""
    count = min(source.count(spaces), _ROWS_TO_JUDGE_ORDER)
    cut = sum(int((block[ENDS] > block["terminated"]).sum()) for block in source.newest(count, spaces))
    if cut > max(count / 2, 1):
        raise InputError(
            f"network.recurrent learns from episodes, but most rows of {key} are not followed by their next step. "
            "Put the rows in the order of time, or set network.recurrent to null."
        )


def spaces_of_data(spec: Spec, workspace: Workspace, kind_name: str | None) -> Spaces:
    """The spaces of a run that has no simulator. Without an algorithm's name, whole-numbered actions are discrete."""
    for key, data in sources_of(spec).items():
        source = open_source(data, spec.env, workspace.runs_path, key)
        with suppress(InputError):
            return _spaces_of(source, spec, kind_name or "dqn")
        return _spaces_of(source, spec, kind_name or "sac")
    return EnvFactory(spec.env).spaces()  # which says what the spec lacks


def _spaces_of(source: Source, spec: Spec, kind_name: str) -> Spaces:
    if not isinstance(source, RecordedData):
        return source.spaces
    declared = spec.init.action_space and space_from_json(spec.init.action_space, "init.action_space")
    kind = kind_of(kind_name)
    discrete = "discrete" in kind.actions if kind and len(kind.actions) == 1 else None
    return source.infer_spaces(discrete=discrete, action=declared or None, masked=spec.env.action_mask)


def _with_logged_actions(spec: Spec, spaces: Spaces, sources: list[Source]) -> Spaces:
    """Keep a run that learns from the checked `sources` alone to the discrete actions in them.

    Nothing corrects the Q value of an action that was never taken, so a max would pick it sooner or later.
    """
    if not (spaces.discrete and is_always_offline(spec)):
        return spaces
    taken = {action for source in sources for action in source.actions()}
    restricts = 0 < len(taken) < math.prod(action_elements(spaces.action)[1])
    return replace(spaces, logged=tuple(sorted(taken)) if restricts else None)


def spaces_after_change(spec: Spec, spaces: Spaces) -> Spaces:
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
