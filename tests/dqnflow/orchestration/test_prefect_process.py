import sqlite3
import subprocess
import sys
from contextlib import closing

from dqnflow.orchestration.prefect_process import empty_database

PREFECTS_OWN = """
import asyncio
from prefect.server.database import provide_database_interface
asyncio.run(provide_database_interface().create_db())
"""


def schema(path):
    """The revision, and each definition as its lines. Alembic writes a table's constraints in any order."""
    with closing(sqlite3.connect(path)) as database:
        rows = database.execute("SELECT name, sql FROM sqlite_master WHERE sql IS NOT NULL")
        definitions = {name: sorted(line.strip(" \t,") for line in sql.splitlines()) for name, sql in rows}
        return database.execute("SELECT * FROM alembic_version").fetchall(), definitions


def test_the_quickly_made_database_is_the_one_that_prefect_makes(tmp_path, monkeypatch):
    (tmp_path / "ours.db").write_bytes(empty_database())
    monkeypatch.setenv("PREFECT_HOME", str(tmp_path))
    subprocess.run([sys.executable, "-c", PREFECTS_OWN], check=True, capture_output=True)
    assert schema(tmp_path / "ours.db") == schema(tmp_path / "prefect.db")
