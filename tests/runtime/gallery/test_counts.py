"""Counts: their values, their survival after erasure, expiry and migration, and repeated runs of a recording."""

import itertools
import sqlite3
import sys
from collections import Counter
from contextlib import closing
from datetime import date, datetime

import pytest
from support.visits import commit_mutations, create_people, load_counts, use_time_zone

from edgereid import Embedder, Gallery, migrate_gallery
from edgereid_runtime.gallery.counts import count_visits
from edgereid_runtime.gallery.gallery import lock_repository
from edgereid_runtime.gallery.storage.recordings import RecordingRow
from edgereid_runtime.gallery.storage.visit_reader import load_day
from edgereid_runtime.gallery.sync.mutations import ExpireIdentity, MergeIdentities, PutVisit, UpdateLastSeen
from edgereid_runtime.gallery.visits import VisitRow

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs time.tzset")
MIDNIGHT = datetime.fromisoformat("2026-05-17T00:00+05:30").timestamp()
DAY = (date(2026, 5, 17) - date(1970, 1, 1)).days
NINE = MIDNIGHT + 9 * 3600
VISITS = [
    PutVisit(1, 1, "door", NINE, NINE + 20),
    PutVisit(1, 2, "hall", NINE + 18, NINE + 100),
    PutVisit(1, 3, "door", NINE + 7200, NINE + 7210),
    PutVisit(2, 4, "door", NINE + 3590, NINE + 3615),
    PutVisit(3, 5, "hall", MIDNIGHT + 86400 - 40, MIDNIGHT + 86400 + 3),
]


@pytest.fixture(autouse=True)
def site_time_zone():
    with use_time_zone("IST-5:30"):
        yield


def write_visits(location):
    create_people(location, [1, 2, 3])
    commit_mutations(location, VISITS)


def select_counts(counts, metric, day=DAY, camera=""):
    return {key.bin: count for key, count in counts.items() if key[:3] == (day, metric, camera)}


def test_counts_use_local_days_and_hours_and_count_overlap_once(gallery, location):
    write_visits(location)
    counts = load_counts(gallery)
    assert select_counts(counts, "people") == {0: 3}
    assert select_counts(counts, "people", camera="door") == {0: 2}
    assert select_counts(counts, "visits") == {0: 5}
    assert select_counts(counts, "seconds") == {0: 110 + 25 + 40}
    assert select_counts(counts, "dwell") == {60: 1, 20: 1, 30: 1}
    assert select_counts(counts, "hourly_people") == {9: 2, 10: 1, 11: 1, 23: 1}
    assert [select_counts(counts, metric, DAY + 1) for metric in ("hourly_people", "seconds")] == [{0: 1}, {0: 3}]
    assert {key[2:4]: count for key, count in counts.items() if key.metric == "transitions"} == {("door", "hall"): 1}


@pytest.mark.parametrize(
    ("visits", "expected"),
    [
        pytest.param([("a", 0, 10), ("b", 12, 20), ("a", 22, 30)], ["ab", "ba"], id="disjoint views"),
        pytest.param([("a", 0, 10), ("b", 8, 20)], ["ab"], id="adjacent views"),
        pytest.param([("a", 0, 10), ("b", 1, 11), ("c", 2, 9)], [], id="common view"),
        pytest.param([("a", 0, 10), ("b", 1, 11), ("a", 50, 60), ("b", 51, 60)], [], id="return to common view"),
        pytest.param([("a", 0, 10), ("b", 20, 30), ("c", 21, 30)], ["ab"], id="move into common view"),
        pytest.param([("c", 0, 99), ("a", 1, 10), ("b", 20, 30)], ["ab"], id="overview camera"),
        pytest.param([("a", 0, 10), ("b", 5000, 5010)], [], id="long absence"),
    ],
)
def test_transitions_count_moves_and_not_concurrent_views(visits, expected):
    counts = count_visits(0, [[VisitRow(1, *visit) for visit in visits]])
    assert sorted(key.camera + key.next_camera for key in counts.elements() if key.metric == "transitions") == expected


def test_erasure_and_expiry_in_another_time_zone_keep_counts(gallery, location):
    write_visits(location)
    expected = load_counts(gallery)
    with use_time_zone("PST8"):
        gallery.remove(1)
        assert ({visit.person_id for visit in gallery.list_visits()}, load_counts(gallery)) == ({2, 3}, expected)
        commit_mutations(location, [ExpireIdentity(2, NINE), UpdateLastSeen(3, "hall", 0, 0, ttl_s=1e-9)])
        assert (gallery.list_visits(), gallery.people(), load_counts(gallery)) == ([], [], expected)


def test_archived_counts_do_not_depend_on_ids_names_or_exact_times(tmp_path, open_gallery):
    tables = []
    for index, name in enumerate(["ann", "bea"]):
        gallery = open_gallery(path := tmp_path / f"{name}.db")
        create_people(path, [7 + index])
        commit_mutations(path, [PutVisit(7 + index, index, "door", NINE + 99 * index, NINE + 99 * index + 30)])
        gallery.rename(7 + index, name)
        gallery.remove(name)
        with closing(sqlite3.connect(path)) as database:
            tables.append([list(database.execute(f"SELECT * FROM {t}")) for t in ("tracklets", "visits", "counts")])
    assert tables[0] == tables[1]
    assert [bool(rows) for rows in tables[0]] == [False, False, True]


def test_merged_and_emptied_identities_do_not_inflate_counts(gallery, location):
    write_visits(location)
    expected = load_counts(gallery)
    create_people(location, [4, 5])
    commit_mutations(location, [VISITS[1]._replace(identity_id=4), VISITS[3]._replace(identity_id=5)])
    assert select_counts(load_counts(gallery), "people") == {0: 4}
    commit_mutations(location, [MergeIdentities(4, 1), VISITS[3], ExpireIdentity(5, NINE)])
    assert load_counts(gallery) == expected


@pytest.mark.parametrize("transaction_index", range(1, 6))
def test_erasure_between_pages_keeps_counts(path, open_gallery, monkeypatch, transaction_index):
    gallery, transaction_indices = open_gallery(path), itertools.count()
    write_visits(path)
    expected = Counter({key: count for key, count in load_counts(gallery).items() if key.day == DAY})
    monkeypatch.setattr("edgereid_runtime.gallery.storage.visit_reader._PAGE_ROWS", 0)
    with lock_repository(gallery) as repository:

        def erase_and_begin_read():
            if next(transaction_indices) == transaction_index:
                repository.remove_person(1)
            return repository.read_transaction()

        day = load_day(erase_and_begin_read, DAY, excluded_ids=())
    assert (day.compute_counts(), set(day.names)) == (expected, {2, 3})


def test_migration_to_new_model_and_store_keeps_visits_and_counts(
    path, url, tmp_path, open_gallery, stored_model, monkeypatch
):
    monkeypatch.setattr("edgereid_runtime.gallery.reembedding._BATCH_PEOPLE", 1)
    gallery = open_gallery(path)
    write_visits(path)
    gallery.remove(2)
    expected = gallery.list_visits(), load_counts(gallery)
    commit_mutations(path, [UpdateLastSeen(3, "hall", 0, 0, ttl_s=1e-9)])  # expires without being purged
    with Embedder(stored_model.with_name("projected-int8.onnx")) as embedder:
        assert embedder.manifest.space != gallery.space
        migrate_gallery(path, url, embedder)
    migrate_gallery(url, tmp_path / "copy.db")
    with Gallery(tmp_path / "copy.db") as copy:
        assert (copy.list_visits(), load_counts(copy)) == (expected[0][:-1], expected[1])
        commit_mutations(tmp_path / "copy.db", [VISITS[0]._replace(end=NINE + 15)])
        assert copy.list_visits()[0].duration == 15


def simulate_run(gallery, location, recording_id, start, identity_ids, first_key):
    """Writes one visit per identity, as `recognize` does for a recording."""
    with lock_repository(gallery) as repository:
        repository.register_recordings([RecordingRow(recording_id, "door", start, start + 100)])
    create_people(location, identity_ids)
    commit_mutations(location, [PutVisit(id_, first_key + id_, "door", start + 10, start + 30) for id_ in identity_ids])


def test_repeated_run_replaces_only_visits_of_same_recording(gallery, location):
    simulate_run(gallery, location, 1, NINE, [1, 2], first_key=100)
    simulate_run(gallery, location, 2, NINE + 5, [3], first_key=200)
    simulate_run(gallery, location, 1, NINE + 500, [4, 5], first_key=300)
    assert [(visit.person_id, visit.start - NINE) for visit in gallery.list_visits()] == [(3, 15), (4, 510), (5, 510)]
    assert select_counts(load_counts(gallery), "people") == {0: 3}


def test_repeated_run_after_erasure_lists_visits_and_keeps_counts(gallery, location):
    simulate_run(gallery, location, 1, NINE, [1, 2], first_key=100)
    expected = load_counts(gallery)
    gallery.remove(2)
    for first_key, shift in ((200, 0), (300, 60)):
        simulate_run(gallery, location, 1, NINE + shift, [1, 3], first_key)
        assert [(visit.person_id, visit.start - NINE - shift) for visit in gallery.list_visits()] == [(1, 10), (3, 10)]
        assert load_counts(gallery) == expected
    commit_mutations(location, [ExpireIdentity(1, NINE), ExpireIdentity(3, NINE)])
    assert load_counts(gallery) == expected != Counter()


def test_visits_after_expiry_within_first_run_are_counted(gallery, location):
    simulate_run(gallery, location, 1, NINE, [1, 2], first_key=100)
    gallery.remove(1)
    create_people(location, [3])
    commit_mutations(location, [PutVisit(3, 0, "door", NINE + 50, NINE + 60)])
    assert select_counts(load_counts(gallery), "people") == {0: 3}
