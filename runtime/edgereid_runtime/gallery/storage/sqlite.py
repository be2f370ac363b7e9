"""Implements `Store` on a SQLite file, and in memory."""

import logging
import os
import sqlite3
import threading
import time
from collections.abc import Hashable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from edgereid_runtime.errors import EdgeReidError
from edgereid_runtime.formats.manifest import reject_newer_format_version
from edgereid_runtime.gallery.storage.clock import Boot, get_current_boot
from edgereid_runtime.gallery.storage.migrations import (
    BASELINE,
    MIGRATIONS,
    Dialect,
    apply_migrations,
    create_schema,
    get_current_schema_version,
)
from edgereid_runtime.gallery.storage.schema import check_embedding_spaces_match, read_embedding_space
from edgereid_runtime.gallery.storage.sqlite_legacy import create_compatibility_views, upgrade_legacy_file
from edgereid_runtime.gallery.storage.sqlite_scrub import ALL_PAGES, ModifiedPages, read_modified_pages, scrub_pages
from edgereid_runtime.gallery.storage.store import Sql
from edgereid_runtime.system.fork import defer_fork

_DIALECT = Dialect("INTEGER", "BLOB", "PRAGMA user_version = {version}")
_APPLICATION_ID = int.from_bytes(b"erid", "big")
_BUSY_TIMEOUT_S = 30
_FILE_TIME_RESOLUTION_NS = 12_000_000  # two writes within one kernel tick can get the same timestamp
_log = logging.getLogger("edgereid")


class _FileState(NamedTuple):
    """Identifies a file's content, and the process that observed it."""

    inode: int
    process_id: int
    size: int
    mtime_ns: int
    ctime_ns: int


class SqliteStore:
    """Implements `Store` on one file. If `space` is given, it refuses a file of another embedding space.

    If the file at `path` is overwritten or replaced, the next transaction uses the new one. A file of an older version
    is migrated by its first write. Until then, reads emulate the current schema, so they work on a read-only disk.
    """

    is_remote = False

    def __init__(self, path: Path, space: str | None = None, waits: bool = True, is_temporary: bool = False) -> None:
        self.label, self._path, self._space = str(path), path.absolute(), space
        self._busy_timeout, self._is_temporary = _BUSY_TIMEOUT_S if waits else 0, is_temporary
        self._database = _connect_in_memory()  # a placeholder until the first call connects
        self._connected_state: _FileState | None = None  # for which `_database` is valid
        self._emulation: sqlite3.Connection | None = None  # presents an outdated file at the current version
        self._emulated_data_version = 0
        self._scrubbed_file: tuple[int, int] | None = None  # its inode and schema version, once all pages are scrubbed
        self._is_closed = False

    def create_if_missing(self, space: str) -> None:
        """Creates a gallery, readable by its owner only, if the file is missing or has no tables."""
        with self._translate_errors("open"):
            if not self._path.exists():  # SQLite gives the journal the same permissions
                os.close(os.open(self._path, os.O_CREAT | os.O_WRONLY, 0o600))
        with defer_fork(), self._translate_errors():
            self._connect()
            if self._has_empty_schema():
                with self._database as database:
                    database.execute("BEGIN IMMEDIATE")
                    if self._has_empty_schema():  # unless another process created it before the lock was acquired
                        self._path.chmod(0o600)
                        create_schema(database, _DIALECT, space)
                        database.execute(f"PRAGMA application_id = {_APPLICATION_ID}")

    @contextmanager
    def transaction(self, write: bool = False) -> Iterator[Sql]:
        """Opens a transaction on the file that is currently at the path."""
        # SQLite records a file's locks per process, so a child that inherited one could never lock that file.
        with defer_fork(), self._translate_errors():
            state = self._get_file_state()
            # SQLite detects neither `mv` nor every `cp`, so any change of the file or the process reconnects.
            needs_reconnect = state != self._connected_state or (
                self._emulation is not None
                and (write or self._emulated_data_version != self._read_pragma("data_version"))
            )
            if needs_reconnect:
                self._connect()
            if write:
                self._disable_wal_and_auto_vacuum()
            with self._database as database:  # commits, or rolls back
                database.execute("BEGIN IMMEDIATE" if write else "BEGIN")
                # Another process may have migrated the file while this one waited for the lock.
                if needs_reconnect or not (
                    self._emulation or self._read_pragma("user_version") == get_current_schema_version()
                ):
                    self._validate_and_migrate_schema(write)
                yield self._emulation or database
                is_wal = self._is_wal()
                pages = read_modified_pages(database) if write else None
            if pages:
                self._erase_stale_row_copies(state.inode, pages, is_wal)
            self._connected_state = self._touch_file(state) if write else state
            if is_wal:  # an open connection would prevent other connections from leaving WAL mode
                self._disconnect()

    def now(self, sql: Sql, last: Boot) -> Boot:
        """Returns the current state of this machine's clocks."""
        return get_current_boot(last)

    def stamp(self) -> Hashable:
        """Returns the file's size and timestamps, or a unique object if they are too recent to reveal a change."""
        try:
            state = self._get_file_state()
        except (EdgeReidError, OSError):
            return "missing"
        is_recent = abs(time.time_ns() - state.ctime_ns) <= _FILE_TIME_RESOLUTION_NS
        return object() if is_recent and state.mtime_ns == state.ctime_ns else state

    def silence(self) -> float:
        """Returns 0, because there is no server."""
        return 0

    def another(self, waits: bool = True) -> "SqliteStore":
        """Returns a clone with its own connection to the file."""
        clone = SqliteStore(self._path, self._space, waits)
        clone.label, clone._scrubbed_file = self.label, self._scrubbed_file
        return clone

    def close(self) -> None:
        """Closes the connection permanently. Later calls raise EdgeReidError."""
        self._is_closed = True
        with defer_fork():
            self._disconnect()

    def _get_file_state(self) -> _FileState:
        if self._is_closed:
            raise EdgeReidError(f"The gallery {self.label} is closed.")
        try:
            status = self._path.stat()
        except FileNotFoundError:
            raise EdgeReidError(f"There is no gallery at {self.label}.") from None
        return _FileState(status.st_ino, os.getpid(), status.st_size, status.st_mtime_ns, status.st_ctime_ns)

    def _touch_file(self, state_before_write: _FileState) -> _FileState:
        """Sets a nanosecond mtime, so that any later write changes it. Returns the state valid for this connection."""
        with suppress(OSError, EdgeReidError):  # only the file's owner may set it
            os.utime(self._path, ns=(time.time_ns(),) * 2)
            if (state := self._get_file_state()).inode == state_before_write.inode:
                return state
        return state_before_write

    def _validate_and_migrate_schema(self, write: bool) -> None:
        """Validates the file. If its version is outdated, a write migrates it and a read emulates the migration."""
        if self._read_pragma("application_id") != _APPLICATION_ID:
            raise EdgeReidError(f"{self.label} is not an edgereid gallery.")
        version = self._read_pragma("user_version")
        reject_newer_format_version(version, get_current_schema_version(), Path(self.label))
        if version < get_current_schema_version():
            mtime = self._path.stat().st_mtime
            if write:
                _migrate_database(self._database, version, mtime)
            else:
                self._emulation = _emulate_current_schema(self._database, version, mtime)
                self._emulated_data_version = self._read_pragma("data_version")
        check_embedding_spaces_match(read_embedding_space(self._emulation or self._database), self._space, self.label)

    def _disable_wal_and_auto_vacuum(self) -> None:
        """Reverts WAL mode and auto-vacuum, which another program may have set, and which prevent scrubbing."""
        if self._read_pragma("application_id") != _APPLICATION_ID:
            return
        with suppress(sqlite3.OperationalError):  # another program has the file open in WAL mode
            if self._is_wal() or self._read_pragma("auto_vacuum"):
                for statement in ("PRAGMA journal_mode = DELETE", "PRAGMA auto_vacuum = NONE", "VACUUM"):
                    self._database.execute(statement)

    def _erase_stale_row_copies(self, inode: int, pages: ModifiedPages, is_wal: bool) -> None:
        """Overwrites the stale copies of rows that a commit left. It never raises, because the commit succeeded."""
        scrubbed_file, self._scrubbed_file = self._scrubbed_file, None
        try:
            # The first write scrubs every page, because an earlier writer may have crashed or may not scrub. So does
            # the first after a VACUUM, which increments the schema version.
            file = inode, self._read_pragma("schema_version")
            if is_wal:  # pages cannot be scrubbed under a WAL, so only a rewrite removes every copy
                self._database.execute("VACUUM")
                if self._database.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()[0]:
                    raise sqlite3.OperationalError("another program holds a read transaction")
            elif scrub_pages(self._database, inode, pages if file == scrubbed_file else ALL_PAGES):
                self._scrubbed_file = file
        except (sqlite3.Error, OSError) as error:
            _log.warning("Erased data can remain in the gallery %s until its next write: %s", self.label, error)

    def _connect(self) -> None:
        self._disconnect()
        # mode=rw never creates a file, and opens a write-protected one read-only.
        uri = f"{self._path.as_uri()}?mode=rw"
        self._database = sqlite3.connect(
            uri, timeout=self._busy_timeout, isolation_level=None, check_same_thread=False, uri=True
        )
        # Deleted rows are overwritten. The rollback journal is unlinked at each commit; a WAL would retain them.
        self._database.execute("PRAGMA secure_delete = ON")
        self._database.execute("PRAGMA synchronous = EXTRA")
        self._database.execute("PRAGMA temp_store = MEMORY")
        if self._is_temporary:  # it is discarded after a crash, which would leave its journal behind
            self._database.execute("PRAGMA journal_mode = MEMORY")

    def _disconnect(self) -> None:
        self._database.close()
        if self._emulation:
            self._emulation.close()
        self._connected_state = self._emulation = None

    def _is_wal(self) -> bool:
        return bool(self._database.execute("PRAGMA main.journal_mode").fetchone()[0] == "wal")

    def _has_empty_schema(self) -> bool:
        return self._database.execute("SELECT 1 FROM sqlite_master").fetchone() is None

    def _read_pragma(self, name: str) -> int:
        value: int = self._database.execute(f"PRAGMA {name}").fetchone()[0]
        return value

    @contextmanager
    def _translate_errors(self, verb: str = "use") -> Iterator[None]:
        try:
            yield
        except (sqlite3.Error, OSError) as error:
            raise EdgeReidError(f"Cannot {verb} the gallery {self.label}: {error}") from error


class MemoryStore:
    """Implements `Store` in memory. Its clones share one connection, which is locked and reference-counted."""

    label, is_remote = "in memory", False

    def __init__(self, space: str) -> None:
        self._database = _connect_in_memory()
        self._lock, self._reference_count = threading.Lock(), 1
        create_schema(self._database, _DIALECT, space)

    @contextmanager
    def transaction(self, write: bool = False) -> Iterator[Sql]:
        """Opens a transaction, waiting for any other thread's to end."""
        with defer_fork(), self._lock:
            if not self._reference_count:
                raise EdgeReidError("The gallery is closed.")
            with self._database as database:
                database.execute("BEGIN")
                yield database

    def now(self, sql: Sql, last: Boot) -> Boot:
        """Returns the current state of this machine's clocks."""
        return get_current_boot(last)

    def stamp(self) -> None:
        """Returns None, because no other process can change it."""

    def silence(self) -> float:
        """Returns 0, because there is no server."""
        return 0

    def another(self, waits: bool = True) -> "MemoryStore":
        """Increments the reference count, and returns the same store."""
        with defer_fork(), self._lock:
            self._reference_count += 1
        return self

    def close(self) -> None:
        """Decrements the reference count, and frees the database at 0."""
        with defer_fork(), self._lock:
            self._reference_count -= 1
            if not self._reference_count:
                self._database.close()


def _connect_in_memory() -> sqlite3.Connection:
    database = sqlite3.connect(":memory:", isolation_level=None, check_same_thread=False)
    database.execute("PRAGMA temp_store = MEMORY")
    return database


def _migrate_database(database: sqlite3.Connection, version: int, mtime: float) -> None:
    if version < BASELINE.version:
        upgrade_legacy_file(database, _DIALECT, version, mtime)
    apply_migrations(database, _DIALECT, max(version, BASELINE.version))


def _emulate_current_schema(database: sqlite3.Connection, version: int, mtime: float) -> sqlite3.Connection:
    """Returns a connection that reads an outdated file at the current version, without modifying the file."""
    pending = [migration for migration in MIGRATIONS if migration.version > max(version, BASELINE.version)]
    if not any(migration.transform for migration in pending):  # temporary tables suffice, so no vector is copied
        if version < BASELINE.version:
            create_compatibility_views(database, _DIALECT, version, mtime)
        for migration in pending:
            for table, columns in migration.tables.items():
                database.execute(f"CREATE TEMP TABLE {table} ({_DIALECT.substitute_column_types(columns)})")
        return database
    copy = _connect_in_memory()
    try:
        database.backup(copy)
        _migrate_database(copy, version, mtime)
    except BaseException:
        copy.close()
        raise
    return copy
