"""The MLflow models that earlier releases logged must always load, and act as they did.

Each fixture is the `MLmodel` file that a release wrote for the best policy of its stored run. The copy of `dqn_core`
that a model carries is too large to keep here, so in a new process, too, today's code loads these models.
"""

import json
import shutil
import subprocess
import sys

import numpy as np
import pytest

from tests.support.cli import ROOT

FIXTURES = ROOT / "tests" / "fixtures"
BATCH = 3 * np.sin(np.arange(800) ** 2.0).reshape(100, 2, 4)
EXPECTED = [int(row not in (2, 31, 62, 64, 88)) for row in range(100)]
"""The actions that each whole model chose for `BATCH`, with the code of its own release."""

LOAD = """
import json, sys
import mlflow

model = mlflow.pyfunc.load_model(sys.argv[1])
print(model.predict(json.load(sys.stdin)).tolist())
"""


def stored_model(folder, name):
    for part in ("code", "data"):
        (folder / part).mkdir()
    shutil.copy(FIXTURES / "mlflow-models" / f"{name}.yaml", folder / "MLmodel")
    shutil.copy(FIXTURES / name / "policies" / "best-300.safetensors", folder / "data" / "policy.safetensors")
    return str(folder)


@pytest.mark.parametrize("name", ["format-1", "format-2-without-phases", "format-3"])
def test_a_stored_model_loads_where_dqn_core_is_already_imported(tmp_path, monkeypatch, name):
    import mlflow

    import dqn_core  # noqa: F401

    monkeypatch.setattr(sys, "path", list(sys.path))  # MLflow adds the model's code to it
    folder = stored_model(tmp_path, name)
    (tmp_path / "code" / "dqn_core").mkdir()
    (tmp_path / "code" / "dqn_core" / "__init__.py").write_text("raise ImportError('this copy must stay unused')")
    assert mlflow.pyfunc.load_model(folder).predict(BATCH).tolist() == EXPECTED


@pytest.mark.parametrize("name", ["format-1", "format-3"])  # they name different loaders
def test_a_stored_model_loads_in_a_new_process(tmp_path, name):
    command = [sys.executable, "-c", LOAD, stored_model(tmp_path, name)]
    batch = json.dumps(BATCH.tolist())
    loaded = subprocess.run(command, input=batch, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert loaded.returncode == 0, loaded.stderr
    assert json.loads(loaded.stdout) == EXPECTED
