"""Database work that is too slow for the event loop: integrity checks and retention."""

import asyncio
import logging
import time
from collections.abc import Callable
from functools import partial

from sqlalchemy.exc import SQLAlchemyError

from tiercel.store import audit
from tiercel.store.batches import delete_old_batches
from tiercel.store.database import Database, format_database_error
from tiercel.store.responses import delete_expired_responses

_MIN_INTERVAL_SECONDS = 10
_MAX_INTERVAL_SECONDS = 3600
_INTERVAL_RATIO = 200  # interval / task duration; the duration grows with the database
_log = logging.getLogger(__name__)


async def maintain_database(database: Database, audit_days: float) -> None:
    """Run the tasks forever. The first integrity check is delayed, as one runs at startup."""
    tasks = [
        _repeat_task(database.check_integrity, "integrity check", _MIN_INTERVAL_SECONDS),
        _repeat_task(partial(delete_expired_responses, database), "response retention", 1),
        _repeat_task(partial(delete_old_batches, database), "batch retention", 60),
    ]

    def prune_audit() -> None:
        audit.prune_records(database, time.time() - audit_days * 86400)

    if audit_days:
        tasks.append(_repeat_task(prune_audit, "audit retention", 0))
    await asyncio.gather(*tasks)


async def _repeat_task(task: Callable[[], None], name: str, delay: float) -> None:
    while True:
        await asyncio.sleep(delay)
        start_time = time.monotonic()
        try:
            await asyncio.to_thread(task)
        except SQLAlchemyError as error:
            _log.warning("Database task %r failed: %s", name, format_database_error(error))
        delay = (time.monotonic() - start_time) * _INTERVAL_RATIO
        delay = min(max(delay, _MIN_INTERVAL_SECONDS), _MAX_INTERVAL_SECONDS)
