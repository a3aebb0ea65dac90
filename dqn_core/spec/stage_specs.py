"""The spec as one stage sees it, with its `set` and `for_each` applied."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from dqn_core.errors import InputError
from dqn_core.spec.model import OF_ONE_STAGE, Spec
from dqn_core.spec.reading.load import apply_override, check_spec
from dqn_core.spec.reading.merging import flatten
from dqn_core.spec.reading.yaml_text import Document
from dqn_core.spec.resuming import before_overrides, differing_keys
from dqn_core.spec.traits import FIXED, PER_PHASE, PER_STAGE, Trait, has_trait, keys_with

_SCHEDULES = (
    "agent.epsilon",
    "agent.n_step_scale",
    "agent.noise.sigma",
    "optimizer.lr_scale",
    "actor_optimizer.lr_scale",
    "replay.prioritized.beta",
)


def phase_spec(spec: Spec, name: str, start: int = 0) -> Spec:
    """The spec with a phase's `set`. A schedule whose `start` it sets counts from `start`, the phase's first step."""
    settings = spec.pipeline[name].settings
    found = _with_settings(spec, name, settings, PER_PHASE)
    if not (found.init.offline or found.agent.cautious_online):
        lifted = {key: None for key in ("conservative", "behavior_cloning") if f"agent.{key}" not in flatten(settings)}
        found = found.model_copy(update={"agent": found.agent.model_copy(update=lifted)})
    if restarted := [key for key in _SCHEDULES if f"{key}.start" in flatten(settings)]:
        values = flatten(found.to_json())
        delays = {f"{key}.after": values[f"{key}.after"] + start for key in restarted}
        return _with_settings(found, name, delays, PER_PHASE)
    return found


def phase_specs(spec: Spec) -> dict[str, Spec]:
    return {name: phase_spec(spec, name) for name, stage in spec.pipeline.items() if stage.is_phase}


def is_always_offline(spec: Spec) -> bool:
    return all(phase.init.offline for phase in phase_specs(spec).values())


def stage_spec(spec: Spec, phase: str, name: str, combination: Mapping[str, Any]) -> Spec:
    """The spec of a stage during `phase`. One whose `set` has keys of `env` starts from the run's simulator."""
    stage, present = spec.pipeline[name], phase_spec(spec, phase)
    settings = {key: value for key, value in stage.settings.items() if key not in combination} | dict(combination)
    if any(key.partition(".")[0] == "env" for key in stage.settings):
        present = present.model_copy(update={"env": spec.env})
    return _with_settings(present, name, settings, PER_STAGE)


def distinct_specs(spec: Spec) -> Iterator[tuple[str, Spec]]:
    """By stage, the spec of each phase, and of each combination of the other stages that have `set` or `for_each`."""
    yield from phase_specs(spec).items()
    last_phase = spec.graph.phases[-1]
    for name, stage in spec.pipeline.items():
        if not stage.is_phase and (stage.settings or stage.for_each):
            yield from ((name, stage_spec(spec, last_phase, name, each)) for each in stage.combinations)


@contextmanager
def about_stage(name: str) -> Iterator[None]:
    """Begin the message of an `InputError` with the stage's key."""
    try:
        yield
    except InputError as error:
        raise InputError(f"pipeline.{name}: {str(error).removeprefix(f'pipeline.{name}: ')}") from None


def _with_settings(spec: Spec, name: str, settings: Mapping[str, Any], trait: Trait) -> Spec:
    if not settings:
        return spec
    document = Document(before_overrides(spec, settings))
    with about_stage(name):
        for key, value in settings.items():
            apply_override(document, key, value)
        document.places = {}
        found = check_spec(document, f"pipeline.{name}", OF_ONE_STAGE)
        if found.env.plant:
            found.env.plant.require_interface_of(spec.env.plant)

    def is_allowed(key: str) -> bool:
        if spec.pipeline[name].is_users and not key.startswith(("env.", "pipeline.")):
            return True  # it only shows in `context.spec`
        return has_trait(key, trait, Spec) and not has_trait(key, FIXED, Spec)

    if refused := [
        key for key in differing_keys(before_overrides(spec, settings), found.to_json()) if not is_allowed(key)
    ]:
        raise InputError(
            f"pipeline.{name}: {', '.join(refused)} cannot hold for this stage alone. "
            f"These can: {', '.join(keys_with(trait, Spec))}."
        )
    return found
