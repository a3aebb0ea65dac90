import sys
import textwrap
from importlib.metadata import version
from types import ModuleType

import gymnasium as gym
import numpy as np
import pytest

from dqn_core.compare.comparison import Comparison
from dqn_core.compare.formats import as_csv
from dqn_core.runs.documents import read_document, write_document
from dqn_core.training.provenance import Provenance, code_of
from dqnflow.launch import read_spec
from tests.support.plant_models import LAG, plant_spec
from tests.support.runs import TINY, finish, train

FILES = {
    "lab/__init__.py": "",
    "lab/wrap.py": "import gymnasium, yaml\nfrom . import units\nclass Wrap(gymnasium.Wrapper): ...",
    "lab/units.py": "def later():\n    import lab_tables.gains\n    import not_installed",
    "lab_tables/gains.py": "raise SystemExit('hashing must not import it')",
    "lab/unused.py": "",
    "lab_stage.py": "def look(context): ...",
}
SPEC = TINY | {
    "stop.steps": 120,
    "env.wrappers": ["lab.wrap:Wrap"],
    "pipeline.look": {"task": "lab_stage:look", "at": "end"},
}


@pytest.fixture
def folder(tmp_path, monkeypatch):
    for name, text in FILES.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.syspath_prepend(tmp_path)
    yield tmp_path
    for name in [name for name in sys.modules if name.partition(".")[0] in ("lab", "lab_stage")]:
        del sys.modules[name]


def test_own_modules_are_hashed_with_what_they_import_and_libraries_have_versions(folder):
    found = Provenance(read_spec("cartpole", SPEC))
    assert set(found.code) == {"lab", "lab.wrap", "lab.units", "lab_tables.gains", "lab_stage"}
    assert found.versions.items() >= {("PyYAML", version("pyyaml")), ("torch", version("torch"))}
    (folder / "lab/wrap.py").write_bytes(FILES["lab/wrap.py"].replace("\n", "\r\n").encode())
    assert Provenance(read_spec("cartpole", SPEC)).code == found.code


def test_a_part_of_a_spec_has_only_the_code_and_packages_that_it_reaches(folder):
    assert set(code_of({"task": "lab_stage:look"}, "CartPole-v1")) == {"lab_stage"}
    assert set(code_of(["lab.wrap:Wrap"])) == {"lab", "lab.wrap", "lab.units", "lab_tables.gains", "PyYAML"}


def test_the_engine_behind_a_registered_id_has_its_version():
    assert Provenance(read_spec("cartpole", {"env.id": "LunarLander-v3"})).versions.keys() & {"Box2D", "box2d"}


def test_an_edit_is_named_once_and_marks_the_run_for_good(workspace, folder, caplog):
    edited, _ = train(workspace, "cartpole", SPEC, "edited"), train(workspace, "cartpole", SPEC | {"seed": 1}, "same")
    (folder / "lab/unused.py").write_text("x = 1")
    finish(edited, {"stop.steps": 140})
    assert "changed" not in caplog.text
    (folder / "lab_tables/gains.py").write_text("GAIN = 2")
    for steps in (160, 180):
        finish(edited, {"stop.steps": steps})
    assert caplog.text.count("has changed since the run's last checkpoint: lab_tables.gains.") == 1

    comparison = Comparison.of(workspace, ["edited", "same"], "episode/return", "last")
    runs = [run for row in comparison.to_json()["rows"] for run in row["runs"]]
    assert {run["name"]: run["changed"] for run in runs} == {"edited": ["lab_tables.gains"], "same": []}
    assert [line[-1] for line in comparison.cells()] == ["CODE CHANGED ON RESUME", "edited: lab_tables.gains", "-"]
    assert b"edited: lab_tables.gains" in as_csv(comparison)
    train(workspace, "cartpole", SPEC | {"seed": 2}, "later")
    assert "CODE" not in str(Comparison.of(workspace, ["same", "later"], "episode/return", "last").cells())
    rows = Comparison.of(workspace, ["same", "later"], "episode/return", "last").rows
    assert [list(row["settings"]) for row in rows] == [["code of lab_tables.gains"]] * 2


def test_a_checkpoint_that_recorded_less_raises_no_alarm(workspace, folder, caplog):
    run = train(workspace, "cartpole", SPEC)
    path = run.checkpoints.latest().path / "manifest.json"
    manifest = read_document(path)
    del manifest["machine"]["code"], manifest["machine"]["changed"], manifest["machine"]["versions"]["PyYAML"]
    write_document(path, manifest)
    machine = finish(run, {"stop.steps": 140}).checkpoints.latest().manifest["machine"]
    assert ("WARNING" in caplog.text, machine["changed"], "lab.wrap" in machine["code"]) == (False, [], True)


SCRIPT = """
    import gymnasium as gym
    GAIN, calls, limits = 2, 0, {'top': 5}
    def reward(x):
        return min(GAIN * x, limits['top'])
    class Own(gym.Env):
        lag = 0.5
        def step(self, action):
            global calls
            calls += 1
            return [reward(a) + calls for a in action]
    def main():
        "train"
"""


@pytest.mark.parametrize("is_notebook", [False, True])
@pytest.mark.parametrize(
    ("old", "new", "changed"),
    [
        ('"train"', '"resume"', []),
        ("2, 0", "2, 7", []),
        ("    import", "    # moved down\n    import", []),
        ("2, 0", "3, 0", ["__main__:GAIN"]),
        ("'top': 5", "'top': 6", ["__main__:limits"]),
        ('"train"', '"train"\n    Own.lag = 0.25', ["__main__:Own.lag"]),
        ("GAIN * x", "GAIN - x", ["__main__:reward"]),
        ("+ calls", "- calls", ["__main__:Own"]),
    ],
)
def test_a_script_counts_by_the_definitions_that_the_run_uses(tmp_path, monkeypatch, is_notebook, old, new, changed):
    def recorded(text, path):
        path.write_text(text := textwrap.dedent(text))
        script = ModuleType("__main__")
        vars(script).update({} if is_notebook else {"__file__": str(path)})
        monkeypatch.setitem(sys.modules, "__main__", script)
        exec(compile(text, path, "exec"), vars(script))
        monkeypatch.setitem(gym.registry, "Own-v0", gym.envs.registration.EnvSpec("Own-v0", script.Own))
        return Provenance(read_spec("cartpole", {"env.id": "Own-v0"})).code

    before, after = recorded(SCRIPT, tmp_path / "first.py"), recorded(SCRIPT.replace(old, new), tmp_path / "second.py")
    assert [name for name in before | after if before[name] != after[name]] == changed


def test_text_that_only_looks_like_a_reference_is_passed_over():
    kwargs = {"a": ".5:1", "b": "tcp://host", "c": "a..b:c", "d": "__main__:absent", "e": "os:system"}
    assert Provenance(read_spec("cartpole", {"env.kwargs": kwargs})).code == {}


def test_a_plants_model_file_is_hashed(tmp_path):
    plant = {key: value for key, value in LAG.items() if key in ("sample_time", "duration", "inputs", "reward")}
    hashes = []
    for pole in (-1, -2):
        np.savez(path := tmp_path / "lag.npz", A=[[pole]], B=[[1]], C=[[1]], D=[[0]])
        hashes.append(
            Provenance(plant_spec(plant=plant | {"state_space": str(path), "outputs": ["y"]})).code[str(path)]
        )
    assert hashes[0] != hashes[1]
