"""A policy as an FMI 2 co-simulation FMU: its C source, and a binary for this platform if there is a compiler."""

import hashlib
import logging
import os
import re
import shlex
import subprocess
import sys
import tempfile
import uuid
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from dqn_core.policy.export.c_layout import Span
from dqn_core.policy.export.c_source import c_names
from dqn_core.policy.export.release import Release
from dqn_core.policy.export.source_text import describe_source, render
from dqn_core.policy.policy import Policy
from dqn_core.runs.documents import Json
from dqn_core.runs.files import atomic_file
from dqn_core.text.safe_text import printable

logger = logging.getLogger(__name__)

_SOURCES = {"policy.h": "policy.h.jinja", "policy.c": "policy.c.jinja", "fmu.c": "fmu.c.jinja"}
_OPTIONS = ("-std=c99", "-O2", "-shared", "-fPIC", "-fvisibility=hidden")
_SYSTEM, _LIBRARY_SUFFIX = {"win32": ("win", ".dll"), "darwin": ("darwin", ".dylib")}.get(
    sys.platform, ("linux", ".so")
)
_PLATFORM = f"{_SYSTEM}{sys.maxsize.bit_length() + 1}"


class FmuVariable(NamedTuple):
    name: str
    causality: str
    meaning: str
    unit: str | None
    start: float | None


def write_fmu(policy: Policy, path: Path, release: Release) -> Json:
    """Write the FMU, and return its description, whose `binary` is the platform that it is built for, or None."""
    names = c_names(policy, release)
    content = hashlib.sha256(render("policy.c.jinja", names)).digest()
    identifier = f"policy_{content[:4].hex()}"
    names |= {"identifier": identifier, "guid": f"{{{uuid.UUID(bytes=content[:16])}}}"}
    names["variables"] = variables = list(_variables(names))
    files = {"modelDescription.xml": render("fmu.xml.jinja", names)}
    files |= {f"sources/{name}": render(template, names) for name, template in _SOURCES.items()}
    if binary := _compiled(files):
        files[f"binaries/{_PLATFORM}/{identifier}{_LIBRARY_SUFFIX}"] = binary
    with atomic_file(path) as file, zipfile.ZipFile(file, "w") as archive:
        for name, data in files.items():
            archive.writestr(zipfile.ZipInfo(name), data, zipfile.ZIP_DEFLATED)
    return describe_source(policy, release, names, f"Real[{names['measured_size']}]", "Real") | {
        "variables": {
            kind: [each.name for each in variables if each.causality == kind] for kind in ("input", "output")
        },
        "binary": _PLATFORM if binary else None,
    }


def _variables(names: dict[str, Any]) -> Iterator[FmuVariable]:
    """The variables in the order of their value references: readings, flags of a mask, actions and first inputs."""
    groups: list[tuple[Span, str, float | None]] = [(span, "input", 0.0) for span in names["measured_spans"]]
    groups += [(span._replace(name=f"mask of {span.name}"), "input", 1.0) for span in names["mask_spans"]]
    groups += [(span, "output", None) for span in names["action_spans"]]
    groups += [
        (Span(1, f"{span.name}_initial", f"where {span.name} stands at the start", span.unit), "parameter", value)
        for span, value in zip(names["action_spans"], names.get("initial", ()), strict=False)
    ]
    taken = set[str]()
    for span, causality, start in groups:
        for index in range(span.size):
            name = printable(f"{span.name}[{index}]" if span.size > 1 else span.name)
            while name in taken:
                name += "_"
            taken.add(name)
            yield FmuVariable(name, causality, span.meaning, span.unit and printable(span.unit), start)


def _compiled(files: dict[str, bytes]) -> bytes | None:
    """The shared library that `CC`, or else `cc`, makes of the sources. Without one, the FMU's importer builds it."""
    with tempfile.TemporaryDirectory() as folder:
        for name in _SOURCES:
            Path(folder, name).write_bytes(files[f"sources/{name}"])
        compiler = shlex.split(os.environ.get("CC") or "cc", posix=os.name != "nt")
        command = [*compiler, *_OPTIONS, f"-I{Path(__file__).parent}", "fmu.c", "policy.c", "-o", "library.bin", "-lm"]
        try:
            subprocess.run(command, cwd=folder, check=True, capture_output=True, text=True, errors="replace")
            return Path(folder, "library.bin").read_bytes()
        except (OSError, subprocess.CalledProcessError) as error:
            cause = re.sub(r"\s+", " ", getattr(error, "stderr", None) or str(error)).strip()[:300]
            logger.warning("The FMU has its source but no binary. Set CC to a C compiler like gcc: %s", cause)
            return None
