"""Set up a virtual environment beside this file, and run something in it. It needs only Python 3.11+.

python dev.py train pong    any dqnflow command
python dev.py test          lint, types and the default tests; further arguments go to pytest alone
python dev.py system        the slow tests of whole commands and servers, with a browser and an S3 server
python dev.py all           `test` and `system` at once, which is quicker than one after the other
python dev.py learn         the tests that train presets to their published scores
python dev.py bench NAME    a benchmark; see docs/benchmarks.md
"""

import hashlib
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import venv
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parent
VENV = ROOT / ".venv"
TOOLS = ROOT / ".tools"
PYTHON = str(VENV / ("Scripts/python.exe" if os.name == "nt" else "bin/python"))
SOURCES = ("dqn_core", "flows", "tasks", "benchmarks", "tests/support")
MARKERS = {"test": "not learning and not system", "system": "system", "all": "not learning"}
RAM_DISK, RAM_DISK_BYTES = "/dev/shm", 8 << 30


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
    pip = [PYTHON, "-m", "pip", "install", "-qq", "--no-compile", "-c", "constraints.txt", "-e", target]
    if subprocess.call(pip, cwd=ROOT, stdout=sys.stderr):
        sys.exit("The installation failed; see pip's messages above.")
    compile_bytecode("-x", r"[/\\]tests[/\\]", str(VENV))  # pip would use one core, and include the libraries' tests
    stamp.touch()


def compile_bytecode(*arguments: str) -> None:
    """Under `PYTHONDONTWRITEBYTECODE`, every process would otherwise compile all that it imports."""
    subprocess.call([PYTHON, "-W", "ignore", "-m", "compileall", "-qq", "-j", "0", *arguments], cwd=ROOT)


def install_programs() -> None:
    """Put Chromium, Octave and SeaweedFS on PATH. What is missing comes from Debian, or conda-forge for SeaweedFS."""
    os.environ["PATH"] += os.pathsep + str(TOOLS / "bin")
    programs = {"chromium": ("chromium", "chromium-browser", "google-chrome"), "octave": ("octave-cli",)}
    if missing := [package for package, names in programs.items() if not any(map(shutil.which, names))]:
        if not shutil.which("apt-get"):
            sys.exit(f"The system tests need {' and '.join(missing)} on PATH.")
        apt = ["apt-get", "-qq"] if os.geteuid() == 0 else ["sudo", "apt-get", "-qq"]
        subprocess.check_call([*apt, "update"])
        for package in missing:
            options = ["--no-install-recommends"] if package == "octave" else []
            subprocess.check_call([*apt, "install", "-y", *options, package], stdout=subprocess.DEVNULL)
    if not shutil.which("weed"):
        conda = next(filter(shutil.which, ("micromamba", "mamba", "conda")), None)
        if not conda:
            sys.exit("The system tests need SeaweedFS's `weed` on PATH, or micromamba or conda to install it.")
        subprocess.check_call([conda, "create", "-q", "-y", "-p", str(TOOLS), "-c", "conda-forge", "seaweedfs"])


def check(*command: str) -> None:
    if code := subprocess.call([PYTHON, *command], cwd=ROOT):
        sys.exit(code)


def check_types_and_imports() -> None:
    """It prints only what failed, since tests run meanwhile."""
    for command in (("-m", "mypy"), ("-c", "from importlinter.cli import lint_imports_command as lint; lint()")):
        result = subprocess.run([PYTHON, *command], cwd=ROOT, capture_output=True, text=True)
        if result.returncode:
            print(result.stdout, result.stderr, file=sys.stderr)
            sys.exit("mypy or import-linter failed; see its messages above.")


def run_side_by_side(markers: str) -> None:
    """Tests often wait for a server or a timeout, so there is a worker more than there are cores. They also sync
    thousands of files, which costs nothing in RAM."""
    workers = min((os.cpu_count() or 1) + 1, 4)
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")  # torch's idle threads would spin on the other workers' cores
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # or each worker would rewrite every test's assertions each time
    has_room = os.path.isdir(RAM_DISK) and shutil.disk_usage(RAM_DISK).free > RAM_DISK_BYTES
    in_ram = has_room and not os.statvfs(RAM_DISK).f_flag & os.ST_NOEXEC  # some tests build programs and run them
    with tempfile.TemporaryDirectory(dir=RAM_DISK if in_ram else None, ignore_cleanup_errors=True) as folder:
        in_order = ("--dist=loadgroup", "--no-loadscope-reorder")  # that of tests/conftest.py
        check("-m", "pytest", "-m", markers, f"-n{workers}", *in_order, f"--basetemp={folder}/tests", "--durations=20")


def test(command: str, *arguments: str) -> None:
    with ThreadPoolExecutor() as beside:
        programs = beside.submit(install_programs) if command != "test" else None
        install("dev")
        compile_bytecode(*SOURCES)
        if programs:
            programs.result()
        if arguments:
            check("-m", "pytest", "-m", MARKERS[command], *arguments)
        elif command == "system":
            run_side_by_side(MARKERS[command])
        else:
            check("-m", "ruff", "check")
            check("-m", "ruff", "format", "--check")
            types = beside.submit(check_types_and_imports)
            run_side_by_side(MARKERS[command])
            types.result()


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
    if command in MARKERS:
        return test(command, *arguments)
    install({"learn": "dev", "bench": "bench" if arguments else ""}.get(command, ""))
    if command == "learn":
        check("-m", "pytest", "-m", "learning", "-s", *arguments)
    elif command == "bench":
        os.chdir(ROOT)
        hand_over("-m", "benchmarks", *arguments)
    else:
        hand_over("-P", "-m", "dqnflow", command, *arguments)


if __name__ == "__main__":
    main(*sys.argv[1:])
