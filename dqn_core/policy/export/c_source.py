"""A dense policy as C99: a source file that needs only libm, and a header that documents its arguments."""

import math
import re
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jinja2
import numpy as np

from dqn_core.errors import DivergedError, InputError
from dqn_core.networks.tensors import weights_of
from dqn_core.policy.export.c_layout import layout
from dqn_core.policy.export.dense import DensePolicy, Input, Layer, dense_policy
from dqn_core.policy.export.program import describe
from dqn_core.policy.file import weights_sha256
from dqn_core.policy.policy import Policy
from dqn_core.runs.documents import Json
from dqn_core.runs.files import atomic_file
from dqn_core.text.safe_text import printable

_BANNER = "A trained policy, written by `dqnflow export`."
_INDICES = ("count", "flags", "elements")
_TEMPLATES = jinja2.Environment(
    loader=jinja2.FileSystemLoader(Path(__file__).parent),
    trim_blocks=True,
    keep_trailing_newline=True,
)


def write_c(policy: Policy, path: Path, notes: Json) -> Json:
    """Write the source to `path` and the header beside it, and return their description."""
    header = path.with_suffix(".h")
    if header.is_file() and _BANNER.encode() not in header.read_bytes():
        raise InputError(f"The header would replace {header}, which dqnflow did not write. Choose another name.")
    names = _source(dense_policy(policy), policy.spec.env.stack) | layout(policy)
    names |= {"banner": _BANNER, "sha256": weights_sha256(weights_of(policy.network)), **notes}
    mask = {"mask": f"unsigned char[{names['mask_size']}]"} if policy.spaces.masked else {}
    size = names["measured_size" if names["gru"] else "observation_size"]
    description = describe(policy, policy.spaces.observation, f"float[{size}]", mask)
    names |= {"instructions": description["instructions"], "wrapped": bool(policy.spec.env.wrappers)}
    names["logged"] = len(policy.spaces.logged or ())
    with atomic_file(header) as header_file, atomic_file(path) as source_file:
        header_file.write(_TEMPLATES.get_template("policy.h.jinja").render(names).encode())
        source_file.write(_TEMPLATES.get_template("policy.c.jinja").render(names).encode())
    return notes | description | {"header": str(header)}


def _comment(text: str) -> str:
    """Text for one line of a C comment, with backslashes that break up comment marks, trigraphs and control codes."""
    return re.sub(r"(?<=\*)(?=/)|(?<=/)(?=\*)|(?<=\?)(?=\?)", r"\\", printable(text))


def _paragraph(text: str) -> str:
    """Text as the wrapped lines of a block comment."""
    lines = textwrap.wrap(_comment(text), 117, break_long_words=False, break_on_hyphens=False)
    return "\n".join(f" * {line}" for line in lines)


_TEMPLATES.filters |= {"comment": _comment, "paragraph": _paragraph}


def _source(dense: DensePolicy, stack: int) -> dict[str, Any]:
    """What the templates need to know of the network."""
    arrays: dict[str, np.ndarray] = {}
    width = stack * sum(map(_width, dense.inputs))
    gru: dict[str, Any] = dict(dense.gru)
    if gru:
        gru |= {"size": gru["weight_hh"].shape[1], "code": len(gru["elements"])}
    buffers = {"input": width + gru.get("size", 0)}
    if dense.feedback:
        buffers = {"scaled": width, "linear": len(dense.head["bias"])} | buffers
        arrays |= {f"feedback_{name}": array for name, array in dense.feedback.items()}

    def steps(layers: list[Layer], target: str) -> Iterator[dict[str, Any]]:
        """Yield the templates' view of each layer. A dense one writes to a new buffer, and others work in place."""
        for layer in layers:
            source = target
            if layer.kind == "dense":
                assert layer.bias is not None
                target = f"hidden{sum(name.startswith('hidden') for name in buffers) + 1}"
                buffers[target] = len(layer.bias)
            name = f"{target}_{layer.kind}"
            if layer.weight is not None and layer.bias is not None:
                arrays.update({f"{name}_weight": layer.weight, f"{name}_bias": layer.bias})
            sizes = {"inputs": buffers[source], "width": buffers[target], "epsilon": _float(layer.epsilon)}
            yield {"kind": layer.kind, "name": name, "source": source, "target": target, **sizes}

    inputs = []
    for index, each in enumerate(dense.inputs):
        arrays |= {f"part{index}_{name}": array for name, array in each.arrays.items()}
        size, limit = stack * math.prod(each.part.field.shape), each.limit and _float(each.limit)
        inputs.append({"name": each.name, "kind": each.kind, "prefix": f"part{index}", "size": size, "limit": limit})
    found = {"steps": list(steps(dense.layers, "input"))}
    if "embedding" in dense.head:
        buffers["embedded"] = dense.head["embedding"].shape[1]
        found["quantile_steps"] = list(steps(dense.quantile_layers, "embedded"))
        buffers["features"] = dense.head["weight"].shape[-1]
    features = list(buffers)[-1]
    buffers["output"] = dense.head["bias"].shape[-1]
    arrays |= {f"head_{name}": array for name, array in dense.head.items()}
    arrays |= {f"gru_{name}": array for name, array in dense.gru.items()}
    of_gru = width + gru["code"] + 6 * gru["size"] if gru else 0
    kinds = {each.kind for each in dense.inputs} | {layer.kind for layer in dense.layers + dense.quantile_layers}
    return found | {
        "inputs": inputs,
        "head": dense.head,
        "stack": stack,
        "gru": gru,
        "feedback": bool(dense.feedback),
        "width": width,
        "buffers": buffers,
        "features": features,
        "outputs": buffers["output"],
        "kinds": kinds | ({"clamp"} if any(each.limit for each in dense.inputs) else set()),
        "constants": [_constant(name, array) for name, array in arrays.items()],
        "constant_bytes": 4 * sum(array.size for array in arrays.values()),
        "stack_bytes": 4 * (sum(buffers.values()) + of_gru),
    }


def _width(each: Input) -> int:
    return int(each.arrays["count"].sum()) if each.kind == "one_hot" else math.prod(each.part.field.shape)


def _float(value: float) -> str:
    """The shortest literal that reads back as the same float."""
    return f"{np.float32(value)!s}f"


def _constant(name: str, array: np.ndarray) -> str:
    if not np.isfinite(array).all():
        raise DivergedError("The policy's weights hold NaN or infinity.")
    kind, literal = ("size_t", str) if name.endswith(_INDICES) else ("float", _float)
    values = textwrap.indent(textwrap.fill(", ".join(map(literal, array.flat)), 116, break_on_hyphens=False), "    ")
    return f"static const {kind} {name}[{array.size}] = {{\n{values}\n}};"
