"""The audit log, which has one record per request."""

import time
from collections.abc import Iterable, Iterator, Sequence
from importlib import import_module
from typing import Any

import msgspec
import sqlalchemy as sa

from tiercel.rpc.batches import BATCH_ID_PREFIX
from tiercel.store.database import Database
from tiercel.store.precompiled_statement import PrecompiledStatement
from tiercel.store.schema import audit, keys

_PAGE_SIZE = 2000  # Records per transaction, which bounds the time that admission is blocked.


class AuditRecord(msgspec.Struct, kw_only=True, gc=False):
    """A row of `schema.audit`, which documents the fields."""

    request_id: str
    started: float
    server: str
    client: str
    route: str
    ended: float | None = None
    key_id: int | None = None
    requested: str | None = None
    model: str | None = None
    version: str | None = None
    adapter: str | None = None
    fingerprint: str | None = None
    pool: str | None = None
    node: str | None = None
    attempts: int = 0
    prompt_tokens: int | None = None
    cached_tokens: int | None = None
    output_tokens: int | None = None
    outcome: str = "running"
    status: int | None = None
    code: str | None = None
    error: str | None = None
    prompt: str | None = None
    reply: str | None = None
    user: str | None = None


class AuditFilter(msgspec.Struct, kw_only=True):
    request_id: str | None = None
    key: str | None = None
    user: str | None = None
    model: str | None = None
    node: str | None = None
    outcome: str | None = None
    since: float | None = None
    until: float | None = None

    def build_conditions(self) -> Iterator[sa.ColumnElement[bool]]:
        for name in ("request_id", "user", "model", "node", "outcome"):
            if (value := getattr(self, name)) is not None:
                yield audit.c[name] == value
        if self.key is not None:
            yield (keys.c.name == self.key) | (keys.c.prefix == self.key)
        if self.since is not None:
            yield audit.c.started >= self.since
        if self.until is not None:
            yield audit.c.started < self.until


_AUDIT_WITH_KEYS = audit.outerjoin(keys, keys.c.id == audit.c.key_id)
_IS_BATCH_REQUEST = audit.c.client.startswith(BATCH_ID_PREFIX)  # instead of an address
_COUNT_RUNNING = sa.select(sa.func.count(), sa.func.count().filter(_IS_BATCH_REQUEST)).where(
    audit.c.key_id == sa.bindparam("key"), audit.c.ended.is_(None)
)
_USAGE_TERMS: dict[str, Any] = {  # what each record adds to each sum
    "requests": sa.literal_column("1"),
    "refused": sa.case((audit.c.outcome == "refused", 1), else_=0),
    **{name: audit.c[name] for name in ("prompt_tokens", "cached_tokens", "output_tokens")},
}


def _build_upsert(dialect: str) -> sa.Executable:
    insert = import_module(f"sqlalchemy.dialects.{dialect}").insert(audit)
    immutable_fields = ("request_id", "started", "server", "client", "route")
    changes = {
        name: insert.excluded[name]
        for name in AuditRecord.__struct_fields__
        if name not in immutable_fields
    }
    statement: sa.Executable = insert.on_conflict_do_update(
        index_elements=["request_id"], set_=changes
    )
    return statement


_UPSERT_RECORD = PrecompiledStatement(_build_upsert, AuditRecord.__struct_fields__)


def save_records(connection: sa.Connection, records: Iterable[AuditRecord]) -> None:
    if values := list(map(msgspec.structs.asdict, records)):
        _UPSERT_RECORD.execute(connection, values)


def find_record(connection: sa.Connection, request_id: str) -> AuditRecord | None:
    query = sa.select(*(audit.c[name] for name in AuditRecord.__struct_fields__))
    row = connection.execute(query.filter_by(request_id=request_id)).mappings().first()
    return AuditRecord(**row) if row else None


def count_running_requests(connection: sa.Connection, key_id: int) -> dict[bool, int]:
    """Return the counts by whether a request belongs to a batch."""
    total_count, batch_count = connection.execute(_COUNT_RUNNING, {"key": key_id}).one()
    return {False: total_count - batch_count, True: batch_count}


def mark_lost_requests(connection: sa.Connection, live_coordinator_ids: list[str]) -> None:
    """Set outcome "lost" on running requests whose coordinator is not in `live_coordinator_ids`."""
    orphaned = audit.update().where(
        audit.c.ended.is_(None), audit.c.server.not_in(live_coordinator_ids)
    )
    message = "The coordinator stopped during the request."
    connection.execute(orphaned.values(ended=time.time(), outcome="lost", error=message))


def search_records(
    database: Database, audit_filter: AuditFilter, limit: int | None
) -> Iterator[dict[str, Any]]:
    """Yield the matching records, oldest first. With `limit`, yield only the newest `limit`."""
    number = audit.c.number
    # Scripts read the CSV by position, so `user` follows the columns of release 0.2.1.
    columns = [column for column in audit.c if column is not audit.c.user]
    query = sa.select(*columns, keys.c.name.label("key"), audit.c.user)
    query = query.select_from(_AUDIT_WITH_KEYS)
    query = query.where(*audit_filter.build_conditions())
    with database.begin_read() as connection:
        last_number = connection.scalar(sa.select(sa.func.max(number))) or 0
        query, cursor = query.where(number <= last_number), 0
        if limit is not None:
            newest_excluded = (
                query.with_only_columns(number).order_by(number.desc()).offset(limit).limit(1)
            )
            cursor = connection.scalar(newest_excluded) or 0
    while True:
        with database.begin_read() as connection:
            page = query.where(number > cursor).order_by(number).limit(_PAGE_SIZE)
            rows = [dict(row) for row in connection.execute(page).mappings()]
        if not rows:
            return
        for row in rows:
            cursor = row.pop("number")
            yield row


def list_usage_columns(group_by: Sequence[str]) -> list[str]:
    return ["key", "prefix", *group_by, *_USAGE_TERMS]


def aggregate_usage(
    database: Database, audit_filter: AuditFilter, group_by: Sequence[str] = ()
) -> list[dict[str, Any]]:
    """Return the sums for each key and each value of the audit columns in `group_by`."""
    groups = [keys.c.name.label("key"), keys.c.prefix, *(audit.c[name] for name in group_by)]
    sums = [
        sa.cast(sa.func.coalesce(sa.func.sum(term), 0), sa.BigInteger).label(name)
        for name, term in _USAGE_TERMS.items()
    ]
    query = (
        sa.select(*groups, *sums)
        .select_from(_AUDIT_WITH_KEYS)
        .where(*audit_filter.build_conditions())
    )
    with database.begin_read() as connection:
        rows = connection.execute(query.group_by(*groups).order_by(*groups)).mappings()
        return [dict(row) for row in rows]


def prune_records(database: Database, before: float) -> int:
    """Delete the records of finished requests that started before `before`. Return their count."""
    expired = sa.select(audit.c.number).where(audit.c.started < before, audit.c.ended.is_not(None))
    total_count = 0
    while True:
        with database.begin_write() as connection:
            page = audit.delete().where(audit.c.number.in_(expired.limit(_PAGE_SIZE)))
            deleted_count = connection.execute(page).rowcount
        total_count += deleted_count
        if deleted_count < _PAGE_SIZE:
            if total_count:
                database.checkpoint()
            return total_count
        time.sleep(0.05)  # SQLite writers poll for the lock and would starve without a pause.
