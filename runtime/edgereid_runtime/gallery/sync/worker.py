"""Runs a sync client's transactions on a background thread.

The thread repeats a sync cycle, in one of these states:

- Online: each cycle commits the oldest batch if it is due, purges expired rows, reserves ids if few are left, and
  fetches changes.
- Offline: the store has failed, timed out or is locked. No caller waits for it, and the write queue grows.
- Catching up: the store is online again. Purging waits until the old batches are committed, as they may extend a TTL.
- Restarting: the store has lost committed writes, as after a restore. A new session begins with a snapshot.
- Closed: the thread commits what it can, and releases the unused ids.
"""

import logging
import threading
import time
from collections.abc import Hashable
from contextlib import closing, suppress

from edgereid_runtime.errors import EdgeReidError, summarize_error
from edgereid_runtime.gallery.storage.concurrent_writer import scoped_write_transaction
from edgereid_runtime.gallery.storage.reader import read_transaction
from edgereid_runtime.gallery.storage.store import Store
from edgereid_runtime.gallery.storage.writer import Writer, write_transaction
from edgereid_runtime.gallery.sync.mutations import apply_mutations
from edgereid_runtime.gallery.sync.session import Session
from edgereid_runtime.gallery.sync.write_queue import Batch

_FILE_ID_BLOCK_SIZE = 64
_SERVER_ID_BLOCK_SIZE = 10_000
_TEMPLATE_ID_BLOCK_SIZE = 2**30
_SERVER_PURGE_DELAY_S = 1  # so that all devices together purge once a second. Reads exclude expired rows at once.
_POLL_INTERVAL_S = 0.2
_OFFLINE_TIMEOUT_S = 1
_CATCH_UP_BATCH_AGE_S = 1  # an older batch was delayed by an outage
_log = logging.getLogger("edgereid")


class SyncWorker:
    """Commits a session's write queue and fills its change buffer, and tracks whether the store is online.

    The constructor runs the first cycle on `store`, and then starts the thread on a connection of its own.

    Attributes:
        condition: The lock of the session and of the offline state. It is never held during a query.
        wake_event: Starts the next cycle at once, and makes it commit a batch that is not due yet.
        change_token: The store's change token at the last fetch.
        last_error: The message of the failure that keeps the store offline, or "".
        is_writing: Whether the current cycle commits a batch.
        is_closed: Setting it makes the thread commit the queue and end.
    """

    def __init__(self, store: Store) -> None:
        self._label, self._is_remote = store.label, store.is_remote
        self._id_block_size = _SERVER_ID_BLOCK_SIZE if store.is_remote else _FILE_ID_BLOCK_SIZE
        self._purge_delay_s = _SERVER_PURGE_DELAY_S if store.is_remote else 0
        self._min_next_id = 0  # the highest id counter seen, since a restored backup has a lower one
        self._cycle_start: float | None = None
        self.condition, self.wake_event = threading.Condition(), threading.Event()
        self.session = Session(accepts_mutations=True)
        self.change_token: Hashable = None
        self.last_error = ""
        self.is_writing = self.is_offline = self.is_closed = self.keeps_crops = False
        with suppress(EdgeReidError):  # a full or read-only disk must not prevent reading
            self._commit_batch(store, self.session, None)
        self.fetch_changes(store)
        self._store = store.another()
        self.thread = threading.Thread(target=self._run_sync_loop, name="edgereid-gallery", daemon=True)
        self.thread.start()

    def needs_more_reserved_ids(self, session: Session) -> bool:
        """Returns whether half a block of reserved ids or less is left."""
        return len(session.free_ids) <= self._id_block_size // 2

    def fetch_changes(self, store: Store) -> bool:
        """Fills the change buffer through `store`, on the calling thread. Returns whether a purge is due."""
        while True:
            with self.condition:
                session = self.session
                generation, committed = session.change_buffer.generation, session.committed
            change_token = store.stamp()
            with read_transaction(store) as reader:
                self._advance_min_next_id(reader.next_identity_id)
                if session.read_progress(reader.sql).is_behind(committed):
                    self._restart_session(session)
                elif session.change_buffer.fetch_changes(reader, generation, committed.sequence):
                    self.keeps_crops, self.change_token = reader.keeps_crops, change_token
                    return reader.needs_purge_after(self._purge_delay_s)

    def has_timed_out(self) -> bool:
        """Returns whether a server's query or a file's write has exceeded the offline timeout. It needs no lock."""
        if self._is_remote:
            return self._store.silence() > _OFFLINE_TIMEOUT_S
        start, session = self._cycle_start, self.session
        is_write_pending = bool(session.write_queue.batches) or not session.free_ids
        return is_write_pending and start is not None and time.monotonic() - start > _OFFLINE_TIMEOUT_S

    def refresh_offline_state(self) -> bool:
        """Marks the store as offline if it has timed out, and returns `is_offline`."""
        with self.condition:
            if self.has_timed_out():
                symptom = "does not answer" if self._is_remote else "is locked or slow"
                self._set_offline(f"The gallery {self._label} {symptom}.")
            return self.is_offline

    def _set_offline(self, reason: str) -> None:
        if not self.is_offline:
            self.is_offline = True
            self.session.change_buffer.clear_template_cache()
            _log.warning("%s Recognition continues from memory, and its changes are queued.", reason)

    def _advance_min_next_id(self, next_id: int) -> None:
        with self.condition:
            self._min_next_id = max(self._min_next_id, next_id)

    def _restart_session(self, session: Session) -> None:
        """Replaces a session whose writes the store has lost, since its ids may now belong to other identities."""
        with self.condition:
            if session is self.session:
                self.session = Session(accepts_mutations=False)
                self.wake_event.set()
                self.condition.notify_all()

    def _run_sync_loop(self) -> None:
        with closing(self._store):
            while not self.is_closed:
                if is_woken := self.wake_event.wait(_POLL_INTERVAL_S):
                    self.wake_event.clear()
                if self._run_sync_cycle(commits=is_woken or not self._is_remote or self._is_commit_due()):
                    while self._is_commit_due() and self._run_sync_cycle():
                        pass
            while self.session.write_queue.batches and self._run_sync_cycle():
                pass
            with suppress(EdgeReidError):
                if not self.session.write_queue.batches:
                    self._end_session(self.session)

    def _is_commit_due(self) -> bool:
        with self.condition:
            return self.session.write_queue.is_commit_due()

    def _run_sync_cycle(self, commits: bool = True) -> bool:
        """Commits the oldest batch if `commits`, fetches changes and updates the offline state. True means success."""
        with self.condition:
            session, self._cycle_start = self.session, time.monotonic()
            if batch := next(iter(session.write_queue.batches), None) if commits else None:
                batch.is_in_flight = self.is_writing = True
        error_message = self._commit_and_fetch(session, batch)
        with self.condition:
            self._cycle_start, self.is_writing, session.synced_sequence = None, False, session.committed.sequence
            if error_message:
                self.last_error = error_message.rstrip(".") + "."
                self._set_offline(self.last_error)
            elif self.is_offline:
                self.is_offline, self.last_error = False, ""
                _log.warning("The gallery %s is back online.", self._label)
            self.condition.notify_all()
        return not error_message

    def _commit_and_fetch(self, session: Session, batch: Batch | None) -> str:
        """Runs the transactions of one cycle. Returns the first error's message, or "" on success."""
        store, error_message = self._store, ""
        try:
            try:
                if batch or self.needs_more_reserved_ids(session):
                    self._commit_batch(store, session, batch)
            except EdgeReidError as error:
                if self._is_remote:
                    raise
                error_message = str(error)  # an unwritable file can still be read
            if self.fetch_changes(store) and not error_message:
                self._commit_batch(store, session, None)
                self.fetch_changes(store)
        except EdgeReidError as error:
            return error_message or str(error)
        except Exception as error:
            if not batch or batch.sequence <= session.committed.sequence:
                return f"The gallery {self._label} is damaged: {summarize_error(error)}"
            # Retrying an invalid batch would block all later ones.
            _log.exception("The gallery %s rejected a batch of changes. The queued changes are lost.", self._label)
            self._restart_session(session)
        return error_message

    def _commit_batch(self, store: Store, session: Session, batch: Batch | None) -> None:
        """Applies `batch` unless an earlier attempt did, purges expired rows, and reserves ids, in one transaction."""
        reserves_ids = self.needs_more_reserved_ids(session)
        scope = None if reserves_ids else session.allocate_write_scope(batch.mutations.values() if batch else ())
        with scoped_write_transaction(store, scope) as writer:
            progress = session.read_progress(writer.sql)
            if progress.is_behind(session.committed):
                self._restart_session(session)
                return
            if batch and batch.sequence > progress.sequence:
                writer.client_id = session.client_id
                apply_mutations(writer, batch.iter_mutations_with_ages())
                writer.client_id = None
                progress = progress._replace(sequence=batch.sequence)
            if not self._has_outage_backlog(session, progress.sequence):
                writer.purge_expired(self._purge_delay_s)
            reserved_ids = self._reserve_ids(writer) if reserves_ids else range(0)
            template_ids = self._reserve_template_ids(writer) if reserves_ids and self._is_remote else range(0)
            if reserved_ids:
                progress = progress._replace(reserved_id_end=reserved_ids.stop)
            session.save_progress(writer.sql, progress)
        with self.condition:
            session.committed = progress
            session.free_ids.extend(reserved_ids)
            session.free_template_ids = template_ids or session.free_template_ids
            self._advance_min_next_id(reserved_ids.stop)
            if batch:
                session.write_queue.remove_batch(batch)
            self.condition.notify_all()

    def _has_outage_backlog(self, session: Session, committed_sequence: int) -> bool:
        """Returns whether an outage has delayed a queued batch. A busy client always has recent batches queued."""
        with self.condition:
            oldest = next((batch for batch in session.write_queue.batches if batch.sequence > committed_sequence), None)
            return oldest is not None and time.monotonic() - oldest.created_at > _CATCH_UP_BATCH_AGE_S

    def _reserve_ids(self, writer: Writer) -> range:
        first_id = max(writer.next_identity_id, self._min_next_id)
        writer.next_identity_id = first_id + self._id_block_size
        return range(first_id, writer.next_identity_id)

    def _reserve_template_ids(self, writer: Writer) -> range:
        writer.next_template_id += _TEMPLATE_ID_BLOCK_SIZE
        return range(writer.next_template_id - _TEMPLATE_ID_BLOCK_SIZE, writer.next_template_id)

    def _end_session(self, session: Session) -> None:
        """Releases the unused ids if no other client has reserved later ones, and deletes the session's row."""
        if not session.committed.reserved_id_end:
            return
        with write_transaction(self._store) as writer:
            if session.read_progress(writer.sql).reserved_id_end == session.committed.reserved_id_end:
                while session.free_ids and session.free_ids[-1] == writer.next_identity_id - 1:
                    writer.next_identity_id = session.free_ids.pop()
            session.delete_progress(writer.sql)
