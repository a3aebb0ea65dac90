"""What a module's source says about the module, read without running it."""

import ast
import importlib.util
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from types import CodeType
from typing import Any, NamedTuple

_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
_ACCUMULATORS = {"add", "append", "appendleft", "extend", "insert", "pop", "popleft", "remove", "setdefault"}
_MUTATORS = _ACCUMULATORS | {"clear", "fill", "update"}
_VOLATILE = re.compile("(strf)?time(_ns)?|now|today|perf_counter|monotonic|gethostname|uuid4|empty(_like)?")
_GUARD = re.compile("built|connect|init|load|open|ready|regist|running|set_?up|start", re.IGNORECASE)
_MANGLED = re.compile("__.*(?<!__)")
_PROCESS_LOCAL = re.compile(
    "getpid|current_process|mk[ds]?temp|(Named)?Temporary(Directory|File)|uuid[14]|getsockname|.*(free|unused)_?port"
)
_OPENER = re.compile("alloc|connect|create|fileno|getpid|init|load|new|open|start", re.IGNORECASE)


class Import(NamedTuple):
    module: str
    name: str | None
    """The name after `from module import`, which may be `*`."""
    alias: str | None
    is_lazy: bool
    """Whether the statement is inside a function."""


class Source:
    """A module's parsed source. Names in it are dotted where they belong to a class, as in `Boiler.volume`."""

    def __init__(self, text: bytes, path: str, package: str | None = None) -> None:
        self.text, self.path, self._package = text, path, package
        try:
            self._tree = ast.parse(text)
        except (SyntaxError, ValueError):  # importing it reports these
            self._tree = ast.Module([], [])
        self.statements: dict[str, list[ast.stmt]] = {}
        """For each name, the statements outside functions that bind it."""
        self.unconditional: set[str] = set()
        """The functions and classes that every import of the module defines."""
        self._read(self._tree, "", True)
        deleted = set(_deleted_attributes(self._tree))
        self.unconditional = {name for name in self.unconditional if deleted.isdisjoint(name.split(".")[1:])}

    def _read(self, block: ast.AST, prefix: str, is_certain: bool) -> None:
        for node in ast.iter_child_nodes(block):
            if isinstance(node, (*_FUNCTIONS, ast.ClassDef)):
                name = prefix + node.name
                self._bind(name, node)
                if is_certain and not _MANGLED.fullmatch(node.name):
                    self.unconditional.add(name)
                if isinstance(node, ast.ClassDef):
                    self._read(node, f"{name}.", is_certain and not node.decorator_list)
            elif isinstance(node, ast.stmt | ast.excepthandler | ast.match_case):
                for name in _bound_by(node) if isinstance(node, ast.stmt) else ():
                    self._bind(prefix + name, node)  # type: ignore[arg-type]
                    self.unconditional.discard(prefix + name)
                self._read(node, prefix, False)

    def _bind(self, name: str, node: ast.stmt) -> None:
        if name in self.statements:  # an earlier class of this name is gone, with its members
            self.unconditional -= {each for each in self.unconditional if each.startswith(f"{name}.")}
        self.statements.setdefault(name, []).append(node)

    def compiled(self) -> CodeType:
        return compile(self.text, self.path, "exec", dont_inherit=True)

    def means_the_same_as(self, other: "Source") -> bool:
        """Whether two sources differ only in comments and layout."""
        return ast.dump(self._tree) == ast.dump(other._tree)

    @cached_property
    def imports(self) -> list[Import]:
        lazy = {node for function in self._functions for node in ast.walk(function)}
        found = []
        for node in ast.walk(self._tree):
            if isinstance(node, ast.Import):
                found += [Import(alias.name, None, alias.asname, node in lazy) for alias in node.names]
            elif isinstance(node, ast.Call) and _last_name(node.func) in ("import_module", "__import__"):
                names = (each.value for each in node.args[:1] if isinstance(each, ast.Constant))
                found += [Import(str(name), None, None, node in lazy) for name in names]
            elif isinstance(node, ast.ImportFrom):
                with suppress(ImportError):
                    module = importlib.util.resolve_name("." * node.level + (node.module or ""), self._package)
                    found += [Import(module, alias.name, alias.asname, node in lazy) for alias in node.names]
        return found

    def literal(self, name: str) -> tuple[Any] | None:
        """The value of a name that is bound once to an immutable constant, in a tuple since it may be None."""
        if expression := self._expression(name):
            with suppress(ValueError, TypeError):
                hash(value := ast.literal_eval(expression))
                return (value,)
        return None

    def is_plain_function(self, name: str) -> bool:
        """Whether the name is bound only by `def`, with no decorator."""
        nodes = self.statements.get(name, ())
        return bool(nodes) and all(isinstance(node, _FUNCTIONS) and not node.decorator_list for node in nodes)

    def is_definition(self, name: str) -> bool:
        return any(isinstance(node, (*_FUNCTIONS, ast.ClassDef)) for node in self.statements.get(name, ()))

    def is_assigned(self, name: str) -> bool:
        return any(isinstance(node, ast.Assign | ast.AnnAssign) for node in self.statements.get(name, ()))

    def is_volatile(self, name: str) -> bool:
        """Whether each import gives the name another value of no meaning, such as the time."""
        expression = self._expression(name)
        nodes = ast.walk(expression) if expression else ()
        return any(isinstance(node, ast.Call) and _VOLATILE.fullmatch(_last_name(node.func)) for node in nodes)

    @cached_property
    def handles(self) -> set[str]:
        """The undotted names that get the result of a call such as `connect`. An integer there is process-local."""
        return {
            _last_name(target)
            for node in ast.walk(self._tree)
            if isinstance(node, ast.Assign | ast.AnnAssign)
            and isinstance(node.value, ast.Call)
            and _OPENER.search(_last_name(node.value.func))
            for target in (node.targets if isinstance(node, ast.Assign) else [node.target])
        }

    def process_local_names(self, imported: set[str]) -> set[str]:
        """The undotted names of scratch folders, ports and process ids, and of all that is made from them.

        `imported` are such names of the modules that this one imports.
        """
        found = imported | {each.alias for each in self.imports if each.alias and each.name in imported}
        for name, nodes in self.statements.items():
            for node in nodes:
                calls = [_last_name(part.func) for part in ast.walk(node) if isinstance(part, ast.Call)]
                is_assigned = isinstance(node, ast.Assign | ast.AnnAssign)
                is_derived = is_assigned and not found.isdisjoint(map(_last_name, ast.walk(node)))
                if is_derived or (not isinstance(node, ast.ClassDef) and any(map(_PROCESS_LOCAL.fullmatch, calls))):
                    found.add(name.rpartition(".")[2])
        return found

    def is_guard(self, name: str) -> bool:
        """Whether a flag of this undotted name may say that something has been started in this process."""
        return name in self.state and (name.startswith("_") or bool(_GUARD.search(name)))

    @cached_property
    def state(self) -> set[str]:
        """The undotted names that the module changes as it works: counters, caches and flags.

        What only a setter changes is not among them. A setter returns nothing, and the module never calls it.
        """
        mentioned = {_last_name(node) for function in self._functions for node in ast.walk(function)}
        found: set[str] = set()
        for function in self._functions:
            nodes = list(ast.walk(function))
            is_method = [argument.arg for argument in function.args.args[:1]] == ["self"]
            returns = any(isinstance(node, ast.Return) and node.value for node in nodes)
            is_setter = not (is_method or returns or function.name in mentioned)
            found.update(name for name, accumulates in self._changes(nodes) if accumulates or not is_setter)
        return found

    def _changes(self, nodes: list[ast.AST]) -> Iterator[tuple[str, bool]]:
        """The shared names that a function changes, and whether each change builds on the old value."""
        declared = {name for node in nodes if isinstance(node, ast.Global | ast.Nonlocal) for name in node.names}
        local = {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
        local = (local | {node.arg for node in nodes if isinstance(node, ast.arg)}) - declared
        augmented = {node.target for node in nodes if isinstance(node, ast.AugAssign)}
        for node in nodes:
            if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute) and node.func.attr in _MUTATORS:
                target, accumulates = node.func.value, node.func.attr in _ACCUMULATORS
            elif isinstance(node, ast.Name | ast.Attribute | ast.Subscript) and not isinstance(node.ctx, ast.Load):
                target, accumulates = node, node in augmented
            else:
                continue
            if target is node and isinstance(node, ast.Attribute) and _last_name(node.value) == "self":
                continue  # it binds an attribute of one instance
            while isinstance(target, ast.Subscript | ast.Attribute):
                if isinstance(target, ast.Attribute) and self._is_class(target.value):
                    yield target.attr, accumulates
                target = target.value
            if isinstance(target, ast.Name) and target.id not in local and not self._is_class(target):
                yield target.id, accumulates

    def _is_class(self, node: ast.expr) -> bool:
        name = _last_name(node.func if isinstance(node, ast.Call) else node)
        return name in ("self", "cls", "type", "__class__") or self.is_definition(name)

    @cached_property
    def _functions(self) -> list[ast.FunctionDef | ast.AsyncFunctionDef]:
        return [node for node in ast.walk(self._tree) if isinstance(node, _FUNCTIONS)]

    def _expression(self, name: str) -> ast.expr | None:
        """What the name is bound to, if that happens once."""
        match self.statements.get(name):
            case [ast.Assign(targets=[ast.Name()], value=value)] | [ast.AnnAssign(value=value)]:
                return value
            case [ast.Assign(targets=[ast.Tuple(elts=targets)], value=ast.Tuple(elts=values))]:
                pairs = zip(targets, values, strict=False) if len(targets) == len(values) else ()
                return next((value for target, value in pairs if _last_name(target) == name.rpartition(".")[2]), None)
        return None


def _deleted_attributes(tree: ast.AST) -> Iterator[str]:
    for node in ast.walk(tree):
        match node:
            case ast.Attribute(ctx=ast.Del(), attr=name):
                yield name
            case ast.Call(func=ast.Name(id="delattr"), args=[_, ast.Constant(value=str(name))]):
                yield name


def _bound_by(statement: ast.stmt) -> list[str]:
    """The names that the statement itself binds or deletes, without the blocks inside it."""
    if isinstance(statement, ast.Import | ast.ImportFrom):
        return [alias.asname or alias.name.partition(".")[0] for alias in statement.names]
    parts = [part for part in ast.iter_child_nodes(statement) if isinstance(part, ast.expr | ast.withitem)]
    nodes = (node for part in parts for node in ast.walk(part))
    return [node.id for node in nodes if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load)]


def _last_name(node: ast.AST) -> str:
    return node.id if isinstance(node, ast.Name) else node.attr if isinstance(node, ast.Attribute) else ""
