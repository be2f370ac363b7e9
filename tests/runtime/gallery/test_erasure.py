"""No erased name, vector or crop remains in a gallery's file."""

import random
import re
import sqlite3
import sys
from contextlib import closing

import psutil
import pytest

from edgereid_runtime.gallery.repository import GalleryRepository
from edgereid_runtime.gallery.storage.schema import IdentityRow, Template
from edgereid_runtime.gallery.storage.writer import write_transaction


@pytest.fixture
def repository(path):
    with closing(GalleryRepository(path, "space")) as repository:
        repository.set_keeps_crops(True)
        yield repository


def format_marker(kind, identity_id):
    return f"<{kind}{identity_id:05}>".encode()


def add_people_with_markers(repository, identity_ids, rng, ttl=None):
    """Adds people whose names, vectors and crops repeat a marker. Rows of unequal size make SQLite rebuild pages."""
    with write_transaction(repository.store) as writer:
        for identity_id in identity_ids:
            name, vector, crop = (format_marker(kind, identity_id) for kind in "nvc")
            boot, expires = writer.compute_expiry(ttl and rng.uniform(0, ttl))
            writer.save_identities(
                IdentityRow(identity_id, name.decode() * rng.randint(1, 40), boot=boot, expires=expires)
            )
            template = Template(0, vector * 16, "door" * rng.randint(1, 80), "day", 1)
            writer.put_templates([(identity_id, template, [crop * rng.randint(2, 80)])])


def find_markers_in_gallery_files(path, kinds, identity_ids):
    content = b"".join(file.read_bytes() for file in path.parent.iterdir())
    markers = {format_marker(kind, identity_id) for kind in kinds for identity_id in identity_ids}
    return sorted(markers.intersection(re.findall(rb"<[nvc]\d{5}>", content)))


def assert_sqlite_integrity(path):
    with closing(sqlite3.connect(path)) as database:
        assert database.execute("PRAGMA integrity_check").fetchall() == [("ok",)]


ERASURES = {  # the operation, and the kinds of marker that it erases
    "remove": (lambda writer, identity_id: writer.delete_identities([identity_id]), "nvc"),
    "rename": (lambda writer, identity_id: writer.rename(writer.find_identity(identity_id), str(identity_id)), "n"),
    "merge": (
        lambda writer, identity_id: writer.merge(writer.find_identity(identity_id), writer.find_identity(1)),
        "nvc",
    ),
    "drop template": (lambda writer, identity_id: writer.delete_templates(f"person = {identity_id}"), "vc"),
}


@pytest.mark.parametrize("operation", ERASURES)
def test_erased_rows_leave_no_bytes_in_rebalanced_sqlite_pages(repository, path, operation):
    (erase, kinds), rng, live_ids = ERASURES[operation], random.Random(0), []
    add_people_with_markers(repository, [1], rng)
    for first_id in range(2, 1502, 50):
        add_people_with_markers(repository, new_ids := range(first_id, first_id + 50), rng)
        rng.shuffle(live_ids := [*live_ids, *new_ids])
        live_ids, erased_ids = live_ids[:200], live_ids[200:]
        with write_transaction(repository.store) as writer:
            for identity_id in erased_ids:
                erase(writer, identity_id)
        assert find_markers_in_gallery_files(path, kinds, erased_ids) == []
    assert len(find_markers_in_gallery_files(path, kinds, live_ids)) == 200 * len(kinds)
    assert_sqlite_integrity(path)


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's clocks")
def test_expired_rows_leave_no_bytes_in_gallery_files(clocks, repository, path):
    add_people_with_markers(repository, live_ids := set(range(1, 1000)), random.Random(0), ttl=100)
    for _ in range(10):
        clocks.advance_seconds(10.01)
        expired_ids = live_ids - {person.id for person in repository.list_people()}
        assert find_markers_in_gallery_files(path, "nvc", expired_ids) == []
        live_ids -= expired_ids
    assert not live_ids


def test_deletion_larger_than_page_cache_leaves_no_erased_bytes(repository, path):
    add_people_with_markers(repository, identity_ids := range(1, 6000), rng := random.Random(0))
    erased_ids = set(rng.sample(identity_ids, 4000))
    with write_transaction(repository.store) as writer:  # spills the cache, so that the journal has several segments
        writer.delete_identities(erased_ids)
    assert find_markers_in_gallery_files(path, "nvc", erased_ids) == []
    repository.set_keeps_crops(False)
    assert b"<c0" not in path.read_bytes()
    assert_sqlite_integrity(path)


@pytest.mark.parametrize("pragma", ["journal_mode = WAL", "auto_vacuum = FULL", "page_size = 1024"])
@pytest.mark.parametrize("stays_open", [False, True])
def test_erasure_leaves_no_bytes_after_another_connection_changes_sqlite_pragmas(repository, path, pragma, stays_open):
    add_people_with_markers(repository, range(1, 300), rng := random.Random(0))
    with closing(sqlite3.connect(path)) as other, closing(GalleryRepository(path)) as reader:
        other.executescript(f"PRAGMA secure_delete = OFF; PRAGMA {pragma}; VACUUM; SELECT * FROM people")
        if not stays_open:
            other.close()
        assert len(reader.list_people()) == 299
        for _ in range(5):
            erased_ids = rng.sample([person.id for person in reader.list_people()], 50)
            with write_transaction(repository.store) as writer:
                writer.delete_identities(erased_ids)
            assert find_markers_in_gallery_files(path, "nvc", erased_ids) == []
    assert_sqlite_integrity(path)


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's I/O counters")
def test_erasing_one_person_reads_and_writes_under_5_percent_of_file(repository, path):
    def count_io_bytes():
        counters = psutil.Process().io_counters()
        return counters.read_chars + counters.write_chars

    add_people_with_markers(repository, range(1, 6000), random.Random(0))
    before = count_io_bytes()
    assert repository.remove_person(3000) == 1
    assert count_io_bytes() - before < path.stat().st_size / 20
