"""Starting the processes beside training before the run exists, so that their imports overlap with ours."""

from contextlib import ExitStack, nullcontext

from dqn_core.processes.child import Child
from dqn_core.processes.importing import importing
from dqn_core.processes.stage_pool import StageProcesses
from dqn_core.runs.workspace import Workspace
from dqn_core.spec.model import Spec
from dqn_tasks.preloading import compiles_a_plant, load_plant_compiler
from dqn_tasks.tracking.tracker import TRACKER_MODULE
from dqnflow.orchestration.prefect_link import EmbeddedServer, needs_embedded_server, prepare_client

STAGES_MODULE = "dqn_tasks.stages"


class SideProcesses:
    """MLflow's tracker, Prefect's server and the stages' fork server. None writes anything until it is given a run.

    With `forks`, each is a copy of this process, taken once this one has the imports that both need. `stated` is the
    run's spec without its defaults, if that is known.
    """

    def __init__(self, workspace: Workspace, stated: Spec | None = None, *, services: bool, forks: bool) -> None:
        self.tracker: Child | None = None
        self.prefect: EmbeddedServer | None = None
        self.stages = StageProcesses(STAGES_MODULE)
        with ExitStack() as stack, importing() if forks else nullcontext():
            stack.callback(self.stages.close)
            if services:
                self.tracker = Child.fork(TRACKER_MODULE) if forks else Child.start(TRACKER_MODULE)
                stack.callback(self.tracker.close)
            if services and needs_embedded_server(workspace):
                prepare_client(workspace)
                self.prefect = EmbeddedServer(workspace, is_held=True, forks=forks)
                stack.callback(self.prefect.close)
            if forks:
                if stated and compiles_a_plant(stated):
                    load_plant_compiler()
                self.stages.start_as_copy()
            self._cleanup = stack.pop_all()

    def close(self) -> None:
        self._cleanup.close()
