"""What derives from the spec's model: its JSON Schema, its reference page and a commented starter file.

`python -m dqnflow.reference docs` writes the first two into the manual.
"""

import json
import sys
from collections.abc import Iterator
from pathlib import Path
from types import NoneType
from typing import Any, Literal, get_origin

from pydantic.fields import FieldInfo

from dqn_core.runs.documents import Json
from dqn_core.spec.defaults import likely_defaults
from dqn_core.spec.model import Spec
from dqn_core.spec.reading.load import load_spec
from dqn_core.spec.reading.merging import flatten
from dqn_core.spec.section import NUMBER_PATTERN, members, model_in, options
from dqn_core.spec.tasks import TASKS
from dqnflow.presets import PRESETS

_STARTER_KEYS = {
    "": ("seed", "device"),
    "env": ("id", "count"),
    "network": ("hidden",),
    "agent": ("gamma", "n_step"),
    "optimizer": ("lr",),
    "replay": ("capacity", "prefill"),
    "train": ("batch_size", "steps_per_update"),
    "eval": ("episodes", "epsilon"),
    "stop": ("steps", "average_return"),
}
_INTRODUCTION = """# Spec reference

Every key of a spec, generated from the model by `python -m dqnflow.reference docs`. A value here holds
unless [the algorithm's defaults](defaults.md) or a preset give another; `dqnflow presets NAME` prints one in full.
[Writing specs](specs.md) explains the file itself.
"""


def json_schema() -> Json:
    """The spec's JSON Schema, for editors. No key is required, as a file may inherit it, and null removes a stage."""
    schema = Spec.model_json_schema()
    _allow_numbers_as_text(schema)
    for definition in schema["$defs"].values():
        definition.pop("required", None)
    stages = schema["properties"]["pipeline"]["patternProperties"]
    stages |= {pattern: {"anyOf": [stage, {"type": "null"}]} for pattern, stage in stages.items()}
    stage, env = (schema["$defs"][name]["properties"] for name in ("Stage", "EnvSpec"))
    stage["needs"]["type"] = stage["when"]["type"] = ["array", "string"]
    env["wrappers"]["items"] = {"anyOf": [env["wrappers"]["items"], {"type": "string"}]}
    for key in ("count", "workers"):
        env[key]["pattern"] = f"^auto$|{NUMBER_PATTERN}"
    extends = {"type": "string", "description": "A preset or a file to start from.", "examples": list(PRESETS)}
    schema["properties"] = {"extends": extends, **schema["properties"]}
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **schema, "title": "dqnflow spec"}


def _allow_numbers_as_text(node: Any) -> None:
    """Let every number in a schema be text too, as `100_000` is to an editor that follows YAML 1.2."""
    if isinstance(node, dict) and node.get("type") in ("integer", "number"):
        node |= {"type": [node["type"], "string"], "pattern": NUMBER_PATTERN}
    elif isinstance(node, dict | list):
        for child in node.values() if isinstance(node, dict) else node:
            _allow_numbers_as_text(child)


def _rows(name: str, field: FieldInfo) -> Iterator[str]:
    model, default = model_in(field.annotation), field.get_default(call_default_factory=True)
    shown = "required" if field.is_required() else "" if model and default else f"`{json.dumps(default)}`"
    words = options(field.annotation)
    if words:
        shown = f"`{default}`" if default else shown
    is_choice = all(get_origin(kind) is Literal or kind is NoneType for kind in members(field.annotation))
    choices = f" One of {', '.join(f'`{word}`' for word in words)}." if words and is_choice else ""
    yield f"| `{name}` | {shown} | {' '.join((field.description or '').split())}{choices} |"
    if model and name != "pipeline.NAME.until":
        step = ".NAME" if name == "pipeline" else "[]" if "list[" in str(field.annotation) else ""
        for key, inner in model.model_fields.items():
            yield from _rows(f"{name}{step}.{inner.alias or key}", inner)


def reference_page() -> str:
    header = "| Key | Default | Meaning |\n|---|---|---|"
    fields = Spec.model_fields
    top = [row for name, field in fields.items() if not model_in(field.annotation) for row in _rows(name, field)]
    parts = [_INTRODUCTION, header, "| `extends` | `null` | A preset or a file to start from. |", *top]
    for name, field in fields.items():
        if model_in(field.annotation):
            _, *rows = _rows(name, field)
            like = {"actor_optimizer": "It takes the keys of `optimizer`."}.get(name)
            parts += [f"\n## {name}\n\n{field.description}\n", *([like] if like else [header, *rows])]
    parts += ["\n## Built-in tasks\n", "| Task | `with` | Outputs |\n|---|---|---|", *_task_rows()]
    return "\n".join(parts) + "\n"


def _task_rows() -> Iterator[str]:
    for name, row in TASKS.items():
        keys = [f"`{key}`" for key in row.arguments.model_fields] if row.arguments else []
        if row.section and not row.arguments:
            keys = ["`checkpoint`", f"the keys of `{row.section}`"]
        yield f"| `{name}` | {', '.join(keys)} | {', '.join(f'`{key}`' for key in row.outputs)} |"


def starter_spec(preset: str) -> str:
    """A spec that extends `preset`, with its values for the keys that people change most."""
    spec = load_spec(preset, presets=PRESETS, defaults=likely_defaults)
    values = flatten(spec.to_json())
    lines = ["# Check this file with `dqnflow plan FILE`, and run it with `dqnflow train FILE`."]
    lines += [f"# It inherits every other key; `dqnflow presets {preset}` prints them all.", f"extends: {preset}"]
    shown = dict(_STARTER_KEYS)
    if spec.eval.steps:  # writing `episodes` would clear an inherited evaluation by steps
        shown["eval"] = ("steps", "epsilon")
    if spec.agent.n_step_varies:  # a stated `n_step` stays fixed
        shown["agent"] = ("gamma",)
    for section, keys in shown.items():
        model: Any = model_in(Spec.model_fields[section].annotation) if section else Spec
        indent = "  " if section else ""
        lines += ["", f"{section}:"] if section else [""]
        for key in keys:
            value = json.dumps(values[f"{section}.{key}" if section else key])
            lines += [f"{indent}# {model.model_fields[key].description}", f"{indent}{key}: {value}"]
    return "\n".join(lines) + "\n"


def manual_files() -> dict[str, str]:
    return {"reference.md": reference_page(), "spec.schema.json": json.dumps(json_schema(), indent=1) + "\n"}


if __name__ == "__main__":
    for file_name, text in manual_files().items():
        Path(sys.argv[1], file_name).write_text(text, encoding="utf-8", newline="\n")
