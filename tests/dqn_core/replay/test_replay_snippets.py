import re

from tests.support.cli import ROOT
from tests.support.runs import TINY, train


def test_the_snippets_in_the_docs_run(workspace, monkeypatch):
    train(workspace, "cartpole", TINY, "p")
    monkeypatch.chdir(workspace.home)
    pages = "".join((ROOT / "docs" / name).read_text("utf-8") for name in ("storage.md", "api.md"))
    with_zarr, _, with_sb3, own_loop = re.findall(r"```python\n(.*?)```", pages, re.S)
    exec(own_loop, names := {})
    assert names["batch"].observation["observation"].shape == (32, 1, 4)
    exec(with_sb3, names := {})
    assert names["model"].replay_buffer.size() == 500
    exec(with_zarr, names := {})
    assert len(names["rewards"]) >= 300
    assert (names["rewards"] == 1).all()
    assert names["newest_frames"].shape == (4, 4)
