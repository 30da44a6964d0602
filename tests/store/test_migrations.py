"""The rows of release 0.2.1 survive every migration, on SQLite and on PostgreSQL."""

import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
import sqlalchemy as sa
from alembic import command, config
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext

from tiercel.store import audit, schema
from tiercel.store.database import Database, get_sqlite_path


def read_rows(connection, tables):
    return {
        table.name: connection.execute(table.select().order_by(*table.primary_key)).all()
        for table in tables
    }


def copy_to_postgresql(url, tables, rows):
    """Create revision 0001, which is the schema of release 0.2.1, and insert `rows`."""
    url = sa.make_url(url).set(drivername="postgresql+psycopg")
    with sa.create_engine(url, poolclass=sa.NullPool).begin() as connection:
        alembic_config = config.Config(attributes={"connection": connection})
        alembic_config.set_main_option("script_location", "tiercel.store:migrations")
        command.upgrade(alembic_config, "0001")
        connection.execute(schema.edition.delete())
        for table in tables:
            for row in rows[table.name]:
                connection.execute(table.insert().values(row._asdict()))
        connection.exec_driver_sql("SELECT setval('audit_number_seq', max(number)) FROM audit")


@pytest.fixture
def release_data(settings, tmp_path):
    """Fill the database of `settings` from the dump. Return the dump's tables and their rows."""
    path = get_sqlite_path(settings) or tmp_path / "dump.db"
    path.parent.mkdir(exist_ok=True)
    with closing(sqlite3.connect(path)) as connection:
        connection.executescript(Path(__file__).with_name("release_0_2_1.sql").read_text())
    metadata = sa.MetaData()
    with sa.create_engine(f"sqlite:///{path}", poolclass=sa.NullPool).connect() as connection:
        metadata.reflect(connection, only=lambda name, _: name != "alembic_version")
        rows = read_rows(connection, metadata.sorted_tables)
    if settings.database_url:
        copy_to_postgresql(settings.database_url, metadata.sorted_tables, rows)
    return metadata.sorted_tables, rows


def test_migrations_keep_every_row(settings, release_data):
    tables, expected_rows = release_data
    with closing(Database(settings)) as database, database.begin_read() as connection:
        assert read_rows(connection, tables) == expected_rows
        assert compare_metadata(MigrationContext.configure(connection), schema.metadata) == []


@pytest.mark.usefixtures("release_data")
def test_migrated_audit_log_stores_user(settings):
    record = audit.AuditRecord(request_id="r", started=1, server="", client="", route="", user="é")
    with closing(Database(settings)) as database:
        with database.begin_write() as connection:
            audit.save_records(connection, [record])
        rows = audit.search_records(database, audit.AuditFilter(), None)
        assert [row["user"] for row in rows] == [None] * 7 + ["é"]
