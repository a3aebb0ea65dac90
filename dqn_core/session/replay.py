"""Opening a run's replay log."""

import shutil
from typing import Any

from dqn_core.datasets.sources import import_replay, open_source
from dqn_core.envs.spaces import Spaces
from dqn_core.processes.stopping import StopControl
from dqn_core.replay import ReplayLog
from dqn_core.runs.run import Run
from dqn_core.spec.model import Spec
from dqn_core.spec.stage_specs import is_always_offline
from dqn_core.training.machine import Machine


def open_replay(
    run: Run, spec: Spec, spaces: Spaces, machine: Machine, control: StopControl, state: dict[str, Any] | None
) -> ReplayLog:
    """Open the log as it was at `state`, or else create it with the transitions of `init.replay`."""
    path = run.replay_path
    # On a CPU the other cores are busy with the updates.
    threads = 1 if machine.device == "cpu" else machine.torch_threads
    if state:
        return ReplayLog.open(path, state, cache_bytes=spec.replay.cache_mb << 20, threads=threads)
    shutil.rmtree(path, ignore_errors=True)  # left by a start that never reached its first checkpoint
    log = ReplayLog.create(
        path,
        observation=spaces.fields,
        action=spaces.action_field,
        capacity=spec.replay.capacity,
        streams=1 if is_always_offline(spec) else spec.env.count,
        # Batches are drawn a round before they are loaded, and the window moves on meanwhile.
        history=spec.env.stack + spec.round_steps // spec.env.count,
        cache_bytes=spec.replay.cache_mb << 20,
        threads=threads,
    )
    if spec.init.data:
        with control.interruptible():
            import_replay(open_source(spec.init.data, spec.env, run.path.parent), spaces, log)
    return log
