import nbformat
import pytest
from nbclient import NotebookClient

from tests.support.cli import ROOT
from tests.support.runs import TINY

pytestmark = pytest.mark.system


def execute(folder, mirror, steps):
    """Run the example in a real kernel, whose event loop is running, and return every cell's outputs."""
    notebook = nbformat.read(ROOT / "examples" / "colab.ipynb", as_version=4)
    notebook.cells = [cell for cell in notebook.cells if "colab-only" not in cell.metadata.get("tags", [])]
    overrides = {key: value for key, value in TINY.items() if not key.startswith("pipeline")} | {"stop.steps": steps}
    overrides |= {"env.count": 2, "env.max_episode_steps": 100}
    parameters = next(cell for cell in notebook.cells if "parameters" in cell.metadata.get("tags", []))
    parameters.source += f"\nOVERRIDES |= {overrides!r}\nMIRROR = {str(mirror)!r}"
    folder.mkdir()
    NotebookClient(notebook, timeout=600, resources={"metadata": {"path": str(folder)}}).execute()
    return [output for cell in notebook.cells for output in cell.get("outputs", [])]


def test_the_colab_notebook_trains_and_goes_on_from_the_drive_on_a_new_machine(tmp_path):
    for machine, steps, start in (("first", 400, "starts"), ("second", 600, "goes on from step 400")):
        outputs = execute(tmp_path / machine, tmp_path / "drive", steps)
        text = "".join(output.get("text", "") for output in outputs)
        assert start in text
        assert f"finished at step {steps}" in text
        assert "Warning" not in text
        assert {"image/png", "image/gif"} <= {kind for output in outputs for kind in output.get("data", {})}
