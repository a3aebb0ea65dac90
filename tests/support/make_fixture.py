"""Make the stored run of the present format: `python -m tests.support.make_fixture`.

Run it once for each new format version. The runs of earlier versions stay as they are, and must still resume.
"""

import shutil
import tempfile

from dqn_core.runs.documents import FORMAT_VERSION
from dqn_core.runs.workspace import Workspace
from tests.support.cli import ROOT
from tests.support.runs import TINY, train

_OVERRIDES = {
    "env.count": 2,
    "env.stack": 2,
    "network.hidden": [8],
    "replay.capacity": 128,
    "replay.prioritized": {},
    "train.log_every": 100,
    "train.overlap": True,
    "stop.steps": 300,
}
_OF_THIS_MACHINE = shutil.ignore_patterns("status.json", "lock", "*.lock")


def main():
    with tempfile.TemporaryDirectory() as folder:
        run = train(Workspace(folder), "cartpole", TINY | _OVERRIDES, "stored")
        shutil.copytree(run.path, ROOT / "tests" / "fixtures" / f"format-{FORMAT_VERSION}", ignore=_OF_THIS_MACHINE)


if __name__ == "__main__":
    main()
