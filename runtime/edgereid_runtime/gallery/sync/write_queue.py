"""Queues uncommitted mutations in batches, within a memory limit."""

import time
from collections import deque
from collections.abc import Hashable, Iterator, Sequence

from edgereid_runtime.gallery.storage.clock import get_uptime_seconds
from edgereid_runtime.gallery.sync.mutations import (
    CreateIdentity,
    DeleteCameraStatistics,
    DeleteTemplate,
    DeleteVisit,
    Mutation,
    PutCameraStatistics,
    PutTemplate,
    PutVisit,
    UpdateLastSeen,
)

_MAX_BATCH_MUTATIONS = 400  # a new batch starts at this size, which bounds the time that the write lock is held
_MAX_COMMIT_DELAY_S = 0.5  # mutations that no caller waits for share one commit
_MAX_QUEUE_BYTES = 64 * 2**20
_MUTATION_OVERHEAD_BYTES = 300  # approximate size of the Python objects, without the vector and crops


class Batch:
    """Holds the mutations of one transaction, and coalesces those that have the same target.

    Attributes:
        sequence: The highest sequence number that the batch includes.
        created_at: When the batch was created, by `time.monotonic`.
        due_at: When the batch must be committed, by `time.monotonic`.
        is_in_flight: Whether the batch may have reached the store, after which it must not change.
        size_bytes: The estimated memory use of its mutations.
    """

    def __init__(self) -> None:
        self.sequence, self.created_at, self.is_in_flight, self.size_bytes = 0, time.monotonic(), False, 0
        self.due_at = self.created_at + _MAX_COMMIT_DELAY_S
        self.mutations: dict[Hashable, Mutation] = {}
        self._enqueued_at: dict[Hashable, float] = {}  # uptime, which changes of the system date do not affect
        self._last_visit_keys: dict[int, Hashable] = {}  # by tracklet key, the key in `mutations` of its last mutation

    def add_mutation(self, mutation: Mutation) -> None:
        """Appends `mutation`, or coalesces it with a queued one."""
        key: Hashable = object()
        if isinstance(mutation, CreateIdentity):  # its id is not reported until it is committed
            self.due_at = min(self.due_at, time.monotonic())
        elif isinstance(mutation, UpdateLastSeen):
            if mutation.ttl_s is not None:  # the identity must not expire while its update is queued
                self.due_at = min(self.due_at, self.created_at + mutation.ttl_s / 10)
            key = UpdateLastSeen, mutation.identity_id, mutation.camera
            if isinstance(queued := self.mutations.get(key), UpdateLastSeen):
                mutation = mutation._replace(
                    first_seen=min(queued.first_seen, mutation.first_seen),
                    last_seen=max(queued.last_seen, mutation.last_seen),
                )
        elif isinstance(mutation, PutTemplate):
            key = PutTemplate, mutation.identity_id, mutation.template.key
            if isinstance(queued := self.mutations.get(key), PutTemplate):
                mutation = mutation._replace(crops=mutation.crops or queued.crops)
        elif isinstance(mutation, DeleteTemplate):
            superseded = self.mutations.pop((PutTemplate, mutation.identity_id, mutation.key), None)
            self.size_bytes -= _estimate_size_bytes(superseded)
        elif isinstance(mutation, PutVisit | DeleteVisit):
            # A change of identity keeps its position: after the new one's creation, and before the old one's expiry.
            queued = self.mutations.get(last_key := self._last_visit_keys.get(mutation.key))
            if isinstance(queued, PutVisit) and isinstance(mutation, PutVisit) and mutation.start <= mutation.end:
                key = last_key if queued.identity_id == mutation.identity_id else key
            self._last_visit_keys[mutation.key] = key
        elif isinstance(mutation, PutCameraStatistics | DeleteCameraStatistics):
            key = PutCameraStatistics, mutation.camera
        self._put_mutation(key, mutation)
        self._enqueued_at[key] = get_uptime_seconds()

    def iter_mutations_with_ages(self) -> Iterator[tuple[Mutation, float]]:
        """Returns the mutations in order, each with the seconds since it was enqueued."""
        now = get_uptime_seconds()
        return ((mutation, now - self._enqueued_at[key]) for key, mutation in self.mutations.items())

    def drop_crops(self) -> None:
        """Removes the crops from every `PutTemplate`, and keeps the vectors."""
        for key, mutation in self.mutations.items():
            if isinstance(mutation, PutTemplate):
                self._put_mutation(key, mutation._replace(crops=()))

    def _put_mutation(self, key: Hashable, mutation: Mutation) -> None:
        self.size_bytes += _estimate_size_bytes(mutation) - _estimate_size_bytes(self.mutations.get(key))
        self.mutations[key] = mutation


class WriteQueue:
    """Queues batches, oldest first. Above `_MAX_QUEUE_BYTES` it drops crops, and then the oldest batches."""

    def __init__(self) -> None:
        self.batches: deque[Batch] = deque()
        self._size_bytes = 0
        self._batches_with_crops: deque[Batch] = deque()

    def add_mutations(self, sequence: int, mutations: Sequence[Mutation]) -> bool:
        """Adds the mutations of one sequence number to one batch. Returns True if older batches were dropped."""
        if not self.batches or self.batches[-1].is_in_flight or len(self.batches[-1].mutations) >= _MAX_BATCH_MUTATIONS:
            self.batches.append(Batch())
            self._batches_with_crops.append(self.batches[-1])
        batch = self.batches[-1]
        self._size_bytes -= batch.size_bytes
        for mutation in mutations:
            batch.add_mutation(mutation)
        batch.sequence = sequence
        self._size_bytes += batch.size_bytes
        return self._drop_crops_and_batches_over_limit()

    def is_commit_due(self) -> bool:
        """Returns whether the oldest batch is closed or has reached its deadline."""
        return len(self.batches) > 1 or (bool(self.batches) and self.batches[0].due_at <= time.monotonic())

    def remove_batch(self, batch: Batch) -> None:
        """Removes a committed or dropped batch."""
        self.batches.remove(batch)
        self._size_bytes -= batch.size_bytes
        if self._batches_with_crops and self._batches_with_crops[0] is batch:
            self._batches_with_crops.popleft()

    def _drop_crops_and_batches_over_limit(self) -> bool:
        while self._size_bytes > _MAX_QUEUE_BYTES and len(self._batches_with_crops) > 1:
            if not (batch := self._batches_with_crops.popleft()).is_in_flight:
                self._size_bytes -= batch.size_bytes
                batch.drop_crops()
                self._size_bytes += batch.size_bytes
        batch_count = len(self.batches)
        while self._size_bytes > _MAX_QUEUE_BYTES and len(self.batches) > 2:
            self.remove_batch(self.batches[1 if self.batches[0].is_in_flight else 0])
        return len(self.batches) < batch_count


def _estimate_size_bytes(mutation: Mutation | None) -> int:
    if isinstance(mutation, PutTemplate):
        return _MUTATION_OVERHEAD_BYTES + len(mutation.template.vector) + sum(map(len, mutation.crops))
    if isinstance(mutation, PutCameraStatistics):
        return _MUTATION_OVERHEAD_BYTES + len(mutation.statistics)
    return 0 if mutation is None else _MUTATION_OVERHEAD_BYTES
