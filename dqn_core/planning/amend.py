"""Getting an existing run ready to go on."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from dqn_core.envs.factory import EnvFactory
from dqn_core.envs.spaces import Spaces
from dqn_core.errors import CorruptError, InputError, suggest
from dqn_core.planning.code_checks import check_own_code, check_tasks
from dqn_core.planning.fitting import with_fitted_parameters
from dqn_core.planning.recorded import spaces_after_change
from dqn_core.planning.simulator_checks import check_hindsight, check_simulators
from dqn_core.planning.sizes import refuse_what_cannot_fit
from dqn_core.planning.stage_checks import check_stages
from dqn_core.runs.checkpoints import Checkpoint
from dqn_core.runs.documents import read_document, write_document
from dqn_core.runs.run import Run, now
from dqn_core.session.verify import choose_checkpoint
from dqn_core.spec.model import Spec
from dqn_core.spec.reading.load import check_spec
from dqn_core.spec.reading.yaml_text import Document
from dqn_core.spec.resuming import absent_stages, change_spec, differing_keys, is_changeable
from dqn_core.spec.stage_specs import phase_spec
from dqn_core.training.devices import require_device
from dqn_core.training.provenance import pinned

logger = logging.getLogger(__name__)


def amend(run: Run, overrides: Mapping[str, Any]) -> Checkpoint | None:
    """Check that the run can go on here, then apply and record `overrides`. The caller holds its lock.

    A change is dated by the checkpoint that the run goes on from. Choosing that reads the whole store, so
    it is returned for the session to use.
    """
    run.require_self_contained()
    record = run.record()
    try:
        read_document(run.record_path)
    except CorruptError as error:
        logger.warning("%s The checkpoint's copy takes its place. To change a run, use `resume --set`.", error)
    spec = check_spec(Document(record["spec"]), str(run.record_path))
    for stage in absent_stages(spec, overrides).values():
        logger.warning("Run '%s' has no stage '%s' to remove.%s", run.name, stage, suggest(stage, spec.pipeline))
    before, (spec, changed) = spec, change_spec(spec, overrides)
    require_device(spec.device)
    stored = Spaces.from_json(record["spaces"])
    spaces = spaces_after_change(spec, stored) if changed else stored
    with pinned(spec):
        check_stages(spec, before)
        check_own_code(spec)
        asked, spec = spec, with_fitted_parameters(spec, Path())
        changed = changed if spec is asked else differing_keys(before.to_json(), spec.to_json())
        _check_spaces(run, spec, stored)
        if changed:
            check_simulators(spec, spaces, before)
            check_hindsight(spec)
            check_tasks(spec, spaces, before)
    checkpoint = None
    if changed:
        refuse_what_cannot_fit(spec, spaces)
        checkpoint = choose_checkpoint(run)
        if checkpoint:
            _check_begun_phases(before, asked, checkpoint.manifest["state"]["schedule"]["phase"])
        change = {"time": now(), "step": checkpoint.step if checkpoint else 0, "keys": changed}
        record |= {"spec": spec.to_json(), "spaces": spaces.to_json(), "changes": [*record["changes"], change]}
    write_document(run.record_path, record)
    return checkpoint


def _check_spaces(run: Run, spec: Spec, stored: Spaces) -> None:
    if spec.env.name and not stored.suit(found := EnvFactory(spec.env).spaces()):
        raise InputError(
            f"'{spec.env.name}' now has the spaces {found.observation} and {found.action}, but run "
            f"'{run.name}' was trained on {stored.observation} and {stored.action}."
        )


def _check_begun_phases(before: Spec, after: Spec, number: int) -> None:
    """Refuse changes to the phases up to `number`, which have begun. A run's only phase may be renamed."""
    old, new = (spec.graph.phases[: max(0, number) + 1] for spec in (before, after))
    if old != new and len(old) > 1:
        raise InputError(f"The phases {', '.join(old)} have begun, so they must stay the first ones, in that order.")
    differences = differing_keys(phase_spec(before, old[-1]).to_json(), phase_spec(after, new[-1]).to_json())
    if refused := [key for key in differences if not is_changeable(key) and not key.startswith("actor_optimizer")]:
        raise InputError(f"{', '.join(refused)} cannot change on resume, since phase '{old[-1]}' has begun.")
