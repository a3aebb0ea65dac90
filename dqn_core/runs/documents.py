"""Sealed JSON: every stored record carries its format version and a checksum of itself."""

import hashlib
import json
from pathlib import Path
from typing import Any

from dqn_core.errors import CorruptError, FormatError
from dqn_core.runs.files import read_failure, write_atomic

FORMAT_VERSION = 4

Json = dict[str, Any]


def _digest(document: Json) -> str:
    return hashlib.sha256(json.dumps(document, separators=(",", ":")).encode()).hexdigest()


def seal(document: Json) -> str:
    body = {"format_version": FORMAT_VERSION, **document}
    return json.dumps({**body, "sha256": _digest(body)}, indent=1)


def unseal(text: str | bytes, source: object) -> Json:
    """Parse a sealed record. Refuse one that is damaged or has a newer format, naming `source`."""
    try:
        body = json.loads(text)
    except (ValueError, RecursionError):
        body = None
    if not isinstance(body, dict):
        raise CorruptError(f"{source} is damaged: it is not a JSON record.")
    # Every format is sealed this way, so that a flipped bit cannot pass for a newer version.
    if body.pop("sha256", None) != _digest(body):
        raise CorruptError(f"{source} is damaged: its checksum does not match.")
    if not isinstance(version := body.pop("format_version", None), int):
        raise CorruptError(f"{source} is damaged: it states no format version.")
    if version > FORMAT_VERSION:
        raise FormatError(
            f"{source} has format version {version}, newer than the version {FORMAT_VERSION} "
            "that this dqnflow reads. Upgrade dqnflow to open it."
        )
    return body


def read_bytes(path: Path) -> bytes:
    """The content of a file that a run depends on."""
    try:
        return path.read_bytes()
    except OSError as error:
        raise read_failure(path, error) from error


def read_document(path: Path) -> Json:
    return unseal(read_bytes(path), path)


def write_document(path: Path, document: Json, *, durable: bool = True) -> None:
    write_atomic(path, seal(document).encode(), durable=durable)
