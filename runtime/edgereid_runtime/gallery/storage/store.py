"""Defines the protocols that a gallery's database backend implements."""

from collections.abc import Hashable, Iterable, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol, runtime_checkable

from edgereid_runtime.gallery.storage.clock import Boot


class Sql(Protocol):
    """Executes statements in one transaction, in the SQL common to SQLite and PostgreSQL, with `?` placeholders."""

    def execute(self, statement: str, values: Sequence[Any] = (), /) -> Iterable[Any]:
        """Executes a statement, and returns its rows."""

    def executemany(self, statement: str, rows: Iterable[Sequence[Any]], /) -> object:
        """Executes an INSERT once for each row of values. The rows have distinct keys."""


@runtime_checkable
class Store(Protocol):
    """Provides transactions on a gallery's tables at the current schema version. It is not thread-safe.

    Users may implement this protocol, so its member names are stable.

    Attributes:
        label: Its name in messages, without any password.
        is_remote: Whether it is on a server, which can be offline.
    """

    label: str
    is_remote: bool

    def transaction(self, write: bool = False) -> AbstractContextManager[Sql]:
        """Opens a transaction on a consistent snapshot. Writers are serialized. Failures raise EdgeReidError."""

    def now(self, sql: Sql, last: Boot) -> Boot:
        """Returns the current clock state, continued from `last`, the most recently persisted one."""

    def stamp(self) -> Hashable:
        """Returns, without blocking, a token that differs after any change, or None if only a query can detect one."""

    def silence(self) -> float:
        """Returns the seconds for which a server request has been pending, or 0. It is thread-safe."""

    def another(self, waits: bool = True) -> "Store":
        """Returns a clone for another thread. With `waits=False`, the clone raises instead of waiting for a lock."""

    def close(self) -> None:
        """Closes the connection permanently."""


class ConcurrentSql(Sql, Protocol):
    """Executes PostgreSQL statements in a write transaction that runs in parallel with others."""

    def execute_in_commit_order(self, statement: str, /) -> None:
        """Defers a statement until the commit. It then runs under a lock that no other writer holds or bypasses."""


@runtime_checkable
class ConcurrentStore(Protocol):
    """Extends a `Store` with parallel writers, which concurrent_writer.py describes."""

    def concurrent_transaction(self) -> AbstractContextManager[ConcurrentSql]:
        """Opens a write transaction that excludes only those of `Store.transaction`, and reads committed rows."""
