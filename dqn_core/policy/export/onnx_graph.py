"""A policy as an ONNX graph, converted from its `torch.export` program."""

import json
import logging
import warnings
from pathlib import Path
from typing import Any

import torch

from dqn_core.envs.actor import MEMORY
from dqn_core.extras import import_extra
from dqn_core.policy.export.program import DESCRIPTION, blaming_own_code, further_inputs, trace
from dqn_core.policy.export.release import Release
from dqn_core.policy.policy import Policy
from dqn_core.runs.documents import Json
from dqn_core.runs.files import write_atomic

_OPSET = 18  # the oldest that torch writes, so that the most runtimes read it
_IR_VERSION = 8  # the one that came with that opset


def require_onnx() -> None:
    for module in ("onnx", "onnxscript"):
        import_extra(module, "onnx", "The format onnx")


def write_onnx(policy: Policy, path: Path, release: Release) -> Json:
    """Write the graph, and return the description that it carries, which begins with the release's notes."""
    model, description = to_onnx(policy)
    description = release.notes | description
    model.metadata_props.add(key=DESCRIPTION, value=json.dumps(description))
    if caution := release.caution:
        model.doc_string = caution  # which viewers such as Netron show
    write_atomic(path, model.SerializeToString())
    return description


def to_onnx(policy: Policy) -> tuple[Any, Json]:
    """An `onnx.ModelProto` with an input for each part of the observation, and its description."""
    require_onnx()
    from onnx_ir.passes.common import ClearMetadataAndDocStringPass

    for name in ("torch.onnx", "onnxscript"):  # they warn of what changes nothing, such as a missing torchvision
        logging.getLogger(name).setLevel(logging.ERROR)
    program, description = trace(policy)
    names = [*policy.spaces.observation_parts, *further_inputs(policy)]
    outputs = ["action", f"next_{MEMORY}"] if MEMORY in names else ["action"]
    with (
        blaming_own_code(policy.spec, "torch cannot convert '{}' to ONNX"),
        warnings.catch_warnings(action="ignore", category=FutureWarning),  # about torch's own calls
    ):
        converted: Any = torch.onnx.export(
            program, input_names=names, output_names=outputs, opset_version=_OPSET, verbose=False
        )
    converted.rename_axes({converted.model.graph.inputs[0].shape[0].value: "batch"})
    ClearMetadataAndDocStringPass()(converted.model)  # stack traces, with the paths of this machine
    # torch states its newest IR version, which older runtimes refuse although they have the opset.
    converted.model.ir_version = _IR_VERSION
    return converted.model_proto, description
