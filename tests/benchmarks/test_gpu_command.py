import subprocess
import sys

import pytest

from benchmarks import gpu
from tests.support.cli import ROOT


@pytest.mark.parametrize("name", ["rainbow", "td3"])
def test_its_resume_check_passes_on_the_cpu_and_fails_if_state_is_lost(tmp_path, monkeypatch, name):
    assert gpu.resumes_exactly(tmp_path, "cpu", name)[0]
    monkeypatch.setattr("dqn_core.algorithms.optimizer.Optimizer.load_state_dict", lambda *_: None)
    assert not gpu.resumes_exactly(tmp_path, "cpu", name)[0]


def test_its_stage_check_passes_on_the_cpu_and_fails_if_the_stage_computes_otherwise(tmp_path, monkeypatch, processes):
    assert gpu.evaluates_in_a_stage(tmp_path, "cpu", processes)[0]
    exact = gpu.average_max_q
    monkeypatch.setattr(gpu, "average_max_q", lambda *arguments: exact(*arguments) * 1.001)
    assert not gpu.evaluates_in_a_stage(tmp_path, "cpu", processes)[0]


def test_it_imports_no_service():
    code = "import sys, benchmarks.gpu, dqn_tasks.stages; print(*{name.partition('.')[0] for name in sys.modules})"
    loaded = set(subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True).split())
    assert "dqn_core" in loaded
    assert not loaded & {"dqnflow", "prefect", "mlflow", "zarr", "llvmlite"}
