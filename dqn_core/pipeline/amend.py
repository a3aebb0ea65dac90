"""Getting an existing run ready to go on."""

import logging
from collections.abc import Mapping
from typing import Any

from dqn_core.config.changes import absent_stages, change_spec
from dqn_core.config.load import check_spec
from dqn_core.config.yaml_text import Document
from dqn_core.documents import read_document, write_document
from dqn_core.envs.factory import EnvFactory
from dqn_core.envs.spaces import Spaces
from dqn_core.errors import CorruptError, InputError, suggest
from dqn_core.pipeline.plan import check_algorithm, check_stages
from dqn_core.runs.checkpoints import Checkpoint
from dqn_core.runs.run import Run, now
from dqn_core.runs.verify import choose_checkpoint
from dqn_core.training.machine import pick_device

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
    spec, changed = change_spec(spec, overrides)
    pick_device(spec.device)
    check_stages(spec)
    check_algorithm(spec)
    if spec.env.name:
        found, stored = EnvFactory(spec.env).spaces(), Spaces.from_json(record["spaces"])
        if found.to_json() != stored.to_json():
            raise InputError(
                f"'{spec.env.name}' now has the spaces {found.observation} and {found.action}, but run "
                f"'{run.name}' was trained on {stored.observation} and {stored.action}."
            )
    checkpoint = None
    if changed:
        checkpoint = choose_checkpoint(run)
        change = {"time": now(), "step": checkpoint.step if checkpoint else 0, "keys": changed}
        record |= {"spec": spec.to_json(), "changes": [*record["changes"], change]}
    write_document(run.record_path, record)
    return checkpoint
