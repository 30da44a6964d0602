import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import sqlalchemy as sa
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext

from tiercel.coordinator.rate_limiter import RateLimiter
from tiercel.errors import ApiError, StartError
from tiercel.rpc.nodes import WeightsSpec
from tiercel.store import audit, deployments, keys, schema
from tiercel.store.certificate_authority import CertificateAuthority
from tiercel.store.database import Database, run_migrations
from tiercel.store.deployments import Deployment


def test_migrations_match_schema(database):
    with database.begin_write() as connection:
        schema.metadata.drop_all(connection)
        connection.exec_driver_sql("DROP TABLE alembic_version")
        run_migrations(connection)
        context = MigrationContext.configure(connection)
        assert compare_metadata(context, schema.metadata) == []
        assert context.get_current_revision() == schema.REVISION
    assert keys.create_key(database, "after")


def test_database_from_later_release_is_rejected(database, settings):
    with database.begin_write() as connection:
        connection.exec_driver_sql("UPDATE alembic_version SET version_num = '9999'")
    with pytest.raises(StartError, match="later release"):
        Database(settings)


def test_concurrent_servers_create_one_ca(settings):
    def read_certificate(_):
        return CertificateAuthority(Database(settings), "https").certificate_pem

    with ThreadPoolExecutor(4) as pool:
        assert len(set(pool.map(read_certificate, range(4)))) == 1


def test_rate_limit_holds_across_connections(database):
    keys.create_key(database, "k", requests_per_minute=5)
    with database.begin_read() as connection:
        [key] = keys.read_keys(connection)

    def try_request(_):
        try:
            with database.begin_write(durable=False) as connection:
                limiter = RateLimiter(connection, key)
                limiter.consume_request(is_background=False)
                limiter.save_buckets()
        except ApiError:
            return False
        return True

    with ThreadPoolExecutor(4) as pool:
        assert sum(pool.map(try_request, range(20))) == 5


def test_audit_search_usage_and_prune_span_pages(database):
    keys.create_key(database, "k")
    common_fields = {
        "server": "s",
        "client": "",
        "route": "r",
        "key_id": 1,
        "output_tokens": 2**31,
    }
    records = [
        audit.AuditRecord(request_id=str(i), started=i, ended=i or None, **common_fields)
        for i in range(4500)
    ]
    with database.begin_write() as connection:
        audit.save_records(connection, records)
        records[1].outcome = "refused"
        audit.save_records(connection, records[1:2])
        assert audit.count_running_requests(connection, 1) == {False: 1, True: 0}

    def search_ids(limit=None, **filters):
        return [
            int(row["request_id"])
            for row in audit.search_records(database, audit.AuditFilter(**filters), limit)
        ]

    assert search_ids(key="k") == list(range(4500))
    assert (search_ids(2, until=100), search_ids(outcome="refused")) == ([98, 99], [1])
    [total] = audit.aggregate_usage(database, audit.AuditFilter())
    assert (total["requests"], total["refused"], total["output_tokens"]) == (4500, 1, 4500 * 2**31)
    assert audit.prune_records(database, time.time()) == 4499
    with database.begin_write() as connection:
        audit.mark_lost_requests(connection, ["other"])
    assert search_ids(outcome="lost") == [0]


def start_rollout(connection, source):
    deployment = Deployment(
        model="m", version="", pool="p", weights=WeightsSpec(source), rollout="replace"
    )
    return deployments.add_deployment(connection, deployment, [])


def complete_rollout(connection, source):
    deployments.promote_deployment(connection, start_rollout(connection, source), [])


def read_versions(connection):
    return [deployment.version for deployment in deployments.read_deployments(connection)]


def test_rollout_keeps_aliased_version(database):
    with database.begin_config_change() as connection:
        complete_rollout(connection, "a")
        deployments.set_alias(connection, "m", "stable", "1")
        complete_rollout(connection, "b")
        complete_rollout(connection, "c")
        assert read_versions(connection) == ["1", "3"]
        assert deployments.read_aliases(connection) == {("m", "stable"): "1", ("m", "default"): "3"}
        assert connection.scalar(sa.select(sa.func.count(schema.deployments.c.rollout))) == 0


def test_rollout_keeps_itself_if_already_default(database):
    with database.begin_config_change() as connection:
        complete_rollout(connection, "a")
        loading = start_rollout(connection, "b")
        deployments.set_alias(connection, "m", "default", loading.version)
        deployments.promote_deployment(connection, loading, [])
        assert loading.version in read_versions(connection)
        assert deployments.read_aliases(connection) == {("m", "default"): loading.version}


def test_key_update_selects_active_key_and_keeps_names_unique(database):
    expired_token = keys.create_key(database, "k", expires=1)
    keys.create_key(database, "k", expires=2)
    with pytest.raises(StartError, match="matches several keys"):
        keys.update_key(database, "k", expires=None)
    active_token = keys.create_key(database, "k", tokens_per_minute=9)
    key = keys.update_key(database, "k", tokens_per_minute=None, models=["m"])
    with database.begin_read() as connection:
        assert keys.read_keys(connection)[-1] == key
    assert active_token.startswith(key.prefix)
    with pytest.raises(StartError, match="already named"):
        keys.update_key(database, expired_token, expires=None)
    keys.revoke_key(database, active_token)
    assert keys.update_key(database, expired_token, expires=None).state == "active"
    with pytest.raises(StartError, match="it is revoked"):
        keys.update_key(database, active_token, concurrency=1)
