"""Applies clusters to the tracklet window and the gallery."""

import math
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Literal, NamedTuple, TypeAlias

from edgereid_runtime.gallery.sync.change_buffer import ChangeSet
from edgereid_runtime.gallery.sync.mutations import DeleteVisit, PutVisit, UpdateLastSeen
from edgereid_runtime.recognition.association import Cluster
from edgereid_runtime.recognition.identity_cache import Identity, IdentityCache
from edgereid_runtime.recognition.tracklet import Tracklet
from edgereid_runtime.recognition.tracklet_window import TrackletWindow

Ttl: TypeAlias = float | Literal["auto"] | None

DEFAULT_TTL_S = 86400.0
_MAX_SIGHTING_INTERVAL_S = 30
_MAX_NEW_CANNOT_LINK_IDS = 8


class Assignment(NamedTuple):
    """Reports that a tracklet's identity has changed. `is_new` is whether the identity was created for it."""

    tracklet: Tracklet
    identity: Identity | None
    previous_id: int | None
    is_new: bool


class Merge(NamedTuple):
    """Reports that an id has been merged into `target`."""

    source_id: int
    target: Identity


class Assigner:
    """Keeps the identities, templates and visits of the gallery consistent with the window's assignments.

    Args:
        cache: The identities.
        window: The assignments.
        allocate_id: Returns an unused id, or None if there is none for now.
        ttl: As `forget_after` of `Recognizer`.
    """

    def __init__(
        self, cache: IdentityCache, window: TrackletWindow, allocate_id: Callable[[], int | None], ttl: Ttl
    ) -> None:
        self._cache, self._window, self._allocate_id = cache, window, allocate_id
        self._keeps_longer_ttl, self._ttl_s = ttl == "auto", DEFAULT_TTL_S if ttl == "auto" else ttl
        self._sighting_interval_s = min(_MAX_SIGHTING_INTERVAL_S, (self._ttl_s or math.inf) / 4)

    def apply_clusters(self, clusters: Iterable[Cluster], updated: Iterable[Tracklet]) -> list[Assignment | Merge]:
        """Merges, creates and assigns identities. It stores the tracklets that have moved or are in `updated`."""
        results: list[Assignment | Merge] = []
        targets = {}
        for cluster in clusters:
            identity = min(cluster.identities, key=lambda other: (not other.name, other.id), default=None)
            for source in cluster.identities:
                if identity and source is not identity:
                    self._cache.merge_identities(source, identity)
                    results.append(self._relabel_members(source.id, identity))
            seed = None if identity else next((member for member in cluster.tracklets if member.is_confirmed), None)
            if seed and (identity_id := self._allocate_id()) is not None:
                identity = self._cache.create_identity(identity_id, self._ttl_s)
            for tracklet in sorted(cluster.tracklets, key=lambda member: member is not seed):
                targets[tracklet] = identity, tracklet is seed
        moved = []
        for tracklet, (identity, is_new) in targets.items():  # after all merges, which change the previous ids
            if (previous := self._cache.get(self._window.identity_ids[tracklet])) is not identity:
                self._move_tracklet(tracklet, previous, identity)
                results.append(Assignment(tracklet, identity, previous.id if previous else None, is_new))
                moved.append(tracklet)
        for tracklet in dict.fromkeys([*moved, *updated]):
            if identity := self._cache.get(self._window.identity_ids.get(tracklet)):
                self._store_tracklet(tracklet, identity)
        return results

    def apply_gallery_changes(self, changes: ChangeSet) -> tuple[list[Merge], list[int]]:
        """Applies other clients' changes. Returns their merges of known ids, and the ids that they have deleted."""
        merges, deleted_ids = [], []
        for previous in self._cache.apply_changes(changes):
            if not (identity := self._cache.get(previous.id)):
                deleted_ids.append(previous.id)
                continue
            if identity.id != previous.id:
                merges.append(self._relabel_members(previous.id, identity))
            if identity.name != previous.name or not set(identity.merged_ids) <= set(previous.merged_ids):
                self._window.pinned.update(self._window.list_members(identity.id))
        return merges, deleted_ids

    def refresh_sighting(self, tracklet: Tracklet, identity: Identity) -> None:
        """Restarts the TTL of an identity that is in view, and stores the sighting at intervals."""
        self._cache.extend_stream_deadline(identity, tracklet.stream_time)
        if abs(tracklet.end_time - self._window.stored_times[tracklet]) > self._sighting_interval_s:
            self._store_sighting(tracklet, identity)

    def _relabel_members(self, source_id: int, target: Identity) -> Merge:
        for tracklet in reversed(self._window.list_members(source_id)):
            self._window.set_identity(tracklet, target.id)
        return Merge(source_id, target)

    def _move_tracklet(self, tracklet: Tracklet, previous: Identity | None, identity: Identity | None) -> None:
        self._window.set_identity(tracklet, identity.id if identity else None)
        if previous:
            for appearance in tracklet.appearances.values():
                self._cache.delete_template(previous, appearance.key)
            if not identity:
                self._cache.pending_mutations.append(DeleteVisit(tracklet.key))

    def _store_tracklet(self, tracklet: Tracklet, identity: Identity) -> None:
        self._store_sighting(tracklet, identity)
        if not tracklet.is_confirmed:  # its few crops must not evict better templates
            return
        others = [
            self._window.identity_ids[other] for other in self._window.list_overlapping(tracklet) if other.is_confirmed
        ]
        cannot_link_ids = tuple(other for other in others if other not in (None, identity.id))[
            :_MAX_NEW_CANNOT_LINK_IDS
        ]
        for template in tracklet.get_templates():
            jpegs = tuple(jpeg for _, jpeg in tracklet.appearances[template.domain.lighting].jpegs)
            self._cache.put_template(identity, replace(template, cannot_link_ids=cannot_link_ids), jpegs)

    def _store_sighting(self, tracklet: Tracklet, identity: Identity) -> None:
        self._window.stored_times[tracklet], ttl_s = tracklet.end_time, self._ttl_s
        if self._keeps_longer_ttl:
            ttl_s = None if identity.ttl_s is None else max(identity.ttl_s, DEFAULT_TTL_S)
        times = tracklet.start_time, tracklet.end_time
        self._cache.record_sighting(UpdateLastSeen(identity.id, tracklet.camera, *times, ttl_s), tracklet.stream_time)
        self._cache.pending_mutations.append(PutVisit(identity.id, tracklet.key, tracklet.camera, *times))
