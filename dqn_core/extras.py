"""Importing the libraries that only some projects need."""

import importlib
from typing import Any

from dqn_core.errors import InputError


def install_hint(extra: str) -> str:
    return f"Install dqnflow's extra '{extra}': in its folder, `pip install \".[{extra}]\"`."


def import_extra(module: str, extra: str, purpose: str) -> Any:
    """Import a module of an optional extra, or say how to install it. `purpose` is the key or work that needs it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise InputError(f"{purpose} needs {module} ({error}). {install_hint(extra)}") from error
