"""Finding the user's own code from the `module:name` references in a spec."""

import importlib
import os
import sys
import traceback
from pathlib import Path
from types import ModuleType
from typing import Any

from dqn_core.errors import InputError, suggest

OBJECT = "__object__"
"""What takes the module's place in the reference to an object that Python has passed, and that no import finds."""

_DATA_FOLDERS: set[Path] = set()


def allow_imports_from(*folders: Path) -> None:
    """Make modules in `folders` importable. They go last, so a user's `random.py` shadows nothing."""
    for folder in folders:
        if str(folder) not in sys.path:
            sys.path.append(str(folder))


def refuse_imports_from(*folders: Path) -> None:
    """Refuse modules in these folders of data. Otherwise `runs.NAME.module` would import a stranger's file."""
    _DATA_FOLDERS.update(folder.resolve() for folder in folders)


def _refuse_data(module: str, key: str) -> None:
    parts = module.split(".")
    for entry in sys.path:
        for depth in range(1, len(parts)):
            if not os.path.isdir(path := os.path.join(entry, *parts[:depth])):
                break
            if (folder := Path(os.path.realpath(path))) in _DATA_FOLDERS:
                raise InputError(
                    f"{key}: '{module}' lies in {folder}, from where no code is run. "
                    "If it is your own file, move it to the workspace itself."
                )


def _refuse_standard_library(module: str, key: str) -> None:
    # A run's spec may come from a stranger; `os:system` is never a simulator, a network or a stage.
    if module.partition(".")[0] in sys.stdlib_module_names:
        raise InputError(
            f"{key}: '{module}' is a module of Python's standard library, which a spec may not name. "
            "If it is your own file, rename it."
        )


def import_module(module: str, key: str) -> ModuleType:
    """Import a module that the spec names under `key`."""
    _refuse_standard_library(module, key)
    allow_imports_from(Path.cwd())
    if not all(part and not set(part) & set("/\\\0") for part in module.split(".")):
        raise InputError(f"{key}: '{module}' is not the name of a module, such as 'my_sim' or 'my_package.sim'.")
    _refuse_data(module, key)
    if module not in sys.modules:
        importlib.invalidate_caches()  # its file may be newer than Python's listing of the folder
    try:
        return importlib.import_module(module)
    except (Exception, SystemExit) as error:
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.name == "<module>"]
        hint = "Modules are looked up among installed packages, in the current folder and in the workspace."
        if frames:
            hint = f"It happened in line {frames[0].lineno} of {frames[0].filename}."
        raise InputError(f"{key}: cannot import '{module}' ({type(error).__name__}: {error}). {hint}") from error


def resolve(reference: str, key: str, subclass_of: type | None = None) -> Any:
    """The function or class that `module:name` names."""
    if is_object(reference):
        from dqn_core.own_code.objects import OBJECTS  # it imports NumPy, which the quick commands do without

        found = OBJECTS.find(reference).value
    else:
        found = _imported(reference, key)
    if subclass_of and not (isinstance(found, type) and issubclass(found, subclass_of)):
        raise InputError(f"{key}: '{reference}' must be a subclass of {subclass_of.__name__}.")
    return found


def is_object(text: object) -> bool:
    return isinstance(text, str) and text.startswith(f"{OBJECT}:")


def _imported(reference: str, key: str) -> Any:
    module_name, _, name = reference.partition(":")
    if not module_name or not name.isidentifier():
        raise InputError(f"{key}: '{reference}' must look like 'module:name'.")
    module = import_module(module_name, key)
    if not hasattr(module, name):
        public = (option for option in dir(module) if not option.startswith("_"))
        raise InputError(f"{key}: '{module_name}' has no '{name}'.{suggest(name, public)}")
    found = getattr(module, name)
    if not callable(found):
        raise InputError(f"{key}: '{reference}' is not a function or a class.")
    _refuse_standard_library(getattr(found, "__module__", None) or "", key)
    return found
