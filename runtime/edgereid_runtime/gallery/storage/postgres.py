"""Implements `Store` in the schema `edgereid` of a PostgreSQL database, which several devices can share."""

import math
import os
import re
import socket
import threading
import time
import weakref
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from itertools import chain, islice
from typing import Any

import psycopg
from psycopg.conninfo import make_conninfo

from edgereid_runtime.errors import EdgeReidError, summarize_error
from edgereid_runtime.formats.manifest import reject_newer_format_version
from edgereid_runtime.gallery.storage.clock import Boot
from edgereid_runtime.gallery.storage.dsn import PostgresDsn
from edgereid_runtime.gallery.storage.migrations import (
    BASELINE,
    MIGRATIONS,
    Dialect,
    apply_migrations,
    create_schema,
    get_current_schema_version,
)
from edgereid_runtime.gallery.storage.schema import check_embedding_spaces_match
from edgereid_runtime.gallery.storage.store import ConcurrentSql, Sql
from edgereid_runtime.system.fork import ForkGuard

_DIALECT = Dialect("BIGINT", "BYTEA", "UPDATE format SET version = {version}")
_QUERY_TIMEOUT_S = 15
_MAX_INSERT_ROWS = 100
_ID_LIST = re.compile(r"(?<!NOT) IN \((\d[\d, ]*)\)")
_LOCK_TIMEOUT_S, _LOCK_RETRY_INTERVAL_S = 12, 0.02
_CREATE_LOCK_KEY, _WRITE_LOCK_KEY, _COMMIT_ORDER_LOCK_KEY = (int.from_bytes(b"erid", "big") + n for n in range(3))
# Every query has an index. A plan that was cached while a table was small would keep scanning it as it grows.
_SETTINGS = "SET search_path = edgereid; SET synchronous_commit = on; SET enable_seqscan = off; SET jit = off"
# The server terminates a writer that stalls while it holds locks.
_BEGIN_WRITE = f"""BEGIN ISOLATION LEVEL READ COMMITTED; SET LOCAL idle_in_transaction_session_timeout = '5s';
    SET LOCAL lock_timeout = '{_LOCK_TIMEOUT_S}s'"""
# Each script locks all tables or none, because waiting for one while holding another would deadlock with a restore.
_READ = "BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY; LOCK {tables} IN ACCESS SHARE MODE NOWAIT"
_LOCK_FOR_WRITE = f"{_BEGIN_WRITE}; LOCK {{tables}} IN ROW EXCLUSIVE MODE NOWAIT"
# Advisory locks are granted in order of arrival, so shared holders cannot starve an exclusive writer.
_WRITE = f"{_LOCK_FOR_WRITE}; SELECT pg_advisory_xact_lock({_WRITE_LOCK_KEY})"
_CONCURRENT_WRITE = f"{_LOCK_FOR_WRITE}; SELECT pg_advisory_xact_lock_shared({_WRITE_LOCK_KEY})"
_LOCK_COMMIT_ORDER = f"SELECT pg_advisory_xact_lock({_COMMIT_ORDER_LOCK_KEY})"
_MIGRATE = f"{_BEGIN_WRITE}; LOCK {{tables}} IN ACCESS EXCLUSIVE MODE NOWAIT"
_CREATE = f"BEGIN ISOLATION LEVEL READ COMMITTED; SELECT pg_advisory_xact_lock({_CREATE_LOCK_KEY})"
# A restore drops the indexes first and creates them last, so the tables are complete if no index is missing.
_SELECT_STATE = """SELECT version, space, ARRAY(SELECT name FROM unnest(ARRAY{indexes}) name
    WHERE to_regclass(name) IS NULL) FROM format, gallery"""
_SELECT_TABLES = "SELECT tablename::text FROM pg_tables WHERE schemaname = 'edgereid'"
_SELECT_RESTORES = """SELECT 1 FROM pg_stat_activity
    WHERE datname = current_database() AND application_name = 'pg_restore'"""
_SELECT_CLIENT_SEARCH_PATH = "SELECT reset_val FROM pg_settings WHERE name = 'search_path' AND source = 'client'"
_REMEDIES = {  # by a pattern in libpq's message
    "does not support SSL": "Turn on TLS at the server, or add sslmode=disable to the URL if you trust the network.",
    "certificate verify failed|root certificate file": "Add sslrootcert=FILE to the URL, with the certificate of the "
    "server's CA. sslmode=require encrypts without verifying the server.",
    "does not match host name|host name must be specified": "Use a host name that is in the server's certificate, or "
    "add sslmode=verify-ca&sslrootcert=FILE to the URL.",
    "session is read-only": "Add the primary to the URL, or add target_session_attrs=any to read from a standby.",
}


class _Connection:
    """Implements `Sql` on psycopg, with a watchdog thread that enforces a client-side query timeout."""

    def __init__(self, dsn: PostgresDsn) -> None:
        self._database = psycopg.connect(make_conninfo(**dsn.parameters), autocommit=True)
        self._cursor = psycopg.RawCursor(self._database)  # it does not parse statements
        self.query_timeout: float = _QUERY_TIMEOUT_S
        self.query_start_time: float | None = None
        self._deferred_statements: list[str] = []
        self._socket = socket.socket(fileno=os.dup(self._database.fileno()))
        closed = threading.Event()
        self.fork_guard = ForkGuard()
        self.close = weakref.finalize(self, _close_connection, self._database, self._socket, closed, self.fork_guard)
        threading.Thread(
            target=_run_query_timeout_watchdog, args=[weakref.ref(self), closed], name="edgereid-watchdog", daemon=True
        ).start()

    def execute_script(self, script: str) -> list[Any]:
        """Executes statements without parameters in one round trip, and returns the rows of the last one."""
        with self._mark_query_pending():
            cursor = self._database.execute(script.encode(), prepare=False)
        while cursor.nextset():
            pass
        return cursor.fetchall() if cursor.description else []

    def execute(self, statement: str, values: Sequence[Any] = (), /) -> Iterable[Any]:
        """Executes a statement, and returns its rows."""
        with self._mark_query_pending():
            cursor = self._cursor.execute(_translate_statement(statement), values, binary=True)
        return cursor.fetchall() if cursor.description else []

    def executemany(self, statement: str, rows: Iterable[Sequence[Any]], /) -> None:
        """Executes an INSERT for rows with distinct keys. Rows share a statement, which is cheaper than a pipeline."""
        head, placeholders, tail = re.split(r"(?<=VALUES )(\([?, ]+\))", statement)
        remaining_rows = iter(rows)
        while chunk := list(islice(remaining_rows, _MAX_INSERT_ROWS)):
            self.execute(head + ", ".join([placeholders] * len(chunk)) + tail, list(chain.from_iterable(chunk)))

    def execute_in_commit_order(self, statement: str, /) -> None:
        """Defers a statement until `commit`."""
        self._deferred_statements.append(statement)

    def commit(self) -> None:
        """Executes the deferred statements and commits in one request, so that their lock spans no round trip."""
        statements, self._deferred_statements = self._deferred_statements, []
        self.execute_script("; ".join([_LOCK_COMMIT_ORDER, *statements, "COMMIT"]) if statements else "COMMIT")

    def abort_if_timed_out(self) -> None:
        """Shuts down the socket if the pending query has exceeded `query_timeout`, which makes that query fail."""
        if (start_time := self.query_start_time) is not None and time.monotonic() - start_time > self.query_timeout:
            with suppress(OSError):
                self._socket.shutdown(socket.SHUT_RDWR)

    @contextmanager
    def _mark_query_pending(self) -> Iterator[None]:
        self.query_start_time = time.monotonic()
        try:
            yield
        finally:
            self.query_start_time = None


def _translate_statement(statement: str) -> bytes:
    """Numbers the placeholders, and turns lists of ids into opaque arrays, which are not planned id by id."""
    statement = _ID_LIST.sub(r" = ANY((SELECT '{\1}'::bigint[])::bigint[])", statement)
    first_part, *parts = statement.split("?")
    return (first_part + "".join([f"${number}{part}" for number, part in enumerate(parts, 1)])).encode()


def _run_query_timeout_watchdog(reference: "weakref.ref[_Connection]", closed: threading.Event) -> None:
    while not closed.wait(_QUERY_TIMEOUT_S / 10) and (connection := reference()):
        connection.abort_if_timed_out()
        del connection


def _close_connection(
    database: psycopg.Connection[Any], duplicate_socket: socket.socket, closed: threading.Event, fork_guard: ForkGuard
) -> None:
    duplicate_socket.close()
    if not fork_guard.is_inherited:  # a child would end its parent's session, whose socket it shares
        closed.set()
        database.close()


class _OutdatedSchemaError(EdgeReidError):
    """Reports that the stored schema version is below the required one."""


class PostgresStore:
    """Implements `Store` on a server. If `space` is given, it refuses a gallery of another embedding space.

    After a failure, the next transaction reconnects. A gallery of an older version is migrated by its first use.
    """

    is_remote = True

    def __init__(self, dsn: PostgresDsn, space: str | None = None) -> None:
        self.label, self._dsn, self._space = dsn.label, dsn, space
        self._connection: _Connection | None = None
        self._wait_start_time: float | None = None  # of a wait for a connection or for the table locks
        self._is_closed = False

    def create_if_missing(self, space: str) -> None:
        """Creates an empty gallery, unless the database has one."""
        with self.begin_gallery_creation(space):
            pass

    @contextmanager
    def begin_gallery_creation(self, space: str) -> Iterator[Sql | None]:
        """Yields the transaction that creates an empty gallery, or None if the database has one."""
        with self._commit_or_disconnect():
            sql, _ = self._begin_transaction(_CREATE)
            if list(sql.execute(_SELECT_TABLES)):
                yield None
                return
            if list(sql.execute(_SELECT_RESTORES)):  # it may have dropped the tables, and be about to create them
                raise EdgeReidError(f"pg_restore is running on {self.label}. Open the gallery when it has finished.")
            if not list(sql.execute("SELECT 1 FROM pg_namespace WHERE nspname = 'edgereid'")):
                sql.execute("CREATE SCHEMA edgereid")  # IF NOT EXISTS would require the CREATE privilege
            sql.execute("CREATE TABLE format AS SELECT 0 AS version")
            create_schema(sql, _DIALECT, space)
            yield sql

    def transaction(self, write: bool = False) -> AbstractContextManager[Sql]:
        """Opens a read transaction, or an exclusive write transaction."""
        return self._open_transaction(_WRITE if write else _READ)

    def concurrent_transaction(self) -> AbstractContextManager[ConcurrentSql]:
        """Opens a write transaction that runs in parallel with others of its kind."""
        return self._open_transaction(_CONCURRENT_WRITE)

    def now(self, sql: Sql, last: Boot) -> Boot:
        """Returns the server's date, which is the only clock that all devices share."""
        [(date,)] = sql.execute("SELECT date_part('epoch', clock_timestamp())")
        return Boot.from_date(date, name="server")

    def stamp(self) -> None:
        """Returns None, because only a query can detect a change."""

    def silence(self) -> float:
        """Returns the seconds for which a query, a connection attempt or a wait for the table locks has lasted."""
        connection = self._connection
        start_time = self._wait_start_time or (connection.query_start_time if connection else None)
        return 0 if start_time is None else time.monotonic() - start_time

    def another(self, waits: bool = True) -> "PostgresStore":
        """Returns a clone, which connects on first use."""
        return PostgresStore(self._dsn, self._space)

    def close(self) -> None:
        """Closes the connection permanently. Later calls raise EdgeReidError."""
        self._is_closed = True
        self._disconnect()

    @contextmanager
    def _open_transaction(self, script: str) -> Iterator[_Connection]:
        """Begins a transaction with `script`, after reconnecting and migrating the schema if needed."""
        with self._commit_or_disconnect():
            try:
                connection, _ = self._begin_transaction_and_check_schema(script, get_current_schema_version())
            except _OutdatedSchemaError:
                self._migrate_schema()
                connection, _ = self._begin_transaction_and_check_schema(script, get_current_schema_version())
            yield connection

    @contextmanager
    def _commit_or_disconnect(self) -> Iterator[None]:
        """Commits the transaction that the block begins, and translates psycopg's errors."""
        if self._is_closed:
            raise EdgeReidError(f"The gallery {self.label} is closed.")
        try:
            try:
                yield
                assert self._connection is not None
                self._connection.commit()
            except BaseException:
                self._disconnect()  # rolls back without blocking
                raise
        except psycopg.DataError as error:  # the values are invalid, so a retry cannot succeed
            raise ValueError(summarize_error(error)) from None
        except psycopg.Error as error:
            raise EdgeReidError(f"Cannot use the gallery {self.label}: {_format_error_with_remedy(error)}") from None

    def _migrate_schema(self) -> None:
        """Applies the pending migrations in one transaction, unless another device has done so."""
        self._disconnect()  # releases the locks of the transaction that found the outdated version
        with self._commit_or_disconnect():
            connection, stored_version = self._begin_transaction_and_check_schema(_MIGRATE, BASELINE.version)
            connection.query_timeout = math.inf  # rewriting a large table can take minutes
            apply_migrations(connection, _DIALECT, stored_version)
        connection.query_timeout = _QUERY_TIMEOUT_S

    def _begin_transaction_and_check_schema(self, script: str, min_version: int) -> tuple[_Connection, int]:
        """Begins a transaction on a complete gallery of `min_version` or later. Returns it and the stored version.

        Every transaction validates, because a restore can replace the tables at any time.
        """
        script = script.format(tables=", ".join(_list_tables(min_version)))
        select_state = _SELECT_STATE.format(indexes=_list_indexes(get_current_schema_version()))
        try:
            connection, state = self._begin_transaction(f"{script}; {select_state}")
        except (psycopg.errors.UndefinedTable, psycopg.errors.UndefinedColumn) as error:
            raise self._diagnose_missing_table_or_column(error, min_version) from None
        if len(state) != 1:
            raise self._build_incomplete_schema_error("the tables format and gallery must have one row each")
        [(version, space, missing_indexes)] = state
        self._check_schema_version_in_range(version, min_version)
        for index in missing_indexes:
            if index in _list_indexes(version):
                raise self._build_incomplete_schema_error(f"the index {index} is missing")
        check_embedding_spaces_match(space, self._space, self.label)
        return connection, version

    def _begin_transaction(self, script: str) -> tuple[_Connection, list[Any]]:
        """Executes `script`, reconnecting if needed. Returns the connection and the script's rows."""
        deadline = time.monotonic() + _LOCK_TIMEOUT_S
        try:
            if self._connection and not self._connection.fork_guard.is_inherited:
                with suppress(psycopg.OperationalError):  # the server may have restarted since the last call
                    return self._connection, self._execute_with_lock_retries(self._connection, script, deadline)
            self._disconnect()
            self._wait_start_time = time.monotonic()
            connection = self._connection = _Connection(self._dsn)
            self._wait_start_time = None
            self._reject_search_path_override(connection)
            connection.execute_script(_SETTINGS)
            self._require_unicode_safe_encoding(connection)
            return connection, self._execute_with_lock_retries(connection, script, deadline)
        finally:
            self._wait_start_time = None

    def _execute_with_lock_retries(self, connection: _Connection, script: str, deadline: float) -> list[Any]:
        while True:
            try:
                return connection.execute_script(script)
            except psycopg.errors.LockNotAvailable as error:
                if time.monotonic() > deadline:
                    raise EdgeReidError(f"Cannot use the gallery {self.label}: {summarize_error(error)}") from None
                self._wait_start_time = self._wait_start_time or time.monotonic()
                connection.execute_script("ROLLBACK")
                time.sleep(_LOCK_RETRY_INTERVAL_S)

    def _reject_search_path_override(self, sql: Sql) -> None:
        for (search_path,) in sql.execute(_SELECT_CLIENT_SEARCH_PATH):
            if search_path.split(",")[0].strip('" ') != "edgereid":
                raise EdgeReidError(
                    f"search_path={search_path} cannot select a gallery in {self.label}: a database holds one gallery, "
                    "in the schema edgereid. Remove search_path from the URL's options or from PGOPTIONS, and use a "
                    "separate database for each gallery."
                )

    def _require_unicode_safe_encoding(self, sql: Sql) -> None:
        [(encoding,)] = sql.execute("SELECT current_setting('server_encoding')")
        if encoding not in ("UTF8", "SQL_ASCII"):  # SQL_ASCII stores bytes unchanged
            raise EdgeReidError(
                f"The database {self.label} has the encoding {encoding}, which cannot represent every name. "
                "Create one with: createdb --encoding UTF8 --locale C --template template0"
            )

    def _check_schema_version_in_range(self, version: int, min_version: int) -> None:
        reject_newer_format_version(version, get_current_schema_version(), self.label)
        if version < min_version:
            raise _OutdatedSchemaError(f"{self.label} has schema version {version}, but {min_version} is required.")

    def _diagnose_missing_table_or_column(self, error: psycopg.Error, min_version: int) -> EdgeReidError:
        """Returns the error for a schema that lacks a table or a column, or raises if its version explains that."""
        assert self._connection is not None
        self._connection.execute_script("ROLLBACK")
        tables = {table for (table,) in self._connection.execute(_SELECT_TABLES)}
        if not tables:
            return EdgeReidError(f"There is no gallery at {self.label}.")
        for (version,) in self._connection.execute("SELECT version FROM format") if "format" in tables else ():
            self._check_schema_version_in_range(version, min_version)
        if isinstance(error, psycopg.errors.UndefinedColumn):
            return self._build_incomplete_schema_error("a column is missing")
        tables = {table for (table,) in self._connection.execute(_SELECT_TABLES)}  # as of that version, or later
        for table in _list_tables(min_version):
            if table not in tables:
                return self._build_incomplete_schema_error(f"the table {table} is missing")
        return _OutdatedSchemaError(f"Another device has migrated or restored {self.label} meanwhile. Try again.")

    def _build_incomplete_schema_error(self, reason: str) -> EdgeReidError:
        return EdgeReidError(
            f"The schema edgereid of {self.label} is not an edgereid gallery, or is partly restored: {reason}. "
            "Wait for the restore to finish, or repeat it."
        )

    def _disconnect(self) -> None:
        connection, self._connection = self._connection, None
        if connection:
            connection.close()


def _list_tables(version: int) -> list[str]:
    return ["format", *(table for step in MIGRATIONS if step.version <= version for table in step.tables)]


def _list_indexes(version: int) -> list[str]:
    """Returns the index names of a schema version, including those that PostgreSQL creates for constraints."""
    names = ["people_name_key"]
    for migration in MIGRATIONS:
        if migration.version <= version:
            names += [f"{table}_pkey" for table, columns in migration.tables.items() if "PRIMARY KEY" in columns]
            names += [statement.partition(" ON ")[0].split()[-1] for statement in migration.indexes]
    return names


def _format_error_with_remedy(error: psycopg.Error) -> str:
    reason = summarize_error(error)
    remedy = next((remedy for pattern, remedy in _REMEDIES.items() if re.search(pattern, reason)), None)
    return f"{reason.rstrip('.')}. {remedy}" if remedy else reason
