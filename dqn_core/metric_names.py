"""The names that users may give their own metrics."""

import re

from dqn_core.errors import InputError

_NAME = re.compile(r"\w[\w -]*([./]\w[\w -]*)*")
_LONGEST = 250


def check_metric_name(name: str, prefix: str = "") -> str:
    """MLflow refuses an entire batch for one bad name, which would hold up every other point."""
    if not _NAME.fullmatch(name) or len(prefix + name) > _LONGEST:
        raise InputError(f"'{name}' cannot name a metric. Use letters, digits, spaces and _ - . /")
    return name
