"""Training in this process, without Prefect or MLflow, which takes milliseconds to start."""

import itertools
from contextlib import contextmanager, suppress

from dqn_core.planning.amend import amend
from dqn_core.processes.stopping import StopControl
from dqn_core.runs.journal import read_journal
from dqn_core.session.session import Session
from dqn_core.stages.driver import recording_outcome
from dqn_core.stages.local import drive
from dqn_tasks.stages import BuiltInTasks
from dqnflow.launch import create_run

NO_REPORTS = {"pipeline.gif": None, "pipeline.report": None}

TINY_SIZES = {
    "device": "cpu",
    "network.hidden": [16],
    "replay.prefill": 100,
    "replay.capacity": 300,
    "train.batch_size": 8,
    "train.steps_per_update": 4,
    "train.round_steps": 16,
    "train.epoch_steps": 200,
    "train.log_every": 50,
    "agent.target.period": 50,
    "agent.epsilon.steps": 300,
    "eval.episodes": 2,
    "eval.max_episode_steps": 30,
    "eval.q_states": 16,
    "stop.steps": 600,
}
"""Overrides that shrink any preset's training, with a window that moves, and leave its pipeline as it is."""

TINY = NO_REPORTS | TINY_SIZES
"""Overrides that shrink any preset to a fraction of a second."""

UNSCALED = {"network.normalize": False, "agent.return_scale": None}
"""Overrides under which a network sees the simulator's own numbers, and holds no running statistics."""

PLAIN = UNSCALED | {"network.layer_norm": False, "network.dueling": False, "agent.n_step": 1, "agent.double": False}
"""Overrides that leave the textbook algorithm, whose values can be worked out by hand."""

MACHINE_METRICS = ("perf/", "system/", "time/", "replay/bytes")


@contextmanager
def opened(run):
    with run.hold(), Session(run, StopControl(run.stop_path)) as session:
        yield session


def finish(run, overrides=None, processes=None):
    """Without `processes`, every stage runs in this one."""
    if processes:
        processes.start()
    if overrides:
        amend(run, overrides)
    with recording_outcome(run), opened(run) as session:
        run.set_state("finished", drive(session, BuiltInTasks(session, processes)))
    return run


def interrupted(run, processes=None):
    """Finish a run, but drop all that follows each checkpoint and resume. Return how often."""

    def interrupt(_):
        raise KeyboardInterrupt

    for count in itertools.count():
        if processes:
            processes.start()
        with suppress(KeyboardInterrupt), opened(run) as session:
            session.on_checkpoint.append(interrupt)
            run.set_state("finished", drive(session, BuiltInTasks(session, processes)))
            return count


def cut_at(run, steps, lost):
    """Take a checkpoint at each of `steps`, train `lost` steps more, and drop those, as a kill would."""
    for step in steps:
        with opened(run) as session:
            session.train_until(step)
            session.checkpoint()
            session.train_until(step + lost)
    return run


def train(workspace, spec, overrides=None, name=None, processes=None):
    return finish(create_run(workspace, spec, name, overrides), processes=processes)


def history(run, key=None):
    """The committed points that do not depend on the machine, or those of one metric."""
    entries = read_journal(run.journal_path, run.checkpoints.latest().manifest["journal"]["bytes"])
    points = []
    for entry in entries:
        if entry.is_revision:
            points = [point for point in points if point[1] != entry.step or point[0] not in entry.metrics]
        points += [(name, entry.step, value) for name, value in entry.metrics.items()]
    points.sort()
    if key:
        return [(step, value) for name, step, value in points if name == key]
    return [point for point in points if not point[0].startswith(MACHINE_METRICS)]


def fingerprint(run):
    """What an exact resume must leave the same."""
    status = run.status()
    return status["step"], status["updates"], status["weights_sha256"], history(run)
