"""What a folder takes on disk."""

from pathlib import Path


def folder_bytes(folder: Path | str, pattern: str = "*") -> int:
    return sum(path.stat().st_size for path in Path(folder).rglob(pattern) if path.is_file())
