import time

import pytest
import sqlalchemy as sa

from tiercel.errors import ApiError
from tiercel.rpc.files import BeginFile, ListFiles, WriteChunk
from tiercel.settings import MIB
from tiercel.store import schema
from tiercel.store.files import FileStore, delete_expired_files


def store_file(files, content, text=b"", purpose="user_data", lifetime=None):
    file_id = files.begin_upload(BeginFile("é\0.txt", purpose, len(content), len(text))).id
    files.write_chunk(WriteChunk(file_id, "content", 0, content))
    files.write_chunk(WriteChunk(file_id, "text", 0, text))
    return files.finish_upload(file_id, lifetime)


def list_file_ids(files, *, purpose=None, after=None, limit=10, ascending=True):
    page = files.list_files(ListFiles(purpose, after, limit, ascending))
    return [file.id for file in page.files], page.has_more


def count_chunks_after_cleanup(database):
    while (next_run_time := delete_expired_files(database)) and next_run_time <= time.time():
        pass
    with database.begin_read() as connection:
        return connection.scalar(sa.select(sa.func.count()).select_from(schema.file_chunks))


def test_file_is_visible_only_to_owner(database):
    owner_files, other_files = FileStore(database, 1, 1), FileStore(database, 2, 1)
    info = store_file(owner_files, b"\0\xff", b"text")
    assert owner_files.read_chunk(info.id, "content", 0) == (info, b"\0\xff")
    assert owner_files.read_chunk(info.id, "text", 0) == (info, b"text")
    assert owner_files.read_chunk(info.id, "text", 4) == (info, b"")
    assert list_file_ids(other_files) == ([], False)
    for operation in (
        lambda: other_files.read_chunk(info.id, "content", 0),
        lambda: other_files.delete_file(info.id),
        lambda: list_file_ids(other_files, after=info.id),
        lambda: owner_files.read_chunk("file-\0", "text", 0),
    ):
        with pytest.raises(ApiError, match="There is no file"):
            operation()


def test_listing_accepts_deleted_cursor_and_hides_incomplete_upload(database):
    files = FileStore(database, 0, 1)
    first_id, second_id, third_id = (
        store_file(files, b"x", purpose=purpose).id for purpose in ("p", "q", "p")
    )
    files.begin_upload(BeginFile("unfinished", "p", 1, 1))
    assert list_file_ids(files, limit=2) == ([first_id, second_id], True)
    assert list_file_ids(files, purpose="p", ascending=False) == ([third_id, first_id], False)
    files.delete_file(second_id)
    assert count_chunks_after_cleanup(database) == 4
    assert list_file_ids(files, after=second_id) == ([third_id], False)


def test_quota_counts_content_and_text_until_deletion_or_expiry(database, monkeypatch):
    files, third_mib = FileStore(database, 1, 1), bytes(MIB // 3)
    first = store_file(files, third_mib, third_mib)
    with pytest.raises(ApiError, match="quota of 1 MiB"):
        store_file(files, third_mib, third_mib)
    store_file(FileStore(database, 2, 1), third_mib, third_mib)
    files.delete_file(first.id)
    expiring = store_file(files, third_mib, third_mib, lifetime=60)
    assert expiring.expires == expiring.created + 60
    assert count_chunks_after_cleanup(database) == 4
    monkeypatch.setattr(time, "time", lambda: expiring.expires + 1)
    assert list_file_ids(files) == ([], False)
    assert count_chunks_after_cleanup(database) == 2
    store_file(files, third_mib, third_mib)
