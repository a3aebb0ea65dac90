"""Moved to `resuming`."""

from dqn_core.spec.resuming import change_spec, differing_keys

__all__ = ["change_spec", "differing_keys"]
