"""Implements the gallery operations that need no model, with validated arguments. Each write is atomic."""

import math
import unicodedata
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import date, datetime
from numbers import Integral, Real
from operator import attrgetter

from edgereid_runtime.errors import EdgeReidError
from edgereid_runtime.gallery.counts import EPOCH_DATE, DailyVisits
from edgereid_runtime.gallery.crops import RgbCrop, encode_sampled_crops_as_jpegs
from edgereid_runtime.gallery.storage.concurrent_writer import WriteScope, scoped_write_transaction
from edgereid_runtime.gallery.storage.factory import Location, open_store
from edgereid_runtime.gallery.storage.reader import PersonRecord, Reader, read_transaction
from edgereid_runtime.gallery.storage.recordings import RecordingRow, load_start_times, register_recording
from edgereid_runtime.gallery.storage.schema import IdentityRow, read_embedding_space
from edgereid_runtime.gallery.storage.visit_reader import (
    find_first_day,
    list_period_visits,
    list_person_visits,
    load_day,
)
from edgereid_runtime.gallery.storage.writer import Writer, write_transaction
from edgereid_runtime.gallery.visits import Visit


class PersonNotFoundError(EdgeReidError):
    """Reports that the gallery `label` has no person with the id or name `person`."""

    def __init__(self, label: str, person: int | str) -> None:
        super().__init__(label, person)  # so that it can be pickled
        self.label, self.person = label, person

    def __str__(self) -> str:
        description = "named" if isinstance(self.person, str) else "with the id"
        return f"The gallery {self.label} has no person {description} {self.person}."


class GalleryRepository:
    """Owns one connection to a gallery. It is not thread-safe. `Gallery` documents the operations.

    If `space` is given, it creates a missing gallery, and refuses one of another embedding space.

    Attributes:
        space: The gallery's embedding space when it was opened.
        keeps_crops: Whether the gallery stored crops at the last read.
    """

    def __init__(self, location: Location, space: str | None = None) -> None:
        self.store = open_store(location, space)
        self._is_closed = False
        try:
            with self.read_transaction() as reader:
                self.space, self.keeps_crops = space or read_embedding_space(reader.sql), reader.keeps_crops
        except BaseException:
            self.close()
            raise

    @contextmanager
    def read_transaction(self) -> Iterator[Reader]:
        """Yields a reader, after purging expired rows."""
        with read_transaction(self.store) as reader:
            self.keeps_crops = reader.keeps_crops
            if not reader.needs_purge:
                yield reader
                return
        # A full or read-only disk must not prevent reads.
        with suppress(EdgeReidError), scoped_write_transaction(self.store, WriteScope()) as writer:
            writer.purge_expired()
        with read_transaction(self.store) as reader:
            yield reader

    def enroll_vectors(
        self, name: str, vectors: Sequence[bytes], crops: Sequence[Sequence[RgbCrop]] | None, ttl: float | None
    ) -> None:
        """Adds vectors under `name`, with a sample of each one's crops if the gallery keeps crops."""
        name, jpegs = normalize_and_validate_name(name), []
        if crops is not None:
            with self.read_transaction():  # refreshes `keeps_crops`, which another process may have set
                pass
            jpegs = [encode_sampled_crops_as_jpegs(sequence) for sequence in crops] if self.keeps_crops else []
        with write_transaction(self.store) as writer:
            if vectors:
                writer.enroll_vectors(name, vectors, jpegs, ttl)

    def list_people(self) -> list[PersonRecord]:
        """Returns a record of each person, ordered by id."""
        with self.read_transaction() as reader:
            return reader.list_people()

    def count_vectors_by_name(self) -> dict[str, int]:
        """Returns the vector count of each named person, sorted by name."""
        with self.read_transaction() as reader:
            return reader.count_templates_by_name()

    def load_crops(self, identity_ids: Iterable[int], limit: int) -> list[list[bytes]]:
        """Returns up to `limit` JPEGs for each id, following merges."""
        validated_ids = [_validate_id(identity_id) for identity_id in identity_ids]
        with self.read_transaction() as reader:
            if not reader.keeps_crops:
                return [[] for _ in validated_ids]
            current_ids = reader.resolve_merged_ids(validated_ids)
            return [reader.load_crops(current_ids[identity_id], limit) for identity_id in validated_ids]

    def resolve_id(self, identity_id: int) -> int | None:
        """Returns the current id after any merges, or None if there is no such person."""
        identity_id = _validate_id(identity_id)
        with self.read_transaction() as reader:
            return reader.resolve_id(identity_id)

    def find_person_id(self, person: int | str) -> int | None:
        """Returns the current id of the person with this id or name, or None if there is no such person."""
        with self.read_transaction() as reader:
            return reader.find_id(_validate_id_or_name(person))

    def list_visits(
        self,
        person: int | str | None = None,
        camera: str | None = None,
        since: datetime | float | None = None,
        until: datetime | float | None = None,
    ) -> list[Visit]:
        """Returns the matching visits, ordered by their start."""
        period = _convert_to_unix_time("since", since, -math.inf), _convert_to_unix_time("until", until, math.inf)
        if period[0] > period[1]:
            raise EdgeReidError(f"`since` must not be after `until`, got {since} and {until}.")
        if camera is not None and not (isinstance(camera, str) and _is_storable(camera)):
            raise EdgeReidError(f"`camera` must be a camera's name, got {camera!r}.")
        if person is None:
            visits = list_period_visits(self.read_transaction, camera, *period)
        else:
            with self.read_transaction() as reader:
                visits = list_person_visits(reader, reader.find_id(_validate_id_or_name(person)) or 0, camera, *period)
        return sorted(visits, key=attrgetter("start", "person_id", "camera"))

    def iter_daily_visits(self, since: date, until: date, excluded_ids: Collection[int] = ()) -> Iterator[DailyVisits]:
        """Yields each day from `since` to `until` that has visits or counts."""
        min_day = (since - EPOCH_DATE).days
        while True:
            with self.read_transaction() as reader:
                if (day := find_first_day(reader.sql, min_day)) is None or day > (until - EPOCH_DATE).days:
                    return
            daily_visits = load_day(self.read_transaction, day, excluded_ids)
            if daily_visits.visits or daily_visits.archived_counts:
                yield daily_visits
            min_day = day + 1

    def load_recording_start_times(self, recording_ids: Collection[int]) -> dict[int, float]:
        """Returns the start time of each of these recordings that was processed before, by id."""
        with self.read_transaction() as reader:
            return load_start_times(reader.sql, recording_ids)

    def register_recordings(self, recordings: Iterable[RecordingRow]) -> None:
        """Registers recordings before they are processed, and deletes the visits that the new ones will replace."""
        with write_transaction(self.store) as writer:
            for recording in recordings:
                register_recording(writer.sql, recording)

    def rename_person(self, person: int | str, name: str) -> None:
        """Sets a person's name, which no other person may have."""
        name = normalize_and_validate_name(name)
        with write_transaction(self.store) as writer:
            row, name_owner = self._get_person_or_raise(writer, person), writer.find_identity(name)
            if name_owner and name_owner.id != row.id:
                raise EdgeReidError(
                    f"Person {name_owner.id} already has the name {name}. If they are the same person, merge the two."
                )
            writer.rename(row, name)

    def merge_people(self, person: int | str, into: int | str) -> None:
        """Merges `person` into `into`, unless both refer to the same identity."""
        with write_transaction(self.store) as writer:
            source, target = self._get_person_or_raise(writer, person), self._get_person_or_raise(writer, into)
            if source.id != target.id:
                writer.merge(source, target)

    def remove_person(self, person: int | str) -> int:
        """Deletes a person, if present. Returns the number of deleted vectors."""
        with write_transaction(self.store) as writer:
            row = writer.find_identity(_validate_id_or_name(person))
            return writer.delete_identities([row.id]) if row else 0

    def set_keeps_crops(self, keeps_crops: bool) -> None:
        """Enables crop storage, or disables it and deletes all stored crops."""
        with write_transaction(self.store) as writer:
            writer.keeps_crops = keeps_crops
            if not keeps_crops:
                writer.sql.execute("DELETE FROM crops")
        self.keeps_crops = keeps_crops

    def close(self) -> None:
        """Closes the connection. It is idempotent."""
        if not self._is_closed:
            self._is_closed = True
            self.store.close()

    def _get_person_or_raise(self, writer: Writer, person: int | str) -> IdentityRow:
        if row := writer.find_identity(_validate_id_or_name(person)):
            return row
        raise PersonNotFoundError(self.store.label, person)


def normalize_and_validate_name(name: str) -> str:
    """Returns `name` in Unicode NFC, the stored form, or raises EdgeReidError."""
    if not isinstance(name, str) or not name or any(unicodedata.category(char) in ("Cc", "Cs") for char in name):
        raise EdgeReidError(f"A name must be a non-empty string without control characters, got {name!r}.")
    return unicodedata.normalize("NFC", name)


def _is_storable(text: str) -> bool:
    return not any(char == "\0" or unicodedata.category(char) == "Cs" for char in text)


def _convert_to_unix_time(parameter: str, value: object, default: float) -> float:
    if value is None:
        return default
    if isinstance(value, datetime):
        with suppress(OverflowError, OSError, ValueError):
            return value.timestamp()
    elif isinstance(value, Real) and not isinstance(value, bool) and not math.isnan(value):
        return float(value)
    raise EdgeReidError(f"`{parameter}` must be a Unix time or a datetime with a Unix time, got {value!r}.")


def _validate_id_or_name(person: object) -> int | str:
    if isinstance(person, str):
        return normalize_and_validate_name(person)
    return _validate_id(person, expected="`person` must be an integer id or a name")


def _validate_id(value: object, expected: str = "An id must be an integer") -> int:
    """Returns `value` as an int. One outside SQL's 64-bit range becomes 0, which is never assigned."""
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise EdgeReidError(f"{expected}, got {value!r}.")
    return int(value) if 0 < int(value) < 2**63 else 0
