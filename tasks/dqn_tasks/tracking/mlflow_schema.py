"""Opening the workspace's MLflow database with another version of MLflow than made it."""

import functools
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing
from importlib.metadata import version
from pathlib import Path

from mlflow.store.db.utils import _get_latest_schema_revision

from dqn_core.errors import StorageError


def upgrade_if_older(database: Path) -> None:
    """Migrate an older database by way of a copy. MLflow would refuse it, or migrate in place and may fail halfway."""
    revision = None
    if database.exists():
        with closing(sqlite3.connect(database, timeout=60)) as source:
            if source.execute("SELECT 1 FROM sqlite_master WHERE name = 'alembic_version'").fetchone():
                (revision,) = source.execute("SELECT max(version_num) FROM alembic_version").fetchone()
    if revision not in (None, _get_latest_schema_revision()) and not _upgrade(database, revision):
        raise StorageError(
            f"MLflow {version('mlflow')} cannot upgrade {database.name}, which is left as it is. If a newer MLflow "
            "wrote it, install that one"
        )


@functools.cache
def _upgrade(database: Path, revision: str) -> bool:
    """Migrate, and return whether that worked. It is cached, since a try takes seconds and the tracker retries."""
    upgraded = database.with_suffix(".upgrading")
    try:
        _copy(database, upgraded)
        command = [sys.executable, "-P", "-m", "mlflow", "db", "upgrade", f"sqlite:///{upgraded.as_posix()}"]
        if subprocess.run(command, capture_output=True).returncode:
            return False
        shutil.copyfile(database, database.with_suffix(f".{revision}.db"))
        _copy(upgraded, database)
        return True
    finally:
        upgraded.unlink(missing_ok=True)


def _copy(source: Path, target: Path) -> None:
    """Copy a database in one transaction, which other processes that have the target open then see."""
    with closing(sqlite3.connect(source, timeout=60)) as old, closing(sqlite3.connect(target, timeout=60)) as new:
        old.backup(new)
