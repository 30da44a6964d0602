import time
from contextlib import closing

import pytest
import sqlalchemy as sa
from alembic import command, config
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext

from tiercel.errors import ApiError
from tiercel.rpc.responses import ReadResponse, ResponseChunk, WriteResponse
from tiercel.settings import MIB, Settings
from tiercel.store import schema
from tiercel.store.backup import create_backup, restore_backup
from tiercel.store.database import Database
from tiercel.store.keys import create_key, read_keys
from tiercel.store.responses import ResponseStore, delete_expired_responses


def open_store(database, owner=1):
    return ResponseStore(database, owner, Settings(response_quota_mib=1))


def write_response(store, response_id, data=b"{}"):
    store.write_chunks(WriteResponse(response_id, len(data), 0, [ResponseChunk("input", 0, data)]))


def is_stored(store, response_id):
    try:
        return bool(store.read_chunk(ReadResponse(response_id, "input", 0)))
    except ApiError as error:
        if error.status != 404:
            raise
        return False


def test_quota_evicts_only_oldest_responses_of_same_owner(database):
    store, other_store = open_store(database), open_store(database, owner=2)
    write_response(other_store, "other")
    for name in "abcde":
        write_response(store, name, bytes(MIB // 4))
    assert [name for name in "abcde" if is_stored(store, name)] == list("bcde")
    store.delete_response("d")
    write_response(store, "f", bytes(MIB // 2))
    with pytest.raises(ApiError, match="larger than"):
        write_response(store, "g", bytes(MIB + 1))
    assert [name for name in "abcdefg" if is_stored(store, name)] == list("cef")
    assert is_stored(other_store, "other")
    assert not is_stored(store, "other")


def test_partly_written_response_is_invisible(database):
    store = open_store(database)
    store.write_chunks(WriteResponse("a", 4, 0, [ResponseChunk("input", 0, b"[]")]))
    assert not is_stored(store, "a")
    store.write_chunks(WriteResponse("a", 4, 2, [ResponseChunk("output", 0, b"[]")]))
    assert is_stored(store, "a")


def test_expired_response_is_hidden_and_then_erased(database, monkeypatch):
    store, start_time = open_store(database), time.time()
    write_response(store, "old")
    monkeypatch.setattr(time, "time", lambda: start_time + 23 * 3600)
    write_response(store, "new", bytes(5000))
    assert is_stored(store, "old")
    monkeypatch.setattr(time, "time", lambda: start_time + 25 * 3600)
    assert (is_stored(store, "old"), is_stored(store, "new")) == (False, True)
    delete_expired_responses(database)
    with database.begin_read() as connection:
        assert connection.scalars(sa.select(schema.response_chunks.c.data)).all() == [bytes(5000)]
        assert connection.execute(schema.response_usage.select()).all() == [(1, 5000)]


def test_deleted_response_leaves_no_bytes_and_backup_restores_it(tmp_path):
    settings = Settings(home=str(tmp_path / "home"))
    with closing(Database(settings)) as database:
        write_response(open_store(database), "a", b"confidential")
        create_backup(settings, tmp_path / "backup.db")
        open_store(database).delete_response("a")
        for path in (tmp_path / "home").glob("tiercel.db*"):
            assert b"confidential" not in path.read_bytes()
    restore_backup(settings, tmp_path / "backup.db")
    with closing(Database(settings)) as database:
        assert is_stored(open_store(database), "a")


def test_first_schema_is_migrated_with_its_data(settings):
    with closing(Database(settings)) as database:
        with database.begin_write() as connection:
            schema.metadata.drop_all(connection)
            connection.exec_driver_sql("DROP TABLE alembic_version")
            alembic_config = config.Config(attributes={"connection": connection})
            alembic_config.set_main_option("script_location", "tiercel.store:migrations")
            command.upgrade(alembic_config, "0001")
            assert not sa.inspect(connection).has_table("responses")
        create_key(database, "existing")
    with closing(Database(settings)) as database:
        with database.begin_read() as connection:
            assert compare_metadata(MigrationContext.configure(connection), schema.metadata) == []
            assert [key.name for key in read_keys(connection)] == ["existing"]
        write_response(open_store(database), "a")
        assert is_stored(open_store(database), "a")
