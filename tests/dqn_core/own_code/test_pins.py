"""All processes of a run have the code and the values that training has, and the run records them."""

import hashlib
import importlib
import os
import py_compile
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from dqn_core.errors import InputError, RunError
from dqn_core.own_code.pins import PINS
from dqn_core.own_code.values import Description
from dqn_core.training.provenance import code_of
from dqnflow.launch import create_run
from tests.support import plants
from tests.support.plant_models import LAG
from tests.support.runs import TINY, finish, history, train

SIMULATOR = """
import dataclasses, itertools, threading, time
from pathlib import Path
import numpy as np
import rig_units
from rig_units import UNIT

GAIN = 1.0
TABLE = {"gain": 1.0}
WEIGHTS = np.ones(2)
STARTED, HERE, RNG = time.time(), Path(__file__).parent, np.random.default_rng()
LOCKED = {"lock": threading.Lock(), "gain": 1.0}
LINK = None
calls, _cache, _is_started, _engine, _scale = 0, {}, False, None, 1.0

@dataclasses.dataclass(frozen=True)
class Config:
    gain: float = 1.0

CONFIG = Config()

class Valve:
    gain = 1.0
    built = 0
    def __init__(self):
        Valve.built += 1
    def flow(self, opening=1.0):
        return self.gain * opening

class Tally:
    total = 0
    def note(self):
        self.total += 1

TALLY = Tally()

def set_scale(scale):
    global _scale
    _scale = scale

def shape():
    return 1.0

def reset(rng):
    global _is_started, _engine
    if not _is_started:
        _engine, _is_started = (number for number in itertools.count()), True
    return np.zeros(1), None

def step(action, state):
    global calls
    import rig_late
    calls += 1
    _cache[calls % 7] = next(_engine), RNG.random()
    TALLY.note()
    factors = [GAIN, TABLE["gain"], WEIGHTS[0], LOCKED["gain"], CONFIG.gain, Valve().flow(), _scale, shape()]
    return np.zeros(1), float(np.prod(factors) * UNIT * rig_units.FACTOR * rig_late.FACTOR), True, state
"""
FILES = {
    "rig.py": SIMULATOR,
    "rig_units.py": "UNIT = 1.0\nFACTOR = 1.0\n",
    "rig_late.py": "FACTOR = 1.0\n",
    "rig_stages.py": (
        "from pathlib import Path\n"
        "def edit(context, files):\n"
        "    for name in files:\n"
        "        Path(name).write_text(Path(name).read_text().replace('= 1.0', '= 9.0'))\n"
        "def calibrate(context):\n"
        "    import numpy as np, rig\n"
        "    rig.GAIN, rig.WEIGHTS[0], rig.LOCKED['gain'], rig.Valve.gain = np.float64(2), 2, 2.0, 2\n"
        "    rig.CONFIG, rig.TABLE = rig.Config(2), {'gain': np.float32(2)}\n"
        "def double(context):\n"
        "    import rig\n"
        "    rig.GAIN *= 2\n"
        "def remove(context, file):\n"
        "    Path(file).write_bytes(b'')\n"
    ),
}
FUNCTIONS = {
    "reset": "rig:reset",
    "step": "rig:step",
    "observation_space": {"type": "box", "low": -1, "high": 1, "shape": [1]},
    "action_space": {"type": "discrete", "n": 2},
}
SPEC = {"env": {"functions": FUNCTIONS}}
SHORT = TINY | {"stop.steps": 120, "eval.episodes": 1}


def forget():
    for name in [name for name in sys.modules if name.startswith("rig")]:
        del sys.modules[name]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    for name, text in FILES.items():
        (tmp_path / name).write_text(text)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", False)
    monkeypatch.setattr(sys, "pycache_prefix", None)
    yield tmp_path
    forget()


def returns(run):
    """Those of training's last episode and of the evaluation."""
    return history(run, "episode/return")[-1][1], run.status()["eval_return"]


def edit(name, old, new):
    """The file keeps its size and its time, so Python would take its old bytecode."""
    status = os.stat(name)
    Path(name).write_text(Path(name).read_text().replace(old, new))
    os.utime(name, ns=(status.st_atime_ns, status.st_mtime_ns))


SETTINGS = [
    "rig.GAIN = 2",
    "rig.TABLE['gain'] = 2",
    "rig.WEIGHTS[0] = 2",
    "rig.CONFIG = rig.Config(2)",
    "rig.Valve.gain = 2",
    "rig.set_scale(2)",
    "rig.UNIT = 2",
    "rig.rig_units.FACTOR = 2",
    "import rig_late; rig_late.FACTOR = 2",
    "rig.shape = functools.wraps(rig.shape)(lambda old=rig.shape: 2 * old())",
    "rig.Valve.flow = lambda self, old=rig.Valve.flow: 2 * old(self)",
]


def as_script(*lines):
    exec("\n".join(["import functools, threading, rig", *lines]), {"__name__": "__main__"})


def test_what_was_set_after_the_import_reaches_stages_and_workers(workspace, processes):
    as_script("rig.step(0, rig.reset(None))", "rig.LOCKED['gain'] = 2.0", *SETTINGS)
    stage = {"task": "rig_stages:double", "at": "start"}
    run = train(workspace, SPEC, SHORT | {"env.workers": 1, "pipeline.double": stage}, processes=processes)
    assert returns(run) == (2 ** (len(SETTINGS) + 2),) * 2


@pytest.mark.parametrize("setting", SETTINGS)
def test_each_setting_changes_the_digests(setting):
    before = code_of(SPEC)
    as_script(setting)
    assert code_of(SPEC) != before


def test_what_a_simulator_keeps_for_itself_is_no_change(workspace, caplog):
    before = code_of(SPEC)
    run = train(workspace, SPEC, SHORT)
    assert finish(run, {"stop.steps": 140}).checkpoints.latest().manifest["machine"]["changed"] == []
    assert (code_of(SPEC), caplog.text) == (before, "")
    forget()
    as_script("rig.reset(None), rig.Valve()")
    assert code_of(SPEC) == before


def test_the_digests_are_the_same_in_another_process_and_folder(tmp_path_factory):
    for name, text in FILES.items():
        (other := tmp_path_factory.getbasetemp() / "other").mkdir(exist_ok=True)
        (other / name).write_text(text)
    program = f"import rig; from dqn_core.training.provenance import code_of; print(sorted(code_of({SPEC}).items()))"
    env = os.environ | {"PYTHONHASHSEED": "1"}
    printed = subprocess.check_output([sys.executable, "-c", program], cwd=other, text=True, env=env)
    assert printed.strip() == str(sorted(code_of(SPEC).items()))


def test_a_resume_without_a_setting_says_that_the_code_has_changed(workspace, caplog):
    as_script("rig.GAIN = rig.WEIGHTS[0] = 2")
    run = train(workspace, SPEC, SHORT)
    forget()
    finish(run, {"stop.steps": 140})
    assert "has changed since the run's last checkpoint: rig, rig:WEIGHTS." in caplog.text


@pytest.mark.parametrize("importer", ["the user", "a run"])
@pytest.mark.parametrize(
    ("name", "old", "new"),
    [("rig", "return 1.0", "return 3.0"), ("rig", "GAIN = 1.0", "GAIN = 3.0"), ("rig_units", "OR = 1.0", "OR = 3.0")],
)
def test_an_edit_after_the_import_is_refused_until_a_reload(workspace, importer, name, old, new):
    as_script() if importer == "the user" else code_of(SPEC)
    edit(f"{name}.py", old, new)
    for _ in range(2):
        with pytest.raises(InputError, match=rf"{name}.py has been edited.*importlib.reload"):
            create_run(workspace, SPEC, "run", SHORT)
    assert not workspace.has("run")
    importlib.reload(sys.modules[name])
    assert returns(train(workspace, SPEC, SHORT)) == (3, 3)


@pytest.mark.parametrize(("old", "new"), [("built += 1", "built += 2"), ("return 1.0", "return 1.0\ndef added(): ...")])
def test_an_edited_function_is_found_without_bytecode(monkeypatch, old, new):
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    as_script()
    edit("rig.py", old, new)
    with pytest.raises(InputError, match="has been edited"):
        code_of(SPEC)


@pytest.mark.parametrize("importer", ["the user", "a run"])
@pytest.mark.parametrize(("old", "new"), [("return 1.0", "return 3.0"), ("GAIN = 1.0", "GAIN = 3.0")])
def test_an_edit_that_autoreload_has_patched_in_is_taken(workspace, importer, old, new):
    as_script() if importer == "the user" else code_of(SPEC)
    edit("rig.py", old, new)
    exec(compile(Path("rig.py").read_text(), "rig.py", "exec"), edited := {"__name__": "rig", "__file__": "rig.py"})
    rig = sys.modules["rig"]
    rig.GAIN, rig.shape.__code__ = edited["GAIN"], edited["shape"].__code__
    assert returns(train(workspace, SPEC, SHORT)) == (3, 3)
    assert code_of(SPEC)["rig"] == hashlib.sha256(Path("rig.py").read_bytes()).hexdigest()


@pytest.mark.parametrize(
    "text",
    [
        "class Valve:\n    def old(self): ...\nclass Valve:\n    def new(self): ...",
        "class Valve:\n    def flow(self): ...\nValve = Valve()",
        "class Valve:\n    def flow(self): ...\ndel Valve.flow",
        "class Valve:\n    class Seat:\n        def wear(self): ...\ndelattr(Valve, 'Seat')",
        "import typing\nclass Valve(typing.NamedTuple):\n    gain: float = 1.0",
        "import dataclasses\n@dataclasses.dataclass(slots=True)\nclass Valve:\n    gain: float = 1.0",
    ],
)
def test_a_module_that_nobody_has_touched_counts_as_its_source(text):
    Path("rig_valve.py").write_text(text)
    importlib.invalidate_caches()
    importlib.import_module("rig_valve")
    assert code_of("rig_valve:Valve")["rig_valve"] == hashlib.sha256(text.encode()).hexdigest()


def test_each_process_keeps_its_own_scratch_folder():
    Path("rig_paths.py").write_text("import tempfile\nWORK = tempfile.mkdtemp(dir='.')")
    Path("rig_solver.py").write_text(
        "import os\nfrom rig_paths import WORK\nDECK, GAIN = WORK + '/deck.txt', 1.0\nNAME = 'oven'.upper()\n"
        "JOB = {'log': f'{os.getpid()}.log', 'gain': 2}"
    )
    importlib.invalidate_caches()
    with PINS.held():
        code_of("rig_solver:step")
        sent = PINS.handover().variables
    assert not sent["rig_paths"]
    assert [place[0] for place in sent["rig_solver"]] == ["GAIN", "NAME", "JOB"]
    assert ("JOB", ("gain",)) in sent["rig_solver"]


def test_a_table_counts_by_its_cells_its_names_and_its_index():
    table = pd.DataFrame({"day": pd.date_range("2026", periods=2), "unit": ["a", "b"], "curve": [[1], [2]]})
    others = [table.assign(unit="a"), table.assign(curve=[[1], [3]]), table.add_prefix("x"), table.set_axis([5, 6])]
    assert len({Description(each).digest for each in (table, table.copy(), *others)}) == 5


def test_an_integer_too_long_to_print_counts_by_its_value():
    Path("rig_primes.py").write_text("LARGE = 10**5000\nTABLE = [1, LARGE]")
    importlib.invalidate_caches()
    before = code_of("rig_primes:step")
    assert code_of("rig_primes:step") == before
    as_script("import rig_primes; rig_primes.LARGE += 1; rig_primes.TABLE[1] += 1")
    changed = {name for name, _ in code_of("rig_primes:step").items() - before.items()}
    assert changed == {"rig_primes:LARGE", "rig_primes:TABLE"}


def test_a_new_comment_is_no_reason_to_refuse(workspace):
    as_script()
    edit("rig.py", "def shape", "# The valve's curve.\n\ndef shape")
    assert returns(train(workspace, SPEC, SHORT)) == (1, 1)


def test_stale_bytecode_is_never_run(workspace, processes):
    py_compile.compile("rig.py", invalidation_mode=py_compile.PycInvalidationMode.TIMESTAMP)
    edit("rig.py", "return 1.0", "return 3.0")
    assert returns(train(workspace, SPEC, SHORT, processes=processes)) == (3, 3)


def test_files_that_are_edited_under_way_change_nothing_until_a_resume(workspace, processes, caplog):
    files = ["rig.py", "rig_units.py", "rig_late.py"]
    stage = {"task": "rig_stages:edit", "at": "start", "with": {"files": files}}
    run = train(workspace, SPEC, SHORT | {"pipeline.edit": stage}, processes=processes)
    assert returns(run) == (1, 1)
    forget()
    trained, evaluated = returns(finish(run, {"stop.steps": 140}, processes))
    assert trained == evaluated > 1
    assert "has changed since the run's last checkpoint: rig," in caplog.text


def test_what_a_stage_has_set_holds_after_a_resume_in_another_process(workspace, processes, caplog):
    stage = {"task": "rig_stages:calibrate", "at": "start"}
    run = train(workspace, SPEC, SHORT | {"pipeline.calibrate": stage}, processes=processes)
    assert returns(run) == returns(finish(run, {"stop.steps": 140}, processes)) == (64, 64)
    forget()
    assert returns(finish(run, {"stop.steps": 160}, processes)) == (64, 64)
    assert "has changed" not in caplog.text


def test_a_stage_never_shares_an_engine_with_training(workspace, processes, monkeypatch):
    monkeypatch.setattr(plants, "GAIN", threading.Lock())
    with pytest.raises(RunError, match="it would move the simulator that training uses"):
        train(workspace, {"env": {"id": plants.ONE_ENGINE}}, SHORT, processes=processes)


def test_a_model_that_is_replaced_under_way_fails_the_run(workspace, processes):
    np.savez("lag.npz", A=[[-1]], B=[[1]], C=[[1]], D=[[0]])
    plant = {key: value for key, value in LAG.items() if key in ("sample_time", "duration", "inputs", "reward")}
    spec = {"env": {"plant": plant | {"state_space": "lag.npz", "outputs": ["y"]}}, "agent": {"kind": "ddpg"}}
    stage = {"task": "rig_stages:remove", "at": "start", "with": {"file": "lag.npz"}}
    short = {key: value for key, value in SHORT.items() if not key.startswith("agent.")}
    with pytest.raises(RunError, match=r"lag\.npz was replaced while the run was under way"):
        train(workspace, spec, short | {"pipeline.remove": stage}, processes=processes)


def test_a_setting_that_cannot_be_sent_keeps_stages_in_the_training_process(workspace, processes, caplog):
    as_script("rig.LINK, rig.GAIN = threading.Lock(), 2")
    assert returns(train(workspace, SPEC, SHORT, processes=processes)) == (2, 2)
    assert "rig.LINK has been set to a value that cannot be pickled" in caplog.text
    with pytest.raises(InputError, match=r"cannot be sent to a worker \(rig\.LINK"):
        train(workspace, SPEC, SHORT | {"env.workers": 1})


def test_a_patch_of_an_installed_simulator_reaches_stages_and_the_record(workspace, processes, monkeypatch):
    from gymnasium.envs.classic_control.cartpole import CartPoleEnv

    script = {"__name__": "__main__", "old": CartPoleEnv.step}
    exec("def step(self, action): return old(self, action)[0], 7.0, True, False, {}", script)
    assert code_of("CartPole-v1") == {}
    monkeypatch.setattr(CartPoleEnv, "step", script["step"])
    assert returns(train(workspace, "cartpole", SHORT, processes=processes)) == (7, 7)
    assert list(code_of("CartPole-v1")) == [CartPoleEnv.__module__]
