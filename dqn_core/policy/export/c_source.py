"""A policy as C99: a source file that needs only libm, a header that documents it, and a program that tests it."""

import math
import textwrap
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np

from dqn_core.errors import InputError
from dqn_core.policy.export.dense import DensePolicy, Input, Layer, dense_policy
from dqn_core.policy.export.formulas import CWriter, Formulas, c_float
from dqn_core.policy.export.release import Release, TrialEpisode
from dqn_core.policy.export.replay import replay_of
from dqn_core.policy.export.source_text import BANNER, common_names, describe_source, render
from dqn_core.policy.policy import Policy
from dqn_core.runs.documents import Json
from dqn_core.runs.files import atomic_file, writing

_INDICES = ("count", "flags", "elements")


def write_c(policy: Policy, path: Path, release: Release) -> Json:
    """Write the source to `path`, with the header and any test program beside it, and return their description."""
    header, test = path.with_suffix(".h"), path.with_name(f"{path.stem}_test.c")
    for what, file in {"header": header, "test program": release.episode and test}.items():
        if file and file.is_file() and not _is_ours(file):
            raise InputError(f"The {what} would replace {file}, which dqnflow did not write. Choose another name.")
    names = c_names(policy, release)
    texts = {path: render("policy.c.jinja", names), header: render("policy.h.jinja", names)}
    if release.episode:
        texts[test] = render("test.c.jinja", names | _test_names(policy, release.episode))
    elif test.is_file() and _is_ours(test):  # it tests the policy that this one replaces
        with writing(test):
            test.unlink()
    with ExitStack() as files:
        for file, text in texts.items():
            files.enter_context(atomic_file(file)).write(text)
    size = names["measured_size" if names["gru"] or names["plant"] else "observation_size"]
    description = describe_source(policy, release, names, f"float[{size}]", "unsigned char")
    return description | {"header": str(header)} | ({"test_program": str(test)} if release.episode else {})


def c_names(policy: Policy, release: Release) -> dict[str, Any]:
    """What the templates of the source and the header need to know."""
    names = common_names(policy, release) | _source(dense_policy(policy), policy.spec.env.stack)
    floats = 1 + (names["observation_size"] if names["stack"] > 1 else 0)
    floats += names["action_size"] + names["gru"]["size"] if names["gru"] else 0
    if plant := names["plant"]:
        formulas = Formulas(plant)
        names |= {"slots": formulas.slots, "positions": formulas.positions, **CWriter(formulas).sections()}
        names |= {"initial": formulas.initial, "initial_inputs": _row(formulas.initial)}
        floats += sum(1 + slot.is_sum for slot in formulas.slots)
        names["stack_bytes"] += 4 * (floats + len(names["sensing"]) + len(names["actuating"]) + names["action_size"])
    return names | {"state_bytes": 4 * floats, "stack_bytes": names["stack_bytes"] + 4 * floats}


def _is_ours(file: Path) -> bool:
    return BANNER.encode() in file.read_bytes()


def _row(values: Iterable[float]) -> str:
    return f"{{{', '.join(map(c_float, values))}}}"


def _test_names(policy: Policy, episode: TrialEpisode) -> dict[str, Any]:
    replay = replay_of(policy, episode)
    return {
        "title": episode.title,
        "samples": [
            f"{_row(each)}, {_row(action)}" for each, action in zip(replay.measured, replay.actions, strict=True)
        ],
        "starts": {sample: _row(inputs) for sample, inputs in replay.starts.items()},
        "tolerances": _row(replay.tolerances),
    }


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
            sizes = {"inputs": buffers[source], "width": buffers[target], "epsilon": c_float(layer.epsilon)}
            yield {"kind": layer.kind, "name": name, "source": source, "target": target, **sizes}

    inputs = []
    for index, each in enumerate(dense.inputs):
        arrays |= {f"part{index}_{name}": array for name, array in each.arrays.items()}
        size, limit = stack * math.prod(each.part.field.shape), each.limit and c_float(each.limit)
        inputs.append({"name": each.name, "kind": each.kind, "prefix": f"part{index}", "size": size, "limit": limit})
    found = {"steps": list(steps(dense.layers, "input"))}
    if "embedding" in dense.head:
        buffers["embedded"] = dense.head["embedding"].shape[1]
        found["quantile_steps"] = list(steps(dense.quantile_layers, "embedded"))
        buffers["features"] = dense.head["weight"].shape[-1]
    features = list(buffers)[-1]
    buffers["output"] = dense.head["bias"].shape[-1] if "bias" in dense.head else 0
    if dense.pid:
        buffers["unit"] = len(dense.pid["bias"])
        arrays |= {f"pid_{name}": array for name, array in dense.pid.items()}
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
        "pid_terms": dense.pid["weight"].shape[1] if dense.pid else 0,
        "width": width,
        "buffers": {name: size for name, size in buffers.items() if size},
        "features": features,
        "outputs": buffers["output"],
        "kinds": kinds | ({"clamp"} if any(each.limit for each in dense.inputs) else set()),
        "constants": [_constant(name, array) for name, array in arrays.items()],
        "constant_bytes": 4 * sum(array.size for array in arrays.values()),
        "stack_bytes": 4 * (sum(buffers.values()) + of_gru),
    }


def _width(each: Input) -> int:
    return int(each.arrays["count"].sum()) if each.kind == "one_hot" else math.prod(each.part.field.shape)


def _constant(name: str, array: np.ndarray) -> str:
    kind, literal = ("size_t", str) if name.endswith(_INDICES) else ("float", c_float)
    values = textwrap.indent(textwrap.fill(", ".join(map(literal, array.flat)), 116, break_on_hyphens=False), "    ")
    return f"static const {kind} {name}[{array.size}] = {{\n{values}\n}};"
