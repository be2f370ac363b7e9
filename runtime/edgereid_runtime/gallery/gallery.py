"""Defines `Gallery`, the public interface to stored people and their exact nearest-neighbor search."""

import os
import threading
import warnings
import weakref
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from datetime import datetime
from typing import TYPE_CHECKING

import numpy as np

from edgereid_runtime.arrays import Floats
from edgereid_runtime.embedding.embedder import Embedder
from edgereid_runtime.errors import EdgeReidError
from edgereid_runtime.formats.manifest import Manifest
from edgereid_runtime.gallery.crops import RgbCrop
from edgereid_runtime.gallery.repository import GalleryRepository, normalize_and_validate_name
from edgereid_runtime.gallery.storage.factory import Location
from edgereid_runtime.gallery.storage.reader import PersonRecord, Revision
from edgereid_runtime.gallery.sync.client import SyncClient
from edgereid_runtime.gallery.visits import Visit
from edgereid_runtime.matching.fitted_threshold import compute_gallery_capacity
from edgereid_runtime.matching.match_rule import MatchRule
from edgereid_runtime.matching.template_search import Candidate, Match, TemplateSearch

if TYPE_CHECKING:
    from numpy.typing import ArrayLike

_galleries: "weakref.WeakSet[Gallery]" = weakref.WeakSet()


class Gallery:
    """Stores people and their embeddings, and matches query embeddings against them.

    Threads and processes may share a gallery, and see each other's changes. Search is exact, on an in-memory index. Use
    the gallery in a `with` block, or call `close`. Below, E is the model's `embedding_width`. A person is specified by
    name or by id, which may be an id from before a merge.

    Args:
        path: A SQLite file, a `postgresql://` URL for a gallery that several devices share, or None for a gallery in
            memory. A missing gallery is created, and its file is readable by its owner only. An object that implements
            the `Store` protocol is also accepted.
        embedder: Any model of the gallery's embedding space. Searches use its match rule and thread count. Without
            it, the gallery must exist, and every method works except `add`, `search` and `find_people`.
        expire_after: The TTL, in seconds, of the vectors that this object adds. An expired vector is not found, and the
            next use of the gallery erases it. One that expired while the machine was off is hidden at once, and erased
            when the date is confirmed. By default nothing expires.
        keep_crops: Whether to enable the storage of a few small crops with each vector, so that the gallery can be
            migrated to another model. It stays enabled, for all users of the gallery, until `erase_crops` is called.

    Attributes:
        space: The embedding space of its vectors.
        label: Its path, or its URL without the password.

    Raises:
        EdgeReidError: The gallery cannot be opened, is not a gallery, has a newer format or has another embedding
            space, or `expire_after` is not positive.
    """

    def __init__(
        self,
        path: Location,
        embedder: Embedder | None = None,
        *,
        expire_after: float | None = None,
        keep_crops: bool = False,
    ) -> None:
        if expire_after is not None and not expire_after > 0:
            raise EdgeReidError(f"`expire_after={expire_after}` must be a positive number of seconds.")
        self._ttl, self._manifest = expire_after, None
        # Both are keyed by `named_only`. Each search loads on first use, so `search` never pays for unnamed people.
        self._searches: dict[bool, TemplateSearch] = {}
        self._search_revisions: dict[bool, Revision] = {}
        if embedder is not None:
            self._manifest, rule = embedder.manifest, MatchRule(embedder)
            for named_only in (True, False):
                self._searches[named_only] = TemplateSearch(self._manifest.embedding_width, rule, embedder.threads)
        self._repository = GalleryRepository(path, self._manifest.space if self._manifest else None)
        self.space, self.label = self._repository.space, self._repository.store.label
        self._sync_clients: list[SyncClient] = []
        self._lock = threading.Lock()
        self._has_warned = False
        _galleries.add(self)
        if keep_crops and not self.keep_crops:
            self._repository.set_keeps_crops(True)

    @property
    def keep_crops(self) -> bool:
        """Indicates whether the gallery stores crops."""
        return next((client for client in self._sync_clients if not client.is_closed), self._repository).keeps_crops

    def add(self, name: str, vectors: "ArrayLike", crops: Sequence[Sequence[RgbCrop]] | None = None) -> None:
        """Enrolls vectors under a name, in addition to any that it has. They are durable when this returns.

        Args:
            name: The person's name, as a non-empty string without control characters.
            vectors: One vector [E], or several [N, E]. Each is normalized to unit length.
            crops: For each vector, the crops that it was computed from, as uint8 RGB arrays [H, W, 3], PIL images or
                paths. If the gallery keeps crops, it stores up to four per vector.

        Raises:
            EdgeReidError: The name is invalid, the vectors or crops have the wrong shape, a vector is not finite or is
                all zeros (the result for an invalid box), or the gallery has no `embedder`, cannot be written or is
                closed.
        """
        manifest = self._require_manifest("Gallery.add")
        rows = _normalize_vectors(vectors, manifest.embedding_width)
        if not (is_nonzero := rows.any(axis=1)).all():
            raise EdgeReidError(
                f"Row {is_nonzero.argmin()} of `vectors` is all zeros, which is the result for an invalid box. "
                "Filter the vectors by result.valid."
            )
        if crops is not None and len(crops) != len(rows):
            raise EdgeReidError(f"`crops` must hold one list for each of the {len(rows)} vectors, got {len(crops)}.")
        with self._lock_and_sync_repository(fetch_changes_after=True) as repository:
            repository.enroll_vectors(name, [row.astype("<f4").tobytes() for row in rows], crops, self._ttl)

    def search(self, vectors: "ArrayLike", k: int = 1, *, threshold: float | None = None) -> list[list[Match]]:
        """Returns the named people that each query matches. A name's score is that of its nearest vector.

        Args:
            vectors: One query [E], or several [N, E]. A row of zeros, the result for an invalid box, has no matches.
            k: The maximum number of names per query.
            threshold: The minimum cosine similarity of a match. By default the model's match rule applies, which
                adapts to the lighting and to the gallery's size.

        Returns:
            A list per query, even for a single query, of up to `k` matches with distinct names, best first. The list
                is empty for an unknown person.

        Raises:
            EdgeReidError: The vectors have the wrong shape or are not finite, `k` is below 1, or the gallery has no
                `embedder`, cannot be read or is closed.

        Warns:
            UserWarning: The gallery has more vectors than the model's threshold was fitted for, so the false accept
                rate may be higher. Each `Gallery` warns once.
        """
        queries = self._validate_queries("Gallery.search", vectors, k)
        with self._lock_and_sync_repository():
            search = self._refresh_search(named_only=True)
            if threshold is None:
                self._warn_if_over_capacity(len(search))
                results = search.find_matches(queries, k)
            else:
                results = search.find_by_cosine(queries, k, threshold)
        return [[Match(str(match.name), match.score) for match in matches] for matches in results]

    def find_people(self, vectors: "ArrayLike", k: int = 3) -> list[list[Candidate]]:
        """Returns the people, named or not, who are most similar to each query, and whether each is a match.

        Args:
            vectors: One query [E], or several [N, E]. A row of zeros, the result for an invalid box, has no candidates.
            k: The maximum number of people per query.

        Returns:
            A list per query, even for a single query, of up to `k` distinct people. The matches come first, then the
                others, each best first. For an unknown person, no candidate has `is_match`.

        Raises:
            EdgeReidError: The vectors have the wrong shape or are not finite, `k` is below 1, or the gallery has no
                `embedder`, cannot be read or is closed.

        Warns:
            UserWarning: As for `search`.
        """
        queries = self._validate_queries("Gallery.find_people", vectors, k)
        with self._lock_and_sync_repository():
            search = self._refresh_search(named_only=False)
            self._warn_if_over_capacity(len(search))
            results = zip(search.find_matches(queries, k), search.find_by_cosine(queries, k, -np.inf), strict=True)
        candidates = []
        for matches, nearest in results:
            matching_ids = {match.id for match in matches}
            candidates.append([*matches, *(other for other in nearest if other.id not in matching_ids)][:k])
        return candidates

    def people(self) -> list[PersonRecord]:
        """Returns all people in the gallery, named or not.

        Returns:
            A record for each unexpired person, ordered by id.

        Raises:
            EdgeReidError: The gallery cannot be read, or is closed.
        """
        with self._lock_and_sync_repository() as repository:
            return repository.list_people()

    def names(self) -> dict[str, int]:
        """Returns the names in the gallery.

        Returns:
            The number of unexpired vectors of each name, sorted by name.

        Raises:
            EdgeReidError: The gallery cannot be read, or is closed.
        """
        with self._lock_and_sync_repository() as repository:
            return repository.count_vectors_by_name()

    def list_visits(
        self,
        person: int | str | None = None,
        *,
        camera: str | None = None,
        since: datetime | float | None = None,
        until: datetime | float | None = None,
    ) -> list[Visit]:
        """Returns the visits that a `Recognizer` has recorded, and that match all given filters.

        Args:
            person: The person's id or name. An unknown, erased or expired person has no visits.
            camera: The camera's name.
            since: The earliest end of a visit, as a Unix time or a datetime. A naive datetime is in local time.
            until: The time before which a visit must start.

        Returns:
            The visits, ordered by their start. One that extends beyond `since` or `until` is not truncated.

        Raises:
            EdgeReidError: A filter is invalid, or the gallery cannot be read or is closed.
        """
        with self._lock_and_sync_repository() as repository:
            return repository.list_visits(person, camera, since, until)

    def load_crops(self, ids: Iterable[int], limit: int = 6) -> list[list[bytes]]:
        """Returns stored crops of the given people.

        Args:
            ids: The people's ids.
            limit: The maximum number of crops per person. They come from as many different vectors as possible.

        Returns:
            A list of JPEG files per id. It is empty if the person has no crops or does not exist.

        Raises:
            EdgeReidError: An id is not an integer, `limit` is below 1, or the gallery cannot be read or is closed.
        """
        if limit < 1:
            raise EdgeReidError(f"`limit` must be 1 or more, got {limit}.")
        with self._lock_and_sync_repository() as repository:
            return repository.load_crops(ids, int(limit))

    def resolve(self, id: int) -> int | None:
        """Follows an id through any merges.

        Args:
            id: An id that the gallery has assigned.

        Returns:
            The person's current id, or None if the person was erased or has expired.

        Raises:
            EdgeReidError: `id` is not an integer, or the gallery cannot be read or is closed.
        """
        with self._lock_and_sync_repository() as repository:
            return repository.resolve_id(id)

    def rename(self, person: int | str, name: str) -> None:
        """Sets or changes a person's name. A previously unnamed person no longer expires.

        Args:
            person: The person's id or current name.
            name: A non-empty string without control characters.

        Raises:
            EdgeReidError: There is no such person, the name is invalid or belongs to another person, or the gallery
                cannot be written or is closed.
        """
        with self._lock_and_sync_repository(fetch_changes_after=True) as repository:
            repository.rename_person(person, name)

    def merge(self, person: int | str, into: int | str) -> None:
        """Merges two people into one, with the vectors, visits, times and cameras of both.

        Args:
            person: The id or name of the source, whose id becomes an alias.
            into: The id or name of the target, which keeps its id, and its name if it has one.

        Raises:
            EdgeReidError: There is no such person, or the gallery cannot be written or is closed.
        """
        with self._lock_and_sync_repository(fetch_changes_after=True) as repository:
            repository.merge_people(person, into)

    def remove(self, person: int | str | None = None, *, name: str | None = None) -> int:
        """Erases a person with their name, vectors, crops, visits and merged ids. A file's bytes are overwritten.

        Args:
            person: The person's id or name.
            name: The person's name, instead of `person`.

        Returns:
            The number of erased vectors, which is 0 if there is no such person.

        Raises:
            EdgeReidError: The name is invalid, or the gallery cannot be written or is closed.
        """
        if person is None and name is not None:
            person = normalize_and_validate_name(name)
        elif person is None or name is not None:
            raise EdgeReidError(f"Pass exactly one of `person` and `name`, got person={person!r} and name={name!r}.")
        with self._lock_and_sync_repository(fetch_changes_after=True) as repository:
            return repository.remove_person(person)

    def erase_crops(self) -> None:
        """Erases all crops and disables crop storage. People and their vectors are kept.

        Raises:
            EdgeReidError: The gallery cannot be written, or is closed.
        """
        with self._lock_and_sync_repository(fetch_changes_after=True) as repository:
            repository.set_keeps_crops(False)

    def close(self) -> None:
        """Closes the gallery, and frees the in-memory index and its threads. The embedder stays open."""
        with self._lock, ExitStack() as stack:
            for search in self._searches.values():
                stack.callback(search.close)
            stack.callback(self._repository.close)
            for client in self._sync_clients:
                stack.callback(client.close)

    def __enter__(self) -> "Gallery":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @contextmanager
    def _lock_and_sync_repository(self, fetch_changes_after: bool = False) -> Iterator[GalleryRepository]:
        """Yields the repository after flushing the sync clients, which can fetch its changes afterwards."""
        with self._lock:
            self._sync_clients = [client for client in self._sync_clients if not client.is_closed]
            for client in self._sync_clients:
                client.flush()
            yield self._repository
            for client in self._sync_clients if fetch_changes_after else ():
                with suppress(EdgeReidError):  # the change is committed, so the client's next poll finds it
                    client.fetch_changes(self._repository.store)

    def _require_manifest(self, operation: str) -> Manifest:
        if self._manifest is None:
            raise EdgeReidError(
                f"{operation} requires a model, but the gallery {self.label} was opened without an `embedder`. "
                "Open it with Gallery(path, embedder)."
            )
        return self._manifest

    def _reset_after_fork(self) -> None:
        """Discards the state that depends on the parent's threads. The store reconnects by itself."""
        if self._lock.locked():  # another thread may have left the index partly updated
            self._search_revisions = {}
        self._lock, self._sync_clients = threading.Lock(), []

    def _validate_queries(self, operation: str, vectors: "ArrayLike", k: int) -> Floats:
        """Returns `vectors` as unit rows, after checking the arguments of a search."""
        queries = _normalize_vectors(vectors, self._require_manifest(operation).embedding_width)
        if k < 1:
            raise EdgeReidError(f"`k` must be 1 or more, got {k}.")
        return queries

    def _warn_if_over_capacity(self, vector_count: int) -> None:
        threshold = self._manifest.threshold if self._manifest else None
        if threshold and not self._has_warned and vector_count > (capacity := compute_gallery_capacity(threshold)):
            self._has_warned = True
            warnings.warn(
                f"The gallery has outgrown the {capacity} vectors that the model's threshold was fitted for, so the "
                f"false accept rate may exceed {threshold.curve[0][0]:.1%}. Export with more test identities.",
                stacklevel=3,
            )

    def _refresh_search(self, named_only: bool) -> TemplateSearch:
        """Returns a search after applying the store's changes, which any process may have made."""
        # There is no revision during the update, so that after an error or Ctrl-C the next call reloads everything.
        search, previous = self._searches[named_only], self._search_revisions.pop(named_only, None)
        with self._repository.read_transaction() as reader:
            template_ids = reader.get_changed_template_ids_since(previous)
            if template_ids is None:
                search.clear()
            else:
                search.remove(template_ids)
            search.add(*reader.get_template_iterator_and_bound(template_ids, named_only))
        self._search_revisions[named_only] = reader.revision
        return search


def open_sync_client(gallery: Gallery) -> SyncClient:
    """Returns a new client through which a `Recognizer` uses `gallery`. It is closed with the gallery."""
    # Only with a model does the store refuse a replacement file of another embedding space.
    gallery._require_manifest("Recognizer")
    with gallery._lock_and_sync_repository() as repository:
        client = SyncClient(repository.store)
        gallery._sync_clients = [*gallery._sync_clients, client]
        return client


def lock_repository(gallery: Gallery) -> AbstractContextManager[GalleryRepository]:
    """Returns exclusive access to the repository of `gallery`, for the operations that are not public."""
    return gallery._lock_and_sync_repository()


def _normalize_vectors(vectors: "ArrayLike", width: int) -> Floats:
    """Returns a validated float32 copy [N, width] with rows of unit length. Rows of zeros are unchanged."""
    try:
        rows = np.array(vectors, np.float32, ndmin=2)
    except (TypeError, ValueError) as error:
        raise EdgeReidError(f"`vectors` must be a numeric array of shape [N, {width}]: {error}") from error
    if rows.ndim != 2 or rows.shape[1] != width:
        raise EdgeReidError(f"`vectors` must have shape [N, {width}], got {list(rows.shape)}.")
    norms = np.linalg.norm(rows, axis=1, keepdims=True)
    if not (is_finite := np.isfinite(norms)).all():
        raise EdgeReidError(f"Row {is_finite.argmin()} of `vectors` contains NaN or infinity.")
    rows /= np.where(norms > 0, norms, 1)
    return rows


def _reset_galleries_after_fork() -> None:
    for gallery in _galleries:
        gallery._reset_after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset_galleries_after_fork)
