"""Crashes, damage, backups and a full disk, on SQLite's files."""

import shutil
import sqlite3
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import pytest
from sqlalchemy.exc import DBAPIError

from tiercel.errors import ApiError, StartError
from tiercel.rpc.files import BeginFile, WriteChunk
from tiercel.settings import MIB, Settings
from tiercel.store import audit, files, keys
from tiercel.store.backup import create_backup, restore_backup
from tiercel.store.database import Database


@pytest.fixture
def settings(tmp_path):
    return Settings(home=str(tmp_path / "home"))


@pytest.fixture
def path(database):
    keys.create_key(database, "k")
    return Path(database.name)


def read_key_states(settings):
    with closing(Database(settings)) as database, database.begin_read() as connection:
        return {key.name: key.state for key in keys.read_keys(connection)}


def save_audit_rows(database, row_count):
    common_fields = {"started": 1, "ended": 2, "server": "s", "client": "", "route": "r"}
    with database.begin_write() as connection:
        audit.save_records(
            connection,
            [audit.AuditRecord(request_id=str(i), **common_fields) for i in range(row_count)],
        )


def count_audit_rows(path):
    with closing(sqlite3.connect(path)) as connection:
        return connection.execute("SELECT count(*) FROM audit").fetchone()[0]


def copy_crashed_home(path, destination):
    """Copy the files of an open database, which are in the state that kill -9 would leave."""
    shutil.copytree(path.parent, destination)
    assert (destination / "tiercel.db-wal").stat().st_size
    return Settings(home=str(destination))


def upload_file(store, data):
    file_id = store.begin_upload(BeginFile("a.txt", "user_data", len(data), 0)).id
    for position in range(0, len(data), MIB):
        store.write_chunk(WriteChunk(file_id, "content", position, data[position : position + MIB]))
    return store.finish_upload(file_id, None).id


def delete_file(database, store, file_id):
    store.delete_file(file_id)
    while files.delete_expired_files(database):
        pass


def test_revocation_is_in_main_file_while_database_is_open(database, path, tmp_path):
    keys.revoke_key(database, "k")
    shutil.copy(path, tmp_path)
    assert read_key_states(Settings(home=str(tmp_path))) == {"k": "revoked"}


def test_deleted_upload_is_erased_from_disk(database, path):
    def is_on_disk():
        return any(b"confidential" in file_path.read_bytes() for file_path in path.parent.iterdir())

    store = files.FileStore(database, 1, 10)
    file_id = upload_file(store, b"confidential " * 1000)
    assert is_on_disk()
    delete_file(database, store, file_id)
    assert not is_on_disk()


def test_backup_after_crash_includes_wal(database, path, tmp_path):
    save_audit_rows(database, 50)
    crashed, backup = copy_crashed_home(path, tmp_path / "crashed"), tmp_path / "backup"
    create_backup(crashed, backup)
    assert (count_audit_rows(backup), backup.stat().st_mode & 0o777) == (50, 0o600)
    with pytest.raises(StartError, match="already exists"):
        create_backup(crashed, backup)


def test_restore_after_crash_discards_wal_and_keeps_revocations(database, settings, path, tmp_path):
    create_backup(settings, tmp_path / "backup")
    keys.revoke_key(database, "k")
    keys.create_key(database, "later")
    save_audit_rows(database, 50)
    with pytest.raises(StartError, match="in use"):
        restore_backup(settings, tmp_path / "backup")
    crashed = copy_crashed_home(path, tmp_path / "crashed")
    result = restore_backup(crashed, tmp_path / "backup")
    assert read_key_states(crashed) == {"k": "revoked"}
    assert (count_audit_rows(result.path), count_audit_rows(result.previous_path)) == (0, 50)


def test_backup_copied_over_crashed_database_is_rejected(database, settings, path, tmp_path):
    create_backup(settings, tmp_path / "backup")
    save_audit_rows(database, 50)
    crashed = copy_crashed_home(path, tmp_path / "crashed")
    shutil.copy(tmp_path / "backup", tmp_path / "crashed/tiercel.db")
    with pytest.raises(StartError, match="was overwritten"):
        Database(crashed)
    restore_backup(crashed, tmp_path / "backup")
    assert read_key_states(crashed) == {"k": "active"}


@pytest.mark.parametrize("size", [0, 100, 8192])
def test_truncated_file_is_neither_opened_nor_restored(database, settings, path, tmp_path, size):
    create_backup(settings, tmp_path / "backup")
    database.close()
    (tmp_path / "truncated").write_bytes(truncated := path.read_bytes()[:size])
    with pytest.raises(StartError, match="cannot restore"):
        restore_backup(settings, tmp_path / "truncated")
    assert read_key_states(settings) == {"k": "active"}
    path.write_bytes(truncated)
    with pytest.raises(StartError, match="tiercel restore"):
        Database(settings)
    assert not restore_backup(settings, tmp_path / "backup").kept_revocations
    assert read_key_states(settings) == {"k": "active"}


def test_database_without_tables_is_rejected(settings):
    """Simulate a copy of the main file that was made before its first checkpoint."""
    Path(settings.home).mkdir()
    with closing(sqlite3.connect(Path(settings.home, "tiercel.db"))) as connection:
        connection.execute("PRAGMA journal_mode=WAL")
    with pytest.raises(StartError, match="is empty"):
        Database(settings)


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("delete", "tiercel.db was deleted"),
        ("delete_wal", "tiercel.db-wal was deleted"),
        ("replace", "tiercel.db was deleted or replaced"),
        ("overwrite", "older copy"),
        ("corrupt", "damaged"),
    ],
)
def test_damage_fails_every_later_transaction(database, path, tmp_path, fault, cause):
    older = Path(shutil.copy(path, tmp_path))
    keys.revoke_key(database, "k")
    with database.begin_read() as connection:
        database.read_config_version(connection)
    database.check_integrity()
    match fault:
        case "delete":
            path.unlink()
        case "delete_wal":
            Path(f"{path}-wal").unlink()
        case "replace":
            older.replace(path)
        case "overwrite":
            shutil.copy(older, path)
        case "corrupt":
            path.write_bytes(path.read_bytes()[:-4096] + b"\xff" * 4096)
    for operation in (database.check_integrity, lambda: keys.create_key(database, "other")):
        with pytest.raises(DBAPIError, match=cause):
            operation()


def test_upload_leaves_disk_space_for_other_writes(database, path, monkeypatch):
    def get_disk_usage(directory):
        return SimpleNamespace(free=52 * MIB - sum(f.stat().st_size for f in directory.iterdir()))

    monkeypatch.setattr(shutil, "disk_usage", get_disk_usage)
    store, data = files.FileStore(database, 1, 1000), bytes(10 * MIB)
    file_id = upload_file(store, data)
    with pytest.raises(ApiError) as raised:
        upload_file(store, data)
    assert (raised.value.status, raised.value.code) == (507, "insufficient_storage")
    delete_file(database, store, file_id)
    assert store.read_chunk(upload_file(store, data), "content", 0)[1] == data[:MIB]


def test_path_may_contain_uri_delimiters(tmp_path):
    settings = Settings(home=str(tmp_path / "a b?c#d%41é"))
    with closing(Database(settings)) as database:
        keys.create_key(database, "k")
        database.check_integrity()
    create_backup(settings, tmp_path / "backup?.db")
    assert restore_backup(settings, tmp_path / "backup?.db").key_count == 1


@pytest.mark.parametrize("denied_operation", ["audit", "COMMIT"])
def test_failed_admission_transaction_is_rolled_back(database, denied_operation):
    def save_record(request_id, denied_name):
        record = audit.AuditRecord(request_id=request_id, started=1, server="", client="", route="")
        with database.begin_admission() as connection:
            connection.connection.set_authorizer(
                lambda _, name, *__: sqlite3.SQLITE_DENY * (name == denied_name)
            )
            audit.save_records(connection, [record])

    with pytest.raises(DBAPIError, match="not authorized"):
        save_record("a", denied_operation)
    keys.create_key(database, "k")  # It needs the write lock.
    save_record("b", "absent_table")
    records = audit.search_records(database, audit.AuditFilter(), None)
    assert [record["request_id"] for record in records] == ["b"]
