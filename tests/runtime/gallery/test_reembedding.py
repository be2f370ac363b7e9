"""Copying a gallery to another store or model."""

import os
import subprocess
import sys

import numpy as np
import pytest
from support.galleries import create_identity
from support.released import generate_crops

from edgereid import EdgeReidError, Embedder, Gallery
from edgereid_runtime.gallery.crops import encode_crop_as_jpeg
from edgereid_runtime.gallery.gallery import open_sync_client
from edgereid_runtime.gallery.reembedding import migrate_gallery
from edgereid_runtime.gallery.sync.mutations import PutCameraStatistics

CROPS = generate_crops()


@pytest.fixture
def other_space_model_path(stored_model):
    """A stored model of another embedding space."""
    return stored_model.with_name("projected-int8.onnx")


@pytest.fixture
def source_path(tmp_path):
    return tmp_path / "old.db"


@pytest.fixture
def source_gallery(source_path, open_gallery, vectors):
    """Three named people, and an unnamed one who is the result of a merge. The highest id has been erased."""
    gallery = open_gallery(source_path, keep_crops=True)
    for index in range(3):
        gallery.add(f"person {index}", vectors[index], [[CROPS[index]]])
    client = open_sync_client(gallery)
    first_id, second_id, last_id = (
        create_identity(client, vectors[index], lifetime=900, crops=(encode_crop_as_jpeg(CROPS[index]),))
        for index in (3, 4, 5)
    )
    client.enqueue_mutations([PutCameraStatistics("door", b"scores")])
    client.close()
    gallery.merge(first_id, second_id)
    gallery.remove(last_id)
    return gallery


def test_round_trip_through_another_store_preserves_all_data(
    source_gallery, source_path, location, open_gallery, tmp_path
):
    assert migrate_gallery(source_path, location) == (4, 5, 0, [])
    migrate_gallery(location, tmp_path / "copy.db")
    client = open_sync_client(copy := open_gallery(tmp_path / "copy.db"))
    expected = open_sync_client(source_gallery).poll_changes()
    expected.people[-1] = expected.people[-1]._replace(remaining_ttl=pytest.approx(870, abs=30))
    assert (client.poll_changes(), client.allocate_id(), copy.keep_crops) == (expected, 7, True)
    with pytest.raises(EdgeReidError, match="already exists"):
        migrate_gallery(source_path, location)


def test_reembedded_gallery_matches_same_people(source_gallery, source_path, location, other_space_model_path):
    migrate_gallery(source_path, location, other_space_model_path)
    with Embedder(other_space_model_path) as embedder, Gallery(location, embedder) as gallery:
        results = gallery.search(embedder.embed([[crop] for crop in CROPS[:3]], color="rgb"), threshold=0.9)
        assert [matches[0].name for matches in results] == ["person 0", "person 1", "person 2"]
        assert (gallery.people(), gallery.resolve(4)) == (source_gallery.people(), 5)
        assert open_sync_client(gallery).poll_changes().cameras == {}


def test_reembedding_people_without_crops_requires_allow_loss_and_keeps_their_ttl(
    source_gallery, source_path, path, open_gallery, other_space_model_path, vectors, cli, clocks
):
    source_gallery.add("person 0", vectors[0])
    open_gallery(source_path, expire_after=500).add("cropless", vectors[1])
    command = "gallery", "migrate", source_path, path, "--model", other_space_model_path
    expected_error = "1 of the gallery's 5 people have none: cropless. Nothing was written. With --allow-loss"
    assert expected_error in cli(*command, expect=2).stderr
    assert not path.exists()
    assert "no crops: 2.\nNot recognized until they are added again: cropless." in cli(*command, "--allow-loss").stdout
    remaining = []
    for seconds in (490, 20, 400):
        clocks.advance_seconds(seconds)
        remaining.append([(person.id, person.vectors) for person in Gallery(path).people()][3:])
    assert remaining == [[(5, 2), (7, 0)], [(5, 2)], []]


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's clocks")
def test_reembedded_identity_inherits_ttl_of_vector_dropped_for_missing_crops(
    clocks, source_path, path, open_gallery, other_space_model_path, vectors
):
    open_gallery(source_path).add("permanent", vectors[0])
    open_gallery(source_path, expire_after=500).add("long", vectors[1])
    for name in ("permanent", "long", "short"):
        open_gallery(source_path, expire_after=100, keep_crops=True).add(name, vectors[2], [CROPS[:1]])
    migrate_gallery(source_path, path, other_space_model_path)
    with Embedder(other_space_model_path) as embedder, Gallery(path, embedder, expire_after=10) as gallery:
        gallery.add("long", np.ones(embedder.manifest.embedding_width))
        for seconds, names in [(110, ["long", "permanent"]), (400, ["permanent"])]:
            clocks.advance_seconds(seconds)
            assert list(gallery.names()) == list(open_gallery(source_path).names()) == names


def test_remove_command_erases_person_without_vectors(
    source_path, path, open_gallery, other_space_model_path, vectors, cli
):
    for name in ("ann", "bea"):
        open_gallery(source_path).add(name, vectors[0])
    migrate_gallery(source_path, path, other_space_model_path, allow_loss=True)
    for person in ("ann", "id:2"):
        assert cli("gallery", "remove", path, person).stdout == f"Vectors erased for {person}: 0.\n"
        assert "has no person" in cli("gallery", "remove", path, person, expect=2).stderr


@pytest.mark.skipif(os.name != "posix", reason="needs SIGKILL")
def test_sigkill_during_migration_leaves_source_intact_and_no_destination(
    source_gallery, source_path, location, vectors
):
    source_gallery.add("crowd", vectors)
    original = source_path.read_bytes()
    script = f"""
import os
from edgereid_runtime.gallery.reembedding import migrate_gallery
migrate_gallery({str(source_path)!r}, {str(location)!r}, on_progress=lambda *_: os.kill(os.getpid(), 9))"""
    assert subprocess.run([sys.executable, "-c", script]).returncode == -9
    assert source_path.read_bytes() == original
    with pytest.raises(EdgeReidError, match="no gallery"):
        Gallery(location)
    assert migrate_gallery(source_path, location).vectors == 305
    assert list(source_path.parent.glob(".*")) == []
