"""Per-key rate and concurrency limits, stored in the database so that coordinators share them."""

import math
import time
from collections import Counter
from dataclasses import dataclass

import sqlalchemy as sa

from tiercel.errors import ApiError
from tiercel.store import audit
from tiercel.store.database import acquire_global_lock
from tiercel.store.keys import ApiKey
from tiercel.store.schema import spending

_SELECT_BUCKETS = sa.select(spending).where(spending.c.key_id == sa.bindparam("key"))
_UPDATE_BUCKETS = spending.update().where(spending.c.key_id == sa.bindparam("key"))


@dataclass
class _LeakyBucket:
    """`level` decreases by `limit_per_minute` each minute."""

    unit: str
    limit_per_minute: int | None
    level: float

    def get_wait_seconds(self, amount: float, is_background: bool) -> float:
        """Return the seconds until `amount` fits. An empty bucket accepts any amount.

        Batches reach the full rate, but leave half of the burst to interactive requests.
        """
        if not (limit := self.limit_per_minute):
            return 0
        max_level = min(limit - min(amount, limit), limit // 2 if is_background else limit)
        return max(0, 60 * (self.level - max_level) / limit)

    def adjust_level(self, amount: float) -> None:
        self.level = max(0, self.level + amount) if self.limit_per_minute else 0

    def get_headers(self) -> dict[str, str]:
        if not (limit := self.limit_per_minute):
            return {}
        return {
            f"x-ratelimit-limit-{self.unit}": str(limit),
            f"x-ratelimit-remaining-{self.unit}": str(max(0, int(limit - self.level))),
            f"x-ratelimit-reset-{self.unit}": f"{60 * self.level / limit:.3f}s",
        }


class RateLimiter:
    """Enforces one key's limits for the duration of one transaction."""

    def __init__(self, connection: sa.Connection, key: ApiKey) -> None:
        acquire_global_lock(connection)
        self._connection, self._key, self._now = connection, key, time.time()
        row = connection.execute(_SELECT_BUCKETS, {"key": key.id}).one()
        self._request_bucket = _LeakyBucket("requests", key.requests_per_minute, row.requests)
        self._token_bucket = _LeakyBucket("tokens", key.tokens_per_minute, row.tokens)
        elapsed_seconds = max(0, self._now - row.updated)
        for bucket in (self._request_bucket, self._token_bucket):
            bucket.adjust_level(-(bucket.limit_per_minute or 0) * elapsed_seconds / 60)
        self._running_counts = Counter(  # by is_background
            audit.count_running_requests(connection, key.id) if key.concurrency else {}
        )

    def get_headers(self) -> dict[str, str]:
        return self._request_bucket.get_headers() | self._token_bucket.get_headers()

    def consume_request(self, is_background: bool) -> None:
        """Count one request, or raise ApiError (429).

        Running batch requests do not count against an interactive request, which they yield to.
        """
        counts = self._running_counts
        running_count = counts.total() if is_background else counts[False]
        if self._key.concurrency and running_count >= self._key.concurrency:
            raise self._make_limit_error(f"{self._key.concurrency} concurrent requests", 1)
        if is_background:  # A request that must wait for tokens is not charged as a request.
            self._consume_capacity(self._token_bucket, 0, is_background)
        self._consume_capacity(self._request_bucket, 1, is_background)
        counts[is_background] += 1

    def consume_tokens(self, token_count: int, is_background: bool) -> None:
        """Count `token_count` tokens, or raise ApiError (429)."""
        self._consume_capacity(self._token_bucket, token_count, is_background)

    def adjust_tokens(self, token_count: int) -> None:
        """Count `token_count` tokens, which may be negative, without checking the limit."""
        self._token_bucket.adjust_level(token_count)

    def save_buckets(self) -> None:
        levels = {"requests": self._request_bucket.level, "tokens": self._token_bucket.level}
        parameters = levels | {"updated": self._now, "key": self._key.id}
        self._connection.execute(_UPDATE_BUCKETS, parameters)

    def _consume_capacity(self, bucket: _LeakyBucket, amount: int, is_background: bool) -> None:
        if wait_seconds := bucket.get_wait_seconds(amount, is_background):
            limit = f"{bucket.limit_per_minute} {bucket.unit} per minute"
            raise self._make_limit_error(limit, wait_seconds)
        bucket.adjust_level(amount)

    def _make_limit_error(self, limit: str, wait_seconds: float) -> ApiError:
        headers = self.get_headers() | {
            "retry-after": str(math.ceil(wait_seconds)),
            "retry-after-ms": str(math.ceil(1000 * wait_seconds)),
        }
        message = f"This key reached its limit of {limit}. Retry in {math.ceil(wait_seconds)} s."
        return ApiError(429, message, "rate_limit_exceeded", headers=headers)
