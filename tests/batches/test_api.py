"""The Batches API, through OpenAI's SDK with strict validation of its types."""

import codecs
import json
import sqlite3
from contextlib import closing

import openai
import pytest
from openai.types import Completion, CreateEmbeddingResponse
from openai.types.chat import ChatCompletion
from openai.types.responses import Response

from tests.support.batches import (
    assert_answered_once,
    create_batch,
    make_line,
    make_lines,
    read_records,
    wait_for_batch,
    wait_for_progress,
)
from tests.support.server import assert_error, start_server, wait_until
from tiercel.settings import MIB

ENDLESS = {"model": "scripted", "prompt": "<go:forever>", "max_tokens": 30_000}


@pytest.fixture(scope="module")
def server(tiny_model, scripted_model):
    flags = ["--threads", "1", "--max-running", "4", "--max-queue", "8", "--no-speculation"]
    flags += ["--max-file-mib", "1", "--max-batch-mib", "3", "--file-quota-mib", "4"]
    with start_server(f"m={tiny_model}", f"scripted={scripted_model}", *flags) as server:
        server.client.api_key = server.create_key()
        yield server


def create_client(server, *key_flags):
    return server.client.with_options(api_key=server.create_key(*key_flags))


@pytest.fixture(scope="module")
def client(server):
    return server.client


def execute_sql(server, statement, *parameters):
    path = f"{server.env['TIERCEL_HOME']}/tiercel.db"
    with closing(sqlite3.connect(path)) as connection, connection:
        return connection.execute(statement, parameters).fetchall()


THINK = {"model": "scripted", "temperature": 0}


@pytest.mark.parametrize(
    ("endpoint", "body", "response_type", "get_output"),
    [
        ("/v1/completions", {}, Completion, lambda response: response.choices),
        (
            "/v1/chat/completions",
            THINK | {"messages": [{"role": "user", "content": "think"}]},
            ChatCompletion,
            lambda response: response.choices,
        ),
        ("/v1/responses", THINK | {"input": "think"}, Response, lambda reply: reply.output_text),
        (
            "/v1/embeddings",
            {"input": ["a", "b"]},
            CreateEmbeddingResponse,
            lambda reply: reply.data,
        ),
    ],
)
def test_line_gets_the_response_of_its_endpoint(
    server, client, endpoint, body, response_type, get_output
):
    line = make_line(0, endpoint, **body)
    batch = create_batch(client, [line], endpoint, metadata={"job": "é\0"})
    assert (batch.status, batch.output_file_id) == ("validating", None)
    [record] = assert_answered_once(client, batch, 1)
    request_body = json.loads(line)["body"]
    direct = server.http.post(endpoint, json=request_body, headers={"x-api-key": client.api_key})
    actual, expected = map(
        response_type.model_validate, [record["response"]["body"], direct.json()]
    )
    assert get_output(actual) == get_output(expected)
    assert (record["response"]["status_code"], record["error"]) == (200, None)

    batch = client.batches.retrieve(batch.id)
    assert (batch.model, batch.metadata) == (request_body["model"], {"job": "é\0"})
    assert batch.created_at <= batch.in_progress_at <= batch.finalizing_at <= batch.completed_at
    assert batch.expires_at == batch.created_at + 86400
    assert (batch.usage.output_tokens_details.reasoning_tokens > 0) == (batch.model == "scripted")


def test_bad_lines_are_reported_by_number(client):
    lines = [make_line("a"), "", "{", make_line("b", max_tokens="x"), make_line("a")]
    lines += [make_line("c", stream=True), make_line("d", model="absent"), make_line("e")]
    content = codecs.BOM_UTF8 + "\r\n".join(lines).encode()
    batch = wait_for_batch(client, create_batch(client, content))
    assert batch.status == "completed"
    assert batch.request_counts.to_dict() == {"total": 7, "completed": 2, "failed": 5}
    assert [(error.line, error.param) for error in batch.errors.data] == [
        *[(3, None), (4, "max_tokens"), (5, "custom_id"), (6, "stream"), (7, "model")]
    ]
    assert [record["line"] for record in read_records(client, batch.output_file_id)] == [1, 8]
    errors = read_records(client, batch.error_file_id)
    statuses = [record["response"] and record["response"]["status_code"] for record in errors]
    assert statuses == [None, 400, None, 400, 404]
    assert errors[0]["error"]["message"].startswith("Line 3: ")


@pytest.mark.parametrize(
    ("content", "code"), [(b"\r\n\n", "empty_file"), (b"1\n" * 50_001, "too_many_tasks")], ids=len
)
def test_batch_fails_without_a_valid_number_of_lines(client, content, code):
    batch = wait_for_batch(client, create_batch(client, content))
    assert (batch.status, batch.errors.data[0].code) == ("failed", code)
    assert (batch.failed_at > 0, batch.output_file_id, batch.error_file_id) == (True, None, None)


def test_invalid_creation_is_rejected(server, client):
    document = client.files.create(file=("a.txt", b"text"), purpose="user_data")
    valid = {"input_file_id": document.id, "endpoint": "/v1/responses", "completion_window": "24h"}
    for fields, status, param in [
        ({}, 400, "input_file_id"),
        ({"input_file_id": "absent"}, 404, "input_file_id"),
        ({"endpoint": "/v1/moderations"}, 400, "endpoint"),
        ({"completion_window": "1h"}, 400, "completion_window"),
        ({"metadata": {"a": "x" * 513}}, 400, "metadata"),
        ({"output_expires_after": {"seconds": 1}}, 400, "output_expires_after.seconds"),
    ]:
        headers = {"x-api-key": client.api_key}
        response = server.http.post("/v1/batches", json=valid | fields, headers=headers)
        assert_error(response, status, param=param)


def test_batches_are_listed_in_pages_and_only_to_their_key(server, client):
    owner = create_client(server)
    expiry = {"anchor": "created_at", "seconds": 3600}
    batches = [create_batch(owner, make_lines(1), output_expires_after=expiry) for _ in range(6)]
    assert [batch.id for batch in owner.batches.list(limit=4)] == [b.id for b in batches[::-1]]
    batch = wait_for_batch(owner, batches[-1])
    file = owner.files.retrieve(batch.output_file_id)
    assert (file.purpose, file.expires_at) == ("batch_output", file.created_at + 3600)
    assert batch.id not in [other.id for other in client.batches.list()]
    for call in [
        lambda: client.batches.retrieve(batch.id),
        lambda: client.batches.cancel(batch.id),
        lambda: client.batches.list(after=batch.id),
        lambda: client.files.content(file.id),
        lambda: client.batches.create(
            input_file_id=batch.input_file_id, endpoint=batch.endpoint, completion_window="24h"
        ),
    ]:
        with pytest.raises(openai.NotFoundError):
            call()
    with pytest.raises(openai.ConflictError):
        owner.batches.cancel(batch.id)


@pytest.mark.parametrize("status", ["cancelled", "expired"])
def test_stopped_batch_keeps_its_results_and_reports_the_rest(server, client, status):
    lines = [make_line("short"), *make_lines(100, **ENDLESS)]
    batch = wait_for_progress(client, create_batch(client, lines))
    if status == "cancelled":
        assert client.batches.cancel(batch.id).status == "cancelling"
    else:
        execute_sql(server, "UPDATE batches SET expires = created WHERE id = ?", batch.id)
    batch = wait_for_batch(client, batch)
    assert (batch.status, batch.errors) == (status, None)
    assert getattr(batch, f"{status}_at") >= batch.in_progress_at
    assert [row["custom_id"] for row in read_records(client, batch.output_file_id)] == ["short"]
    errors = read_records(client, batch.error_file_id)
    assert [(row["line"], row["error"]["code"]) for row in errors] == [
        (number, f"batch_{status}") for number in range(2, 102)
    ]
    running = "SELECT 1 FROM audit WHERE client = ? AND ended IS NULL"
    wait_until(lambda: not execute_sql(server, running, batch.id))


@pytest.mark.parametrize("limits", [(), ("--concurrency", "1")])
def test_interactive_request_overtakes_a_batch_of_the_same_key(server, limits):
    """The batch fills every sequence slot and the queue, with requests that do not end."""
    client = create_client(server, *limits)
    batch = create_batch(client, make_lines(100, **ENDLESS))
    running = "SELECT 1 FROM audit WHERE client = ? AND ended IS NULL AND attempts"
    wait_until(lambda: len(execute_sql(server, running, batch.id)) >= (1 if limits else 12))
    for model in ("scripted", "m"):
        assert server.post_request(client.api_key, model=model).status_code == 200
    assert client.batches.cancel(batch.id).request_counts.completed == 0
    wait_for_batch(client, batch)


def test_rate_limit_slows_a_batch_and_leaves_room_for_interactive_requests(server):
    client = create_client(server, "--rpm", "20")
    batch = create_batch(client, make_lines(30))
    audited = "SELECT outcome FROM audit WHERE client = ? AND ended"
    wait_until(lambda: len(execute_sql(server, audited, batch.id)) >= 8)
    assert server.post_request(client.api_key).status_code == 200
    assert client.batches.cancel(batch.id).request_counts.failed == 0
    outcomes = execute_sql(server, audited, batch.id)
    assert ("refused",) not in outcomes
    assert len(outcomes) < 20


def test_scope_and_audit_apply_to_each_line(server):
    client = create_client(server, "--model", "m")
    batch = create_batch(client, [make_line("a"), make_line("b", model="scripted")])
    batch = wait_for_batch(client, batch)
    assert [(error.line, error.code) for error in batch.errors.data] == [(2, "model_not_allowed")]
    [record] = read_records(client, batch.output_file_id)
    [row] = server.run_cli_json("audit", "--id", record["response"]["request_id"])
    assert (row["client"], row["route"], row["model"]) == (batch.id, "POST /v1/completions", "m")
    assert row["output_tokens"] == batch.usage.output_tokens


def test_revoking_the_key_stops_its_batch(server):
    client = create_client(server)
    lines = [make_line("short"), *make_lines(100, **ENDLESS)]
    batch = wait_for_progress(client, create_batch(client, lines))
    server.run_cli("keys", "revoke", client.api_key)
    failed = "SELECT progress FROM batches WHERE id = ? AND status = 'failed'"
    [(progress,)] = wait_until(lambda: execute_sql(server, failed, batch.id))
    assert "revoked" in json.loads(progress)["errors"][0]["message"]


def test_deleted_input_is_kept_until_the_batch_ends(server):
    client = create_client(server, "--concurrency", "8")
    batch = create_batch(client, [line + " " * 10_000 for line in make_lines(300)])
    client.files.delete(batch.input_file_id)
    assert client.batches.retrieve(batch.id).status != "completed"
    assert_answered_once(client, batch, 300)
    chunks = "SELECT 1 FROM file_chunks JOIN files ON file = number WHERE id = ?"
    wait_until(lambda: not execute_sql(server, chunks, batch.input_file_id))


def test_full_quota_fails_the_batch_and_keeps_its_results(server):
    client = create_client(server)
    client.files.create(file=("filler", b" " * 3 * MIB), purpose="batch")
    lines = make_lines(200, max_tokens=1, echo=True, logprobs=20, prompt="word " * 10)
    batch = wait_for_batch(client, create_batch(client, lines))
    assert (batch.status, batch.errors.data[0].code) == ("failed", "file_quota_exceeded")
    assert len(read_records(client, batch.output_file_id)) == batch.request_counts.completed
    assert sum(file.bytes for file in client.files.list()) <= 4 * MIB


def test_text_of_a_batch_file_is_extracted_on_request(server, client):
    file = client.files.create(file=("a.jsonl", "{}\r\n".encode("utf-16")), purpose="batch")
    response = server.http.get(f"/v1/files/{file.id}/text", headers={"x-api-key": client.api_key})
    assert response.text.strip() == "{}"


@pytest.mark.parametrize(("purpose", "limit"), [("batch", 3 * MIB), ("user_data", MIB)])
def test_each_purpose_has_its_upload_limit(server, purpose, limit):
    client, content = create_client(server), b"a " * (limit // 2)
    file = client.files.create(file=("a.txt", content), purpose=purpose)
    assert client.files.content(file.id).content == content
    with pytest.raises(openai.APIStatusError, match="413 - The file is too large"):
        client.files.create(file=("a.txt", content + b"a"), purpose=purpose)
