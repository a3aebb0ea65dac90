"""What a run's results depend on beside its spec: the versions of libraries, and the user's own code.

Imports are read from the source and never run, so the same code gives the same record whatever else the process
has loaded.
"""

import ast
import functools
import hashlib
import importlib.util
import platform
import re
import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from importlib.machinery import ModuleSpec, PathFinder
from importlib.metadata import packages_distributions, version
from pathlib import Path
from types import ModuleType
from typing import Any

import gymnasium as gym

from dqn_core.config.plant import Plant
from dqn_core.config.spec import Spec
from dqn_core.config.stage_specs import phase_specs
from dqn_core.training.script_code import SCRIPT, Definition, names_used_by, source_of

_LIBRARIES = ("dqnflow", "torch", "numpy", "gymnasium", "ale-py", "opencv-python-headless")
_THEIR_PACKAGES = {"dqnflow", "dqn_tasks", "dqn_core", "torch", "numpy", "gymnasium", "ale_py", "cv2"}
_ENGINES = {"gymnasium.envs.box2d": "Box2D", "gymnasium.envs.mujoco": "mujoco"}
_INSTALLED = {"site-packages", "dist-packages"}
_REFERENCE = re.compile(r"([\w.]+):([\w./-]+)")

_distributions = functools.cache(packages_distributions)  # it takes half a second
_version = functools.cache(version)  # an upgrade does not change what this process has loaded


def code_of(*parts: Any) -> dict[str, str]:
    """Digests of the user's code that these JSON-like parts of a spec reach, and versions of the packages they name."""
    reached = _Reached(*parts)
    return reached.code | reached.versions


class _Reached:
    def __init__(self, *parts: Any) -> None:
        self.versions: dict[str, str] = {}
        self.code: dict[str, str] = {}
        """The SHA-256 of each module of the user's, each definition in a script, and each file of a plant."""
        self._seen: set[str] = set()
        for text in _texts(parts):
            self._add_reference(text)

    def _add_library(self, name: str) -> None:
        with suppress(ImportError):  # the core also runs from a bare checkout
            self.versions[name] = _version(name)

    def _add_reference(self, text: str) -> None:
        """Any text of a spec may be a `module:name`, or an id whose simulator is registered."""
        if found := _REFERENCE.fullmatch(text):
            if found[1] == SCRIPT:
                self._add_global(found[2])
            self._add_module(found[1])
        if registration := gym.registry.get(text.rpartition(":")[2]):
            for entry_point in (registration.entry_point, registration.vector_entry_point):
                if isinstance(entry_point, str):
                    self._add_reference(entry_point)
                else:
                    self._add_object(getattr(entry_point, "func", entry_point))  # that of a `functools.partial`

    def _add_module(self, name: str) -> None:
        package = name.partition(".")[0]
        if name in self._seen or package == SCRIPT or package in sys.stdlib_module_names:
            return
        self._seen.add(name)
        if name in _ENGINES:
            self._add_module(_ENGINES[name])
        if parent := name.rpartition(".")[0]:
            self._add_module(parent)
        if package in _THEIR_PACKAGES or not (module := _find(name)) or not module.has_location:
            return
        path = Path(str(module.origin))
        if _INSTALLED & set(path.parts):
            for distribution in _distributions().get(package, ()):
                self._add_library(distribution)
        elif path.suffix != ".py":
            self._add_file(name, path)
        else:
            with suppress(OSError, SyntaxError, ValueError):  # importing it reports these
                source = path.read_bytes().replace(b"\r\n", b"\n")
                self.code[name] = hashlib.sha256(source).hexdigest()
                self._add_imports(ast.parse(source), module.parent)

    def _add_file(self, name: str, path: Path) -> None:
        with suppress(OSError), path.open("rb") as file:
            self.code[name] = hashlib.file_digest(file, "sha256").hexdigest()

    def _add_imports(self, tree: ast.AST, package: str | None) -> None:
        for node in ast.walk(tree):
            if isinstance(node, ast.Import):
                for alias in node.names:
                    self._add_module(alias.name)
            elif isinstance(node, ast.ImportFrom):
                with suppress(ImportError):
                    module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
                    for alias in node.names:  # each may be a module itself
                        self._add_module(f"{module}.{alias.name}")

    def _add_global(self, name: str) -> None:
        """A script's variables change as it runs, so only numbers that are named as constants count."""
        value = vars(sys.modules[SCRIPT]).get(name)
        if isinstance(value, int | float) and name.isupper():
            self.code[f"{SCRIPT}:{name}"] = hashlib.sha256(repr(value).encode()).hexdigest()
        else:
            self._add_object(value)

    def _add_object(self, value: object) -> None:
        """A script also holds the lines that start and resume the run, so its definitions are hashed one by one."""
        if isinstance(value, ModuleType):
            self._add_module(value.__name__)
        elif isinstance(value, Definition) and value.__module__ != SCRIPT:
            self._add_module(str(value.__module__))
        elif isinstance(value, Definition) and (name := f"{SCRIPT}:{value.__qualname__}") not in self._seen:
            self._seen.add(name)
            for base in getattr(value, "__bases__", ()):
                self._add_object(base)
            if source := source_of(value):
                self.code[name] = hashlib.sha256(source.encode()).hexdigest()
            for used in names_used_by(value):
                self._add_global(used)


class Provenance(_Reached):
    def __init__(self, spec: Spec, kernels: str = "torch") -> None:
        data = spec.to_json()
        super().__init__(data["env"], data["network"], data["agent"], data["pipeline"])
        self.versions["python"] = platform.python_version()
        for library in (*_LIBRARIES, "llvmlite") if kernels == "native" else _LIBRARIES:
            self._add_library(library)
        for phase in phase_specs(spec).values():
            if phase.env.plant:
                self._add_plant(phase.env.plant)

    def _add_plant(self, plant: Plant) -> None:
        self._add_library("scipy")
        for file in plant.files.values():
            self._add_file(file, Path(file))
            if file.lower().endswith(".fmu"):
                self._add_library("fmpy")


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _texts(item)


def _find(name: str) -> ModuleSpec | None:
    """`importlib.util.find_spec` would import the packages that lead to a module."""
    parent, _, last = name.rpartition(".")
    if not parent:
        with suppress(ValueError, ImportError):  # it is no module's name
            return importlib.util.find_spec(name)
    elif (package := _find(parent)) and (folders := list(package.submodule_search_locations or ())):
        found = PathFinder.find_spec(last, folders)
        if found and found.has_location:
            found.name = name
        return found
    return None
