import json
import sys

import numpy as np
import onnx
import onnxruntime
import pytest
import torch

from dqn_core.errors import InputError
from dqn_core.policy.export import check_exportable, export_policy
from tests.support.exports import leaves, masked_case, scrambled
from tests.support.own_code import OBSERVATIONS, noise_spec, sample_batch
from tests.support.own_networks import Features, untrained


class Bessel(Features):
    """torch traces it, but ONNX has no such operator."""

    def forward(self, inputs):
        return torch.special.i0e(super().forward(inputs))


def session_of(policy, path):
    description = export_policy(policy, path, "onnx", caution="Untested.")
    onnx.checker.check_model(path, full_check=True)
    session = onnxruntime.InferenceSession(path)
    assert session.get_modelmeta().custom_metadata_map == {"dqnflow.json": json.dumps(description)}
    assert [(output.name, output.shape[0]) for output in session.get_outputs()] == [("action", "batch")]
    assert session.get_modelmeta().description == description["caution"] == "Untested."
    assert onnx.load(path).ir_version == onnx.helper.find_min_ir_version_for(onnx.load(path).opset_import) == 8
    assert b".py" not in path.read_bytes()  # no stack traces
    return session


def actions_of(session, batch):
    return session.run(None, {put.name: leaf for put, leaf in zip(session.get_inputs(), leaves(batch), strict=True)})[0]


def test_a_convolutional_actor_takes_raw_frames_at_any_batch_size(tmp_path):
    policy = scrambled(
        noise_spec("channels_last", "uneven", stack=2, pixels={"size": [20, 18]}),
        {"agent.kind": "sac", "network": {"conv": [{"channels": 4, "kernel": 5, "stride": 3}], "motion_scale": 32}},
    )
    session = session_of(policy, tmp_path / "policy.onnx")
    for size in (1, 2, 37):
        batch = sample_batch(OBSERVATIONS["channels_last"], size, 2)
        expected = policy.predict(batch)
        np.testing.assert_allclose(actions_of(session, batch), expected, atol=1e-3, strict=True)
    assert expected[:, 1].std() > 1


def test_the_mask_follows_the_parts_of_the_observation(tmp_path):
    policy, batch, masks = masked_case("multi_discrete", {"agent.loss": "iqn", "network.layer_norm": True})
    session = session_of(policy, tmp_path / "policy.onnx")
    assert [put.name for put in session.get_inputs()] == ["observation.0", "observation.1", "mask"]
    np.testing.assert_array_equal(actions_of(session, (batch, masks)), policy.predict(batch, masks), strict=True)
    masks[7, :2] = 0
    with pytest.raises(Exception, match=r"invalid index found|out of data bounds"):
        actions_of(session, (batch, masks))


def test_an_operator_that_onnx_lacks_is_refused_before_training():
    policy = untrained(noise_spec(), {"network.module": f"{__name__}:Bessel"})
    with pytest.raises(InputError, match=r"network\.module: .*:Bessel' to ONNX.*i0e"):
        check_exportable(policy.spec, policy.spaces, "onnx")


def test_a_missing_extra_is_named_before_training(monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxscript", None)
    policy = untrained(noise_spec())
    with pytest.raises(InputError, match="extra 'onnx'"):
        check_exportable(policy.spec, policy.spaces, "onnx")
