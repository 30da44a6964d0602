"""Database connections, transactions, corruption detection and schema migration."""

import math
import sqlite3
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any, NoReturn

import sqlalchemy as sa
from sqlalchemy import Connection

from tiercel.errors import StartError, get_first_line
from tiercel.settings import Settings
from tiercel.store import schema
from tiercel.store.precompiled_statement import PrecompiledStatement
from tiercel.store.sqlite_file import RESTORE_HINT, SqliteFile, open_existing_file

Row = sa.Row[*tuple[Any, ...]]
_ConnectionContext = AbstractContextManager[Connection]

_TIMEOUT_SECONDS = 5  # for acquiring a lock, and for an unresponsive database server
_MIGRATION_LOCK_ID = 0x7469657263656C  # "tiercel"
_alembic_version = sa.Table(
    "alembic_version", sa.MetaData(), sa.Column("version_num", sa.String(32), primary_key=True)
)
_SELECT_CONFIG_VERSION = sa.select(schema.edition.c.number)
_READ_CONFIG_VERSION = PrecompiledStatement(lambda _: _SELECT_CONFIG_VERSION)
_BEGIN_IMMEDIATE = PrecompiledStatement(lambda _: sa.text("BEGIN IMMEDIATE"))
_CORRUPTION_CODES = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB)


class Database:
    def __init__(self, settings: Settings) -> None:
        """Open the database and migrate its schema. Raise StartError on failure."""
        self.corruption_reason = ""  # Once it is set, every transaction fails until a restart.
        self._latest_config_version = 0
        self._resources = ExitStack()
        url, path = _parse_url(settings), get_sqlite_path(settings)
        self.is_sqlite = path is not None
        self.name = str(path or url.set(query={}))  # no password
        try:
            with ExitStack() as on_failure:
                on_failure.enter_context(self._resources)
                if path:
                    self._open_sqlite(path)
                else:
                    self._open_postgresql(url)
                on_failure.pop_all()
        except (OSError, sqlite3.Error, sa.exc.DBAPIError) as error:
            hint = f"; {RESTORE_HINT}" if _is_corruption_error(error) else ""
            message = f"cannot open the database {self.name}: {format_database_error(error)}{hint}"
            raise StartError(message) from None

    @contextmanager
    def begin_read(self) -> Iterator[Connection]:
        """Yield a connection whose statements each read committed data and block no writer."""
        with self._detect_corruption(), self._engine.connect() as connection:
            yield connection

    def begin_write(self, *, durable: bool = True) -> _ConnectionContext:
        """Begin a transaction. Its commit survives kill -9, and also power loss if `durable`."""
        engine = self._engine if durable else self._non_durable_engine
        return self._begin_transaction(engine.connect)

    def begin_admission(self) -> _ConnectionContext:
        """Begin a non-durable transaction with less overhead. Only one thread may call this."""
        if not self.is_sqlite:  # The pool replaces the connections that a server's restart breaks.
            return self.begin_write(durable=False)
        return self._begin_transaction(self._borrow_admission_connection)

    @contextmanager
    def begin_config_change(self) -> Iterator[Connection]:
        """Begin a transaction on the configuration that coordinators cache.

        It increments the config version, which also serializes these transactions.
        """
        with self.begin_write() as connection:
            connection.execute(schema.edition.update().values(number=schema.edition.c.number + 1))
            yield connection
        self.checkpoint()  # A revocation must not be in the WAL alone, which a copy may omit.

    def read_config_version(self, connection: Connection) -> int:
        """Return the config version. Fail closed if it decreased: the file was overwritten."""
        minimum = self._latest_config_version
        version = get_config_version(connection)
        self._latest_config_version = max(minimum, version)
        self._check_config_version(version, minimum)
        return version

    def checkpoint(self) -> bool:
        """Truncate SQLite's WAL, which retains deleted content. Return False on failure."""
        with self._detect_corruption():
            return not self.is_sqlite or self._file.checkpoint()

    def check_integrity(self) -> None:
        """Verify each SQLite page. On corruption, set `corruption_reason` and raise DBAPIError."""
        if not self.is_sqlite:
            return
        minimum = self._latest_config_version
        # A new connection, because a pooled one would answer from its page cache.
        path = self._file.path
        with self._detect_corruption(), closing(open_existing_file(path, "ro")) as connection:
            [result] = connection.execute("PRAGMA quick_check(1)").fetchone()
            if result != "ok":
                self._fail_closed(f"it is damaged: {' '.join(result.split())}")
            [version] = connection.execute("SELECT number FROM edition").fetchone()
            self._check_config_version(version, minimum)

    def get_available_bytes(self) -> float:
        """Return the free capacity in bytes; infinity on PostgreSQL, which does not report it."""
        with self._detect_corruption():
            return self._file.get_available_bytes() if self.is_sqlite else math.inf

    def close(self) -> None:
        self._resources.close()

    @contextmanager
    def _begin_transaction(self, connect: Callable[[], _ConnectionContext]) -> Iterator[Connection]:
        with self._detect_corruption(), connect() as connection, connection.begin():
            if self.is_sqlite:  # SQLite cannot wait for the write lock after a read, so lock now.
                _BEGIN_IMMEDIATE.execute(connection)
            yield connection

    @contextmanager
    def _borrow_admission_connection(self) -> Iterator[Connection]:
        try:
            yield self._admission_connection
        except BaseException:  # After a failed commit, SQLAlchemy leaves the rollback to a pool.
            self._admission_connection.connection.rollback()
            raise

    def _check_config_version(self, version: int, minimum: int) -> None:
        if self.is_sqlite and version < minimum:
            self._fail_closed("it was overwritten with an older copy while in use")

    @contextmanager
    def _detect_corruption(self) -> Iterator[None]:
        """Fail closed on corruption, and convert sqlite3 exceptions to SQLAlchemy's."""
        if self.corruption_reason:
            self._fail_closed(self.corruption_reason)
        if self.is_sqlite and (path := self._file.find_replaced_file()):
            self._fail_closed(f"{Path(path).name} was deleted or replaced while in use")
        try:
            yield
        except (sqlite3.Error, sa.exc.DBAPIError) as error:
            if _is_corruption_error(error):
                self._fail_closed(f"it is damaged: {format_database_error(error)}")
            if isinstance(error, sqlite3.Error):
                raise sa.exc.OperationalError(None, None, error) from None
            raise

    def _fail_closed(self, cause: str) -> NoReturn:
        if not self.corruption_reason:
            self.corruption_reason = cause
            self._file.abandon()
        message = f"{self.corruption_reason}; {RESTORE_HINT}"
        raise sa.exc.OperationalError(None, None, sqlite3.DatabaseError(message))

    def _open_sqlite(self, path: Path) -> None:
        self._file = SqliteFile(path)
        with self._file.lock():
            self._file.reject_foreign_wal()
            self._resources.enter_context(self._file.lock_usage(exclusive=False))
            self._resources.enter_context(self._file.connect())
            self._engine = _create_sqlite_engine(path, "FULL")
            self._non_durable_engine = _create_sqlite_engine(path, "NORMAL")
            self._resources.callback(self._engine.dispose)
            self._resources.callback(self._non_durable_engine.dispose)
            self._migrate_schema()
            self._admission_connection = self._non_durable_engine.connect()
            self._resources.callback(self._admission_connection.close)

    def _open_postgresql(self, url: sa.URL) -> None:
        if url.get_backend_name() not in ("postgres", "postgresql"):
            raise StartError("TIERCEL_DATABASE_URL should start with postgresql:// or sqlite://")
        timeouts = {
            "connect_timeout": _TIMEOUT_SECONDS,
            "tcp_user_timeout": 1000 * _TIMEOUT_SECONDS,
        }
        try:
            self._engine = self._non_durable_engine = sa.create_engine(
                url.set(drivername="postgresql+psycopg"),
                connect_args={
                    name: value for name, value in timeouts.items() if name not in url.query
                },
                hide_parameters=True,
            )
        except ImportError:
            raise StartError("PostgreSQL needs `pip install '.[cluster]'`") from None
        self._resources.callback(self._engine.dispose)

        @sa.event.listens_for(self._engine, "connect")
        def set_timeouts(connection: Any, _: Any) -> None:
            # A hung coordinator must not block other coordinators by holding locks.
            connection.execute(
                f"SET idle_in_transaction_session_timeout = '{6 * _TIMEOUT_SECONDS}s'"
            )
            connection.execute(f"SET lock_timeout = '{_TIMEOUT_SECONDS}s'")
            connection.commit()

        index_options = schema.running_index.kwargs
        index_options["postgresql_where"] = index_options["sqlite_where"]
        self._migrate_schema()

    def _migrate_schema(self) -> None:
        with self.begin_read() as connection:
            if _read_schema_revision(connection) == schema.REVISION:
                return
        with self.begin_write() as connection:
            if not self.is_sqlite:
                connection.exec_driver_sql("SET LOCAL lock_timeout = 0")
                connection.execute(sa.select(sa.func.pg_advisory_xact_lock(_MIGRATION_LOCK_ID)))
            revision = _read_schema_revision(connection)
            if revision is None:  # Equivalent to all migrations, without importing Alembic.
                schema.metadata.create_all(connection, checkfirst=False)
                _alembic_version.create(connection, checkfirst=True)
                connection.execute(_alembic_version.insert().values(version_num=schema.REVISION))
                connection.execute(schema.edition.insert().values(number=0))
            elif revision > schema.REVISION:
                raise StartError(
                    f"the database {self.name} is from a later release of Tiercel: "
                    f"its schema revision ({revision}) is newer than {schema.REVISION}"
                )
            elif revision < schema.REVISION:
                run_migrations(connection)
        self.checkpoint()


def get_sqlite_path(settings: Settings) -> Path | None:
    """Return the path of the SQLite file, or None if `settings` name another database."""
    url = _parse_url(settings)
    if url.get_backend_name() != "sqlite":
        return None
    return Path(url.database or settings.get_home_directory() / "tiercel.db").absolute()


def run_migrations(connection: Connection) -> None:
    from alembic import command, config

    alembic_config = config.Config(attributes={"connection": connection})
    alembic_config.set_main_option("script_location", "tiercel.store:migrations")
    command.upgrade(alembic_config, "head")


def acquire_global_lock(connection: Connection) -> None:
    """Block other callers until this transaction ends. SQLite already serializes its writers."""
    if connection.dialect.name != "sqlite":
        connection.execute(_SELECT_CONFIG_VERSION.with_for_update())


def get_config_version(connection: Connection) -> int:
    return int(_READ_CONFIG_VERSION.execute(connection)[0])


def format_database_error(error: Exception) -> str:
    """Return the first line of the driver's message, without the SQL statement."""
    return get_first_line(getattr(error, "orig", error))


def sanitize_text(text: str, max_length: int) -> str:
    """Truncate `text` to `max_length` and replace NUL, which PostgreSQL cannot store."""
    return text[:max_length].replace("\0", "\ufffd")


def _parse_url(settings: Settings) -> sa.URL:
    try:
        return sa.make_url(settings.database_url or "sqlite://")
    except (sa.exc.ArgumentError, ValueError):
        raise StartError("TIERCEL_DATABASE_URL is not a URL; try postgresql://...") from None


def _is_corruption_error(error: Exception) -> bool:
    extended_code = getattr(getattr(error, "orig", error), "sqlite_errorcode", 0)
    return extended_code & 0xFF in _CORRUPTION_CODES


def _read_schema_revision(connection: Connection) -> str | None:
    if not sa.inspect(connection).has_table(_alembic_version.name):
        return None
    return str(connection.execute(sa.select(_alembic_version.c.version_num)).scalar_one())


def _create_sqlite_engine(path: Path, synchronous: str) -> sa.Engine:
    engine = sa.create_engine(
        sa.URL.create("sqlite", database=str(path)),
        connect_args={"timeout": _TIMEOUT_SECONDS, "isolation_level": None},
        hide_parameters=True,
    )

    @sa.event.listens_for(engine, "connect")
    def set_pragmas(connection: Any, _: Any) -> None:
        for pragma in (f"synchronous={synchronous}", "secure_delete=ON"):
            connection.execute(f"PRAGMA {pragma}")

    return engine
