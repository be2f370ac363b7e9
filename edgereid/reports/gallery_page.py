"""Formats a gallery's people as table rows, and as a self-contained HTML page with their crops."""

from collections.abc import Iterator
from contextlib import suppress
from datetime import datetime
from pathlib import Path

from edgereid.reports.pages import reject_unrelated_file, write_page
from edgereid_runtime.gallery.gallery import Gallery
from edgereid_runtime.gallery.storage.reader import PersonRecord

COLUMNS = ("Name", "Vectors", "Id", "First seen", "Last seen", "Cameras")
_MAX_CROPS_PER_PERSON = 6
_BATCH_PEOPLE = 50
_MIN_UNIX_TIME_S = 10**9  # 2001; a lower time is an offset into a recording
_GENERATOR = "edgereid gallery list"


def format_person_row(person: PersonRecord) -> list[str]:
    """Returns a person's cell text for each of `COLUMNS`."""
    cameras = ", ".join(camera if camera.isprintable() else repr(camera) for camera in person.cameras)
    times = _format_time(person.first_seen), _format_time(person.last_seen)
    return [person.name or "(unnamed)", str(person.vectors), f"id:{person.id}", *times, cameras]


def write_gallery_page(path: Path, gallery: Gallery) -> None:
    """Writes an HTML page of all people and their crops, readable by its owner only. It overwrites only such a page."""
    reject_unrelated_file(path, _GENERATOR, "a gallery page")
    rows = ((format_person_row(person), jpegs) for person, jpegs in _iter_people_with_crops(gallery))
    write_page(path, "gallery.html", generator=_GENERATOR, keeps_crops=gallery.keep_crops, columns=COLUMNS, rows=rows)


def _iter_people_with_crops(gallery: Gallery) -> Iterator[tuple[PersonRecord, list[bytes]]]:
    """Yields each person with their JPEGs. It reads in batches, because a read transaction blocks a file's writers."""
    people = gallery.people()
    for start in range(0, len(people), _BATCH_PEOPLE):
        batch = people[start : start + _BATCH_PEOPLE]
        yield from zip(batch, gallery.load_crops([person.id for person in batch], _MAX_CROPS_PER_PERSON), strict=True)


def _format_time(time: float | None) -> str:
    if time is None:
        return ""
    if time >= _MIN_UNIX_TIME_S:
        with suppress(ValueError, OverflowError, OSError):
            return f"{datetime.fromtimestamp(time):%Y-%m-%d %H:%M:%S}"
    return f"{time:.1f} s"
