"""Moved to `resuming`."""

from dqn_core.spec.resuming import overrides_for_repeat

__all__ = ["overrides_for_repeat"]
