"""The process behind `PrefectServer`.

Its first message is an `Order`, and its second the path of its log. It may start before a run's spec has been fully
checked, so it writes nothing to the workspace until it has both.
"""

import os
import sqlite3
import sys
import warnings
from contextlib import suppress
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from dqn_core.processes.child import Child, Parent, open_log, print_to
from dqn_core.processes.importing import importing
from dqn_tasks.sqlite import is_up_to_date, migrating, prepare_template, rows_of
from dqnflow.serving.server import Serving, http_url

if TYPE_CHECKING:
    from fastapi import FastAPI

_DATABASE = "prefect.db"
_USED_ROUTERS = ("/flows", "/flow_runs", "/task_runs", "/logs", "/artifacts", "/csrf-token", "/events", "/admin")


class Order(NamedTuple):
    is_embedded: bool
    host: str
    port: int
    env: dict[str, str]


def start() -> Child:
    return Child.start(__name__, env={"PYTHONUTF8": "1", **os.environ})  # or Windows could not log all text


def fork() -> Child:
    """Import Prefect's client, which the server needs too, and start the server as a copy of this process."""
    _import_without_a_home()
    return Child.fork(__name__)


def _import_without_a_home() -> None:
    """Import Prefect, and keep it from creating its folder. `read_settings_anew` must come before it is used."""
    home, os.environ["PREFECT_HOME"] = os.environ.get("PREFECT_HOME"), str(Path(__file__).parent)
    try:
        import_module("prefect.context")
    finally:
        del os.environ["PREFECT_HOME"]
        os.environ |= {"PREFECT_HOME": home} if home else {}


def read_settings_anew() -> None:
    """Apply the variables that were set since Prefect was imported, if it was."""
    if context := sys.modules.get("prefect.context"):
        context.refresh_global_settings_context()


def main(parent: Parent) -> None:
    if not (order := parent.receive()):
        return
    os.environ.clear()
    os.environ |= order.env
    has_password = "PREFECT_SERVER_API_AUTH_STRING" in os.environ
    serving = Serving(parent, order.host, order.port, has_password=has_password)
    os.environ["PREFECT_SERVER_CORS_ALLOWED_ORIGINS"] = http_url(order.host, serving.port)
    if order.is_embedded:
        with importing():
            app = _embedded_app()
    if not (log_path := parent.receive()):
        return
    with open_log(log_path) as log:
        print_to(log.fileno())
    database = Path(os.environ["PREFECT_HOME"], _DATABASE)
    if order.is_embedded:
        with migrating(database):  # a new workspace gets the template
            _leave_out_idle_work(database)
        read_settings_anew()
    else:
        from prefect.server.api.server import create_app

        app = create_app(final=True)
    from dqnflow.serving.access import AccessControl
    from dqnflow.serving.retry_on_503 import RetryOn503

    serving.run(AccessControl(RetryOn503(app), any_host=has_password), migrating(database))


def _embedded_app() -> "FastAPI":
    """Build the app, and do all the work of its start and its first request that needs no database."""
    _import_without_a_home()
    from prefect.context import SettingsContext, get_settings_context
    from prefect.settings import Settings

    with SettingsContext(profile=get_settings_context().profile, settings=Settings()):
        from prefect.server.api import server
        from sqlalchemy.orm import configure_mappers

        # FastAPI builds a router's routes when a request is first compared with them, so unused ones go last.
        vars(server)["API_ROUTERS"] = sorted(server.API_ROUTERS, key=lambda router: router.prefix not in _USED_ROUTERS)
        app = server.create_app(ephemeral=True, final=True)
        prepare_template(_DATABASE, empty_database)
        configure_mappers()
        with suppress(Exception):
            request = {"type": "http", "method": "POST", "path": "/events", "headers": []}
            any(route.matches(request)[0].value for route in vars(app)["api_app"].routes)
    return app


def _leave_out_idle_work(database: Path) -> None:
    """Turn off migrations and automations if the database has none to run. Starting them takes most of a second."""
    from prefect.settings import Settings

    url = Settings().server.database.connection_url
    if url and url.get_secret_value().endswith(f"///{database}") and is_up_to_date(database):
        with suppress(sqlite3.Error):
            if not rows_of(database, "SELECT 1 FROM automation LIMIT 1"):
                os.environ["PREFECT_SERVER_SERVICES_TRIGGERS_ENABLED"] = "false"
            os.environ["PREFECT_SERVER_DATABASE_MIGRATE_ON_START"] = "false"


def empty_database() -> bytes:
    """A new SQLite database, made by Prefect's own migrations. Its asynchronous driver takes three times as long."""
    import sqlalchemy
    from alembic.operations import Operations
    from alembic.runtime.migration import MigrationContext
    from alembic.script import ScriptDirectory
    from prefect.server.database.orm_models import AioSqliteORMConfiguration, Base

    versions = AioSqliteORMConfiguration().versions_dir
    script = ScriptDirectory(versions.parents[1], version_locations=[versions])
    with sqlalchemy.create_engine("sqlite://").connect() as connection, warnings.catch_warnings(action="ignore"):
        context = MigrationContext.configure(
            connection, opts={"target_metadata": Base.metadata, "transactional_ddl": True}
        )
        with Operations.context(context) as operations, context.begin_transaction():
            # To copy a table, Alembic would also read the definition of each table that it refers to.
            alone = {"resolve_fks": False}
            vars(operations)["batch_alter_table"] = partial(operations.batch_alter_table, reflect_kwargs=alone)
            for revision in reversed(list(script.walk_revisions())):
                revision.module.upgrade()
            context.stamp(script, "head")
        database = connection.connection.driver_connection
        assert isinstance(database, sqlite3.Connection)
        return database.serialize()
