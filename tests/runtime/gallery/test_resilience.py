"""A gallery under wrong clocks, restored backups and unwritable disks."""

import os
import shutil
import sqlite3
import sys
import tracemalloc
from contextlib import closing

import numpy as np
import pytest
from support.galleries import simulate_full_disk

from edgereid import EdgeReidError, Gallery

HOUR_S, YEAR_S = 3600, 365 * 86400
pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's clocks and limits")


@pytest.fixture
def vectors(embedder):
    return np.eye(4, embedder.manifest.embedding_width)


@pytest.fixture
def gallery(path, embedder):
    with Gallery(path, embedder, expire_after=HOUR_S) as gallery:
        yield gallery


def search_and_verify_matched_names(gallery, vectors):
    names = [match.name for matches in gallery.search(vectors, threshold=0.9) for match in matches]
    assert sorted(names) == list(gallery.names())
    return names


def is_visitor_in_file(path):
    return b"visitor" in path.read_bytes()


@pytest.mark.parametrize(("added_at", "jump"), [(None, 10 * YEAR_S), (None, -57 * YEAR_S), (500, 57 * YEAR_S)])
def test_system_clock_jump_does_not_change_expiry(clocks, gallery, path, vectors, added_at, jump):
    clocks.date = added_at or clocks.date
    gallery.add("visitor", vectors[0])
    clocks.date += jump
    clocks.advance_seconds(HOUR_S - 1)
    assert search_and_verify_matched_names(gallery, vectors) == ["visitor"]
    clocks.advance_seconds(2)
    assert (search_and_verify_matched_names(gallery, vectors), is_visitor_in_file(path)) == ([], False)


def test_clock_skew_after_reboot_excludes_vector_from_search_until_corrected(clocks, gallery, path, vectors):
    gallery.add("visitor", vectors[0])
    clocks.simulate_reboot(clocks.date + 10 * YEAR_S)
    assert search_and_verify_matched_names(gallery, vectors) == []
    clocks.date -= 10 * YEAR_S
    assert search_and_verify_matched_names(gallery, vectors) == ["visitor"]


def test_vector_expired_while_powered_off_is_excluded_from_search_and_erased_later(clocks, gallery, path, vectors):
    gallery.add("visitor", vectors[0])
    clocks.simulate_reboot(clocks.date + 2 * HOUR_S)
    gallery.add("newcomer", vectors[1])
    assert search_and_verify_matched_names(gallery, vectors) == ["newcomer"]
    clocks.advance_seconds(HOUR_S - 10)
    assert (search_and_verify_matched_names(gallery, vectors), is_visitor_in_file(path)) == (["newcomer"], False)


def test_vector_expires_by_uptime_when_clock_resets_to_epoch_at_every_boot(clocks, gallery, path, vectors):
    clocks.simulate_reboot(date=30)
    gallery.add("visitor", vectors[0])
    visibility = []
    for _ in range(4):
        clocks.advance_seconds(0.4 * HOUR_S)
        visibility.append(bool(search_and_verify_matched_names(gallery, vectors)))
        clocks.simulate_reboot(date=30)
    assert (visibility, is_visitor_in_file(path)) == ([True, True, False, False], False)


def test_expired_vector_stays_excluded_from_search_after_clock_resets_to_epoch(clocks, gallery, vectors):
    gallery.add("visitor", vectors[0])
    for date in (clocks.date + 2 * HOUR_S, 30):
        clocks.simulate_reboot(date)
        assert search_and_verify_matched_names(gallery, vectors) == []


def test_expired_vector_is_erased_when_daily_uptime_is_shorter_than_ttl(clocks, gallery, path, vectors):
    gallery.add("visitor", vectors[0])
    for _ in range(2):
        clocks.simulate_reboot(clocks.date + 24 * HOUR_S)
        assert search_and_verify_matched_names(gallery, vectors) == []
    assert not is_visitor_in_file(path)


def test_same_clock_skew_on_repeated_boots_erases_no_vector(clocks, gallery, vectors):
    gallery.add("visitor", vectors[0])
    today = clocks.date
    for _ in range(3):
        clocks.simulate_reboot(today + 10 * YEAR_S)
        search_and_verify_matched_names(gallery, vectors)
    clocks.date = today + 100
    assert search_and_verify_matched_names(gallery, vectors) == ["visitor"]


def test_vector_added_with_clock_at_epoch_does_not_expire_after_clock_correction(clocks, gallery, vectors):
    today = clocks.date
    clocks.simulate_reboot(date=30)
    gallery.add("visitor", vectors[0])
    clocks.simulate_reboot(today)
    assert search_and_verify_matched_names(gallery, vectors) == ["visitor"]


def test_long_uptime_of_another_machine_does_not_expire_vectors(clocks, gallery, vectors):
    gallery.add("visitor", vectors[0])
    clocks.simulate_reboot(clocks.date + 60)
    clocks.uptime = YEAR_S
    assert search_and_verify_matched_names(gallery, vectors) == ["visitor"]


def write_version_1_gallery(path, embedder, rows):
    with closing(sqlite3.connect(path)) as database, database:
        database.executescript(f"""
            PRAGMA application_id = 1701996900; PRAGMA user_version = 1;
            CREATE TABLE space (name TEXT); INSERT INTO space VALUES ('{embedder.manifest.space}');
            CREATE TABLE entries (id INTEGER PRIMARY KEY AUTOINCREMENT, name TEXT, expires REAL, vector BLOB);
        """)
        rows = [(name, expires, vector.astype("<f4").tobytes()) for name, expires, vector in rows]
        database.executemany("INSERT INTO entries VALUES (NULL, ?, ?, ?)", rows)


def test_migration_from_schema_version_1_preserves_expiry(clocks, path, embedder, vectors):
    write_version_1_gallery(
        path, embedder, [("resident", None, vectors[0]), ("visitor", clocks.date + HOUR_S, vectors[1])]
    )
    with Gallery(path, embedder) as gallery:
        gallery.add("newcomer", vectors[2])
        clocks.advance_seconds(HOUR_S - 5)
        assert search_and_verify_matched_names(gallery, vectors) == ["resident", "visitor", "newcomer"]
        clocks.advance_seconds(10)
        assert (search_and_verify_matched_names(gallery, vectors), is_visitor_in_file(path)) == (
            ["resident", "newcomer"],
            False,
        )


@pytest.mark.parametrize("version", [1, 3])
def test_expired_vectors_are_skipped_on_full_disk_and_erased_once_writable(clocks, path, embedder, vectors, version):
    if version == 1:
        write_version_1_gallery(
            path, embedder, [("resident", None, vectors[0]), ("visitor", clocks.date - 1, vectors[1])]
        )
    else:
        Gallery(path, embedder).add("resident", vectors[0])
        Gallery(path, embedder, expire_after=HOUR_S).add("visitor", vectors[1])
    clocks.advance_seconds(HOUR_S + 1)
    with simulate_full_disk():
        gallery = Gallery(path, embedder)
        assert search_and_verify_matched_names(gallery, vectors) == ["resident"]
    assert is_visitor_in_file(path)
    assert (search_and_verify_matched_names(gallery, vectors), is_visitor_in_file(path)) == (["resident"], False)


def restore_with_sqlite_backup_api(backup, path):
    with closing(sqlite3.connect(backup)) as source, closing(sqlite3.connect(path)) as target:
        source.backup(target)


@pytest.mark.parametrize("replace", [shutil.copyfile, shutil.copy2, os.replace, restore_with_sqlite_backup_api])
def test_gallery_reloads_replaced_file(gallery, path, embedder, vectors, replace):
    gallery.add("kept", vectors[0])
    backup = shutil.copyfile(path, path.with_name("backup.db"))
    gallery.add("gone", vectors[1])
    Gallery(backup, embedder).add("other", vectors[2])  # under the same id, and after the same number of writes
    assert search_and_verify_matched_names(gallery, vectors) == ["kept", "gone"]
    replace(backup, path)
    assert search_and_verify_matched_names(gallery, vectors) == ["kept", "other"]
    gallery.add("new", vectors[3])
    assert search_and_verify_matched_names(Gallery(path, embedder), vectors) == ["kept", "other", "new"]


def test_deleted_file_raises_until_recreated(gallery, path, embedder, vectors):
    gallery.add("gone", vectors[0])
    assert search_and_verify_matched_names(gallery, vectors) == ["gone"]
    path.unlink()
    with pytest.raises(EdgeReidError, match="no gallery"):
        gallery.search(vectors, threshold=0.9)
    Gallery(path, embedder).add("new", vectors[1])
    assert search_and_verify_matched_names(gallery, vectors) == ["new"]


def test_expiry_does_not_reload_index(clocks, gallery, path, embedder, vectors):
    gallery.add("visitor", vectors[0])
    crowd = np.random.default_rng(0).standard_normal((5000, vectors.shape[1]), np.float32)
    Gallery(path, embedder).add("crowd", crowd)
    gallery.search(vectors[0], threshold=0.9)
    clocks.advance_seconds(HOUR_S + 1)
    tracemalloc.start()
    assert gallery.search([vectors[0], crowd[-1]], threshold=0.9) == [[], [("crowd", pytest.approx(1))]]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < crowd.nbytes / 20


def test_reader_reloads_index_when_unread_change_log_rows_were_trimmed(gallery, path, embedder, vectors, monkeypatch):
    monkeypatch.setattr("edgereid_runtime.gallery.storage.writer._MAX_CHANGE_LOG_ROWS", 2)
    gallery.add("gone", vectors[0])
    assert search_and_verify_matched_names(gallery, vectors) == ["gone"]
    with Gallery(path, embedder) as other:
        other.remove("gone")
        for name, vector in zip("abc", vectors[1:], strict=True):
            other.add(name, vector)
    assert search_and_verify_matched_names(gallery, vectors) == ["a", "b", "c"]
