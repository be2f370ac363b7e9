"""Caches the gallery's identities for a recognizer, and records each change as a mutation."""

import heapq
import math
import secrets
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from itertools import chain

import numpy as np

from edgereid_runtime.arrays import Floats
from edgereid_runtime.errors import EdgeReidError
from edgereid_runtime.formats.manifest import Manifest
from edgereid_runtime.gallery.storage import schema
from edgereid_runtime.gallery.storage.clock import get_uptime_seconds
from edgereid_runtime.gallery.sync import mutations
from edgereid_runtime.gallery.sync.change_buffer import ChangeSet
from edgereid_runtime.matching.index import VectorIndex
from edgereid_runtime.matching.score_model import ScoreModel, Template
from edgereid_runtime.matching.score_normalization import DomainKey

MAX_TEMPLATES_PER_LIGHTING = 8  # of one identity, beside its enrolled ones
_MAX_CANNOT_LINK_IDS = 64
_SEARCH_BLOCK_SIZE = 64  # queries
_MAX_KEY_STEP = 2**24  # steps are random, so that two devices do not create the same key


@dataclass(slots=True, eq=False)
class Identity:
    """Holds one identity.

    Attributes:
        ttl_s: Its TTL, or None if it never expires.
        templates: Its templates, by key.
        is_mixture: Whether it may have several appearances, since the gallery has named or merged it.
        stream_deadline: When it expires by the `StreamClock`. It is infinite for an identity that was loaded from the
            gallery, since this recognizer's timestamps say nothing about another program's.
        uptime_deadline: When it expires by the machine's uptime, which applies while the gallery is offline.
    """

    id: int
    name: str | None = None
    last_seen: float = -math.inf
    ttl_s: float | None = None
    merged_ids: tuple[int, ...] = ()
    templates: dict[int, Template] = field(default_factory=dict)
    is_mixture: bool = False
    stream_deadline: float = math.inf
    uptime_deadline: float = math.inf


class IdentityCache:
    """Holds all identities, the index of their templates, and the score model that is fitted to them.

    Attributes:
        pending_mutations: The mutations that have not been sent to the gallery yet.
    """

    def __init__(self, manifest: Manifest, threads: int | None) -> None:
        self.score_model, self._width = ScoreModel(manifest), manifest.embedding_width
        self.pending_mutations: list[mutations.Mutation] = []
        self._index = VectorIndex[Template](
            self._width, threads, identity_id=np.int64, domain_hash=np.int64, start_time=float, end_time=float
        )
        self._identities: dict[int, Identity] = {}
        self._merge_targets: dict[int, int] = {}
        self._deadlines: list[tuple[float, int]] = []  # a heap, whose deadlines may since have been extended
        self._highest_key = 0

    def __len__(self) -> int:
        return len(self._identities)

    def get(self, identity_id: int | None) -> Identity | None:
        """Returns the identity that an id resolves to through merges, or None if it has been deleted."""
        return None if identity_id is None else self._identities.get(self._merge_targets.get(identity_id, identity_id))

    def search_templates(self, queries: list[Template], count: int) -> list[list[tuple[int, Template]]]:
        """Returns a shortlist for each query: its `count` nearest templates with their identity ids, best first."""
        vectors = [
            query.vector - self.score_model.get_domain(query.domain).get_normalization().center for query in queries
        ]
        results, identity_ids = [], self._index.get_column("identity_id")
        blocks = (
            np.array(vectors[start : start + _SEARCH_BLOCK_SIZE])
            for start in range(0, len(vectors), _SEARCH_BLOCK_SIZE)
        )
        for products in chain.from_iterable(map(self._index.compute_dot_products, blocks)):
            rows = np.argpartition(products, -count)[-count:] if len(products) > count else np.arange(len(products))
            rows = rows[np.argsort(-products[rows])]
            results.append(list(zip(identity_ids[rows].tolist(), map(self._index.keys.__getitem__, rows), strict=True)))
        return results

    def get_template_times(self, domain: DomainKey) -> tuple[Floats, Floats]:
        """Returns the start and end times of a domain's templates."""
        is_in_domain = self._index.get_column("domain_hash") == hash(domain)
        return self._index.get_column("start_time")[is_in_domain], self._index.get_column("end_time")[is_in_domain]

    def create_key(self) -> int:
        """Returns a key above all known ones. As a logical clock, it orders templates by age whatever the date is."""
        self._highest_key += 1 + secrets.randbelow(_MAX_KEY_STEP)
        return self._highest_key

    def create_identity(self, identity_id: int, ttl_s: float | None) -> Identity:
        """Creates an identity. `record_sighting` must follow."""
        self._identities[identity_id] = Identity(identity_id, ttl_s=ttl_s, stream_deadline=-math.inf)
        self.pending_mutations.append(mutations.CreateIdentity(identity_id))
        return self._identities[identity_id]

    def record_sighting(self, sighting: mutations.UpdateLastSeen, stream_time: float | None) -> None:
        """Applies and stores a sighting, which restarts the identity's TTL."""
        identity = self._identities[sighting.identity_id]
        identity.last_seen, identity.ttl_s = max(identity.last_seen, sighting.last_seen), sighting.ttl_s
        remaining_s = math.inf if sighting.ttl_s is None or identity.name else sighting.ttl_s
        identity.uptime_deadline = get_uptime_seconds() + remaining_s
        self.extend_stream_deadline(identity, stream_time)
        self._push_deadline(identity)
        self.pending_mutations.append(sighting)

    def extend_stream_deadline(self, identity: Identity, stream_time: float | None) -> None:
        """Restarts an identity's TTL on the `StreamClock`. It never expires on that clock if `stream_time` is None."""
        if stream_time is None or identity.ttl_s is None or identity.name:
            identity.stream_deadline = math.inf
        else:
            identity.stream_deadline = max(identity.stream_deadline, stream_time + identity.ttl_s)

    def put_template(self, identity: Identity, template: Template, jpegs: tuple[bytes, ...]) -> None:
        """Adds or replaces a template. It inherits the cannot-link ids of the templates that it replaces or evicts."""
        replaced = [old] if (old := identity.templates.get(template.key)) else []
        replaced += self._evict_templates(identity, template.domain.lighting, template)
        ids = [*(id_ for old in replaced for id_ in old.cannot_link_ids if self.get(id_)), *template.cannot_link_ids]
        template = replace(template, cannot_link_ids=tuple(dict.fromkeys(ids))[-_MAX_CANNOT_LINK_IDS:])
        self._add_template(identity, template)
        vector = template.vector.astype("<f4").tobytes()
        stored = schema.Template(template.key, vector, *template.domain, template.weight, template.cannot_link_ids)
        self.pending_mutations.append(mutations.PutTemplate(identity.id, stored, jpegs))

    def delete_template(self, identity: Identity, key: int) -> None:
        """Deletes a template, if the identity still has it."""
        if template := identity.templates.pop(key, None):
            self._index.remove(template)
            vectors = (other.vector for other in identity.templates.values() if other.domain == template.domain)
            self.score_model.get_domain(template.domain).set_identity_vector(identity.id, next(vectors, None))
            self.pending_mutations.append(mutations.DeleteTemplate(identity.id, key))

    def merge_identities(self, source: Identity, target: Identity) -> None:
        """Merges `source` into `target`."""
        self._remove_identity(source.id)
        for template in source.templates.values():
            self._add_template(target, template)
        target.last_seen = max(target.last_seen, source.last_seen)
        target.ttl_s = max(target.ttl_s, source.ttl_s, key=lambda ttl_s: ttl_s or math.inf)
        target.stream_deadline = max(target.stream_deadline, source.stream_deadline)
        target.uptime_deadline = max(target.uptime_deadline, source.uptime_deadline)
        target.is_mixture |= source.is_mixture
        target.merged_ids += (source.id, *source.merged_ids)
        self._merge_targets.update(dict.fromkeys(target.merged_ids, target.id))
        self.pending_mutations.append(mutations.MergeIdentities(source.id, target.id))
        for lighting in {template.domain.lighting for template in source.templates.values()}:
            self._evict_templates(target, lighting)

    def expire_by_stream_time(self, stream_time: float) -> list[int]:
        """Deletes the identities whose `stream_deadline` is at most `stream_time`, and returns their ids."""
        expired_ids = []
        while self._deadlines and self._deadlines[0][0] <= stream_time:
            identity = self.get(heapq.heappop(self._deadlines)[1])
            if identity and identity.stream_deadline <= stream_time:
                self._remove_identity(identity.id)
                self.pending_mutations.append(mutations.ExpireIdentity(identity.id, identity.last_seen))
                expired_ids.append(identity.id)
            elif identity:
                self._push_deadline(identity)
        return expired_ids

    def evict_by_uptime(self) -> list[int]:
        """Evicts the identities whose `uptime_deadline` has passed from this cache only, and returns their ids."""
        now = get_uptime_seconds()
        expired_ids = [identity.id for identity in self._identities.values() if identity.uptime_deadline <= now]
        for identity_id in expired_ids:
            self._remove_identity(identity_id)
            # `seen_until=-inf` makes the gallery reject the delete, and resend the identity if it has not expired.
            self.pending_mutations.append(mutations.ExpireIdentity(identity_id, -math.inf))
        return expired_ids

    def apply_changes(self, changes: ChangeSet) -> list[Identity]:
        """Applies other clients' changes. Returns the previous state of each identity that was replaced or deleted."""
        ids = [*(self._identities if changes.is_snapshot else changes.deleted_ids), *(new.id for new in changes.people)]
        previous = [identity for identity_id in ids if (identity := self._remove_identity(identity_id))]
        known = {key: template for identity in previous for key, template in identity.templates.items()}
        self._index.reserve(sum(len(stored.views) for stored in changes.people))
        for stored in changes.people:
            self._load_identity(stored, known)
        for camera, statistics in changes.cameras.items():
            self.score_model.load_statistics(camera, statistics)
            self._highest_key = max(self._highest_key, self.score_model.get_sequence(camera))
        return previous

    def store_camera_statistics(self, camera: str) -> None:
        """Stores what the score model has learned about a camera."""
        statistics = self.score_model.encode_statistics(camera, self.create_key())
        self.pending_mutations.append(mutations.PutCameraStatistics(camera, statistics))

    def expire_cameras(self, open_cameras: Collection[str]) -> None:
        """Unloads the cameras that are closed and have no template, and deletes the statistics of the least recent."""
        cameras = {*open_cameras, *(template.domain.camera for template in self._index.keys)}
        self.pending_mutations += map(mutations.DeleteCameraStatistics, self.score_model.retain_cameras(cameras))

    def close(self) -> None:
        """Stops the search threads."""
        self._index.close()

    def _load_identity(self, stored: schema.StoredIdentity, known_templates: dict[int, Template]) -> None:
        last_seen = -math.inf if stored.last_seen is None else stored.last_seen
        identity = self._identities[stored.id] = Identity(
            stored.id, stored.name, last_seen, stored.lifetime, stored.merged_ids
        )
        self._merge_targets.update(dict.fromkeys(stored.merged_ids, stored.id))
        identity.is_mixture = bool(stored.name or stored.merged_ids)
        if stored.name is None and stored.remaining_ttl is not None:
            identity.uptime_deadline = get_uptime_seconds() + stored.remaining_ttl
        newest_key = max((view.key for view in stored.views if view.key < schema.ENROLLED_KEY_OFFSET), default=0)
        self._highest_key = max(self._highest_key, newest_key)
        for key, vector, camera, lighting, weight, cannot_link_ids in stored.views:
            if len(vector) != 4 * self._width:
                raise EdgeReidError(
                    f"The gallery is corrupt: a vector of person {identity.id} has {len(vector)} bytes."
                )
            # The gallery stores no times for templates, but the newest is from the last sighting.
            start = end = last_seen if key == newest_key and math.isfinite(last_seen) else math.nan
            if (known := known_templates.get(key)) and math.isfinite(known.end_time):
                start, end = known.start_time, known.end_time
            domain = DomainKey(camera, lighting)
            self._add_template(
                identity, Template(key, np.frombuffer(vector, "<f4"), domain, weight, start, end, cannot_link_ids)
            )

    def _add_template(self, identity: Identity, template: Template) -> None:
        if replaced := identity.templates.get(template.key):
            self._index.remove(replaced)
        identity.templates[template.key] = template
        self._index.add(
            [template],
            vector=template.vector,
            identity_id=identity.id,
            domain_hash=hash(template.domain),
            start_time=template.start_time,
            end_time=template.end_time,
        )
        self.score_model.get_domain(template.domain).set_identity_vector(identity.id, template.vector)

    def _evict_templates(self, identity: Identity, lighting: str, incoming: Template | None = None) -> list[Template]:
        """Deletes and returns the oldest templates of the cameras that have the most, which keeps diverse views."""
        templates = {
            template.key: template
            for template in (*identity.templates.values(), *filter(None, [incoming]))
            if template.domain.camera and template.domain.lighting == lighting
        }
        evicted = []
        while len(templates) > MAX_TEMPLATES_PER_LIGHTING:
            counts = Counter(template.domain for template in templates.values())
            oldest = min(templates.values(), key=lambda other: (other is incoming, -counts[other.domain], other.key))
            evicted.append(templates.pop(oldest.key))
            self.delete_template(identity, oldest.key)
        return evicted

    def _remove_identity(self, identity_id: int) -> Identity | None:
        if identity := self._identities.pop(identity_id, None):
            for template in identity.templates.values():
                self._index.remove(template)
                self.score_model.get_domain(template.domain).set_identity_vector(identity_id, None)
            for merged_id in identity.merged_ids:
                self._merge_targets.pop(merged_id, None)
        return identity

    def _push_deadline(self, identity: Identity) -> None:
        if len(self._deadlines) > 2 * len(self._identities) + 64:
            entries = ((other.stream_deadline, other.id) for other in self._identities.values())
            self._deadlines = sorted(entry for entry in entries if entry[0] < math.inf)
        elif identity.stream_deadline < math.inf:
            heapq.heappush(self._deadlines, (identity.stream_deadline, identity.id))
