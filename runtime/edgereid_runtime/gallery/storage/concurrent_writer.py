"""Lets writers of different identities run in parallel on a server.

A concurrent writer takes its locks in this order, so writers cannot deadlock:

1. The gallery's write lock, in shared mode. Every other writer takes it exclusively.
2. Its session's row, so that the retry of a batch waits for an earlier attempt.
3. Its identities' rows, by id. Each also protects that identity's templates, crops, aliases, tracklets and visits.
4. The archived counts that it increments, by key.
5. The change log's lock, in the request that commits. So change numbers follow commit order, and no reader misses one.
"""

import secrets
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from edgereid_runtime.gallery.storage.clock import should_persist_boot
from edgereid_runtime.gallery.storage.schema import IDENTITY_COLUMNS, IdentityRow
from edgereid_runtime.gallery.storage.store import ConcurrentSql, ConcurrentStore, Store
from edgereid_runtime.gallery.storage.writer import CHANGE_COLUMNS, Writer, write_transaction

_MAX_PURGED_IDENTITIES = 1000  # in one transaction, so that its row locks are brief
# The identities that the given ids and tracklet keys refer to
_FROM_IDENTITIES_IN_SCOPE = """FROM people WHERE id = ANY(?::bigint[]
    || ARRAY(SELECT person FROM aliases WHERE id = ANY(?::bigint[]))
    || ARRAY(SELECT person FROM tracklets WHERE id = ANY(?::bigint[])))"""


class WriteScope(NamedTuple):
    """Declares what a transaction modifies, beside expired identities and the statistics of its own cameras.

    Attributes:
        client_id: The sync session whose progress it stores, or None.
        identity_ids: The identities that it modifies, which may have been merged or deleted.
        tracklet_keys: The tracklets that it stores or deletes.
        first_template_id: The first of the reserved ids that it gives to new templates.
    """

    client_id: int | None = None
    identity_ids: Collection[int] = ()
    tracklet_keys: Collection[int] = ()
    first_template_id: int = 0


class ConcurrentWriter(Writer):
    """Modifies only the rows of one `WriteScope`, and no counter."""

    sql: ConcurrentSql

    def try_lock_scope(self, scope: WriteScope) -> bool:
        """Locks the rows of `scope`. Returns False if the transaction needs the exclusive lock instead."""
        has_expired_templates = self.clock.needs_purge(self._reader.earliest_template_expiry)
        if has_expired_templates or should_persist_boot(self.clock.now, self.clock.persisted_boots[-1]):
            return False
        self.next_template_id = scope.first_template_id
        if scope.client_id is not None:
            self.sql.execute("SELECT FROM links WHERE id = ? FOR UPDATE", [scope.client_id])
        if not (scope.identity_ids or scope.tracklet_keys):
            return True
        arrays = [_format_array(ids) for ids in (scope.identity_ids, scope.identity_ids, scope.tracklet_keys)]
        rows = self.sql.execute(f"SELECT {IDENTITY_COLUMNS} {_FROM_IDENTITIES_IN_SCOPE} ORDER BY id FOR UPDATE", arrays)
        self._identity_cache = {row.id: row for row in map(IdentityRow._make, rows)}
        # During the wait for a lock, another writer may have merged an identity into one that is not locked.
        required_rows = self.sql.execute(f"SELECT id {_FROM_IDENTITIES_IN_SCOPE}", arrays)
        return all(identity_id in self._identity_cache for (identity_id,) in required_rows)

    def purge_expired(self, delay_s: float = 0) -> None:
        """Deletes the expired identities that no other writer has locked."""
        if self._reader.needs_purge_after(delay_s):
            select = f"""SELECT id, expires FROM people WHERE expires <= ? ORDER BY expires
                LIMIT {_MAX_PURGED_IDENTITIES} FOR UPDATE SKIP LOCKED"""
            expiries = dict(self.sql.execute(select, [self.clock.now.time]))
            if expiries and min(expiries.values()) + delay_s <= self.clock.now.time:  # else another writer is purging
                self.delete_identities(expiries)

    def _flush_counters_and_change_log(self) -> None:
        if self._changes:
            arrays = ", ".join(f"'{_format_array(column)}'::bigint[]" for column in zip(*self._changes, strict=True))
            last_number = "(SELECT coalesce(max(number), 0) FROM changes)"
            self.sql.execute_in_commit_order(
                f"""INSERT INTO changes ({CHANGE_COLUMNS})
                SELECT {last_number} + ordinality, {secrets.randbits(63)}, link, person, view_id
                FROM unnest({arrays}) WITH ORDINALITY AS new (link, person, view_id)"""
            )
            # It deletes as many rows as it has inserted, so that the index scan skips the rows deleted earlier.
            last_trimmed = f"{last_number} - {self._max_change_log_rows}"
            self.sql.execute_in_commit_order(
                f"""DELETE FROM changes
                WHERE number > {last_trimmed} - {len(self._changes)} AND number <= {last_trimmed}"""
            )


@contextmanager
def scoped_write_transaction(store: Store, scope: WriteScope | None) -> Iterator[Writer]:
    """Yields a writer that does not purge first. It is concurrent if `scope` is given and the store allows it."""
    if scope is not None and isinstance(store, ConcurrentStore):
        with store.concurrent_transaction() as sql:
            if (concurrent_writer := ConcurrentWriter(store, sql)).try_lock_scope(scope):
                yield concurrent_writer
                concurrent_writer.flush()
                return
    with write_transaction(store, purges_first=False) as writer:
        yield writer


def _format_array(ids: Iterable[int | None]) -> str:
    """Returns a PostgreSQL array literal."""
    return "{" + ",".join("NULL" if id_ is None else str(int(id_)) for id_ in ids) + "}"
