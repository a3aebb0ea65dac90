"""One of the user's modules, as this process runs it."""

import hashlib
import importlib.util
import marshal
import os
import sys
from contextlib import suppress
from importlib.machinery import ModuleSpec, SourceFileLoader
from pathlib import Path
from types import CodeType, FunctionType, ModuleType

import psutil

from dqn_core.errors import InputError
from dqn_core.own_code.source import Source
from dqn_core.own_code.stage_settings import Setting, settings_in
from dqn_core.own_code.values import Description, code_objects, is_own
from dqn_core.own_code.variables import (
    ModuleVariable,
    Place,
    holder_of,
    is_defined_in,
    name_of,
    read_variable,
    value_at,
    variables_of,
)


class OwnModule:
    """One of the user's modules: the source that it was imported from, and its variables as the user left them.

    What a run does to a variable is no setting of the user's, so the record keeps the value from before that run.
    """

    def __init__(self, spec: ModuleSpec, text: bytes | None, *, is_installed: bool) -> None:
        """`text` is the source, unless it is to be read from the module's file."""
        self.name, self.is_installed = spec.name, is_installed
        self.folders = spec.submodule_search_locations and list(spec.submodule_search_locations)
        text = Path(str(spec.origin)).read_bytes() if text is None else text
        self.source = Source(text, str(spec.origin), spec.parent)
        self.variables: dict[Place, ModuleVariable] = {}
        self._last_digests: dict[Place, str] = {}
        """The digest of each variable when it was last read or noted. A later difference is the user's doing."""
        self._import = self.module and self.module.__spec__  # `importlib.reload` makes a new one
        self._is_outdated = bool(self.module and not is_installed and self._differs_from_source(self.module))

    @property
    def module(self) -> ModuleType | None:
        return sys.modules.get(self.name)

    @property
    def is_same_import(self) -> bool:
        return bool(self.module and self.module.__spec__ is self._import)

    @property
    def was_autoreloaded(self) -> bool:
        """Whether the file was edited since `source`, and the edit patched into the module, as autoreload does."""
        with suppress(OSError, SyntaxError, ValueError):
            if self.module and (text := Path(self.source.path).read_bytes()) != self.source.text:
                return _runs_new_code(self.module, Source(text, self.source.path), self.source.compiled())
        return False

    def note_import(self) -> None:
        """Start afresh, because the module has just been imported from `source`."""
        self._import = self.module and self.module.__spec__
        self._last_digests, self.variables = {}, {}
        self.read_variables()

    def require_current(self) -> None:
        """Refuse a module whose file no longer says what Python has loaded."""
        is_outdated = self._is_outdated
        with suppress(OSError):
            if not self.is_installed and (text := Path(self.source.path).read_bytes()) != self.source.text:
                is_outdated |= not self.source.means_the_same_as(Source(text, self.source.path))
        if is_outdated:
            self._drop_bytecode()
            raise InputError(
                f"{self.source.path} has been edited, but this Python process still runs the '{self.name}' that it "
                f"imported before. Restart Python or the notebook's kernel, or call "
                f"importlib.reload(sys.modules['{self.name}']), and then reload the modules that import from it."
            )

    def read_variables(self) -> None:
        """Read again the variables that the user has changed since `note_values`."""
        if not self.module:
            return
        earlier, left, self.variables, self._last_digests = self.variables, self._last_digests, {}, {}
        process_local = _process_local_names(self.source, {self.name})
        for place, value in variables_of(self.module, self.source):
            self._last_digests[place] = (found := Description(value)).digest
            if self._last_digests[place] == left.get(place):
                self.variables |= {key: each for key, each in earlier.items() if key[: len(place)] == place}
            else:
                self.variables |= read_variable(
                    place, value, found, self.source, is_process_local=place[-1] in process_local
                )

    def read_changes_of_stage(self) -> list[Setting]:
        """Read and return what a stage has set. The run's own code did that, so the record stays as it is."""
        earlier = self.variables
        self.read_variables()
        settings: list[Setting] = []
        for place, now in self.variables.items():
            if (before := earlier.get(place)) and before.digest == now.digest:
                self.variables[place] = before
                continue
            record = before.record if before else None
            self.variables[place] = now._replace(
                record=record, is_set=before.is_set if before and record else now.is_set
            )
            if self.module and (holder := holder_of(self.module, place)) is not None:
                settings += settings_in(place, value_at(holder, place[-1]))
        return settings

    def note_values(self) -> None:
        """Remember the variables as a run leaves them."""
        if self.module and self.is_same_import:
            found = variables_of(self.module, self.source)
            self._last_digests = {place: Description(value).digest for place, value in found}

    def digests(self, *, with_computed: bool) -> dict[str, str]:
        """The digests for the run's record: one of the source and all that was set, and one for each computed value."""
        recorded = {name_of(place): each for place, each in self.variables.items() if each.record}
        settings = sorted((name, each.record) for name, each in recorded.items() if each.is_set)
        text = self.source.text.replace(b"\r\n", b"\n") + (repr(settings).encode() if settings else b"")
        found = {self.name: hashlib.sha256(text).hexdigest()} if settings or not self.is_installed else {}
        if with_computed and not self.is_installed:
            found |= {f"{self.name}:{name}": str(each.record) for name, each in recorded.items() if not each.is_set}
        return found

    def _differs_from_source(self, module: ModuleType) -> bool:
        """Whether the loaded module came from another source, judged by its functions and its cached bytecode."""
        if type(module.__spec__ and module.__spec__.loader) is not SourceFileLoader:
            return False  # an import hook may have rewritten the code
        try:
            compiled = self.source.compiled()
        except (SyntaxError, ValueError):
            return True
        if (earlier := self._other_bytecode(compiled)) and not _runs_new_code(module, self.source, earlier):
            return True
        known = {(code.co_qualname, _digest(code)) for code in code_objects(compiled)}
        for name in self.source.unconditional:
            scope = holder_of(module, place := tuple(name.split(".")))
            if scope is not module and getattr(scope, "__module__", None) != self.name:
                continue  # the class has been replaced
            if place[-1] not in vars(scope):
                return True
            value = vars(scope)[place[-1]]
            is_unpatched = self.source.is_plain_function(name) and is_defined_in(module, name, value)
            if is_unpatched and (name, _digest(value.__code__)) not in known:
                return True
        return False

    def _other_bytecode(self, compiled: CodeType) -> CodeType | None:
        """The cached bytecode, if the module was imported from it and it is not what the source gives."""
        with suppress(OSError, ValueError, EOFError, NotImplementedError):
            cached = Path(importlib.util.cache_from_source(self.source.path)).read_bytes()
            status = os.stat(self.source.path)
            stamp = b"".join(
                (number % 2**32).to_bytes(4, "little") for number in (int(status.st_mtime), status.st_size)
            )
            was_replaced = status.st_ctime > psutil.Process().create_time() and not sys.dont_write_bytecode
            was_run = cached[:4] == importlib.util.MAGIC_NUMBER and (cached[8:16] == stamp or was_replaced)
            code: CodeType | None = marshal.loads(cached[16:]) if was_run else None
            return code if code and _digest(code) != _digest(compiled) else None
        return None

    def _drop_bytecode(self) -> None:
        """Delete the cached bytecode. Python knows a file by its size and second, so a reload could run it again."""
        with suppress(OSError, NotImplementedError):
            os.unlink(importlib.util.cache_from_source(self.source.path))


def _process_local_names(source: Source, seen: set[str]) -> set[str]:
    imported: set[str] = set()
    for name in [name for each in source.imports for name in (each.module, f"{each.module}.{each.name}")]:
        if name not in seen and is_own(name) and (path := str(sys.modules[name].__file__)).endswith(".py"):
            seen.add(name)
            with suppress(OSError):
                inner = Source(Path(path).read_bytes(), path, sys.modules[name].__package__)
                imported |= _process_local_names(inner, seen)
    return source.process_local_names(imported)


def _runs_new_code(module: ModuleType, source: Source, earlier: CodeType) -> bool:
    """Whether the module holds a function or a constant that `source` has, and `earlier` did not."""
    added = _constants_in(source.compiled()) - _constants_in(earlier)
    for name in source.statements:
        value = holder_of(module, (*name.split("."), ""))
        if isinstance(value, FunctionType) and _digest(value.__code__) in added:
            return True
        if (literal := source.literal(name)) and Description(value).digest in added & {Description(literal[0]).digest}:
            return True
    return False


def _constants_in(code: CodeType) -> set[str]:
    return {Description(constant).digest for each in code_objects(code) for constant in each.co_consts}


def _digest(code: CodeType) -> str:
    """The digest of a piece of code, wherever in its file it stands."""
    return Description(code).digest
