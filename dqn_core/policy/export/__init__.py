"""A policy as a file that runs without dqnflow: a torch program, an ONNX graph, C, an FMU or a MATLAB function."""

from collections.abc import Sequence
from pathlib import Path

from dqn_core.algorithms.build import build_network
from dqn_core.envs.spaces import Spaces
from dqn_core.errors import InputError
from dqn_core.networks.tensors import weights_of
from dqn_core.policy.export.c_source import write_c
from dqn_core.policy.export.dense import check_dense, dense_policy
from dqn_core.policy.export.fmu import write_fmu
from dqn_core.policy.export.instructions import require_one_controller
from dqn_core.policy.export.matlab import write_m
from dqn_core.policy.export.onnx_graph import require_onnx, to_onnx, write_onnx
from dqn_core.policy.export.program import has_own_code, trace, write_pt2
from dqn_core.policy.export.release import Release, TrialEpisode
from dqn_core.policy.policy import Policy
from dqn_core.runs.documents import Json
from dqn_core.spec.model import Spec

_WRITERS = {"pt2": write_pt2, "onnx": write_onnx, "c": write_c, "fmu": write_fmu, "m": write_m}
_GRAPHS = {"pt2": trace, "onnx": to_onnx}


def export_policy(
    policy: Policy,
    path: Path,
    format: str = "pt2",
    *,
    caution: str | None = None,
    verdict: Sequence[str] = (),
    episode: TrialEpisode | None = None,
) -> Json:
    """Write the policy, and return a description of what it takes and gives. `Release` explains the keywords.

    For `c`, a header lies beside the file, and with an `episode` a test program too.
    """
    if path.suffix != f".{format}":
        raise InputError(f"The name of an export as {format} must end in .{format}, and '{path}' does not.")
    return _WRITERS[format](policy, path, Release(caution, verdict, episode))


def check_exportable(spec: Spec, spaces: Spaces, format: str) -> None:
    """Refuse before training what `export_policy` would refuse after it, or could not describe."""
    require_one_controller(spec)
    if format == "onnx":
        require_onnx()
    if format not in _GRAPHS:
        check_dense(spec, spaces)
    if has_own_code(spec):  # only trying can tell
        _GRAPHS.get(format, dense_policy)(Policy(spec, spaces, weights_of(build_network(spec, spaces))))
