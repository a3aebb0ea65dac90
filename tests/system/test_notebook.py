import re

import nbformat
import pytest
from nbclient import NotebookClient

from tests.support.cli import ROOT
from tests.support.runs import TINY, TINY_SIZES

pytestmark = pytest.mark.system


def execute(folder, mirror, steps):
    """Run the example in a real kernel, whose event loop is running, and return every cell's outputs."""
    notebook = nbformat.read(ROOT / "examples" / "colab.ipynb", as_version=4)
    notebook.cells = [cell for cell in notebook.cells if "colab-only" not in cell.metadata.get("tags", [])]
    overrides = TINY_SIZES | {"stop.steps": steps}
    overrides |= {"env.count": 2, "env.max_episode_steps": 100}
    parameters = next(cell for cell in notebook.cells if "parameters" in cell.metadata.get("tags", []))
    parameters.source += f"\nOVERRIDES |= {overrides!r}\nMIRROR = {str(mirror)!r}"
    return outputs_of(notebook, folder)


def outputs_of(notebook, folder):
    folder.mkdir(exist_ok=True)
    NotebookClient(notebook, timeout=600, resources={"metadata": {"path": str(folder)}}).execute()
    return [output for cell in notebook.cells for output in cell.get("outputs", [])]


def test_the_colab_notebook_trains_and_goes_on_from_the_drive_on_a_new_machine(tmp_path):
    for machine, steps, start in (("first", 400, "starts"), ("second", 600, "goes on from step 400")):
        outputs = execute(tmp_path / machine, tmp_path / "drive", steps)
        text = "".join(output.get("text", "") for output in outputs)
        assert start in text
        assert f"finished at step {steps}" in text
        assert "Warning" not in text
        assert set(re.findall('src="data:image/(...)', html_in(outputs))) == {"png", "gif"}


def html_in(outputs):
    return "".join(output.get("data", {}).get("text/html", "") for output in outputs)


SWEEP = """
import gymnasium as gym
from gymnasium.envs.classic_control import CartPoleEnv
import mine

mine.BONUS = 1
gym.register("Mine-v0", lambda: mine.Bonus(CartPoleEnv()))

def scaled(gain):
    return lambda: gym.wrappers.TransformReward(mine.Bonus(CartPoleEnv()), lambda reward: gain * reward)

short = TINY | {"stop.steps": 120, "eval.max_episode_steps": 5, "env.count": 1, "train.kernels": "torch"}
variants = [{}, {"env.make": scaled(3), "env.workers": 1}]
found = dqnflow.sweep("Mine-v0", variants=variants, overrides=short, services=False)
assert [run["eval_return"] for run in found["runs"]] == [5 * 2, 5 * 2 * 3], found
"""
MINE = """
import gymnasium as gym

BONUS = 0

class Bonus(gym.RewardWrapper):
    def reward(self, reward):
        return reward + BONUS
"""


def test_the_manuals_plant_needs_no_file_and_goes_on_in_a_new_kernel_which_also_sweeps_its_objects(tmp_path):
    example = re.search(r"```python\n(.*?)```", (ROOT / "docs/api.md").read_text("utf-8"), re.S)[1]
    example = example.replace('"tank")', '"tank", {"stop.steps": 20_000}, services=False)')
    (tmp_path / "mine.py").write_text(MINE)
    again = "assert dqnflow.resume('tank', {'stop.steps': 30_000}, services=False).step >= 30_000"
    alone = "import sys; assert not {'prefect', 'mlflow'} & set(sys.modules)"
    kernels = [example, alone], [example.partition("A, B, C, D")[0], again, f"TINY = {TINY}\n{SWEEP}"]
    first, second = (
        outputs_of(nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, cells))), tmp_path)
        for cells in kernels
    )
    assert re.search("Requirements of the policy.*<img", html_in(first), re.S)
    assert {"mlruns", ".prefect"}.isdisjoint(path.name for path in tmp_path.iterdir())
    assert "has changed" not in "".join(output.get("text", "") for output in second)
