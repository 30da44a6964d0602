import re
import time
from datetime import datetime
from pathlib import Path

import openai
import pytest
from websockets import InvalidStatus
from websockets.sync.client import connect

from tests.support.models import SAMPLE_TEXT
from tests.support.server import BIN_DIRECTORY, assert_error, launch_command, start_server
from tiercel.api.auth_middleware import PUBLIC_PATHS
from tiercel.api.routes import ROUTES


def test_all_routes_except_probes_require_key(keyed_server):
    assert {"/health", "/healthz", "/livez", "/readyz"} == PUBLIC_PATHS
    for path in [*(route.path for route in ROUTES), "/openapi.json", "/v1/assistants", "/absent"]:
        for method in ("GET", "POST", "DELETE") if path not in PUBLIC_PATHS else ():
            response = keyed_server.http.request(
                method, re.sub(r"\{.*?\}", "x", path), content=b"{"
            )
            assert response.status_code == 401, path
    with pytest.raises(InvalidStatus, match="401"):
        connect(f"ws://127.0.0.1:{keyed_server.port}/v1/realtime?model=m", proxy=None)


def test_key_works_in_either_header_and_is_never_stored(keyed_server):
    assert (
        keyed_server.client.with_options(api_key=keyed_server.key)
        .completions.create(model="m", prompt="a")
        .id
    )
    messages = [{"role": "user", "content": "greet"}]
    anthropic = keyed_server.anthropic.with_options(api_key=keyed_server.key)
    assert anthropic.messages.create(model="scripted", messages=messages, max_tokens=1).content
    for invalid_key in (keyed_server.key[:-1], keyed_server.key[:16] + "x", "none"):
        assert_error(keyed_server.post_request(invalid_key), 401, code="invalid_api_key")
    keyed_server.wait_for_audit_record(
        keyed_server.post_request(keyed_server.key, model=keyed_server.key)
    )
    secret = keyed_server.key[16:]
    assert secret not in keyed_server.log + keyed_server.run_cli("keys", "list", "--json")
    for file in Path(keyed_server.env["TIERCEL_HOME"]).iterdir():
        assert secret.encode() not in file.read_bytes()
        assert file.stat().st_mode & 0o077 == 0


def test_key_is_accepted_until_it_expires(keyed_server):
    # Under load, a key that starts with a short lifetime could expire before its first request.
    key = keyed_server.create_key("--expires", "1h")
    assert keyed_server.post_request(key).status_code == 200
    [row] = keyed_server.run_cli_json("keys", "update", key[:15], "--expires", "2s")
    expiry_time = datetime.fromisoformat(row["expires"]).timestamp()  # truncated to milliseconds
    while time.time() < expiry_time + 0.001:
        assert keyed_server.post_request(key).status_code == 200 or time.time() >= expiry_time
        time.sleep(0.1)
    assert_error(keyed_server.post_request(key), 401, message_part="expired")


def test_revocation_applies_to_open_websocket(keyed_server):
    key = keyed_server.create_key()
    with keyed_server.client.with_options(api_key=key).realtime.connect(
        model="scripted"
    ) as connection:
        connection.recv()
        keyed_server.run_cli("keys", "revoke", key[:15])
        connection.response.create()
        assert "revoked" in connection.recv().error.message
    assert_error(keyed_server.post_request(key), 401, message_part="revoked")


def test_key_is_restricted_to_its_models_and_pool(keyed_server):
    key = keyed_server.create_key("--model", "m-a")
    client = keyed_server.client.with_options(api_key=key)
    assert [model.id for model in client.models.list()] == ["m-a"]
    assert keyed_server.post_request(key, routing_key="a").json()["model"] == "m-a"
    for fields in ({}, {"routing_key": "b"}, {"model": "scripted"}):
        assert_error(keyed_server.post_request(key, **fields), 403)
    assert_error(keyed_server.post_request(key, model="absent"), 404, message_part="Served: m-a.")
    with pytest.raises(openai.PermissionDeniedError):
        client.models.retrieve("m")
    assert_error(keyed_server.post_request(keyed_server.create_key("--pool", "elsewhere")), 403)
    assert (
        keyed_server.post_request(keyed_server.create_key("--pool", "default")).status_code == 200
    )


def test_keys_share_neither_prefixes_nor_files(keyed_server):
    owner, other = (
        keyed_server.client.with_options(api_key=keyed_server.create_key()) for _ in range(2)
    )

    def get_cached_tokens(client):
        reply = client.completions.create(model="m", prompt=SAMPLE_TEXT[:2000], max_tokens=1)
        return reply.usage.prompt_tokens_details.cached_tokens

    assert [bool(get_cached_tokens(client)) for client in (owner, owner, other)] == [
        False,
        True,
        False,
    ]
    file = owner.files.create(file=("a.txt", b"text"), purpose="user_data")
    assert (list(owner.files.list()), list(other.files.list())) == ([file], [])
    with pytest.raises(openai.NotFoundError):
        other.files.content(file.id)


def test_revoking_last_key_keeps_authentication_required(tiny_model):
    with start_server(f"m={tiny_model}") as server:
        assert server.post_request().status_code == 200
        server.run_cli("keys", "create", "only")
        assert "already" in server.run_cli("keys", "create", "only", expect_failure=True)
        assert_error(server.post_request(), 401)
        server.run_cli("keys", "revoke", "only")
        assert_error(server.post_request(), 401)


def test_non_loopback_listener_always_requires_key(tiny_model):
    command = [BIN_DIRECTORY / "gunicorn", "-c", "python:tiercel.gunicorn_conf", "-b", "0.0.0.0:0"]
    with launch_command(
        [*command, "tiercel.wsgi:app"], {"TIERCEL_MODELS": f"m={tiny_model}"}
    ) as server:
        server.wait_until_ready()
        forged_headers = {"X-Forwarded-For": "127.0.0.1", "Host": "localhost"}
        assert_error(server.http.get("/v1/models", headers=forged_headers), 401)
        assert server.post_request(server.create_key()).status_code == 200


@pytest.mark.parametrize("text", ["short", "long " * 1000], ids=["pipelined", "sequential"])
def test_rejected_embedding_request_is_audited_and_never_runs(keyed_server, text):
    def post_embedding(key, **fields):
        body = {"model": "m", "input": text, "truncate": True} | fields
        return keyed_server.http.post("/v1/embeddings", json=body, headers={"x-api-key": key})

    key = keyed_server.create_key("--rpm", "2")
    accepted, invalid = post_embedding(key), post_embedding(key, input=None)
    assert accepted.status_code == 200
    assert accepted.headers["x-ratelimit-remaining-requests"] == "1"
    assert_error(invalid, 400, param="input")
    assert invalid.headers["x-ratelimit-remaining-requests"] == "0"
    assert keyed_server.wait_for_audit_record(invalid)["status"] == 400
    for token, status, header in ((key, 429, "retry-after"), ("none", 401, "www-authenticate")):
        assert_error(post_embedding(token, input=None), status)
        response = post_embedding(token)
        assert_error(response, status)
        assert header in response.headers
    record = keyed_server.wait_for_audit_record(post_embedding(key))
    assert (record["status"], record["attempts"], record["prompt_tokens"]) == (429, 0, None)
