"""A fast path for the SQL statements on the critical path of every request."""

import sqlite3
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import sqlalchemy as sa
from sqlalchemy.dialects import sqlite


class PrecompiledStatement:
    """A statement that bypasses SQLAlchemy's execution overhead on SQLite.

    Parameters and results must be types that the sqlite3 driver handles without conversion.
    """

    def __init__(self, build_statement: Callable[[str], Any], fields: Sequence[str] = ()) -> None:
        """`build_statement` takes a dialect name. `fields` are the keys of each parameter row."""
        self._build_statement, self._fields = cache(build_statement), list(fields)
        dialect = sqlite.dialect(paramstyle="named")
        self._sql = str(
            build_statement("sqlite").compile(dialect=dialect, column_keys=self._fields)
        )

    def execute(self, connection: sa.Connection, rows: list[dict[str, Any]] | None = None) -> Any:
        """Execute once for each of `rows`. Without `rows`, return the first result row, if any."""
        if connection.dialect.name != "sqlite":
            result = connection.execute(self._build_statement(connection.dialect.name), rows)
            return None if rows else result.one()
        driver: Any = connection.connection.dbapi_connection
        try:
            cursor = driver.executemany(self._sql, rows) if rows else driver.execute(self._sql)
            return cursor.fetchone()
        except sqlite3.Error as error:
            raise sa.exc.OperationalError(None, None, error) from None
