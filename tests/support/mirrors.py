"""Launching runs with a real mirror, but with neither Prefect nor MLflow, which take seconds to start."""

from contextlib import contextmanager
from unittest import mock

from dqn_core.mirror.commits import Mirror
from dqn_core.mirror.store import Store
from dqn_core.stages.local import drive
from dqn_tasks.stages import BuiltInTasks
from dqnflow import launch
from tests.support.cli import wait_for


class Machine:
    """A workspace of its own. `hook(session, checkpoint)` is called after the mirror has seen each checkpoint."""

    def __init__(self, workspace):
        self.workspace = workspace

    def train(self, overrides, hook=None, name="run"):
        run = launch.create_run(self.workspace, "cartpole", name, overrides)
        with self.launcher(hook) as launcher:
            return launcher.run(run)

    def resume(self, overrides=None, hook=None, name="run", mirror=None):
        with self.launcher(hook) as launcher:
            return launcher.resume(name, overrides, mirror=mirror and str(mirror))

    @contextmanager
    def launcher(self, hook):
        def orchestrate(session, _):
            if hook:
                session.on_checkpoint.append(lambda checkpoint: hook(session, checkpoint))
            drive(session, BuiltInTasks(session))

        @contextmanager
        def orchestrator(*_):
            yield orchestrate

        with mock.patch.object(launch, "Tracker"), mock.patch.object(launch, "StageProcesses"):
            yield launch.Launcher(self.workspace, orchestrator=orchestrator)


def stop_at(step):
    def hook(session, checkpoint):
        if checkpoint.step >= step:
            session.control.request("the test stops it")

    return hook


def mirror_at(url, name="run"):
    return Mirror(Store(str(url)), name)


def wait_until_mirrored(url, checkpoint):
    mirror = mirror_at(url)
    return wait_for(lambda: (c := mirror.latest()) and c.checkpoint == int(checkpoint.path.name) and c)
