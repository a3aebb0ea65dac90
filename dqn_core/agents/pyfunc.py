"""The entry point that MLflow models of format 1 name."""

from dqn_core.policy.pyfunc import _load_pyfunc

__all__ = ["_load_pyfunc"]
