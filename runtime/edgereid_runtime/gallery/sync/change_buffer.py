"""Buffers the changes that other clients make to a gallery, until a recognizer polls for them."""

import threading
from collections.abc import Iterable
from typing import NamedTuple

from edgereid_runtime.gallery.storage.reader import Reader, Revision, TemplatesById
from edgereid_runtime.gallery.storage.schema import StoredIdentity
from edgereid_runtime.gallery.sync.template_cache import TemplateCache

_MAX_DELETED_IDS = 100_000  # above this, a snapshot is smaller than the buffered changes


class ChangeSet(NamedTuple):
    """Lists the changes to a gallery, excluding the client's own mutations.

    Attributes:
        is_snapshot: Whether this replaces all cached state, as the first change set does.
        people: The current state of each new or changed identity.
        deleted_ids: The ids that were deleted, have expired, or were merged into one of `people`.
        cameras: The stored statistics by camera name. Only a snapshot has them.
    """

    is_snapshot: bool
    people: list[StoredIdentity]
    deleted_ids: list[int]
    cameras: dict[str, bytes]


class ChangeBuffer:
    """Gives one client read-your-writes consistency: it withholds an identity until a read includes its mutations.

    It is thread-safe, and holds no lock during a query.

    Attributes:
        generation: A counter that each accepted read and each reset increments.
    """

    def __init__(self, client_id: int) -> None:
        self._client_id, self._lock = client_id, threading.Lock()
        self._pending_writes: dict[int, int] = {}  # identity id -> last sequence number that no read includes yet
        self._enqueued_sequence = self._read_sequence = 0
        self._identities: dict[int, StoredIdentity] = {}
        self._deleted_ids: dict[int, int] = {}  # deleted id -> its merge target, or itself
        self._cameras: dict[str, bytes] = {}
        self._template_cache = TemplateCache()
        self._revision: Revision | None = None
        self._is_snapshot = True
        self.generation = 0

    def record_pending_writes(self, sequence: int, identity_ids: Iterable[int]) -> None:
        """Records which identities the mutations with this sequence number affect."""
        with self._lock:
            self._enqueued_sequence = sequence
            self._pending_writes.update(dict.fromkeys(identity_ids, sequence))

    def request_snapshot(self) -> None:
        """Discards the buffered changes, so that the next change set is a snapshot."""
        with self._lock:
            self._revision, self._is_snapshot, self._identities, self._deleted_ids = None, True, {}, {}
            self.generation += 1

    def clear_template_cache(self) -> None:
        """Discards the cached templates, whose expiry goes unnoticed while the store is offline."""
        self._template_cache = TemplateCache()

    def fetch_changes(self, reader: Reader, generation: int, committed_sequence: int) -> bool:
        """Reads the changes since the last fetch into the buffer.

        Args:
            reader: A transaction that includes the client's mutations up to `committed_sequence`.
            generation: The value of `self.generation` before that transaction began.
            committed_sequence: The client's last committed sequence number at that time.

        Returns:
            False if the buffer has changed since `generation`. The read may then be stale, and is discarded.
        """
        with self._lock:
            revision = self._revision if len(self._deleted_ids) < _MAX_DELETED_IDS else None
            stale_ids = set(self._pending_writes) if self._is_snapshot else self._get_ids_with_pending_writes()
        changed = reader.get_changes_since(revision)
        resolved_ids: dict[int, int] = {}
        templates: TemplatesById = {}
        if changed is None:
            identities, cameras = reader.load_identities(None), reader.load_camera_statistics()
        else:
            logged_ids = {identity_id for client_id, identity_id, _ in changed.log if client_id != self._client_id}
            resolved_ids = (
                reader.resolve_merged_ids(ids) if (ids := logged_ids | changed.expired_ids | stale_ids) else {}
            )

            def load_templates(identity_ids: set[int]) -> TemplatesById:
                templates.update(self._template_cache.load_templates(reader, identity_ids, changed))
                return templates

            identities = reader.load_identities(set(resolved_ids.values()), load_templates) if resolved_ids else []
            cameras = reader.load_camera_statistics() if self._is_snapshot else {}
        with self._lock:
            if generation != self.generation:
                return False
            if changed is None:
                self._is_snapshot, self._identities, self._deleted_ids = True, {}, {}
                self.clear_template_cache()
            else:
                self._template_cache.update(changed, templates)
            self._buffer_updates_and_deletions(resolved_ids, identities)
            self._pending_writes = {
                identity_id: sequence
                for identity_id, sequence in self._pending_writes.items()
                if sequence > committed_sequence
            }
            self._revision, self._read_sequence, self._cameras = reader.revision, committed_sequence, cameras
            self.generation += 1
        return True

    def pop_changes(self) -> ChangeSet | None:
        """Removes and returns the changes that are not withheld, or returns None if there are none."""
        if not self.has_changes():
            return None
        with self._lock:
            if self._is_snapshot:
                # An identity missing from a snapshot counts as deleted, so the whole snapshot waits for all writes.
                if self._revision is None or self._read_sequence < self._enqueued_sequence:
                    return None
                snapshot = ChangeSet(True, list(self._identities.values()), [], self._cameras)
                self._is_snapshot, self._identities, self._deleted_ids, self._cameras = False, {}, {}, {}
                return snapshot
            withheld_ids = self._get_ids_with_pending_writes()
            ready_ids = sorted(self._identities.keys() - withheld_ids)
            identities = [self._identities.pop(identity_id) for identity_id in ready_ids]
            deleted_ids = sorted(self._deleted_ids.keys() - withheld_ids)
            self._deleted_ids = {id_: self._deleted_ids[id_] for id_ in self._deleted_ids.keys() & withheld_ids}
        return ChangeSet(False, identities, deleted_ids, {}) if identities or deleted_ids else None

    def has_changes(self) -> bool:
        """Returns whether any change is buffered, withheld or not."""
        return bool(self._identities or self._deleted_ids or self._is_snapshot)

    def _buffer_updates_and_deletions(self, resolved_ids: dict[int, int], identities: list[StoredIdentity]) -> None:
        """Buffers `identities`, and marks every other id in `resolved_ids` (id -> merge target) as deleted."""
        for identity_id in {*resolved_ids, *resolved_ids.values()}:
            self._identities.pop(identity_id, None)
            self._deleted_ids[identity_id] = resolved_ids.get(identity_id, identity_id)
        for identity in identities:
            self._identities[identity.id] = identity
            self._deleted_ids.pop(identity.id, None)
            self._deleted_ids.update({id_: identity.id for id_ in identity.merged_ids if id_ in self._deleted_ids})

    def _get_ids_with_pending_writes(self) -> set[int]:
        """Returns the buffered ids that have a pending write. A merged id is withheld together with its target."""
        pending_ids = self._pending_writes.keys()
        if not pending_ids:
            return set()
        withheld_ids = {
            identity.id
            for identity in self._identities.values()
            if not pending_ids.isdisjoint((identity.id, *identity.merged_ids))
        }
        return withheld_ids | {
            deleted_id
            for deleted_id, target_id in self._deleted_ids.items()
            if deleted_id in pending_ids or target_id in withheld_ids
        }
