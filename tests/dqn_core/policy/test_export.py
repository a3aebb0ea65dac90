import json
import subprocess
import sys

import numpy as np
import pytest
import torch

from dqn_core.envs.pixels import shrink
from dqn_core.errors import InputError
from dqn_core.policy.export import check_exportable, export_policy
from dqn_core.policy.export.shrink import Shrink
from dqn_core.spec.env import Pixels
from tests.support.exports import masked_case
from tests.support.own_code import OBSERVATIONS, noise_spec, sample_batch
from tests.support.own_networks import NETWORKS, untrained

CROP = {"offset": [2, 1], "size": [37, 33]}
CASES = {
    "pixels": (
        noise_spec("channels_last", "uneven", stack=4, pixels={"size": [22, 20], "crop": CROP}),
        {"network.conv": "mnih2013", "network.pixel_offset": 87, "network.pixel_scale": 64},
    ),
    "motion": (
        noise_spec("channels_last", "uneven", stack=2, pixels={"size": [21, 21]}),
        {"network.conv": "mnih2013", "network.motion_scale": 32},
    ),
    "rainbow": (
        noise_spec("dict", "from_five", stack=2),
        {"agent.loss": "c51", "network": {"dueling": True, "noisy": 0.5, "layer_norm": True, "normalize": True}},
    ),
    "btr": (
        noise_spec("channels_last", "from_five", stack=2),
        {
            "agent.loss": "iqn",
            "network": {
                "pixel_offset": 128,
                "hidden": [64],
                "conv": "impala",
                "impala": {"channels": [4], "pool": 3},
                "dueling": True,
            },
        },
    ),
    "sac": (noise_spec("dict", "uneven"), {"agent.kind": "sac"}),
    "own_module": (noise_spec("tuple", "scalar"), {"network.module": f"{NETWORKS}:Features"}),
}
TORCH_ALONE = """
import json, sys
for name in ("dqn_core", "dqn_tasks", "dqnflow", "tests", "gymnasium", "cv2", "pydantic", "safetensors"):
    sys.modules[name] = None  # importing it now fails
import torch
for path in sys.argv[1:]:
    extra = {"dqnflow.json": ""}
    policy = torch.export.load(f"{path}.pt2", extra_files=extra).module()
    actions = [policy(batch).tolist() for batch in torch.load(f"{path}.inputs")]
    print(json.dumps([actions, json.loads(extra["dqnflow.json"])]))
"""


def as_tensors(batch):
    if isinstance(batch, dict):
        return {key: as_tensors(part) for key, part in batch.items()}
    return tuple(map(as_tensors, batch)) if isinstance(batch, tuple) else torch.from_numpy(batch)


def test_exported_files_run_with_torch_alone_at_any_batch_size_and_agree_with_predict(tmp_path):
    expected = []
    for name, (spec, overrides) in CASES.items():
        policy = untrained(spec, overrides)
        if name == "rainbow":  # so that a new network's choice depends on its input
            for key, weight in policy.network.named_parameters():
                weight.mul_(0 if key.endswith("bias") else 10)
        space = OBSERVATIONS[spec["env"]["kwargs"]["observation"]]
        batches = [sample_batch(space, size, policy.spec.env.stack) for size in (1, 2, 37)]
        if name == "btr":  # likewise: every action gets the same mean value
            network = policy.network
            inputs = network.preprocess({"observation": torch.from_numpy(batches[-1])})
            network.q.tower.head.bias[1:] -= network.q_values(network(inputs)).mean(0)
        torch.save(list(map(as_tensors, batches)), tmp_path / f"{name}.inputs")
        expected.append(([policy.predict(batch) for batch in batches], export_policy(policy, tmp_path / f"{name}.pt2")))
    command = [sys.executable, "-I", "-c", TORCH_ALONE, *CASES]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    for line, (predictions, description) in zip(done.stdout.splitlines(), expected, strict=True):
        actions, carried = json.loads(line)
        assert carried == json.loads(json.dumps(description))
        assert len(np.unique(predictions[-1], axis=0)) > 1
        for theirs, ours in zip(actions, predictions, strict=True):
            np.testing.assert_allclose(np.array(theirs, ours.dtype), ours, atol=1e-4, strict=True)
    assert expected[0][1]["input"] == "uint8[batch, 4, 40, 36, 3]"


def test_a_mask_is_the_second_argument_and_must_leave_an_action(tmp_path):
    policy, batch, masks = masked_case("multi_binary")
    assert export_policy(policy, tmp_path / "policy.pt2", caution="Untested.")["mask"] == "int8[batch, 6]"
    extra = {"dqnflow.json": ""}
    program = torch.export.load(tmp_path / "policy.pt2", extra_files=extra).module()
    assert json.loads(extra["dqnflow.json"])["caution"] == "Untested."
    np.testing.assert_array_equal(program(*as_tensors((batch, masks))), policy.predict(batch, masks), strict=True)
    masks[7, 2:4] = 0
    with pytest.raises(RuntimeError, match="no legal action"):
        program(*as_tensors((batch, masks)))


@pytest.mark.parametrize(
    ("shape", "options", "most_wrong"),
    [
        ((210, 160), {}, 0.005),
        ((210, 160, 3), {"crop": {"offset": [34, 0], "size": [160, 160]}}, 0.005),
        ((3, 50, 40), {"size": [21, 17], "grayscale": False}, 0.005),
        ((40, 40, 1), {"size": [20, 20]}, 0.005),
        ((60, 40, 3), {"size": [20, 20]}, 0.1),
        ((20, 30, 3), {"size": [20, 30]}, 0),
        ((20, 100), {"size": [42, 42]}, 0.2),  # OpenCV enlarges in fixed point
    ],
)
def test_frames_shrink_as_in_training_to_within_a_level(shape, options, most_wrong):
    frames, pixels = np.random.default_rng(0).integers(0, 256, (2, 2, *shape), np.uint8), Pixels(**options)
    expected = np.array([[shrink(frame, pixels) for frame in stack] for stack in frames], int)
    found = Shrink(shape, pixels)(torch.from_numpy(frames)).numpy()
    assert found.shape == expected.shape
    assert np.abs(found - expected).max() <= 1
    assert (found != expected).mean() <= most_wrong


def test_a_module_that_cannot_be_traced_is_refused_and_an_earlier_file_stays(tmp_path):
    path = tmp_path / "policy.pt2"
    path.write_bytes(b"earlier")
    policy = untrained(noise_spec(), {"network.module": f"{NETWORKS}:Branching"})
    with pytest.raises(InputError, match=r"cannot trace '.*:Branching'"):
        check_exportable(policy.spec, policy.spaces, "pt2")
    with pytest.raises(InputError, match=r"cannot trace '.*:Branching'"):
        export_policy(policy, path)
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [b"earlier"]


def test_a_name_that_torch_would_not_load_is_refused(tmp_path):
    with pytest.raises(InputError, match=r"end in \.pt2"):
        export_policy(untrained(noise_spec()), tmp_path / "policy.onnx")
