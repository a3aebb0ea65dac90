"""Checking the code that a spec names: the user's stages and algorithm, and each built-in task's own check."""

import inspect
from pkgutil import resolve_name

from dqn_core.algorithms.build import algorithm_class, learns_from_rollouts
from dqn_core.envs.spaces import Spaces
from dqn_core.errors import InputError
from dqn_core.own_code.references import resolve
from dqn_core.spec.kinds import kind_of
from dqn_core.spec.model import Spec
from dqn_core.spec.stage_specs import about_stage, phase_specs


def check_own_code(spec: Spec) -> None:
    """What the spec's own checks leave out, since it needs the user's functions and classes to be imported."""
    for name, stage in spec.pipeline.items():
        if stage.is_users:
            function = resolve(stage.task, f"pipeline.{name}.task")
            try:
                inspect.signature(function).bind(None, **stage.arguments)
            except TypeError as error:
                raise InputError(
                    f"pipeline.{name}: '{stage.task}' cannot be called with a context and this stage's 'with': {error}."
                ) from None
    algorithm_class(spec)
    try:
        if kind := kind_of(spec.agent.kind):
            spec.check_keys_for(kind)
        for phase in phase_specs(spec).values() if learns_from_rollouts(spec) else ():
            phase.check_on_policy()
    except ValueError as error:
        raise InputError(f"{error}.") from None


def check_tasks(spec: Spec, spaces: Spaces, before: Spec | None = None) -> None:
    """Run the check that each task's row names. A shipment that a resumed run already had `before` is not refused."""
    for name, stage in spec.pipeline.items():
        if stage.row.check and not (before and stage.ships and stage == before.pipeline.get(name)):
            with about_stage(name):
                resolve_name(stage.row.check)(spec, name, spaces)
