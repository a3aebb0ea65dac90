"""Setting up a SQLite database quickly, and safely when processes race or are killed halfway."""

import sqlite3
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from importlib.metadata import version
from pathlib import Path

from filelock import FileLock

from dqn_core.errors import StorageError
from dqn_core.runs.files import cache_folder, write_atomic

_LIBRARIES = {"prefect.db": "prefect", "mlflow.db": "mlflow"}
_FILLED_BY_MIGRATIONS = ("alembic_version", "workspaces")
_CACHE_FAILURES = (OSError, RuntimeError, StorageError, sqlite3.Error)  # they only make a first start slower


@contextmanager
def migrating(database: Path) -> Iterator[None]:
    """Wrap the code that creates or upgrades `database`. One process does so at a time.

    Neither MLflow nor Prefect can go on from a half-built schema, so a creation that was cut short starts
    over. Such a file holds no data yet. Both build a schema through every migration that they ever had, which
    takes seconds, so the empty result is kept in the user's cache for the next workspace.
    """
    database.parent.mkdir(parents=True, exist_ok=True)
    unfinished = database.with_suffix(".creating")
    with FileLock(database.with_suffix(".lock")):
        is_worth_keeping = False
        if unfinished.exists() or not database.exists():
            unfinished.touch()
            for suffix in ("", "-wal", "-shm", "-journal"):
                database.with_name(database.name + suffix).unlink(missing_ok=True)
            is_worth_keeping = database.name in _LIBRARIES and not _copy_template(database)
        yield
        if is_worth_keeping and database.exists():
            with suppress(*_CACHE_FAILURES):
                _keep_template(database)
        unfinished.unlink(missing_ok=True)


def prepare_template(name: str, build: Callable[[], bytes]) -> None:
    """Cache what `build` returns as the empty database for files of that name, unless there is one."""
    with suppress(Exception):  # the library then builds the schema its own way
        if not (path := _template_path(name)).exists():
            path.parent.mkdir(parents=True, exist_ok=True)  # first, since building is wasted if this fails
            write_atomic(path, build())


def is_up_to_date(database: Path) -> bool:
    """Whether the database is known to have the schema of the installed version, and so needs no migration."""
    with suppress(*_CACHE_FAILURES):
        own, newest = (
            rows_of(path, "SELECT * FROM alembic_version") for path in (database, _template_path(database.name))
        )
        return own == newest
    return False


def rows_of(database: Path, query: str) -> list[tuple[object, ...]]:
    """The result of a query. A database that does not exist is not created."""
    with closing(sqlite3.connect(f"{database.resolve().as_uri()}?mode=rw", uri=True)) as connection:
        return connection.execute(query).fetchall()


def _template_path(name: str) -> Path:
    library = _LIBRARIES[name]
    return cache_folder() / f"{library}-{version(library)}.db"


def _copy_template(database: Path) -> bool:
    """Copy the cached empty database into place, and return whether there was an intact one."""
    with suppress(*_CACHE_FAILURES):
        write_atomic(database, _template_path(database.name).read_bytes())
        with closing(sqlite3.connect(database)) as copy:
            if copy.execute("PRAGMA quick_check").fetchall() == [("ok",)] and _tables(copy):
                return True
    database.unlink(missing_ok=True)
    return False


def _keep_template(database: Path) -> None:
    """Cache a copy of the new database, unless a client has already written to it."""
    with closing(sqlite3.connect(database)) as source, closing(sqlite3.connect(":memory:")) as copy:
        source.backup(copy)
        tables = _tables(copy)
        if "experiments" in tables:  # MLflow's default names the current folder, and is made again when it is missing
            with copy:
                copy.execute("DELETE FROM experiments WHERE experiment_id = 0")
        others = tables.difference(_FILLED_BY_MIGRATIONS)
        if not any(copy.execute(f'SELECT 1 FROM "{table}"').fetchone() for table in others):
            copy.execute("VACUUM")
            write_atomic(_template_path(database.name), copy.serialize())


def _tables(database: sqlite3.Connection) -> set[str]:
    return {name for (name,) in database.execute("SELECT name FROM sqlite_master WHERE type = 'table'")}
