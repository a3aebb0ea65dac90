import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
BENCH_EXTRA = ["gymnasium_robotics", "mujoco", "popgym", "rltools", "sbx", "torchrl"]


def python(*arguments):
    """Benchmarks register simulators as they load, so they are kept out of the tests' process."""
    done = subprocess.run([sys.executable, *arguments], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_every_listed_benchmark_loads_without_the_bench_extra():
    names = re.findall(r"^  (\w+) ", python("-m", "benchmarks"), re.MULTILINE)
    assert {"cold", "memory", "plant_speed", "speed"} <= set(names)
    imports = "; ".join(f"import benchmarks.{name}" for name in names)
    python("-c", f"import sys; sys.modules.update(dict.fromkeys({BENCH_EXTRA})); {imports}")
