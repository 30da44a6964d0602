"""Claims on batches, on SQLite and PostgreSQL."""

import time

import pytest

from tiercel.errors import ApiError
from tiercel.rpc.batches import BatchProgress, CommitBatchResults, CreateBatch, WriteBatchResults
from tiercel.rpc.files import BeginFile, WriteChunk
from tiercel.settings import MIB
from tiercel.store.batch_claims import ClaimedBatch, claim_batch, list_unfinished_batches
from tiercel.store.batches import BatchStore, delete_old_batches
from tiercel.store.files import FileStore, delete_expired_files

INPUT = b"x" * (MIB // 2)


@pytest.fixture
def file_store(database):
    return FileStore(database, 1, quota_mib=1)


@pytest.fixture
def batch_store(database):
    return BatchStore(database, 1, quota_mib=1)


@pytest.fixture
def batch(file_store, batch_store):
    file_id = file_store.begin_upload(BeginFile("input", "batch", len(INPUT), 0)).id
    file_store.write_chunk(WriteChunk(file_id, "content", 0, INPUT))
    file_store.finish_upload(file_id, None)
    call = CreateBatch(file_id, "/v1/completions", {"\0": "\0"}, None)
    return batch_store.create_batch(call, "creator")


def take_claim(database, coordinator_id):
    with database.begin_write() as connection:
        [summary] = list_unfinished_batches(connection)
        claim = claim_batch(connection, summary, coordinator_id)
        assert claim_batch(connection, summary, "slower") is None
    return claim


def call_claimed(database, claim, method, *arguments):
    with database.begin_write() as connection:
        return method(ClaimedBatch(connection, claim.batch.id, claim.token), *arguments)


def test_new_claim_discards_uncommitted_results_and_fences_the_old_one(
    database, file_store, batch_store, batch
):
    def write_output(claim, position, data):
        call = WriteBatchResults(claim.token, "output", position, data)
        call_claimed(database, claim, ClaimedBatch.write_results, call, file_store)

    def commit_output(claim, size, answered):
        call = CommitBatchResults(claim.token, BatchProgress(), answered, {"output": size})
        call_claimed(database, claim, ClaimedBatch.commit_results, call)

    old = take_claim(database, "old")
    write_output(old, 0, b"first\n")
    commit_output(old, 6, b"\1")
    write_output(old, 6, b"lost\n")
    new = take_claim(database, "new")
    assert (new.answered, new.file_sizes) == (b"\1", {"output": 6, "error": 0})
    with pytest.raises(ApiError, match="claim"):
        commit_output(old, 11, b"\3")
    write_output(new, 6, b"second\n")
    commit_output(new, 13, b"\3")
    write_output(new, 13, b"uncommitted\n")
    call_claimed(database, new, ClaimedBatch.finish_batch, "completed")
    [(name, file_id)] = batch_store.get_batch(batch.id).result_file_ids.items()
    info, data = file_store.read_chunk(file_id, "content", 0)
    assert (name, info.size, data) == ("output", 13, b"first\nsecond\n")


def test_deleted_input_keeps_its_data_and_its_quota_until_the_batch_ends(
    database, file_store, batch, monkeypatch
):
    file_store.delete_file(batch.input_file_id)
    monkeypatch.setattr(time, "time", lambda: batch.created + 3600)
    delete_expired_files(database)
    claim, upload = take_claim(database, "any"), BeginFile("next", "batch", len(INPUT), 0)
    assert call_claimed(database, claim, ClaimedBatch.read_input, 0) == INPUT
    with pytest.raises(ApiError, match="quota"):
        file_store.begin_upload(upload)
    call_claimed(database, claim, ClaimedBatch.finish_batch, "cancelled")
    file_store.begin_upload(upload)


def test_only_ended_batches_are_deleted(database, batch_store, batch, monkeypatch):
    monkeypatch.setattr(time, "time", lambda: batch.created + 31 * 86400)
    delete_old_batches(database)
    call_claimed(database, take_claim(database, "any"), ClaimedBatch.finish_batch, "expired")
    monkeypatch.setattr(time, "time", lambda: batch.created + 62 * 86400)
    delete_old_batches(database)
    with pytest.raises(ApiError, match="no batch"):
        batch_store.get_batch(batch.id)
