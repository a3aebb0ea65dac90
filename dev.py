"""Set up a virtual environment beside this file, and run something in it. It needs only Python 3.11+.

python dev.py train pong    any dqnflow command
python dev.py test          lint, types and the default tests; further arguments go to pytest alone
python dev.py system        the slow tests of whole commands and servers, with a browser and an S3 server
python dev.py learn         the tests that train presets to their published scores
python dev.py bench NAME    a benchmark; see docs/benchmarks.md
"""

import hashlib
import os
import shutil
import signal
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent
VENV = ROOT / ".venv"
TOOLS = ROOT / ".tools"
PYTHON = str(VENV / ("Scripts/python.exe" if os.name == "nt" else "bin/python"))
SIDE_BY_SIDE = ("--numprocesses=logical", "--maxprocesses=4", "--dist=loadfile")


def install(extra: str) -> None:
    """Install the project with pinned versions, unless the same pins are installed already."""
    pins = b"".join((ROOT / name).read_bytes() for name in ("pyproject.toml", "constraints.txt"))
    stamp = VENV / f"installed-{extra or 'base'}-{hashlib.sha256(pins + bytes(ROOT)).hexdigest()[:12]}"
    if stamp.exists():
        return
    print(f"Installing into {VENV}. The first time takes a few minutes.", file=sys.stderr)
    if not Path(PYTHON).exists():
        venv.create(VENV, with_pip=True)
    target = f".[{extra}]" if extra else "."
    pip = [PYTHON, "-m", "pip", "install", "-qq", "-c", "constraints.txt", "-e", target]
    if subprocess.call(pip, cwd=ROOT, stdout=sys.stderr):
        sys.exit("The installation failed; see pip's messages above.")
    stamp.touch()


def install_programs() -> None:
    """Put Chromium and SeaweedFS on PATH. What is missing comes from conda-forge, or Debian for Chromium."""
    os.environ["PATH"] += os.pathsep + str(TOOLS / "bin")
    if not any(map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))):
        if not shutil.which("apt-get"):
            sys.exit("The system tests need Chromium on PATH.")
        sudo = [] if os.geteuid() == 0 else ["sudo"]
        subprocess.check_call([*sudo, "apt-get", "update", "-qq"])
        subprocess.check_call([*sudo, "apt-get", "install", "-y", "-qq", "chromium"], stdout=subprocess.DEVNULL)
    if not shutil.which("weed"):
        conda = next(filter(shutil.which, ("micromamba", "mamba", "conda")), None)
        if not conda:
            sys.exit("The system tests need SeaweedFS's `weed` on PATH, or micromamba or conda to install it.")
        subprocess.check_call([conda, "create", "-q", "-y", "-p", str(TOOLS), "-c", "conda-forge", "seaweedfs"])


def check(*command: str) -> None:
    if code := subprocess.call([PYTHON, *command], cwd=ROOT):
        sys.exit(code)


def hand_over(*command: str) -> None:
    """Become the command, so that Ctrl-C and SIGTERM reach it and nothing else."""
    if os.name != "nt":
        os.execv(PYTHON, [PYTHON, *command])
    signal.signal(signal.SIGINT, lambda *_: None)
    sys.exit(subprocess.call([PYTHON, *command]))


def main(command: str = "", *arguments: str) -> None:
    if sys.version_info < (3, 11):  # noqa: UP036
        sys.exit("dqnflow needs Python 3.11 or newer.")
    if not command:
        sys.exit(__doc__)
    install({"test": "dev", "system": "dev", "learn": "dev", "bench": "bench" if arguments else ""}.get(command, ""))
    if command == "test":
        if not arguments:
            check("-m", "ruff", "check")
            check("-m", "ruff", "format", "--check")
            check("-m", "mypy")
            check("-c", "from importlinter.cli import lint_imports_command as lint; lint()")
        check("-m", "pytest", *(arguments or SIDE_BY_SIDE))
    elif command == "system":
        install_programs()
        check("-m", "pytest", "-m", "system", *arguments)
    elif command == "learn":
        check("-m", "pytest", "-m", "learning", "-s", *arguments)
    elif command == "bench":
        os.chdir(ROOT)
        hand_over("-m", "benchmarks", *arguments)
    else:
        hand_over("-P", "-m", "dqnflow", command, *arguments)


if __name__ == "__main__":
    main(*sys.argv[1:])
