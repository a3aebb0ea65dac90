"""Loading a checked `Spec` from a preset, a file or a mapping, with its `extends` and overrides."""

import copy
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError
from pydantic_core import to_json

from dqn_core.errors import InputError, suggest
from dqn_core.spec.model import AS_STATED, Spec
from dqn_core.spec.pipeline import DEFAULT_PIPELINE
from dqn_core.spec.reading.filling import Defaults, filled
from dqn_core.spec.reading.merging import TUPLE, is_tuple, merge
from dqn_core.spec.reading.messages import OVERRIDE, explain, explain_key
from dqn_core.spec.reading.storable import storable
from dqn_core.spec.reading.yaml_text import Document, KeyPath, parse_yaml, read_yaml
from dqn_core.spec.section import leaves
from dqn_core.spec.tasks import task_row
from dqn_core.text.foreign import described, how_to_name, why_not_a_spec

MAX_EXTENDS = 16
_GYMNASIUM_ID = re.compile(r"[\w.:/-]+-v\d+")
_MAKER = re.compile(r"[\w.]{2,}:\w+")  # one letter would be a drive

SpecSource = str | os.PathLike[str] | Mapping[str, Any]


def load_spec(
    source: SpecSource,
    overrides: Mapping[str, Any] | None = None,
    *,
    presets: Mapping[str, Path] | None = None,
    folder: Path | None = None,
    defaults: Defaults | None = None,
) -> Spec:
    """Read and check a spec. Relative paths start at `folder`, by default the current one.

    Only a new spec is given `defaults`. In a stored one, a missing key has the value that its field declares.
    """
    merged, name = merged_document(source, overrides, presets, folder), _name_of(source)
    if defaults:
        stated = Spec.model_validate(_as_json(check_spec(merged, name, AS_STATED)), context=AS_STATED)
        merged.data = filled(storable(merged, name), defaults(stated, merged.data))
    # The run stores JSON, and must train on exactly what a resume will read back.
    return Spec.model_validate(_as_json(check_spec(merged, name)))


def spec_as_stated(source: SpecSource, overrides: Mapping[str, Any] | None, presets: Mapping[str, Path]) -> Spec:
    """Check a spec without its defaults. This is quick, and runs no code of the user's."""
    return check_spec(merged_document(source, overrides, presets, None), _name_of(source), AS_STATED)


def _as_json(spec: Spec) -> dict[str, Any]:
    try:
        return spec.to_json()
    except ValueError as error:
        for key, value in leaves(spec.model_dump()):
            try:
                to_json(value)
            except ValueError:
                cause = f"{key} is {described(value)}.{how_to_name(value)}"
                raise InputError(f"A spec holds plain values only, but {cause}") from None
        raise InputError(f"A spec holds plain values only: {error}.") from None


def merged_document(
    source: SpecSource, overrides: Mapping[str, Any] | None, presets: Mapping[str, Path] | None, folder: Path | None
) -> Document:
    """The spec as it was written, before any check."""
    merged = Document({"pipeline": copy.deepcopy(DEFAULT_PIPELINE)})
    defined = _stage_names(merged.data)
    for layer in _layers(source, presets or {}, folder or Path(), ()):
        merged.data.pop("description", None)
        if _is_whole_pipeline(layer.data.get("pipeline")):
            merged.data["pipeline"] = {}
        merge(merged.data, layer.data)
        merged.places |= layer.places
        defined |= _stage_names(merged.data)
    for key, value in (overrides or {}).items():
        apply_override(merged, key, value)
    _drop_removed_stages(merged, defined, _name_of(source))
    return merged


def _name_of(source: SpecSource) -> str:
    return "the spec" if isinstance(source, Mapping) else str(source)


def check_spec(document: Document, source: str, context: str | None = None) -> Spec:
    """Validate a document. Messages name `source` for a key whose place is not known."""
    try:
        return Spec.model_validate(storable(document, source), context=context)
    except ValidationError as error:
        raise InputError(explain(error, document, source)) from None


def parse_overrides(assignments: Iterable[str]) -> dict[str, Any]:
    """Read `KEY=VALUE` strings, each value as YAML."""
    overrides: dict[str, Any] = {}
    for assignment in assignments:
        key, equals, text = assignment.partition("=")
        if not equals or not key.strip():
            raise InputError(f"--set takes KEY=VALUE, such as agent.gamma=0.95, but got '{assignment}'.")
        overrides.pop(key.strip(), None)  # they apply in order, so a repeated key takes its later place
        overrides[key.strip()] = parse_yaml(text, f"--set {key}").data
    return overrides


def dump_spec(spec: Spec) -> str:
    return yaml.dump(spec.to_json(), Dumper=_Dumper, sort_keys=False, allow_unicode=True)


class _Dumper(yaml.SafeDumper):
    def represent_text(self, text: str) -> yaml.ScalarNode:
        # PyYAML would leave `1e6` unquoted, which dqnflow reads as a number.
        return self.represent_scalar("tag:yaml.org,2002:str", text, "'" if text[:1] in "+-.0123456789" else None)


_Dumper.add_representer(str, _Dumper.represent_text)


def _layers(
    source: SpecSource, presets: Mapping[str, Path], folder: Path, chain: tuple[Path, ...], place: str = ""
) -> Iterator[Document]:
    """The documents that make up a spec, most basic first."""
    if isinstance(source, Mapping):
        document = Document(dict(source))
    elif env := _simulator_named(os.fspath(source), folder):
        document = Document({"env": env})
    else:
        path = _find(os.fspath(source), presets, folder, place)
        if path.resolve() in chain:
            raise InputError(f"{place}'extends' goes round in a circle, back to {path}.")
        if len(chain) >= MAX_EXTENDS:
            raise InputError(f"{place}'extends' chains more than {MAX_EXTENDS} specs, the limit.")
        document, folder, chain = read_yaml(path), path.parent, (*chain, path.resolve())
        if not isinstance(document.data, dict):
            raise InputError(f"{path} must hold keys and values, such as 'extends: cartpole'.")
    if (parent := document.data.pop("extends", None)) is not None:
        place = f"{document.places.get(('extends',), 'the spec')}: "
        if not isinstance(parent, str):
            raise InputError(f"{place}'extends' takes the name of one preset or file.")
        yield from _layers(parent, presets, folder, chain, place)
    yield document


def _simulator_named(name: str, folder: Path) -> dict[str, str] | None:
    """The `env` that a Gymnasium id or a `module:function` stands for, where it takes the place of a spec."""
    key = "id" if _GYMNASIUM_ID.fullmatch(name) else "make" if _MAKER.fullmatch(name) else None
    return {key: name} if key and not os.path.isfile(folder / name) else None


def names_a_simulator(name: str) -> bool:
    return bool(_simulator_named(name, Path()))


def title_of(source: SpecSource) -> str | None:
    """What to call a run or a sweep of this spec, unless it is a mapping."""
    return None if isinstance(source, Mapping) else Path(os.fspath(source).rpartition(":")[2]).stem


def _find(name: str, presets: Mapping[str, Path], folder: Path, place: str) -> Path:
    if name.lower() in presets:
        return presets[name.lower()]
    path = folder / os.path.expanduser(name)
    if os.path.isfile(path):
        if cause := why_not_a_spec(path):
            raise InputError(f"{place}{cause}")
        return path
    nearby = [str(Path(name).with_name(file.name)) for file in path.parent.glob("*.y*ml")] if Path(name).name else []
    hint = suggest(name, [*presets, *nearby])
    if name[:1].isupper() and not path.suffix:
        hint += " A simulator's id ends in its version, as in -v1."
    raise InputError(f"{place}'{name}' is neither a preset nor a file.{hint}")


def _is_whole_pipeline(stages: Any) -> bool:
    """Whether a pipeline has its own training stage, and so replaces the inherited one instead of adding to it."""
    return isinstance(stages, Mapping) and any(
        isinstance(stage, Mapping) and task_row(stage.get("task")).timing == "phase" for stage in stages.values()
    )


def apply_override(document: Document, key: str, value: Any) -> None:
    path: KeyPath = tuple(str(key).split("."))
    if key == "extends":
        raise InputError("'extends' cannot be overridden. Give that preset or file as the spec.")
    found: Any = document.data
    for length, part in enumerate(path[:-1], 1):
        found = found.get(part) if isinstance(found, dict) else None
        whole = ".".join(map(str, path[:length]))
        if isinstance(found, tuple) or (is_tuple(found) and path[length:] != (TUPLE,)):
            raise InputError(f"override {key}: {whole} is a tuple. Set all of it, as in '{whole}={{{TUPLE}: [...]}}'.")
        if isinstance(found, list):
            raise InputError(f"override {key}: {whole} is a list. Set the entire list, as in '{whole}=[...]'.")
    if key == "pipeline" and _is_whole_pipeline(value):
        document.data["pipeline"] = {}
    document.places = {known: place for known, place in document.places.items() if known[: len(path)] != path}
    for length in range(len(path), 0, -1):
        document.places.setdefault(path[:length], f"{OVERRIDE}{key}")
        value = {path[length - 1]: value}
    merge(document.data, value)


def _stage_names(data: dict[str, Any]) -> set[str]:
    stages = data.get("pipeline")
    return {str(name) for name, stage in stages.items() if stage is not None} if isinstance(stages, dict) else set()


def _drop_removed_stages(document: Document, defined: set[str], source: str) -> None:
    """Remove each stage that is set to null, also from the others' needs. It must be among those `defined`."""
    if not isinstance(stages := document.data.get("pipeline"), dict):
        return
    removed = [name for name, stage in stages.items() if stage is None]
    for name in removed:
        if name not in defined:
            cause = f"there is no such stage to remove.{suggest(str(name), sorted(defined))}"
            raise InputError(explain_key(("pipeline", name), cause, document.places, source))
        del stages[name]
    for stage in stages.values():
        if isinstance(stage, dict) and isinstance(needs := stage.get("needs"), list | str):
            stage["needs"] = [need for need in ([needs] if isinstance(needs, str) else needs) if need not in removed]
