"""A database written by release 0.2.1 opens without losing anything."""

import json
import os
import socket
import sqlite3
import time
from contextlib import closing
from pathlib import Path

import msgspec
import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext

from tests.support.server import assert_error, run_cli, start_server
from tiercel.settings import Settings
from tiercel.store import schema, servers

# The tokens of two keys in the dump.
ACTIVE_TOKEN = "tk_d0a3436db5b6_YwV3nlmVrXHHqTtQXfFKBMQg0dZhQVZOpb9ruPUzmQw"
REVOKED_TOKEN = "tk_5594f8df2d3d_AlMdoBWchh3hugySoYMHO4uYs_D2UqwVjo9O1AQRLhI"


@pytest.fixture
def settings(tmp_path):
    with closing(sqlite3.connect(tmp_path / "tiercel.db")) as connection:
        connection.executescript(Path(__file__).with_name("release_0_2_1.sql").read_text())
    return Settings(home=str(tmp_path))


def read_fields(settings, command, field_names):
    """Run `command` with --json, and return the values of `field_names` for each row."""
    output = run_cli(os.environ, "--home", settings.home, *command.split(), "--json")
    rows = map(json.loads, output.splitlines())
    return [tuple(row[name] for name in field_names.split()) for row in rows]


def test_opened_database_has_current_schema(database):
    with database.begin_read() as connection:
        context = MigrationContext.configure(connection)
        assert compare_metadata(context, schema.metadata) == []
        assert context.get_current_revision() == schema.REVISION


def test_keys_keep_their_scopes_and_limits(settings):
    assert read_fields(
        settings, "keys list", "name state role models pool rpm tpm concurrency"
    ) == [
        ("app", "active", "application", [], None, 600, 100000, 8),
        ("scoped", "active", "application", ["tiny"], "default", None, None, None),
        ("monitor", "active", "metrics", [], None, None, None, None),
        ("revoked", "revoked", "application", [], None, None, None, None),
        ("spent", "active", "application", [], None, None, 1, None),
    ]


def test_audit_records_are_readable(settings):
    assert read_fields(settings, "audit", "key outcome status model adapter output_tokens") == [
        ("app", "ok", 200, None, None, None),
        ("app", "ok", 200, "chat", None, 6),
        ("app", "ok", 200, "tiny-sql", "sql", 6),
        ("app", "refused", 404, None, None, None),
        ("revoked", "refused", 401, None, None, None),
        ("scoped", "refused", 403, None, None, None),
        ("spent", "refused", 429, None, None, None),
    ]
    [(prompt, reply)] = read_fields(settings, "audit --model chat", "prompt reply")
    assert prompt["source"]["items"] == ["The sky is"]
    assert reply == [{"index": 0, "text": " a canvas of colors, with"}]


def test_deployments_keep_their_weights_and_aliases(settings):
    assert read_fields(settings, "models", "model version aliases source adapters merged") == [
        ("tiny", "1", ["default"], "/models/tiny", ["sql"], False),
        ("tiny", "v2", ["canary"], "/models/tiny", [], False),
        ("whole", "1", ["default"], "/models/tiny", ["sql"], True),
    ]


def test_heartbeat_keeps_every_stored_field(database, monkeypatch):
    with database.begin_read() as connection:
        row = connection.execute(schema.servers.select()).one()
        # Make the stored server appear to be running on another host.
        monkeypatch.setattr(time, "time", lambda: row.seen)
        monkeypatch.setattr(socket, "gethostname", lambda: "other")
        [status] = servers.read_live_servers(connection)
    for replica, stored in zip(
        status.nodes[0].replicas, row.status["nodes"][0]["replicas"], strict=True
    ):
        assert msgspec.to_builtins(replica).items() >= stored.items()
    assert (status.coordinator, status.nodes[0].state) == (row.status["coordinator"], "up")


def test_server_accepts_stored_key_and_serves_its_file(settings, database):
    with database.begin_config_change() as connection:
        connection.execute(schema.deployments.delete())  # Their checkpoints do not exist.
    with start_server("--home", settings.home) as server:
        headers = {"x-api-key": ACTIVE_TOKEN}
        response = server.http.get("/v1/files", headers=headers)
        [file] = response.json()["data"]
        content = server.http.get(f"/v1/files/{file['id']}/content", headers=headers).text
        assert (file["filename"], content) == ("notes.txt", "The code word is héron.\n")
        assert_error(server.http.get("/v1/files", headers={"x-api-key": REVOKED_TOKEN}), 401)
