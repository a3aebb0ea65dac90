import numpy as np
import pytest

from dqn_core.datasets.npz import NpzFile


@pytest.mark.parametrize(("name", "terminated"), [("dones", [0, 1, 0]), ("terminated", [0, 1, 1])])
def test_done_at_a_time_limit_is_not_terminal(tmp_path, name, terminated):
    rows = dict.fromkeys(("obs", "next_obs", "actions", "rewards"), np.arange(3))
    np.savez(tmp_path / "data.npz", **rows, **{name: [0, 1, 1]}, timeouts=[0, 0, 1])
    file = NpzFile(tmp_path / "data.npz")
    (block,) = file.blocks(file.infer_spaces(discrete=True))
    assert block["terminated"].tolist() == terminated
