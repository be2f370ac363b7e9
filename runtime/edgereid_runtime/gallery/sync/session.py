"""Holds a client's state for one history of a gallery, and its row in the table `links`."""

import secrets
from collections import deque
from collections.abc import Collection
from typing import NamedTuple

from edgereid_runtime.gallery.storage.concurrent_writer import WriteScope
from edgereid_runtime.gallery.storage.store import Sql
from edgereid_runtime.gallery.sync.change_buffer import ChangeBuffer
from edgereid_runtime.gallery.sync.mutations import (
    DeleteCameraStatistics,
    DeleteVisit,
    Mutation,
    PutVisit,
    get_affected_identity_ids,
)
from edgereid_runtime.gallery.sync.write_queue import WriteQueue


class Progress(NamedTuple):
    """Records what a store has committed for one session, which makes retries idempotent and reveals a restore.

    Attributes:
        sequence: The sequence number of the last committed batch.
        reserved_id_end: The exclusive end of the last reserved block of identity ids.
    """

    sequence: int = 0
    reserved_id_end: int = 0

    def is_behind(self, expected: "Progress") -> bool:
        """Returns whether this progress lacks a batch or a reservation that `expected` includes."""
        return self.sequence < expected.sequence or self.reserved_id_end < expected.reserved_id_end


class Session:
    """Holds the state that becomes invalid when the gallery is replaced or restored from a backup.

    Each call of `enqueue_mutations` gets the next sequence number. That number is first *enqueued*, then *committed*,
    and then *synced*, once the changes up to its commit have been fetched too.

    Attributes:
        client_id: A random id, which marks the session's rows in the tables `links` and `changes`.
        free_ids: The identity ids that are reserved and not yet allocated.
        free_template_ids: The template ids that are reserved for concurrent transactions and not yet allocated.
        committed: The progress that the store has acknowledged.
        last_create_sequence: The last sequence number that includes a `CreateIdentity`.
        accepts_mutations: False after a restart until the caller has polled a snapshot, as its ids are stale.
    """

    def __init__(self, accepts_mutations: bool) -> None:
        self.client_id = secrets.randbits(63)
        self.change_buffer, self.write_queue = ChangeBuffer(self.client_id), WriteQueue()
        self.free_ids: deque[int] = deque()
        self.free_template_ids = range(0)
        self.committed = Progress()
        self.enqueued_sequence = self.synced_sequence = self.last_create_sequence = 0
        self.accepts_mutations = accepts_mutations

    def has_uncommitted_identities(self) -> bool:
        """Returns whether a `CreateIdentity` is still in the write queue."""
        return self.committed.sequence < self.last_create_sequence

    def allocate_write_scope(self, mutations: Collection[Mutation]) -> WriteScope | None:
        """Returns the scope of one attempt to commit `mutations`, or None if they need an exclusive transaction.

        Each attempt gets its own template ids, since one whose response is lost may have committed.
        """
        template_ids = self.free_template_ids
        # The statistics of another device's camera may be deleted, and no identity's lock protects them.
        if len(template_ids) <= len(mutations) or any(isinstance(item, DeleteCameraStatistics) for item in mutations):
            return None
        self.free_template_ids = template_ids[len(mutations) :]
        identity_ids = {identity_id for mutation in mutations for identity_id in get_affected_identity_ids(mutation)}
        identity_ids.update(mutation.identity_id for mutation in mutations if isinstance(mutation, PutVisit))
        tracklet_keys = {mutation.key for mutation in mutations if isinstance(mutation, PutVisit | DeleteVisit)}
        return WriteScope(self.client_id, identity_ids, tracklet_keys, template_ids.start)

    def read_progress(self, sql: Sql) -> Progress:
        """Returns the stored progress, which is zero if the session has no row."""
        rows = sql.execute("SELECT batch, reserved FROM links WHERE id = ?", [self.client_id])
        return next(map(Progress._make, rows), Progress())

    def save_progress(self, sql: Sql, progress: Progress) -> None:
        """Inserts or updates the session's row."""
        sql.execute(
            """INSERT INTO links (id, batch, reserved) VALUES (?, ?, ?)
            ON CONFLICT (id) DO UPDATE SET batch = excluded.batch, reserved = excluded.reserved""",
            [self.client_id, progress.sequence, progress.reserved_id_end],
        )

    def delete_progress(self, sql: Sql) -> None:
        """Deletes the session's row."""
        sql.execute("DELETE FROM links WHERE id = ?", [self.client_id])
