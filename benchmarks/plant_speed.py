"""Measure the steps a second of the motor's plant with its instruments: in Python, compiled, and with its gradient."""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median

import numpy as np

from dqn_core.control.plants.env import PlantBuilder
from dqn_core.control.plants.episodes import Episodes
from dqn_core.control.plants.tape import Tape
from dqn_core.own_code.references import allow_imports_from
from dqn_core.spec.plant import Plant
from dqn_core.spec.reading.load import load_spec

FOLDER = Path(__file__).parents[1] / "examples" / "motor"
SOLVERS = {"rk4": 2, "lsoda": None}
"""Each solver, and its substeps."""
TURNS, TURN_SECONDS = 5, 0.2
MANY, TAPED = 256, 32

IN_RELEASE = """
import sys, time, numpy as np
from pathlib import Path
from dqn_core.config.load import load_spec
from dqn_core.envs.factory import EnvFactory
from dqn_core.references import allow_imports_from
allow_imports_from(Path("examples/motor").absolute())
solver = {"env.plant.solver": sys.argv[1], "env.plant.substeps": 2 if sys.argv[1] == "rk4" else 1}
env = EnvFactory(load_spec("examples/motor/motor.yaml", solver).env)()
actions, speeds = np.random.default_rng(0).uniform(0, 16, (60, 1)), []
for turn in range(5):
    start = time.process_time()
    for episode in range(20):
        env.reset(seed=episode)
        for action in actions:
            env.step(action)
    speeds.append(1200 / (time.process_time() - start))
print(np.median(speeds))
"""


def ways_to_play(plant: Plant) -> dict[str, Callable[[], int]]:
    """Each plays whole episodes of random voltages, with their draws and their noise, and returns its steps."""
    rng = np.random.default_rng(0)
    actions = rng.uniform(0, 16, (plant.steps, MANY, 1))
    slow, fast = (PlantBuilder(plant.model_copy(update={"compile": each}), {})(False) for each in (False, True))
    start = time.process_time()
    assert fast.batch.compiled, fast.batch.obstacle
    middle, tape = time.process_time(), Tape(fast.batch, TAPED, plant.steps)
    print(f"  compiling {middle - start:.1f} s, and its gradient {time.process_time() - middle:.1f} s")

    def alone(env: object) -> int:
        env.reset()
        for action in actions:
            env.step(action[0])
        return plant.steps

    def side_by_side() -> int:
        episodes = Episodes(fast.batch, rng=rng, count=MANY)
        for action in actions:
            episodes.step(action)
        return int(episodes.lengths.sum())

    def there_and_back() -> int:
        tape.reset(0)
        results = [tape.step(action[:TAPED]) for action in actions]
        for observations, rewards, _, margins in reversed(results):
            tape.back(observations, rewards, margins)
        return int(tape.lengths.sum())

    return {
        "in Python": lambda: alone(slow),
        "compiled, one episode": lambda: alone(fast),
        f"compiled, {MANY} episodes": side_by_side,
        f"with the gradient, {TAPED} episodes": there_and_back,
    }


def speed(play: Callable[[], int]) -> float:
    steps, start = 0, time.process_time()
    while (seconds := time.process_time() - start) < TURN_SECONDS:
        steps += play()
    return steps / seconds


def speed_of_release(folder: Path, solver: str) -> float:
    return float(subprocess.check_output([sys.executable, "-c", IN_RELEASE, solver], cwd=folder))


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--release", type=Path, help="a checkout of commit 3bd703e, to compare with")
    release = parser.parse_args(arguments).release
    allow_imports_from(FOLDER)
    plant = load_spec(FOLDER / "motor.yaml").env.plant
    with tempfile.TemporaryDirectory() as cache:
        os.environ["DQNFLOW_CACHE"] = cache
        for solver, substeps in SOLVERS.items():
            print(solver)
            ways = ways_to_play(plant.model_copy(update={"solver": solver, "substeps": substeps}))
            turns = [[speed(play) for play in ways.values()] for _ in range(TURNS)]
            speeds = dict(zip(ways, map(median, zip(*turns, strict=True)), strict=True))
            before = speed_of_release(release, solver) if release else None
            for name, found in (({"commit 3bd703e": before} if before else {}) | speeds).items():
                print(f"  {name:<32}{found:>12,.0f} steps/s" + (f"{found / before:8.1f}×" if before else ""))
    return 0
