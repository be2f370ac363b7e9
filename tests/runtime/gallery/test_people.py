"""Ids, names, merges, erasure and expiry, on every store."""

from contextlib import closing

import numpy as np
import pytest
from support.galleries import create_identity
from support.released import generate_crops

from edgereid import EdgeReidError
from edgereid_runtime.gallery.gallery import open_sync_client
from edgereid_runtime.gallery.repository import GalleryRepository
from edgereid_runtime.gallery.storage.schema import Template
from edgereid_runtime.gallery.sync.mutations import MergeIdentities, PutTemplate, UpdateLastSeen


def search_top_names(gallery, vectors):
    return [matches[0].name if matches else None for matches in gallery.search(vectors, threshold=0.9)]


def count_personal_data_rows_by_table(location):
    """Returns the row count of each non-empty table that holds personal data."""
    with closing(GalleryRepository(location)) as repository, repository.store.transaction() as sql:
        tables = "people", "views", "crops", "aliases"
        counts = {table: len(list(sql.execute(f"SELECT 1 FROM {table}"))) for table in tables}
    return {table: count for table, count in counts.items() if count}


def test_search_covers_only_named_people_including_learned_templates(gallery, vectors):
    identity_id = create_identity(open_sync_client(gallery), vectors[0])
    assert gallery.people() == [(identity_id, None, 100, 101, ("door",), 1)]
    assert (gallery.names(), search_top_names(gallery, vectors[:2])) == ({}, [None, None])
    gallery.rename(np.int64(identity_id), "ann")
    gallery.add("ann", vectors[1])
    assert (gallery.names(), search_top_names(gallery, vectors[:2])) == ({"ann": 2}, ["ann", "ann"])
    gallery.rename("ann", "anne")
    assert ([record.id for record in gallery.people()], search_top_names(gallery, vectors[:2])) == (
        [identity_id],
        ["anne", "anne"],
    )


def test_merge_combines_records_and_resolves_merged_ids(gallery, vectors):
    client = open_sync_client(gallery)
    first, second, third = (
        create_identity(client, vectors[index], camera=f"c{index}", time=10 * index) for index in range(3)
    )
    gallery.rename(first, "ann")
    assert search_top_names(gallery, vectors[:3]) == ["ann", None, None]
    gallery.merge("ann", second)
    gallery.merge(first, third)
    gallery.merge(third, first)
    assert gallery.people() == [(third, "ann", 0, 21, ("c0", "c1", "c2"), 3)]
    assert search_top_names(gallery, vectors[:3]) == ["ann"] * 3
    assert [gallery.resolve(identity_id) for identity_id in (first, second, third, 99, -1, 10**30)] == [third] * 3 + [
        None
    ] * 3
    assert (gallery.remove(first), gallery.resolve(second), gallery.people()) == (3, None, [])


def test_duplicate_name_is_refused_and_merge_keeps_target_name(gallery, vectors):
    gallery.add("ann", vectors[0])
    gallery.add("bea", vectors[1])
    with pytest.raises(EdgeReidError, match="merge"):
        gallery.rename("ann", "bea")
    gallery.merge("ann", "bea")
    assert (gallery.names(), search_top_names(gallery, vectors[:2])) == ({"bea": 2}, ["bea", "bea"])


def test_digit_strings_are_names_and_only_integers_are_ids(gallery, vectors):
    gallery.add("2", vectors[0])
    gallery.add("1", vectors[1:3])
    for invalid_value in (True, 1.0, None, b"1"):
        with pytest.raises(EdgeReidError, match="`person`"):
            gallery.remove(invalid_value)
    with pytest.raises(EdgeReidError, match="no person with the id 3"):
        gallery.rename(3, "ann")
    assert (gallery.remove(name="1"), gallery.names(), gallery.remove(1)) == (2, {"2": 1}, 1)
    gallery.add("2", vectors[0])
    assert [record.id for record in gallery.people()] == [3]


def test_remove_deletes_all_rows_and_overwrites_file_bytes(location, open_gallery, vectors):
    gallery = open_gallery(location, keep_crops=True)
    client, crop = open_sync_client(gallery), b"a picture of the face " * 500
    first, second = (create_identity(client, vectors[index], camera="bedroom", crops=(crop,)) for index in range(2))
    client.enqueue_mutations([MergeIdentities(first, second)])
    gallery.rename(first, "secret name")
    fragments = [b"secret name", b"bedroom", crop[:22], vectors[0].tobytes()[:12], vectors[1].tobytes()[-12:]]
    assert count_personal_data_rows_by_table(location) == {"people": 1, "views": 2, "crops": 2, "aliases": 1}
    before = b"" if isinstance(location, str) else location.read_bytes()
    gallery.remove(first)
    assert count_personal_data_rows_by_table(location) == {}
    if before:
        assert [(fragment in before, fragment in location.read_bytes()) for fragment in fragments] == [
            (True, False)
        ] * 5


def test_keep_crops_is_off_by_default_shared_once_enabled_and_reset_by_erase_crops(
    gallery, location, open_gallery, vectors
):
    crops = generate_crops()
    client = open_sync_client(gallery)
    create_identity(client, vectors[0], crops=(b"jpeg",))
    gallery.add("ann", vectors[1], [crops])
    assert (gallery.keep_crops, "crops" in count_personal_data_rows_by_table(location)) == (False, False)
    open_gallery(location, keep_crops=True).close()
    gallery.add("ann", vectors[2:4], [crops, crops[:1]])
    assert (
        gallery.keep_crops,
        open_gallery(location).keep_crops,
        count_personal_data_rows_by_table(location)["crops"],
    ) == (True, True, 5)
    for invalid_value in ([crops, crops], crops[:1], ["a.jpg"], [[crops[0] / 255]]):
        with pytest.raises(EdgeReidError, match="crop"):
            gallery.add("ann", vectors[0], invalid_value)
    gallery.erase_crops()
    assert (gallery.keep_crops, count_personal_data_rows_by_table(location)) == (False, {"people": 2, "views": 4})


def test_ttl_is_cleared_by_naming_and_extended_by_merge_or_last_seen_update(gallery, location, open_gallery, vectors):
    client, expiring_gallery = open_sync_client(gallery), open_gallery(location, expire_after=500)
    _, renamed, seen_again, merged = (create_identity(client, vectors[index], lifetime=500) for index in range(4))
    client.enqueue_mutations(
        [
            UpdateLastSeen(seen_again, "door", 0, 0, 1000),
            MergeIdentities(create_identity(client, vectors[4], lifetime=1000), merged),
        ]
    )
    gallery.rename(renamed, "resident")
    expiring_gallery.add("resident", vectors[5])
    expiring_gallery.add("vistor", vectors[6])
    visitor = gallery.people()[-1].id
    gallery.rename("vistor", "visitor")
    client.enqueue_mutations(
        [PutTemplate(visitor, Template(1, vectors[7].tobytes(), "door")), UpdateLastSeen(visitor, "door", 0, 0, None)]
    )
    assert "visitor" in gallery.names()
    # This ages every row by 500 s. A TTL that is short enough to wait for can elapse during the steps above.
    with closing(GalleryRepository(location)) as repository, repository.store.transaction(write=True) as sql:
        for table in ("people", "views"):
            sql.execute(f"UPDATE {table} SET expires = expires - 500")
    assert "visitor" not in gallery.names()
    assert [(record.id, record.vectors) for record in gallery.people()] == [(renamed, 1), (seen_again, 1), (merged, 2)]
    assert search_top_names(gallery, vectors[[1, 5, 6, 7]]) == ["resident", None, None, None]
    assert count_personal_data_rows_by_table(location) == {"people": 3, "views": 4, "aliases": 1}
    assert [identity.lifetime for identity in open_sync_client(gallery).poll_changes().people] == [None, 1000, 1000]


def test_in_memory_gallery_writes_no_file(open_gallery, vectors, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    gallery = open_gallery(None)
    gallery.rename(create_identity(open_sync_client(gallery), vectors[0]), "ann")
    assert (search_top_names(gallery, vectors[0]), open_gallery(None).people(), list(tmp_path.iterdir())) == (
        ["ann"],
        [],
        [],
    )
    gallery.close()
    with pytest.raises(EdgeReidError, match="closed"):
        gallery.people()
