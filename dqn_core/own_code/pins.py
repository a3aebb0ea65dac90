"""Holding the user's code still while a run is open, and handing it over to the run's other processes.

A pinned module is imported from the source that was read when it was pinned, never from its file or from bytecode.
"""

import hashlib
import os
import pickle
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec, SourceFileLoader
from importlib.util import spec_from_file_location
from types import CodeType, ModuleType
from typing import Any, NamedTuple

from dqn_core.errors import RunError
from dqn_core.own_code.modules import OwnModule
from dqn_core.own_code.objects import OBJECTS
from dqn_core.own_code.references import import_module, is_object
from dqn_core.own_code.stage_settings import Setting, apply_setting
from dqn_core.own_code.values import pickled
from dqn_core.own_code.variables import ModuleVariable, Place, name_of, set_variables


class PinnedSource(NamedTuple):
    text: bytes
    path: str
    folders: list[str] | None
    """The folders of the module's submodules, if it is a package."""


class _PinnedLoader(SourceFileLoader):
    def __init__(self, name: str, source: PinnedSource, finder: "_PinnedFinder") -> None:
        super().__init__(name, source.path)
        self._text, self._finder = source.text, finder

    def get_code(self, fullname: str) -> CodeType:
        return self.source_to_code(self._text, self.path)

    def exec_module(self, module: ModuleType) -> None:
        with self._finder.importing(self.name):
            super().exec_module(module)


class _PinnedFinder(MetaPathFinder):
    """Imports pinned modules. It calls `on_import` for each once the outermost import ends, when all are whole."""

    def __init__(self, sources: dict[str, PinnedSource], on_import: Callable[[str], None]) -> None:
        self.sources, self._on_import = sources, on_import
        self._depth, self._imported = 0, list[str]()

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if not (source := self.sources.get(name)):
            return None
        loader = _PinnedLoader(name, source, self)
        return spec_from_file_location(name, source.path, loader=loader, submodule_search_locations=source.folders)

    @contextmanager
    def importing(self, name: str) -> Iterator[None]:
        self._depth += 1
        try:
            yield
            self._imported.append(name)
        finally:
            self._depth -= 1
        while self._imported and not self._depth:
            self._on_import(self._imported.pop(0))


class PinnedFile(NamedTuple):
    digest: str
    stamp: tuple[int, int, int]

    @classmethod
    def read(cls, path: str) -> "PinnedFile":
        with open(path, "rb") as file:
            return cls(hashlib.file_digest(file, "sha256").hexdigest(), _stamp(path))


def _stamp(path: str) -> tuple[int, int, int]:
    status = os.stat(path)
    return status.st_mtime_ns, status.st_ctime_ns, status.st_size


class Handover(NamedTuple):
    """What another process needs in order to run the user's code as this one does."""

    sources: dict[str, PinnedSource]
    variables: dict[str, dict[Place, ModuleVariable]]
    files: dict[str, PinnedFile]
    objects: bytes
    """The pickle of the objects that Python has passed. It is one, so that functions still share their globals."""

    def adopt(self) -> None:
        """Make this process run the code as handed over, before anything of the user's is imported or unpickled.

        A further handover sets only what has changed since the one before.
        """
        earlier = PINS.adopted.variables if PINS.adopted else {}
        PINS.adopted, PINS.files = self, dict(self.files)
        finder = _PinnedFinder(self.sources, lambda name: set_variables(sys.modules[name], self.variables[name]))
        sys.meta_path.insert(0, finder)
        for name in self.sources.keys() & sys.modules.keys():
            before = earlier.get(name, {})
            changed = {place: each for place, each in self.variables[name].items() if each != before.get(place)}
            set_variables(sys.modules[name], changed)
        OBJECTS.adopt(pickle.loads(self.objects))


class Pins:
    """The modules, files and script variables that this process holds still. `PINS` is the only instance."""

    def __init__(self) -> None:
        self.modules: dict[str, OwnModule] = {}
        """The modules that are pinned now."""
        self.files: dict[str, PinnedFile] = {}
        self._script: dict[str, str | None] = {}
        self.adopted: Handover | None = None
        self.revision = 0
        """A count that rises whenever a stage has changed a variable."""
        self._stage_settings: dict[str, Setting] = {}
        self._holders = 0
        self._known: dict[str, OwnModule] = {}
        """The modules that have ever been pinned in this process."""
        self._finder = _PinnedFinder({}, lambda name: self._known[name].note_import())

    @property
    def is_held(self) -> bool:
        return self._holders > 0

    @contextmanager
    def held(self) -> Iterator[None]:
        """Keep whatever is pinned within this block until its end. Blocks nest where a stage trains a run."""
        tables: list[Any] = [self.modules, self.files, self._script, self._stage_settings, self._finder.sources]
        earlier = [set(table) for table in tables]
        for module in list(self.modules.values()):
            module.read_variables()
        if not self._holders:
            sys.meta_path.insert(0, self._finder)
        self._holders += 1
        try:
            yield
        finally:
            self._holders -= 1
            if not self._holders:
                sys.meta_path.remove(self._finder)
            self._note_values()
            for table, keys in zip(tables, earlier, strict=True):
                for key in table.keys() - keys:
                    del table[key]

    @contextmanager
    def open_to_changes(self) -> Iterator[None]:
        """Treat what a user's stage does to a module within this block as a setting, which later stages get."""
        self._note_values()
        try:
            yield
        finally:
            for name, module in list(self.modules.items()):
                before = module.variables
                for setting in module.read_changes_of_stage():
                    self._stage_settings[f"{name}:{setting['place']}"] = setting | {"module": name}
                self.revision += module.variables != before

    def state(self) -> list[Setting]:
        """What stages have set, for a checkpoint."""
        return list(self._stage_settings.values())

    def load_state(self, settings: list[Setting]) -> None:
        for setting in settings:
            if module := self.modules.get(name := setting["module"]):
                loaded = import_module(name, "env")
                module.note_values()
                apply_setting(loaded, setting)
                module.read_changes_of_stage()
                self._stage_settings[f"{name}:{setting['place']}"] = setting

    def pin_module(self, spec: ModuleSpec, *, is_installed: bool) -> OwnModule:
        """Pin a module. One that was handed over stays as it was, whatever its file now says."""
        module, handed = self._known.get(spec.name), self.adopted.sources.get(spec.name) if self.adopted else None
        if not (module and module.is_same_import) or module.was_autoreloaded:
            module = self._known[spec.name] = OwnModule(
                spec, handed.text if handed else None, is_installed=is_installed
            )
        if not handed:
            module.require_current()
        self.modules[spec.name] = module
        self._finder.sources[spec.name] = PinnedSource(module.source.text, module.source.path, module.folders)
        return module

    def pin_file(self, path: str) -> str:
        """Return a file's digest, and have `require_unchanged` compare the file with it from now on."""
        if (path := os.path.abspath(path)) not in self.files:
            self.files[path] = PinnedFile.read(path)
        return self.files[path].digest

    def pin_script_variable(self, name: str, value: object, digest: Callable[[object], str | None]) -> str | None:
        """Return the digest that a script's variable had when it was first pinned."""
        if name not in self._script:
            self._script[name] = digest(value)
        return self._script[name]

    def require_unchanged(self) -> None:
        """Fail if a pinned file has changed. Each process reads models and compiled modules from their files."""
        for path, pinned in list(self.files.items()):
            try:
                now = pinned if _stamp(path) == pinned.stamp else PinnedFile.read(path)
            except OSError:
                now = None
            if not now or now.digest != pinned.digest:
                raise RunError(
                    f"{path} was {'replaced' if now else 'removed'} while the run was under way, so this simulator "
                    "would not be the one that training has. Put the file back and resume, or resume to go on with "
                    "the new one."
                )
            self.files[path] = now

    def handover(self, references: Sequence[str] = ()) -> Handover:
        """The pinned code for another process, with the objects that any of `references` name.

        A TypeError names a setting or an object that cannot be pickled.
        """
        sources, variables = self.adopted[:2] if self.adopted else ({}, {})
        variables = dict(variables)
        for name, module in self.modules.items():
            variables[name] = module.variables
            for place, each in variables[name].items():
                if each.is_set and each.pickle is None:
                    raise TypeError(f"{name}.{name_of(place)} has been set to a value that cannot be pickled")
        given = {reference: OBJECTS.find(reference) for reference in filter(is_object, references)}
        if not (objects := pickled(given)):
            culprits = [reference for reference, each in given.items() if not pickled(each)]
            raise TypeError(f"{', '.join(culprits)} cannot be pickled")
        return Handover(sources | self._finder.sources, variables, self.files, objects)

    def _note_values(self) -> None:
        for module in list(self.modules.values()):
            module.note_values()


PINS = Pins()
