"""TIERCEL_API_KEY, unknown environment variables, and auditing of authentication failures."""

import csv
import io
import os
import time

import pytest

from tests.support.server import assert_error, run_cli, start_server, wait_until
from tiercel.coordinator.auth_failures import (
    MAX_RECORDS,
    MAX_RECORDS_PER_CALLER,
    AuthFailureAggregator,
)
from tiercel.coordinator.authenticator import Authenticator, authorize_key
from tiercel.errors import ApiError, StartError
from tiercel.rpc.control import Credential
from tiercel.settings import Settings
from tiercel.store import audit
from tiercel.store.database import Database
from tiercel.store.keys import PREFIX_LENGTH, ApiKey, hash_token


def make_record(request_id, started, **fields):
    defaults = {"server": "s", "client": "", "route": "r", "ended": started}
    return audit.AuditRecord(request_id=request_id, started=started, **defaults | fields)


def save_records(home, *records):
    database = Database(Settings(home=str(home)))
    with database.begin_write() as connection:
        audit.save_records(connection, records)
    database.close()


def test_server_key_is_required_and_audit_is_bounded(tiny_model, tmp_path):
    save_records(tmp_path, make_record("old", 1), make_record("recent", time.time() - 3600))
    env = {"TIERCEL_API_KEY": "secret", "TIERCEL_HOME": str(tmp_path)}
    with start_server(f"m={tiny_model}", "--audit-days", "1", env=env) as server:
        assert_error(server.post_request(), 401, code="missing_api_key")
        for _ in range(99):
            assert_error(server.post_request("wrong"), 401, code="invalid_api_key")
        assert server.post_request("secret").status_code == 200
        wait_until(lambda: not server.run_cli_json("audit", "--id", "old"))
    assert not list(tmp_path.glob("tiercel.db-*"))  # A clean shutdown leaves no WAL.
    records = server.run_cli_json("audit")
    assert (records[0]["request_id"], records[-1]["outcome"]) == ("recent", "ok")
    *individual, summary = records[1:-1]
    assert (len(individual), summary["attempts"]) == (MAX_RECORDS_PER_CALLER, 80)


def test_failures_from_many_addresses_are_bounded_per_minute():
    aggregator = AuthFailureAggregator()
    records = [make_record(str(i), 1000 + i / 10, client=str(i)) for i in range(1200)]
    saved = {record.request_id: record for record in map(aggregator.aggregate_record, records)}
    assert len(saved) == 2 * (MAX_RECORDS + 1)
    assert sum(record.attempts or 1 for record in saved.values()) == 1200


def test_server_key_does_not_revive_revoked_key():
    token = "tk_0123456789ab_secret"
    stored = ApiKey(
        id=1, name="k", prefix=token[:PREFIX_LENGTH], digest=hash_token(token), revoked=1
    )
    with pytest.raises(ApiError, match="revoked"):
        authorize_key(
            Authenticator([stored], token).identify_key(Credential(token, True, "")),
            for_metrics=False,
        )


@pytest.mark.parametrize(
    ("name", "nearest"), [("APIKEY", "API_KEY"), ("MODEL", "MODELS"), ("home", "HOME")]
)
def test_unknown_variable_names_nearest_setting(monkeypatch, name, nearest):
    monkeypatch.setenv(f"TIERCEL_{name}", "x")
    with pytest.raises(StartError, match=rf"did you mean TIERCEL_{nearest}\?"):
        Settings.from_environment()


def test_csv_has_no_control_characters_or_formulas(tmp_path):
    save_records(tmp_path, make_record("a", 1, requested="\x1b[2J\x9b", error=" =1+1"))
    output = run_cli(os.environ | {"TIERCEL_HOME": str(tmp_path)}, "audit", "--csv")
    [record] = csv.DictReader(io.StringIO(output))
    assert (record["requested"], record["error"]) == (r"\u001b[2J\u009b", "' =1+1")
