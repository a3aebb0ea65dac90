"""The slow imports that tasks put off. A fork server does them once, so that its children need not."""

from contextlib import suppress
from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from dqn_core.processes.stage_pool import StageProcesses
    from dqn_core.spec.model import Spec


def preload_for(spec: "Spec", processes: "StageProcesses", *, has_mlflow: bool) -> None:
    """Ask for the imports that the stages of this spec would gain by."""
    stages = spec.pipeline.values()
    if compiles_a_plant(spec):
        processes.preload(f"{__name__}:{load_plant_compiler.__name__}")
    if any(stage.simulates or stage.task == "report" for stage in stages):
        processes.preload(f"{__name__}:{load_matplotlib.__name__}")
    if has_mlflow and any(stage.row.sets_alias for stage in stages):
        processes.preload(f"{__name__}:{load_mlflow.__name__}", can_wait=True)


def compiles_a_plant(spec: "Spec") -> bool:
    plant = spec.env.plant
    return bool(plant and plant.compile and not plant.fmu)


def load_plant_compiler() -> None:
    from numba.core.registry import cpu_target

    import_module("dqn_core.control.plants.compiled")
    cpu_target.target_context.refresh()  # which Numba does before it loads anything from its cache


def load_matplotlib() -> None:
    import_module("matplotlib.figure")
    import_module("matplotlib.backends.backend_agg")


def load_mlflow() -> None:
    """Import MLflow, and what it puts off until it opens a database or logs a model."""
    import_module("dqn_tasks.tracking.mlflow_sync")
    for module in (
        "mlflow.store.tracking.sqlalchemy_store",
        "mlflow.store.model_registry.sqlalchemy_store",
        "mlflow.pyfunc",
        "opentelemetry.sdk.metrics.export",
        "git",
    ):
        with suppress(ImportError):
            import_module(module)
