"""Running a pipeline without Prefect, for benchmarks."""

from dqn_core.stages.local import drive

__all__ = ["drive"]
