"""Gives a recognizer access to its gallery, so that no frame waits for a failed disk or network."""

import time
from collections.abc import Callable, Sequence
from contextlib import suppress

from edgereid_runtime.errors import EdgeReidError
from edgereid_runtime.gallery.storage.store import Store
from edgereid_runtime.gallery.sync.change_buffer import ChangeSet
from edgereid_runtime.gallery.sync.mutations import CreateIdentity, Mutation, get_affected_identity_ids
from edgereid_runtime.gallery.sync.worker import SyncWorker

_COMMIT_WAIT_TIMEOUT_S = 0.025
_OFFLINE_CHECK_INTERVAL_S = 0.025
_SERVER_CLOSE_TIMEOUT_S = 5


class SyncClient:
    """Enqueues mutations, allocates identity ids and polls for changes. A `SyncWorker` runs the transactions."""

    def __init__(self, store: Store) -> None:
        self._label, self._is_remote = store.label, store.is_remote
        self._worker = SyncWorker(store)
        self._poll_store = store.another(waits=False)

    @property
    def keeps_crops(self) -> bool:
        """Whether the gallery stored crops at the last fetch."""
        return self._worker.keeps_crops

    @property
    def is_offline(self) -> bool:
        """Whether the store has failed or timed out, so that mutations stay in the write queue."""
        return self._worker.is_offline

    @property
    def is_closed(self) -> bool:
        """Whether `close` or `request_shutdown` has been called."""
        return self._worker.is_closed

    def allocate_id(self) -> int | None:
        """Returns an identity id that is never reused, or None if no reserved id is left and none can be reserved."""
        worker = self._worker
        with worker.condition:
            if not self._is_remote:
                self._wait_until(lambda: bool(worker.session.free_ids))
            if worker.needs_more_reserved_ids(worker.session):
                self._wake_worker_if_online()
            return worker.session.free_ids.popleft() if worker.session.free_ids else None

    def enqueue_mutations(self, mutations: Sequence[Mutation]) -> None:
        """Queues `mutations` to be committed atomically, in order and exactly once. It does not block."""
        with self._worker.condition:
            if self.is_closed:
                raise EdgeReidError(f"The gallery {self._label} is closed. Open it again to write to it.")
            session = self._worker.session
            if not mutations or not session.accepts_mutations:
                return
            sequence = session.enqueued_sequence = session.enqueued_sequence + 1
            if any(isinstance(mutation, CreateIdentity) for mutation in mutations):
                session.last_create_sequence = sequence
            identity_ids = (
                identity_id for mutation in mutations for identity_id in get_affected_identity_ids(mutation)
            )
            session.change_buffer.record_pending_writes(sequence, identity_ids)
            has_dropped_batches = session.write_queue.add_mutations(sequence, mutations)
            if has_dropped_batches:
                session.change_buffer.request_snapshot()
            if session.write_queue.is_commit_due():
                self._wake_worker_if_online()

    def wait_until_durable(self) -> bool:
        """Returns True if every `CreateIdentity` and all earlier mutations are committed, or the store is offline.

        For a file it flushes, with the offline timeout. For a server it waits until the oldest uncommitted batch is
        25 ms overdue, at most. Later mutations do not count there, since on a slow network some are always in flight.
        """
        if not self._is_remote:
            self.flush(may_time_out=True)
            return True
        worker = self._worker
        with worker.condition:
            session = worker.session
            if session.has_uncommitted_identities() and not worker.refresh_offline_state():
                overdue_s = max(0, time.monotonic() - session.write_queue.batches[0].due_at)
                timeout_s = _COMMIT_WAIT_TIMEOUT_S - overdue_s
                worker.condition.wait_for(lambda: not session.has_uncommitted_identities(), timeout_s)
            return not session.has_uncommitted_identities() or worker.is_offline

    def poll_changes(self) -> ChangeSet | None:
        """Returns other clients' changes since the last call, or None. The first is a snapshot. It does not block."""
        worker = self._worker
        if not worker.is_writing and self._poll_store.stamp() != worker.change_token:  # a write ends with a fetch
            with suppress(EdgeReidError):  # the file is locked or missing, which the worker reports
                worker.fetch_changes(self._poll_store)
        if not worker.is_offline and worker.has_timed_out():
            worker.refresh_offline_state()
        session = worker.session
        changes = session.change_buffer.pop_changes()
        session.accepts_mutations |= changes is not None
        if session.write_queue.batches and session.change_buffer.has_changes():
            self._wake_worker_if_online()  # the remaining changes are withheld until the queue is committed
        return changes

    def fetch_changes(self, store: Store) -> None:
        """Reads changes through the caller's connection `store`, so that the next `poll_changes` includes them."""
        self._worker.fetch_changes(store)

    def flush(self, may_time_out: bool = False) -> None:
        """Waits until all enqueued mutations are committed, or a write fails. It is thread-safe.

        The offline timeout always applies to a server, and with `may_time_out` also to a slow or locked file.
        """
        worker = self._worker
        with worker.condition:
            session, sequence = worker.session, worker.session.enqueued_sequence
            self._wait_until(lambda: session.synced_sequence >= sequence or session is not worker.session, may_time_out)

    def close(self) -> None:
        """Commits the write queue and releases unused ids. It waits up to 5 seconds for a server.

        Raises:
            EdgeReidError: The store cannot be written, so the queued mutations are lost.
        """
        worker = self._worker
        with worker.condition:
            if worker.is_closed:
                return
            worker.is_closed = True
        worker.wake_event.set()
        worker.thread.join(_SERVER_CLOSE_TIMEOUT_S if self._is_remote else None)
        self._poll_store.close()
        if worker.session.write_queue.batches:
            reason = worker.last_error or f"The gallery {self._label} does not answer."
            raise EdgeReidError(f"{reason} The changes that were not stored yet are lost.")

    def request_shutdown(self) -> None:
        """Lets the worker commit the write queue and end. It takes no lock, so a finalizer may call it."""
        self._worker.is_closed = True

    def _wake_worker_if_online(self) -> None:
        if not self._worker.is_offline:
            self._worker.wake_event.set()

    def _wait_until(self, predicate: Callable[[], bool], may_time_out: bool = True) -> None:
        """Waits until `predicate` holds, the store is offline or the client is closed. The caller holds the lock."""
        worker = self._worker
        is_unavailable = (
            worker.refresh_offline_state if may_time_out or self._is_remote else lambda: bool(worker.last_error)
        )
        while not (predicate() or is_unavailable() or worker.is_closed):
            worker.wake_event.set()
            worker.condition.wait(_OFFLINE_CHECK_INTERVAL_S)
