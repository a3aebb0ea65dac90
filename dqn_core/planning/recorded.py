"""What the plan needs to know of a spec's recorded transitions."""

from dqn_core.datasets.recording import RecordedData
from dqn_core.datasets.sources import open_source
from dqn_core.envs.factory import EnvFactory
from dqn_core.envs.spaces import Spaces, space_from_json
from dqn_core.planning.logged_actions import with_logged_actions
from dqn_core.runs.workspace import Workspace
from dqn_core.spec.edges import referenced_stages
from dqn_core.spec.init import ImportData
from dqn_core.spec.kinds import kind_of
from dqn_core.spec.model import Spec
from dqn_core.spec.replay import ReplaySpec
from dqn_core.spec.stage_specs import phase_specs


def sources_of(spec: Spec) -> dict[str, str]:
    """The recorded transitions that are known before the run, by the key that names them."""
    return {key: data.file for key, data in _data_of(spec).items()}


def _data_of(spec: Spec) -> dict[str, ImportData]:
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
    sources = [open_source(data, spec.env, workspace.runs_path, key) for key, data in _data_of(spec).items()]
    if spec.env.name or not sources:
        spaces = EnvFactory(spec.env).spaces()
    elif isinstance(first := sources[0], RecordedData):
        declared = spec.init.action_space and space_from_json(spec.init.action_space, "init.action_space")
        kind = kind_of(spec.agent.kind)
        discrete = "discrete" in kind.actions if kind and len(kind.actions) == 1 else None
        spaces = first.infer_spaces(discrete=discrete, action=declared or None, masked=spec.env.action_mask)
    else:
        spaces = first.spaces
    rows = sum(source.check(spaces) for source in sources)
    # Data that a stage has yet to name may hold any action of the simulator.
    is_all_known = len(sources) == bool(spec.init.data) + sum(s.imports for s in spec.pipeline.values())
    if is_all_known or not spec.env.name:
        spaces = with_logged_actions(spec, spaces, sources)
    return spaces, rows
