"""The loader of MLflow models that release 1 logged."""

from dqn_core.policy.pyfunc import _load_pyfunc

__all__ = ["_load_pyfunc"]
