import subprocess
import sys

import pytest

SCRIPT = """
import os
from dqn_core.diagnostics.watches import total_memory_mb

shared, (ready, tell) = b"1" * (200 << 20), os.pipe()
before = total_memory_mb()
if not os.fork():
    own = b"2" * (100 << 20)
    os.write(tell, b"!")
    os.read(0, 1)
    os._exit(0)
os.read(ready, 1)
print(total_memory_mb() - before, flush=True)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="other systems do not say which pages are shared")
def test_a_child_adds_the_memory_that_is_its_own_and_not_what_it_shares():
    with subprocess.Popen([sys.executable, "-c", SCRIPT], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        assert 90 < float(process.stdout.readline()) < 150
