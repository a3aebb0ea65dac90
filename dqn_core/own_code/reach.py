"""The user's code and the libraries that the texts of a spec lead to.

Imports are read from the source, so the same code gives the same record whatever else the process has loaded.
"""

import functools
import hashlib
import importlib.util
import inspect
import re
import sys
import textwrap
from collections.abc import Iterable, Iterator
from contextlib import suppress
from importlib.machinery import ModuleSpec, PathFinder
from importlib.metadata import packages_distributions, version
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

import gymnasium as gym

from dqn_core.errors import InputError
from dqn_core.own_code.modules import OwnModule
from dqn_core.own_code.objects import OBJECTS
from dqn_core.own_code.pins import PINS
from dqn_core.own_code.references import allow_imports_from, import_module, is_object
from dqn_core.own_code.source import Source
from dqn_core.own_code.values import (
    OUR_PACKAGES,
    SCRIPT,
    Description,
    globals_read_by,
    is_installed,
    is_own,
    members_of,
)

Definition = type | FunctionType

_KNOWN_PACKAGES = {*OUR_PACKAGES, "torch", "numpy", "gymnasium", "ale_py", "cv2"}
"""The packages that every run uses, whose versions are recorded without a walk."""
_ENGINES = {"gymnasium.envs.box2d": "Box2D", "gymnasium.envs.mujoco": "mujoco"}
_REFERENCE = re.compile(r"([\w.]+):([\w./-]+)")

distributions = functools.cache(packages_distributions)  # it takes half a second
_version = functools.cache(version)  # an upgrade does not change what this process has loaded


class Reach:
    """A walk from the texts of a spec through all the code that they lead to, which it pins."""

    def __init__(self, texts: Iterable[str]) -> None:
        self.versions: dict[str, str] = {}
        self.code: dict[str, str] = {}
        self._seen: set[tuple[str, bool]] = set()
        self._modules: dict[OwnModule, bool] = {}
        """For each module, whether it is always imported. If not, the values that it computes may be unknown."""
        self._unread: list[OwnModule] = []
        self._script_sources: list[str] = []
        self._script_values: dict[str, object] = {}
        allow_imports_from(Path.cwd())
        for text in texts:
            self._add_reference(text)
        self._add_values()

    def add_library(self, name: str) -> None:
        with suppress(ImportError):  # the core also runs from a bare checkout
            self.versions[name] = _version(name)

    def add_file(self, name: str, path: str) -> None:
        with suppress(OSError):
            self.code[name] = PINS.pin_file(path)

    def _add_reference(self, text: str) -> None:
        """Follow a text of the spec, if it is a `module:name` or the id of a registered simulator."""
        if is_object(text):
            given = OBJECTS.find(text)
            self.code[text] = given.digest
            for module in sorted(given.modules):
                self._add_module(module)
        elif found := _REFERENCE.fullmatch(text):
            if found[1] == SCRIPT:
                self._add_global(found[2])
            self._add_named_module(found[1])
        if registration := gym.registry.get(text.rpartition(":")[2]):
            for entry_point in (registration.entry_point, registration.vector_entry_point):
                if isinstance(entry_point, str):
                    self._add_reference(entry_point)
                elif entry_point:
                    self._add_object(creator := getattr(entry_point, "func", entry_point))  # of a `functools.partial`
                    self._add_named_module(str(creator.__module__))

    def _add_named_module(self, name: str) -> None:
        """Add a module that the spec names. Even if installed, a script may set its variables or its neighbours'."""
        self._add_module(name)
        package = name.partition(".")[0]
        if module := PINS.modules.get(name) or self._pin_installed(name):
            self._modules.setdefault(module, False)
            if not module.is_installed and not module.module:
                with suppress(InputError):  # the part of the run that needs the module reports this
                    import_module(name, "")
            for each in module.source.imports if module.is_installed and package not in _KNOWN_PACKAGES else ():
                for inner in (each.module, f"{each.module}.{each.name}") if each.module.startswith(package) else ():
                    if found := PINS.modules.get(inner) or self._pin_installed(inner):
                        self._modules.setdefault(found, False)

    def _pin_installed(self, name: str) -> OwnModule | None:
        if name.partition(".")[0] in {SCRIPT, *OUR_PACKAGES, *sys.stdlib_module_names} or name not in sys.modules:
            return None
        found = _find(name)
        return self._pin(found) if found and str(found.origin).endswith(".py") else None

    def _pin(self, found: ModuleSpec) -> OwnModule | None:
        with suppress(OSError):  # importing it reports this
            self._unread.append(PINS.pin_module(found, is_installed=is_installed(str(found.origin))))
            return self._unread[-1]
        return None

    def _add_module(self, name: str, *, is_imported: bool = True) -> None:
        package = name.partition(".")[0]
        if (name, is_imported) in self._seen or package == SCRIPT or package in sys.stdlib_module_names:
            return
        self._seen.add((name, is_imported))
        if name in _ENGINES:
            self._add_module(_ENGINES[name])
        if parent := name.rpartition(".")[0]:
            self._add_module(parent, is_imported=is_imported)
        if package in _KNOWN_PACKAGES:
            return
        module = PINS.modules.get(name)
        if (not module or module.is_installed) and (found := _find(name)) and found.has_location:
            if is_installed(path := str(found.origin)):
                for distribution in distributions().get(package, ()):
                    self.add_library(distribution)
            elif path.endswith(".py"):
                module = self._pin(found)
            else:
                self.add_file(name, path)
        if module and not module.is_installed:
            self._modules[module] = self._modules.get(module, False) or is_imported
            for each in module.source.imports:  # what follows `from module import` may be a module itself
                inner = f"{each.module}.{each.name}" if each.name else each.module
                self._add_module(inner, is_imported=is_imported and not each.is_lazy)

    def _add_values(self) -> None:
        """Digest the modules' and the script's values, and follow those that lead to further modules."""
        count = None
        while count != (count := len(self._modules)):
            while self._unread:
                self._unread.pop().read_variables()
            variables = [each for module in self._modules for each in module.variables.values() if each.is_set]
            for name in sorted({name for each in variables for name in each.modules if is_own(name)}):
                self._add_module(name)
        for module, is_imported in self._modules.items():
            self.code |= module.digests(with_computed=is_imported)
        state = Source("\n".join(self._script_sources).encode(), SCRIPT).state if self._script_values else ()
        for name, value in self._script_values.items():
            digest_of = (lambda _: None) if name.rpartition(".")[2] in state else _digest_of_setting
            if digest := PINS.pin_script_variable(name, value, digest_of):
                self.code[f"{SCRIPT}:{name}"] = digest

    def _add_global(self, name: str) -> None:
        if name in (script := vars(sys.modules[SCRIPT])):
            self._script_values[name] = script[name]
            self._add_object(script[name])

    def _add_object(self, value: object) -> None:
        """Add an object's code. A script also starts and resumes the run, so its definitions are hashed one by one."""
        if isinstance(value, ModuleType):
            self._add_module(value.__name__)
        elif isinstance(value, Definition) and value.__module__ != SCRIPT:
            self._add_module(str(value.__module__))
        elif isinstance(value, Definition) and (name := f"{SCRIPT}:{value.__qualname__}", True) not in self._seen:
            self._seen.add((name, True))
            codes = [function.__code__ for function in _functions(value)]
            if source := _source_of(value, *codes):
                self._script_sources.append(textwrap.dedent(source))
                self.code[name] = hashlib.sha256(source.encode()).hexdigest()
            if isinstance(value, type):
                self._script_values |= {f"{value.__qualname__}.{key}": each for key, each in members_of(value)}
            for base in getattr(value, "__bases__", ()):
                self._add_object(base)
            for used in (used for code in codes for used in globals_read_by(code)):
                self._add_global(used)
        elif type(value).__module__ == SCRIPT or is_own(type(value).__module__):
            self._add_object(type(value))


def _digest_of_setting(value: object) -> str | None:
    """The digest of a script's variable, if it holds data and nothing that belongs to this process."""
    if isinstance(value, float) or (isinstance(value, int) and abs(value) < 10**4300):  # Python prints no longer one
        return hashlib.sha256(repr(value).encode()).hexdigest()
    if callable(value) or isinstance(value, ModuleType) or hasattr(type(value), "__get__"):
        return None
    found = Description(value, with_paths=False)
    return None if found.has_resource else found.digest


@functools.lru_cache(1024)
def _source_of(definition: Definition, *_: CodeType) -> str:
    """The source of a definition, or of a class's methods in a notebook. Python's own prompt keeps none.

    It is read once for the same code objects, since a script may be edited while it runs.
    """
    with suppress(OSError, TypeError):
        return inspect.getsource(definition)
    sources = []
    for function in _functions(definition):
        with suppress(OSError):
            sources.append(inspect.getsource(function))
    return "".join(sources)


def _functions(definition: Definition) -> Iterator[FunctionType]:
    for member in vars(definition).values() if isinstance(definition, type) else [definition]:
        function: Any = member.fget if isinstance(member, property) else member
        if isinstance(function, staticmethod | classmethod):
            function = function.__func__
        if isinstance(function, FunctionType):
            function = inspect.unwrap(function)
        if isinstance(function, FunctionType) and function.__module__ == SCRIPT:
            yield function


def _find(name: str) -> ModuleSpec | None:
    """Find a module without importing its packages, as `importlib.util.find_spec` would."""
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
