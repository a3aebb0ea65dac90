"""A policy as one MATLAB function, in the subset of the language that MATLAB Coder takes."""

import math
import re
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from dqn_core.errors import InputError
from dqn_core.policy.export.dense import DensePolicy, Layer, dense_policy
from dqn_core.policy.export.formulas import Formulas, MatlabWriter
from dqn_core.policy.export.release import Release
from dqn_core.policy.export.source_text import common_names, describe_source, render
from dqn_core.policy.policy import Policy
from dqn_core.runs.documents import Json
from dqn_core.runs.files import write_atomic

_KEYWORDS = (
    "break case catch classdef continue else elseif end for function global if otherwise parfor persistent return spmd "
    "switch try while"
)
_INDICES = ("flags", "elements")


def write_m(policy: Policy, path: Path, release: Release) -> Json:
    """Write the function, which MATLAB calls by the name of its file, and return its description."""
    dense, stack = dense_policy(policy), policy.spec.env.stack
    names: dict[str, Any] = common_names(policy, release) | _network(dense, stack) | {"stack": stack}
    if plant := names["plant"]:
        formulas = Formulas(plant)
        names |= {"slots": formulas.slots, "positions": formulas.positions, **MatlabWriter(formulas).sections()}
        names["initial"] = "; ".join(map(repr, formulas.initial))
    code = re.sub(r"%.*|'[A-Za-z].*'", "", render("policy.m.jinja", names | {"name": ""}).decode())
    if not re.fullmatch(r"[A-Za-z]\w{0,62}", path.stem, re.ASCII):
        raise InputError(
            f"MATLAB cannot call '{path.name}'. Name it with a letter, then up to 62 letters, digits or _."
        )
    if path.stem in (*_KEYWORDS.split(), *re.findall(r"(?<![\w.])[A-Za-z]\w*", code)):
        raise InputError(f"'{path.stem}' is a word that the function itself needs. Choose another name for {path}.")
    write_atomic(path, render("policy.m.jinja", names | {"name": path.stem}))
    form = f"double[{names['measured_size']}]"
    return describe_source(policy, release, names, form, "double") | {"function": path.stem}


def _network(dense: DensePolicy, stack: int) -> dict[str, Any]:
    """What the template needs to know of the network. Vectors are columns, and indices count from 1."""
    arrays: dict[str, np.ndarray] = {}
    parts, start = [], 0
    for number, each in enumerate(dense.inputs, 1):
        size, own = math.prod(each.part.field.shape), {k: np.tile(v.ravel(), stack) for k, v in each.arrays.items()}
        if each.kind == "one_hot":
            first, count = own["first"].astype(np.int64), own["count"].astype(np.int64)
            categories = np.concatenate([np.arange(low, low + n) for low, n in zip(first, count, strict=True)])
            own = {"sources": np.repeat(np.arange(len(count)) + 1, count), "categories": categories}
        arrays |= {f"part{number}_{name}": array for name, array in own.items()}
        rows = f"{start + 1}:{(start := start + size)}"
        parts.append(
            {"name": f"part{number}", "kind": each.kind, "limit": each.limit, "rows": rows, "about": each.name}
        )

    def steps(layers: list[Layer], prefix: str, source: str) -> Iterator[dict[str, Any]]:
        for number, layer in enumerate(layers, 1):
            name = f"{prefix}{number}"
            if layer.weight is not None and layer.bias is not None:
                arrays.update({f"{name}_weight": layer.weight, f"{name}_bias": layer.bias})
            yield {"kind": layer.kind, "name": name, "source": source, "epsilon": layer.epsilon}
            source = name

    head = dict(dense.head)
    if "weight" in head:
        head["weight"] = head["weight"].reshape(-1, head["weight"].shape[-1])
    for name in head.keys() - {"weight", "embedding"}:
        is_table = name in ("choices", "flags")
        head[name] = head[name].reshape(len(head[name]), -1) if is_table else head[name].ravel()
    found = {"steps": list(steps(dense.layers, "layer", "features"))}
    found["quantile_steps"] = list(steps(dense.quantile_layers, "quantile", "embedded"))
    for prefix, group in {"head": head, "gru": dense.gru, "feedback": dense.feedback, "pid": dense.pid}.items():
        arrays |= {f"{prefix}_{name}": array + 1 if name in _INDICES else array for name, array in group.items()}
    return found | {
        "parts": parts,
        "head": head,
        "gru": dense.gru,
        "feedback": bool(dense.feedback),
        "pid_terms": dense.pid["weight"].shape[1] if dense.pid else 0,
        "constants": [_constant(name, array) for name, array in arrays.items()],
    }


def _constant(name: str, array: np.ndarray) -> str:
    def text(values: np.ndarray, separator: str) -> str:
        numbers = values.astype(np.float32) if values.dtype.kind == "f" else values.astype(np.int64)
        return " ...\n    ".join(textwrap.wrap(separator.join(map(str, numbers)), 110, break_on_hyphens=False))

    body = text(array, "; ") if array.ndim == 1 else "; ...\n    ".join(text(row, ", ") for row in array)
    return f"{name} = [ ...\n    {body}];"
