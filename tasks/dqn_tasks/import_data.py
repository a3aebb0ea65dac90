"""Append recorded transitions to replay."""

from dqn_core.datasets.sources import open_source
from dqn_core.errors import InputError
from dqn_core.planning.recorded import keeps_all_imports, require_logged, sources_of
from dqn_core.session.session import Session
from dqn_core.stages.calls import Call, Result


def import_data(session: Session, call: Call) -> Result:
    key = f"pipeline.{call.name}.with.file"
    source = open_source(call.checked_arguments(), session.spec.env, session.run.path.parent, key)
    with session.control.interruptible():
        rows = source.check(session.spaces)
        require_logged(key, session.spaces, source)
    log = session.trainer.log
    # The plan has made room for every file that it knew of.
    if rows > log.capacity and key not in sources_of(session.spec) and keeps_all_imports(session.spec):
        raise InputError(
            f"{key} has {rows:,} transitions, but replay holds {log.capacity:,}. The file was not known when the run "
            "was planned, so start again with a replay.capacity that is large enough."
        )
    before = log.window.stop
    session.import_transitions(source)
    return Result({"transitions": log.window.stop - before})
