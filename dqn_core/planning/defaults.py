"""Choosing a new spec's algorithm and defaults, by its simulator, its data and its first weights."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium.spaces import Discrete

from dqn_core.envs.factory import EnvFactory
from dqn_core.envs.pixels import is_channels_first
from dqn_core.envs.spaces import Spaces
from dqn_core.networks.preprocess import Preprocess
from dqn_core.planning.closed_loop import defaults_from_plant, suits_bptt
from dqn_core.planning.plan import with_absolute_paths
from dqn_core.planning.recorded import sources_of, spaces_of_data
from dqn_core.runs.workspace import Workspace
from dqn_core.session.warm_start import settings_of_weights
from dqn_core.spec.defaults import Problem, defaults_of, suitable_kind
from dqn_core.spec.env import Pixels
from dqn_core.spec.kinds import kind_of
from dqn_core.spec.model import Spec
from dqn_core.spec.network import NetworkSpec
from dqn_core.spec.reading.merging import flatten, is_stated
from dqn_core.training.provenance import pinned


class DefaultsFinder:
    """The `defaults` of `load_spec` for new runs. It builds each simulator once, however many specs name it."""

    def __init__(self, workspace: Workspace, folder: Path | None = None) -> None:
        """Relative paths start at `folder`, by default the current one."""
        self._workspace, self._folder = workspace, folder or Path()
        self._simulators: dict[str, tuple[Spaces, bool, bool]] = {}

    def __call__(self, stated: Spec, written: Mapping[str, Any]) -> dict[str, Any]:
        with pinned(stated):
            spec = with_absolute_paths(stated, self._folder)
            inherited = self._inherited(spec)
            name = spec.agent.kind if is_stated(written, "agent.kind") else inherited.get("agent.kind")
            is_recurrent = "network.recurrent.size" in inherited and not is_stated(written, "network.recurrent")
            problem = replace(self._problem(spec, name), recurrent_weights=is_recurrent)
            name = name or ("bptt" if suits_bptt(spec, written) else suitable_kind(problem))
            defaults = defaults_of(kind, problem, spec, written) if (kind := kind_of(name)) else {}
            if kind and kind.simulates and spec.env.plant:
                defaults |= defaults_from_plant(spec, written, defaults["env.count"])
        if inherited:  # its null for a section stands for all of that section's keys
            defaults = {key: value for key, value in defaults.items() if key.rpartition(".")[0] not in inherited}
        return defaults | inherited | {"agent.kind": name}

    def _inherited(self, spec: Spec) -> dict[str, Any]:
        """The settings that another run's weights or frames rest on."""
        if spec.init.weights:
            return settings_of_weights(spec.init.weights, self._workspace.runs_path)
        runs = [data.file for data in sources_of(spec).values() if data.file in self._workspace.names()]
        pixels = self._workspace.run(runs[0]).record()["spec"]["env"]["pixels"] if runs and spec.env.name else None
        return flatten(pixels, "env.pixels.") if pixels else {}

    def _problem(self, spec: Spec, kind_name: str | None) -> Problem:
        if not spec.env.name:
            spaces, is_atari, copies = spaces_of_data(spec, self._workspace, kind_name), False, False
        else:
            if (key := repr(spec.env)) not in self._simulators:
                factory = EnvFactory(spec.env)
                self._simulators[key] = (factory.spaces(), bool(factory.frame_skip), factory.has_independent_copies)
            spaces, is_atari, copies = self._simulators[key]
        network = NetworkSpec(channels=spec.network.channels, conv="auto" if spec.network.module else spec.network.conv)
        has_images, side = bool(Preprocess(spaces, network, 1).images), _side_of_picture(spaces)
        # A map of a few codes is no photograph: shrunk, its values would be rounded and then scaled as pixels.
        is_large = side > min(Pixels().size) and bool(np.all(getattr(spaces.observation, "high", 0) == 255))
        return Problem(
            actions="discrete" if spaces.discrete else "box",
            images=has_images,
            picture=has_images and side > 0,
            frames=has_images and bool(spec.env.name) and not spec.env.pixels and is_large,
            atari=is_atari,
            copies=copies,
            tabular=isinstance(spaces.observation, Discrete),
        )


def _side_of_picture(spaces: Spaces) -> int:
    """The shorter side of an observation that is one grey or RGB picture, or else 0."""
    shape = tuple(spaces.observation.shape or ())
    sides = shape[1:] + shape[:1] if is_channels_first(shape) else shape
    is_picture = len(sides) >= 2 and sides[2:] in ((), (1,), (3,)) and spaces.observation.dtype == np.uint8
    return min(sides[:2]) if is_picture else 0
