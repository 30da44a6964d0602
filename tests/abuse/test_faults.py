"""Fault injection while streams run: killed or suspended processes, and disk or database errors."""

import resource
import shutil
import signal
from contextlib import contextmanager
from pathlib import Path

import httpx
import pytest

from tests.support.server import assert_error, start_server, wait_until
from tests.support.traffic import generate_traffic

COMPLETE, REJECTED, ERROR_EVENT, DISCONNECTED = (
    "complete",
    "rejected",
    "error event",
    "broken connection",
)
STREAM_BODY = {"model": "m", "messages": [{"role": "user", "content": "forever"}], "stream": True}
STREAM_BODY |= {"temperature": 0}
CHAT_PATH = "/v1/chat/completions"


@pytest.fixture(scope="module")
def server(scripted_model):
    """One server for every test, so it must recover fully from each fault."""
    flags = ["--keepalive-seconds", "0.1", "--stall-seconds", "5", "--drain-seconds", "1"]
    with start_server(f"m={scripted_model}", *flags) as server:
        server.http.headers["x-api-key"] = server.create_key()
        server.file_id = upload_file(server).json()["id"]
        server.database = Path(server.env["TIERCEL_HOME"], "tiercel.db")
        yield server


def upload_file(server):
    form = {"files": {"file": ("a.txt", "Keep me.")}, "data": {"purpose": "user_data"}}
    return server.http.post("/v1/files", **form)


def run_stream(server):
    """Return the stream's outcome, and its request id if it was accepted."""
    request_id = None
    try:
        with server.http.stream(
            "POST", CHAT_PATH, json=STREAM_BODY | {"max_tokens": 200}
        ) as response:
            request_id = response.headers["x-request-id"] if response.is_success else None
            response.read()
    except (httpx.NetworkError, httpx.RemoteProtocolError):
        return DISCONNECTED, request_id
    if response.is_error:
        assert_error(response, 503)
        return REJECTED, None
    last_line = response.text.splitlines()[-2]
    if last_line.startswith('data: {"error"'):
        return ERROR_EVENT, request_id
    assert last_line == "data: [DONE]"
    assert response.text.count('"content":"on, and "') == 100
    return COMPLETE, request_id


@contextmanager
def assert_recovery(server, *allowed_outcomes):
    """Run streams during the block. Then assert that service resumes and no data was lost."""
    with generate_traffic(lambda: run_stream(server), concurrency=3) as results:
        yield
        previous_count = len(results)
        wait_until(
            lambda: any(COMPLETE in str(result) for result in results[previous_count + 3 :]), 90
        )
    assert [result for result in results if isinstance(result, Exception)] == []
    assert {outcome for outcome, _ in results} <= {COMPLETE, *allowed_outcomes}
    accepted_ids = {request_id for _, request_id in results if request_id}
    wait_until(
        lambda: (
            accepted_ids
            <= {record["request_id"] for record in list_audit_records(server) if record["ended"]}
        )
    )
    assert server.http.get(f"/v1/files/{server.file_id}/content").text == "Keep me."
    assert_error(server.http.get("/v1/models", headers={"x-api-key": ""}), 401)


def list_audit_records(server):
    return server.run_cli_json("audit", "--limit", "100000")


@contextmanager
def open_endless_stream(server):
    """Yield an iterator over the stream's lines, once it is generating."""
    with server.http.stream("POST", CHAT_PATH, json=STREAM_BODY) as response:
        lines = filter(None, response.iter_lines())
        next(line for line in lines if "on and" in line)
        yield lines


def wait_for_worker(server):
    return wait_until(lambda: len(workers := server.list_workers()) == 1 and workers)[0]


def test_killed_worker_closes_connections_and_cancels_requests(server):
    with assert_recovery(server, DISCONNECTED), open_endless_stream(server) as lines:
        wait_for_worker(server).kill()
        with pytest.raises(httpx.TransportError):
            list(lines)
    assert any(record["code"] == "worker_lost" for record in list_audit_records(server))


def test_killed_coordinator_interrupts_no_stream(server):
    with assert_recovery(server, REJECTED):
        server.get_role_process("coordinator").kill()


def test_killed_node_ends_streams_with_error(server):
    with assert_recovery(server, REJECTED, ERROR_EVENT), open_endless_stream(server) as lines:
        server.get_role_process("node").kill()
        assert "stopped unexpectedly" in list(lines)[-1]


def test_suspended_node_ends_streams_with_error_and_is_restarted(server):
    with assert_recovery(server, REJECTED, ERROR_EVENT), open_endless_stream(server) as lines:
        server.get_role_process("node").suspend()
        assert "node_lost" in list(lines)[-1]


def test_suspended_coordinator_causes_503_and_is_restarted(server):
    coordinator = server.get_role_process("coordinator")
    with assert_recovery(server, REJECTED, ERROR_EVENT):
        coordinator.suspend()
        assert_error(server.post_request(), 503, message_part="does not answer")
    assert not coordinator.is_running()


def test_sighup_completes_streams_or_reports_shutdown(server):
    old_worker = wait_for_worker(server)
    # A request may be sent on an idle connection just as the old worker closes it.
    with (
        assert_recovery(server, ERROR_EVENT, REJECTED, DISCONNECTED),
        open_endless_stream(server) as lines,
    ):
        server.process.send_signal(signal.SIGHUP)
        last_line = list(lines)[-1]
        assert last_line == "data: [DONE]" or "shutting down" in last_line
        wait_until(lambda: not old_worker.is_running())


def test_full_disk_rejects_requests_until_space_is_freed(server):
    coordinator = server.get_role_process("coordinator")
    with assert_recovery(server, REJECTED):
        limits = coordinator.rlimit(resource.RLIMIT_FSIZE)
        coordinator.rlimit(resource.RLIMIT_FSIZE, (0, limits[1]))  # Log writes fail too.
        assert_error(server.post_request(), 503, message_part="audit")
        assert_error(upload_file(server), 503)
        assert server.http.get("/livez").status_code == 200
        wait_until(lambda: server.post_request().status_code == 503 and not server.is_ready())
        coordinator.rlimit(resource.RLIMIT_FSIZE, limits)
    assert coordinator.is_running()
    assert upload_file(server).status_code == 200


def test_replaced_database_fails_closed_until_restored(server, tmp_path):
    database, key = server.database, server.run_cli("keys", "create", "temporary").strip()
    server.run_cli("backup", tmp_path / "backup")
    server.run_cli("keys", "revoke", "temporary")
    assert "in use" in server.run_cli("restore", tmp_path / "backup", expect_failure=True)
    database.rename(tmp_path / "original")
    shutil.copy(tmp_path / "backup", database)
    assert_error(server.post_request(key), 503, message_part="tiercel.db was deleted or replaced")
    assert_error(server.http.get("/readyz"), 503, message_part="tiercel.db was deleted or replaced")

    supervisor, coordinator = (
        server.get_role_process("supervisor"),
        server.get_role_process("coordinator"),
    )
    supervisor.suspend()
    coordinator.kill()
    server.run_cli("restore", tmp_path / "original")
    supervisor.resume()
    with assert_recovery(server, REJECTED):
        wait_until(server.is_ready)
        assert_error(server.post_request(key), 401, message_part="revoked")


def test_keys_stay_required_after_database_and_coordinator_are_lost(server):
    """This test must be last, because it deletes the shared server's data."""
    coordinator = server.get_role_process("coordinator")
    coordinator.suspend()
    shutil.rmtree(server.database.parent)
    coordinator.kill()
    assert_error(
        wait_until(lambda: (response := server.post_request()).status_code != 503 and response), 401
    )
    key = server.create_key()
    wait_until(lambda: server.post_request(key).status_code == 200)
