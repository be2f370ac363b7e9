"""Visits on SQLite and PostgreSQL: construction from tracklets, filters, corrections and erasure."""

import random
import struct
from datetime import datetime, timezone

import pytest
from support.visits import commit_mutations, create_people

from edgereid import EdgeReidError
from edgereid_runtime.gallery.gallery import open_sync_client
from edgereid_runtime.gallery.sync.mutations import (
    CreateIdentity,
    DeleteVisit,
    ExpireIdentity,
    MergeIdentities,
    PutVisit,
)
from edgereid_runtime.gallery.sync.write_queue import Batch


def list_intervals(gallery, *person, **filters):
    return [
        (visit.person_id, visit.camera, visit.start, visit.end) for visit in gallery.list_visits(*person, **filters)
    ]


def test_fragments_of_one_stay_form_one_visit(gallery):
    client = open_sync_client(gallery)
    person = client.allocate_id()
    tracklets = [("door", 100, 110), ("door", 108, 120), ("door", 124, 130), ("door", 140, 150), ("hall", 105, 112)]
    client.enqueue_mutations([CreateIdentity(person)])
    client.enqueue_mutations([PutVisit(person, key, *tracklet) for key, tracklet in enumerate(tracklets)])
    assert [(visit.camera, visit.start, visit.duration) for visit in gallery.list_visits()] == [
        ("door", 100, 30),
        ("hall", 105, 7),
        ("door", 140, 10),
    ]


def test_visits_match_brute_force_after_random_corrections_and_merges(gallery, location):
    rng, people, tracklets = random.Random(0), list(range(1, 7)), {}
    create_people(location, people)
    for step in range(12):
        mutations = []
        for key in rng.choices(range(60), k=15):
            if rng.random() < 0.2:
                tracklets.pop(key, None)
                mutations.append(DeleteVisit(key))
            else:
                start = rng.randrange(150)
                tracklets[key] = PutVisit(rng.choice(people), key, rng.choice("ab"), start, start + rng.randrange(20))
                mutations.append(tracklets[key])
        if step % 3 == 2:
            source, target = people.pop(), people[0]
            mutations.append(MergeIdentities(source, target))
            tracklets |= {t.key: t._replace(identity_id=target) for t in tracklets.values() if t.identity_id == source}
        commit_mutations(location, mutations)
        seen = {(t.identity_id, t.camera, time) for t in tracklets.values() for time in range(t.start, t.end + 1)}
        starts, ends = (
            sorted((p, c, time) for p, c, time in seen if all((p, c, time + sign * d) not in seen for d in range(1, 6)))
            for sign in (-1, 1)
        )
        assert sorted(list_intervals(gallery)) == [(*start, end[2]) for start, end in zip(starts, ends, strict=True)]


def test_filters_select_overlapping_visits_across_pages(gallery, location, monkeypatch):
    monkeypatch.setattr("edgereid_runtime.gallery.storage.visit_reader._PAGE_ROWS", 3)
    rng = random.Random(0)
    create_people(location, range(1, 41))
    visits = [
        (person, rng.choice("ab"), start := rng.randrange(0, 9000, 500), start + rng.choice([0, 500, 600, 5000]))
        for person in range(1, 41)
    ]
    commit_mutations(location, [PutVisit(visit[0], visit[0], *visit[1:]) for visit in visits])
    visits.sort(key=lambda visit: (visit[2], visit[0]))
    assert list_intervals(gallery) == visits
    for since in range(0, 12000, 1100):
        expected = [visit for visit in visits if visit[3] >= since and visit[2] < since + 2000]
        assert (
            list_intervals(gallery, since=since, until=datetime.fromtimestamp(since + 2000, timezone.utc)) == expected
        )
        assert list_intervals(gallery, camera="a", since=since, until=since + 2000) == [
            visit for visit in expected if visit[1] == "a"
        ]
        assert list_intervals(gallery, 7, since=since, until=since + 2000) == [v for v in expected if v[0] == 7]


def test_person_filter_accepts_names_and_merged_ids(gallery, location):
    create_people(location, [1, 2, 3])
    commit_mutations(location, [PutVisit(person, person, "door", person, person + 1) for person in (1, 2, 3)])
    gallery.rename(1, "ann")
    gallery.merge(2, "ann")
    assert gallery.list_visits("ann") == gallery.list_visits(2) == [(1, "ann", "door", 1, 3)]
    assert gallery.list_visits("bea") == gallery.list_visits(4) == []


@pytest.mark.parametrize(
    "filters", [{"since": "today"}, {"until": float("nan")}, {"since": 2, "until": 1}, {"camera": 1}, {"person": 1.5}]
)
def test_invalid_filter_raises_error_that_names_it(path, open_gallery, filters):
    with pytest.raises(EdgeReidError, match=f"`{next(iter(filters))}` must"):
        open_gallery(path).list_visits(**filters)


def test_correction_to_erased_person_deletes_tracklet(gallery, location):
    create_people(location, [1, 2])
    commit_mutations(location, [PutVisit(1, 9, "door", 0, 5)])
    gallery.remove(2)
    commit_mutations(location, [PutVisit(2, 9, "door", 0, 8)])
    assert gallery.list_visits() == []


def test_end_before_start_keeps_stored_interval(path, open_gallery):
    gallery = open_gallery(path)
    create_people(path, [1])
    commit_mutations(path, [PutVisit(1, 9, "door", 500, 530), PutVisit(1, 9, "door", 500, 40)])
    assert list_intervals(gallery) == [(1, "door", 500, 530)]


def test_batch_coalesces_updates_and_keeps_order_of_corrections():
    batch = Batch()
    first, corrected = PutVisit(1, 9, "door", 0, 10), PutVisit(2, 9, "door", 0, 30)
    for mutation in [
        first,
        first._replace(end=20),
        CreateIdentity(2),
        corrected,
        ExpireIdentity(1, 30),
        corrected._replace(end=40),
        DeleteVisit(9),
        corrected._replace(end=50),
    ]:
        batch.add_mutation(mutation)
    assert [mutation for mutation, _ in batch.iter_mutations_with_ages()] == [
        first._replace(end=20),
        CreateIdentity(2),
        corrected._replace(end=40),
        ExpireIdentity(1, 30),
        DeleteVisit(9),
        corrected._replace(end=50),
    ]


def test_erasure_leaves_no_visit_time_or_key_in_file(path, open_gallery):
    rng, gallery = random.Random(0), open_gallery(path)
    create_people(path, range(1, 101))
    visits = [
        PutVisit(rng.randint(1, 100), rng.getrandbits(61) | 2**61, "door", start, start + rng.uniform(1, 2000))
        for start in (1.8e9 + rng.uniform(0, 1e5) for _ in range(1000))
    ]
    commit_mutations(path, visits)
    commit_mutations(path, [ExpireIdentity(person, 0) for person in range(1, 61)])
    gallery.remove(61)
    content = b"".join(file.read_bytes() for file in path.parent.iterdir())
    for visit in visits:
        fields = struct.pack(">d", visit.start), struct.pack(">d", visit.end), struct.pack(">q", visit.key)
        assert [field in content for field in fields] == [visit.identity_id > 61] * 3
