"""API keys. A token is `tk_<prefix>_<secret>`, and only its digest is stored."""

import hashlib
import secrets
import time
from typing import Any

import msgspec
import sqlalchemy as sa

from tiercel.errors import StartError, quote_text
from tiercel.store.database import Database
from tiercel.store.schema import keys, spending

PREFIX_LENGTH = len("tk_") + 12
_NO_SUCH_KEY = "there is no such key, or it is revoked; see `tiercel keys list`"


class ApiKey(msgspec.Struct, frozen=True, kw_only=True):
    id: int
    name: str
    prefix: str = ""
    digest: str = ""
    role: str = "application"
    models: list[str] = []
    pool: str | None = None
    requests_per_minute: int | None = None
    tokens_per_minute: int | None = None
    concurrency: int | None = None
    created: float = 0
    expires: float | None = None
    revoked: float | None = None

    @property
    def state(self) -> str:
        if self.revoked is not None:
            return "revoked"
        return "expired" if self.expires is not None and self.expires <= time.time() else "active"

    @property
    def has_limits(self) -> bool:
        return bool(self.requests_per_minute or self.tokens_per_minute or self.concurrency)

    def allows_model(self, model: str) -> bool:
        return not self.models or model in self.models


def hash_token(token: str) -> str:
    """Return the SHA-256 digest. A token has 256 random bits, so it needs no slow hash."""
    return hashlib.sha256(token.encode()).hexdigest()


def read_keys(connection: sa.Connection) -> list[ApiKey]:
    rows = connection.execute(sa.select(keys).order_by(keys.c.id)).mappings()
    return [ApiKey(**row) for row in rows]


def create_key(database: Database, name: str, **fields: Any) -> str:
    """Store a new key and return its token. `fields` are fields of ApiKey."""
    token = f"tk_{secrets.token_hex(6)}_{secrets.token_urlsafe(32)}"
    fields |= {"prefix": token[:PREFIX_LENGTH], "digest": hash_token(token)}
    row = msgspec.structs.asdict(ApiKey(id=0, name=name, created=time.time(), **fields))
    del row["id"]
    with database.begin_config_change() as connection:
        _check_name_is_free(name, read_keys(connection))
        key_id = connection.execute(keys.insert().values(row).returning(keys.c.id)).scalar_one()
        connection.execute(spending.insert().values(key_id=key_id, requests=0, tokens=0, updated=0))
    return token


def update_key(database: Database, name: str, **fields: Any) -> ApiKey:
    """Set `fields` of the key that `name` identifies, as in revoke_key(), and return the key."""
    with database.begin_config_change() as connection:
        rows = connection.execute(sa.select(keys).where(_match_unrevoked(name))).mappings()
        matches = [ApiKey(**row) for row in rows]
        if not matches:
            raise StartError(_NO_SUCH_KEY)
        key, *others = [match for match in matches if match.state == "active"] or matches
        if others:
            raise StartError(f"{quote_text(name)} matches several keys; use a prefix instead")
        updated = msgspec.structs.replace(key, **fields)
        if (key.state, updated.state) == ("expired", "active"):
            _check_name_is_free(key.name, read_keys(connection))
        connection.execute(keys.update().filter_by(id=key.id).values(fields))
        # Usage drains at the limit's rate, so under a lower limit the old usage could last hours.
        for level in (spending.c.requests, spending.c.tokens):
            field = f"{level.name}_per_minute"
            if (limit := getattr(updated, field)) != getattr(key, field):
                excess = spending.update().where(spending.c.key_id == key.id, level > (limit or 0))
                connection.execute(excess.values({level: limit or 0}))
    return updated


def revoke_key(database: Database, name: str) -> None:
    """Revoke the key identified by `name`: its name, its prefix or its whole token."""
    update = keys.update().where(_match_unrevoked(name)).values(revoked=time.time())
    with database.begin_config_change() as connection:
        if not connection.execute(update).rowcount:
            raise StartError(_NO_SUCH_KEY)


def _match_unrevoked(name: str) -> sa.ColumnElement[bool]:
    matches_name = (keys.c.name == name) | (keys.c.prefix == name[:PREFIX_LENGTH])
    return matches_name & keys.c.revoked.is_(None)


def _check_name_is_free(name: str, stored_keys: list[ApiKey]) -> None:
    if any(key.name == name and key.state == "active" for key in stored_keys):
        raise StartError(f"an active key is already named {quote_text(name)}")
