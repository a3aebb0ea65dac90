"""Choosing a new spec's algorithm and defaults, by its simulator, its data and its first weights."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from dqn_core.envs.factory import EnvFactory
from dqn_core.envs.pixels import is_channels_first
from dqn_core.envs.spaces import Spaces
from dqn_core.networks.preprocess import Preprocess
from dqn_core.planning.plan import with_absolute_paths
from dqn_core.planning.recorded import spaces_of_data
from dqn_core.runs.workspace import Workspace
from dqn_core.session.warm_start import settings_of_weights
from dqn_core.spec.defaults import Problem, defaults_of, suitable_kind
from dqn_core.spec.env import Pixels
from dqn_core.spec.kinds import kind_of
from dqn_core.spec.model import Spec
from dqn_core.spec.network import NetworkSpec
from dqn_core.spec.reading.merging import is_stated
from dqn_core.training.provenance import pinned


class DefaultsFinder:
    """The `defaults` of `load_spec` for new runs. It builds each simulator once, however many specs name it."""

    def __init__(self, workspace: Workspace, folder: Path | None = None) -> None:
        """Relative paths start at `folder`, by default the current one."""
        self._workspace, self._folder = workspace, folder or Path()
        self._simulators: dict[str, tuple[Spaces, bool]] = {}

    def __call__(self, stated: Spec, written: Mapping[str, Any]) -> dict[str, Any]:
        with pinned(stated):
            spec = with_absolute_paths(stated, self._folder)
            inherited = settings_of_weights(spec.init.weights, self._workspace.runs_path) if spec.init.weights else {}
            name = spec.agent.kind if is_stated(written, "agent.kind") else inherited.get("agent.kind")
            problem = self._problem(spec, name)
            name = name or suitable_kind(problem)
            defaults = defaults_of(kind, problem, spec, written) if (kind := kind_of(name)) else {}
        if inherited:  # its null for a section stands for all of that section's keys
            defaults = {key: value for key, value in defaults.items() if key.rpartition(".")[0] not in inherited}
        return defaults | inherited | {"agent.kind": name}

    def _problem(self, spec: Spec, kind_name: str | None) -> Problem:
        if not spec.env.name:
            spaces, is_atari = spaces_of_data(spec, self._workspace, kind_name), False
        else:
            if (key := repr(spec.env)) not in self._simulators:
                factory = EnvFactory(spec.env)
                self._simulators[key] = (factory.spaces(), bool(factory.frame_skip))
            spaces, is_atari = self._simulators[key]
        return Problem(
            actions="discrete" if spaces.discrete else "box",
            images=bool(spec.env.pixels or Preprocess(spaces, NetworkSpec(channels=spec.network.channels), 1).images),
            frames=bool(spec.env.name) and _is_large_picture(spaces),
            atari=is_atari,
        )


def _is_large_picture(spaces: Spaces) -> bool:
    shape = tuple(spaces.observation.shape or ())
    sides = shape[1:] + shape[:1] if is_channels_first(shape) else shape
    is_picture = len(sides) >= 2 and sides[2:] in ((), (1,), (3,)) and spaces.observation.dtype == np.uint8
    return is_picture and min(sides[:2]) > min(Pixels().size)
