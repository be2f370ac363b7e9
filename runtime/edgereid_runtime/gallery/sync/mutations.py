"""Defines the mutations that a recognizer writes to its gallery, and applies them to the tables.

An id in a mutation is resolved through merges. A mutation of a deleted identity has no effect.
"""

from collections.abc import Iterable
from typing import NamedTuple, TypeAlias

from edgereid_runtime.gallery.storage.schema import IdentityRow, Template
from edgereid_runtime.gallery.storage.visit_writer import delete_tracklets, put_tracklets
from edgereid_runtime.gallery.storage.writer import Writer
from edgereid_runtime.gallery.visits import VisitRow

_UPSERT_CAMERA = (
    "INSERT INTO cameras (name, state) VALUES (?, ?) ON CONFLICT (name) DO UPDATE SET state = excluded.state"
)


class CreateIdentity(NamedTuple):
    """Creates an unnamed identity. An `UpdateLastSeen` for it follows in the same batch."""

    identity_id: int


class UpdateLastSeen(NamedTuple):
    """Extends an identity's first-seen to last-seen range, and adds `camera` to its cameras.

    An unnamed identity expires `ttl_s` seconds after this mutation was enqueued, or never if `ttl_s` is None.
    """

    identity_id: int
    camera: str
    first_seen: float
    last_seen: float
    ttl_s: float | None


class PutTemplate(NamedTuple):
    """Inserts a template, or replaces the one with the same key. If `crops` (JPEGs) is empty, stored crops are kept."""

    identity_id: int
    template: Template
    crops: tuple[bytes, ...] = ()


class DeleteTemplate(NamedTuple):
    """Deletes an identity's template and its crops."""

    identity_id: int
    key: int


class MergeIdentities(NamedTuple):
    """Merges an identity into `target_id`, which gets its templates, visits, times, cameras, merged ids and name.

    It is rejected if both identities are named, or if they are already merged.
    """

    identity_id: int
    target_id: int


class ExpireIdentity(NamedTuple):
    """Deletes an identity. It is rejected if the identity is named, or was last seen after `seen_until`."""

    identity_id: int
    seen_until: float


class PutVisit(NamedTuple):
    """Stores a tracklet, or replaces the one with the same `key`, a random integer below 2**62, whatever its identity.

    The gallery merges the adjacent tracklets of one identity and camera into one visit.
    """

    identity_id: int
    key: int
    camera: str
    start: float
    end: float


class DeleteVisit(NamedTuple):
    """Deletes the tracklet that a `PutVisit` stored, and removes it from the counts."""

    key: int


class PutCameraStatistics(NamedTuple):
    """Stores a camera's statistics, which are opaque to the gallery and describe no single identity."""

    camera: str
    statistics: bytes


class DeleteCameraStatistics(NamedTuple):
    """Deletes a camera's stored statistics."""

    camera: str


IdentityMutation: TypeAlias = (
    CreateIdentity | UpdateLastSeen | PutTemplate | DeleteTemplate | MergeIdentities | ExpireIdentity
)
Mutation: TypeAlias = IdentityMutation | PutVisit | DeleteVisit | PutCameraStatistics | DeleteCameraStatistics


def get_affected_identity_ids(mutation: Mutation) -> tuple[int, ...]:
    """Returns the ids of the identities whose `StoredIdentity` is affected by `mutation`."""
    if isinstance(mutation, PutVisit | DeleteVisit | PutCameraStatistics | DeleteCameraStatistics):
        return ()
    if isinstance(mutation, MergeIdentities):
        return mutation.identity_id, mutation.target_id
    return (mutation.identity_id,)


def apply_mutations(writer: Writer, mutations_with_ages: Iterable[tuple[Mutation, float]]) -> None:
    """Applies mutations in order. Each is paired with the seconds since it was enqueued.

    A rejected mutation invalidates its identities, so that the client that wrote it reloads their stored state.
    """
    buffer = _RowBuffer(writer)
    for mutation, age_s in mutations_with_ages:
        if isinstance(mutation, PutCameraStatistics):
            writer.sql.execute(_UPSERT_CAMERA, [mutation.camera, mutation.statistics])
        elif isinstance(mutation, DeleteCameraStatistics):
            writer.sql.execute("DELETE FROM cameras WHERE name = ?", [mutation.camera])
        elif isinstance(mutation, PutVisit) and (row := buffer.find_identity(mutation.identity_id)):
            if mutation.end < mutation.start:  # `put_tracklets` then needs the previous end
                buffer.flush()
            tracklet = VisitRow(row.id, mutation.camera, float(mutation.start), float(mutation.end))
            buffer.tracklets[int(mutation.key)] = tracklet
        elif isinstance(mutation, PutVisit | DeleteVisit):  # a tracklet that shows a deleted identity is deleted too
            buffer.tracklets.pop(mutation.key, None)
            delete_tracklets(writer.sql, f"id = {int(mutation.key)}")
        elif not _try_apply_identity_mutation(writer, buffer, mutation, age_s):
            for identity_id in get_affected_identity_ids(mutation):
                writer.invalidate_identity(identity_id)
    buffer.flush()


class _RowBuffer:
    """Collects upserts, so that each table takes a few round trips for any number of mutations."""

    def __init__(self, writer: Writer) -> None:
        self._writer = writer
        self.identities: dict[int, IdentityRow] = {}
        self.templates: dict[tuple[int, int], tuple[int, Template, tuple[bytes, ...]]] = {}  # by identity id and key
        self.tracklets: dict[int, VisitRow] = {}

    def find_identity(self, identity_id: int) -> IdentityRow | None:
        """Returns the latest state of an identity, following merges."""
        row = self.identities.get(identity_id) or self._writer.find_identity(identity_id)
        return row and self.identities.get(row.id, row)

    def flush(self) -> None:
        """Writes the buffered rows. It must precede any statement that moves or deletes all rows of an identity."""
        if self.identities:
            self._writer.save_identities(*self.identities.values())
        if self.templates:
            self._writer.put_templates(self.templates.values())
        put_tracklets(self._writer.sql, self.tracklets)
        self.identities, self.templates, self.tracklets = {}, {}, {}


def _try_apply_identity_mutation(writer: Writer, buffer: _RowBuffer, mutation: IdentityMutation, age_s: float) -> bool:
    """Applies `mutation` and returns True, or returns False if the stored state rejects it."""
    match mutation, buffer.find_identity(mutation.identity_id):
        case CreateIdentity(identity_id), None:
            buffer.identities[int(identity_id)] = IdentityRow(int(identity_id))
        case UpdateLastSeen(_, camera, first_seen, last_seen, ttl_s), IdentityRow() as row:
            updated = row.extend_seen_range([first_seen, last_seen], [camera])
            if row.name is None:
                remaining_ttl_s = None if ttl_s is None else _compute_remaining_ttl(writer, row, ttl_s, age_s)
                boot, expires = writer.compute_expiry(remaining_ttl_s)
                updated = updated._replace(lifetime=None if ttl_s is None else float(ttl_s), boot=boot, expires=expires)
            buffer.identities[row.id] = updated
        case PutTemplate(_, template, crops), IdentityRow() as row:
            *_, buffered_crops = buffer.templates.get((row.id, template.key), (crops,))
            buffer.templates[row.id, template.key] = row.id, template, crops or buffered_crops
        case DeleteTemplate(_, key), IdentityRow() as row:
            buffer.templates.pop((row.id, key), None)
            writer.delete_templates(f"person = {row.id} AND key = {int(key)}")
        case MergeIdentities(_, target_id), IdentityRow() as row:
            target = buffer.find_identity(target_id)
            if target is None or target.id == row.id or (row.name and target.name):
                return False
            buffer.flush()
            writer.merge(row, target)
            _invalidate_if_resolved_from_alias(writer, row.id, mutation.identity_id)
        case ExpireIdentity(_, seen_until), IdentityRow(name=None) as row:
            if row.last_seen is not None and row.last_seen > seen_until:
                return False
            buffer.flush()
            writer.delete_identities([row.id])
            _invalidate_if_resolved_from_alias(writer, row.id, mutation.identity_id)
        case _:
            return False
    return True


def _invalidate_if_resolved_from_alias(writer: Writer, deleted_id: int, requested_id: int) -> None:
    """Reports `deleted_id` to the writing client, which has removed only `requested_id` from its cache."""
    if deleted_id != requested_id:
        writer.invalidate_identity(deleted_id)


def _compute_remaining_ttl(writer: Writer, row: IdentityRow, ttl_s: float, age_s: float) -> float:
    """Returns `ttl_s - age_s`, unless another client's later update with the same TTL has stored more."""
    stored_ttl_s = writer.clock.get_remaining_ttl(row.boot, row.expires)
    if stored_ttl_s is None or row.lifetime != ttl_s:
        return ttl_s - age_s
    return max(ttl_s - age_s, min(stored_ttl_s, ttl_s))
