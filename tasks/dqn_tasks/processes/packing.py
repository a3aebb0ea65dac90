"""Pickling a stage's work, with whatever a script or a notebook has defined for it."""

import io
import sys
from collections.abc import Callable, Sequence
from functools import partial
from types import FunctionType
from typing import Any

import cloudpickle


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: Any) -> Any:
        reduced = super().reducer_override(value)
        if reduced is NotImplemented and isinstance(value, type | FunctionType):  # it is pickled by name
            _require_importable(value.__module__)
        return reduced


def _require_importable(module: str) -> None:
    package = module.partition(".")[0]
    if not any(finder.find_spec(package, None) for finder in sys.meta_path if hasattr(finder, "find_spec")):
        raise ImportError(f"'{module}' cannot be imported")


def _with_script(definitions: dict[str, Any], work: Callable[..., Any], *arguments: Any) -> Any:
    vars(sys.modules["__main__"]).update(definitions)
    return work(*arguments)


def pack(work: Callable[..., Any], references: Sequence[str]) -> bytes:
    """`references` are the `module:name` that `work` will look up. It raises if another process could not."""
    definitions = {}
    for module, _, name in (reference.partition(":") for reference in references):
        if module == "__main__":
            definitions[name] = getattr(sys.modules[module], name)
        else:
            _require_importable(module)
    _Pickler(file := io.BytesIO()).dump(partial(_with_script, definitions, work))
    return file.getvalue()
