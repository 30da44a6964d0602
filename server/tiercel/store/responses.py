"""Stored responses of the Responses API. Each is self-contained, so any one can be erased."""

import time

import sqlalchemy as sa

from tiercel.errors import ApiError, quote_text
from tiercel.rpc.responses import ReadResponse, WriteResponse
from tiercel.settings import MIB, Settings
from tiercel.store.database import Database, Row, acquire_global_lock, sanitize_text
from tiercel.store.schema import response_chunks, response_usage, responses

_MIN_CHARGED_BYTES = 4096  # Quota charged for a smaller response, which limits the row count.
# More than files keep free, so that responses cannot fill the disk for uploads or the audit log.
_RESERVED_BYTES = 256 * MIB
_PAGE_SIZE = 256
_MAX_ERASED_BYTES = 4 * MIB  # of expired responses, in one transaction


class ResponseStore:
    """The responses of one owner: a key id, or 0 for requests without a key."""

    def __init__(self, database: Database, owner: int, settings: Settings) -> None:
        self._database, self._owner = database, owner
        self._quota_bytes = settings.response_quota_mib * MIB
        self._lifetime_seconds = settings.response_hours * 3600

    def write_chunks(self, call: WriteResponse) -> None:
        """Store the chunks, and evict the owner's oldest responses to stay within the quota."""
        if max(call.total_size, _MIN_CHARGED_BYTES) > self._quota_bytes:
            raise ApiError(413, "The response is larger than --response-quota-mib.")
        size = sum(len(chunk.data) for chunk in call.chunks)
        if size + _RESERVED_BYTES > self._database.get_available_bytes():
            raise ApiError(507, "The server's disk has no space for the response.")
        is_complete = call.written_size + size == call.total_size
        with self._database.begin_write(durable=False) as connection:
            acquire_global_lock(connection)
            if call.written_size:
                number = self._find_row(connection, call.id, complete=False).number
                update = responses.update().filter_by(number=number)
                connection.execute(
                    update.values(size=responses.c.size + size, complete=is_complete)
                )
            else:
                size = max(size, _MIN_CHARGED_BYTES)
                expires = time.time() + self._lifetime_seconds
                row = {"id": call.id, "owner": self._owner, "size": size, "expires": expires}
                insert = responses.insert().returning(responses.c.number)
                number = connection.execute(insert, row | {"complete": is_complete}).scalar_one()
            chunk_rows = [
                {"response": number, "part": chunk.part, "position": chunk.position}
                | {"data": chunk.data}
                for chunk in call.chunks
            ]
            connection.execute(response_chunks.insert(), chunk_rows)
            excess_bytes = _add_usage(connection, self._owner, size) - self._quota_bytes
            if excess_bytes > 0:
                is_other = (responses.c.owner == self._owner) & (responses.c.number != number)
                _erase_oldest(connection, is_other, responses.c.number, excess_bytes)

    def read_chunk(self, call: ReadResponse) -> bytes:
        """Return the chunk at `call.position`, which is empty at the end of the part."""
        chunk = sa.select(response_chunks.c.data).filter_by(part=call.part, position=call.position)
        with self._database.begin_read() as connection:
            data = connection.scalar(chunk.join(responses).where(self._match_response(call.id)))
            # This comes second, so that a concurrent deletion gives 404, not truncated data.
            self._find_row(connection, call.id)
        return data or b""

    def delete_response(self, response_id: str) -> None:
        with self._database.begin_write() as connection:
            acquire_global_lock(connection)
            _erase_rows(connection, [self._find_row(connection, response_id)])
        self._database.checkpoint()  # The WAL holds the erased chunks until then.

    def _match_response(self, response_id: str) -> sa.ColumnElement[bool]:
        return sa.and_(
            responses.c.id == sanitize_text(response_id, 100),
            responses.c.owner == self._owner,
            responses.c.expires > time.time(),
        )

    def _find_row(
        self, connection: sa.Connection, response_id: str, *, complete: bool = True
    ) -> Row:
        query = sa.select(responses).where(self._match_response(response_id))
        if row := connection.execute(query.filter_by(complete=complete)).first():
            return row
        message = (
            f"There is no stored response {quote_text(response_id)}. "
            "It was not stored, or it has expired, been evicted or been deleted."
        )
        raise ApiError(404, message, "response_not_found", "response_id")


def delete_expired_responses(database: Database) -> None:
    """Erase them in short transactions. This sleeps, so callers run it off the event loop."""
    is_expired = responses.c.expires <= time.time()
    has_erased = False
    while True:
        with database.begin_read() as connection:
            if not connection.scalar(sa.select(sa.exists().where(is_expired))):
                break
        with database.begin_write(durable=False) as connection:
            acquire_global_lock(connection)
            _erase_oldest(connection, is_expired, responses.c.expires, _MAX_ERASED_BYTES)
        has_erased = True
        time.sleep(0.05)  # SQLite writers poll for the lock and would starve without a pause.
    if has_erased:
        database.checkpoint()


def _erase_oldest(
    connection: sa.Connection,
    condition: sa.ColumnElement[bool],
    order: sa.ColumnElement[float],
    min_bytes: int,
) -> None:
    """Erase responses until `min_bytes` are freed, but at most _PAGE_SIZE of them."""
    query = sa.select(responses).where(condition).order_by(order).limit(_PAGE_SIZE)
    rows = []
    with connection.execute(query) as result:
        for row in result:
            rows.append(row)
            if (min_bytes := min_bytes - row.size) <= 0:
                break
    _erase_rows(connection, rows)


def _erase_rows(connection: sa.Connection, rows: list[Row]) -> None:
    numbers = [row.number for row in rows]
    connection.execute(response_chunks.delete().where(response_chunks.c.response.in_(numbers)))
    connection.execute(responses.delete().where(responses.c.number.in_(numbers)))
    for owner in {row.owner for row in rows}:
        _add_usage(connection, owner, -sum(row.size for row in rows if row.owner == owner))


def _add_usage(connection: sa.Connection, owner: int, size: int) -> int:
    """Return the owner's new total. The caller holds the global lock."""
    update = response_usage.update().filter_by(owner=owner)
    update = update.values(size=response_usage.c.size + size)
    if (total_size := connection.scalar(update.returning(response_usage.c.size))) is not None:
        return int(total_size)
    connection.execute(response_usage.insert().values(owner=owner, size=size))
    return size
