"""`Gallery.find_people`, which covers named and unnamed people."""

import sys

import pytest
from support.galleries import create_identity

from edgereid_runtime.gallery.gallery import open_sync_client


def find_matching_people(gallery, vectors):
    return [[(found.id, found.name) for found in result if found.is_match] for result in gallery.find_people(vectors)]


def test_candidates_match_brute_force_over_named_and_unnamed_people(gallery, vectors):
    client = open_sync_client(gallery)
    stored = {(create_identity(client, vector), None): vector[None] for vector in vectors[:4]}
    gallery.add("ann", vectors[4:20])
    stored[gallery.people()[-1].id, "ann"] = vectors[4:20]
    for query, candidates in zip(vectors[20:30], gallery.find_people(vectors[20:30], k=4), strict=True):
        expected = sorted(((max(rows @ query), person) for person, rows in stored.items()), reverse=True)[:4]
        assert [(found.id, found.name, found.is_match) for found in candidates] == [(*p, False) for _, p in expected]
        assert [found.score for found in candidates] == pytest.approx([score for score, _ in expected], abs=1e-5)
    assert [found.is_match for found in gallery.find_people(vectors[2])[0]] == [True, False, False]
    assert gallery.search(vectors[2]) == [[]]


def test_empty_gallery_and_zero_query_have_no_candidates(gallery, vectors):
    assert gallery.find_people(vectors[:2]) == [[], []]
    gallery.add("ann", vectors[0])
    assert gallery.find_people(0 * vectors[0]) == [[]]


def test_candidates_follow_rename_merge_and_removal(gallery, vectors):
    client = open_sync_client(gallery)
    first, second, third = (create_identity(client, vector) for vector in vectors[:3])
    assert find_matching_people(gallery, vectors[:3]) == [[(first, None)], [(second, None)], [(third, None)]]
    gallery.rename(first, "ann")
    gallery.merge(second, first)
    gallery.remove(third)
    assert find_matching_people(gallery, vectors[:3]) == [[(first, "ann")], [(first, "ann")], []]


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's clocks")
def test_unnamed_person_who_expired_during_reboot_is_not_found(clocks, path, open_gallery, vectors):
    gallery = open_gallery(path)
    client = open_sync_client(gallery)
    identity_id = create_identity(client, vectors[0], lifetime=60)
    client.close()
    assert find_matching_people(gallery, vectors[0]) == [[(identity_id, None)]]
    clocks.simulate_reboot(clocks.date + 1)
    assert find_matching_people(gallery, vectors[0]) == [[(identity_id, None)]]
    clocks.date += 3600  # which hides the person, but erases nothing
    assert (gallery.people(), gallery.find_people(vectors[0])) == ([], [[]])
