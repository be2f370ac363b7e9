"""Files that commit a44a20e wrote from generated people: gallery 3, checkpoint 2 and an Ultralytics export.

Never regenerate them. The checkpoints' tensors are zeroed so that they compress, and the tests seed the weights.
"""

import hashlib
import io
import json
import lzma
import shutil
import subprocess
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
from support.postgres import find_postgres_bin_directory
from support.released import compute_random_projections, generate_seeded_weights, generate_sequences

from edgereid import Embedder, Gallery, Recognizer
from edgereid.data.synthetic import render_synthetic_tracklet, write_synthetic_dataset
from edgereid_runtime.gallery.storage.factory import open_store

DIRECTORY = Path(__file__).parent / "a44a20e"
MODEL = Path(__file__).parent / "423d8b4" / "sequence.onnx"
GALLERIES, CHECKPOINTS = (
    json.loads((DIRECTORY / f"{name}.json").read_text("utf-8")) for name in ("galleries", "checkpoints")
)


def restore_writable_gallery_copy(name, request, tmp_path):
    """Returns the location of a writable copy of the stored gallery."""
    if name == "people.db":
        return shutil.copyfile(DIRECTORY / name, tmp_path / name)
    url = request.getfixturevalue("url")
    dump = lzma.decompress((DIRECTORY / name).read_bytes())
    subprocess.run([find_postgres_bin_directory() / "psql", "-q", "-v", "ON_ERROR_STOP=1", url], input=dump, check=True)
    return url


def run_sql_query(location, statement):
    with closing(open_store(location, None)) as store, store.transaction() as sql:
        return list(sql.execute(statement))


def hash_blobs(rows):
    return hashlib.sha256(b"".join(blob for (blob,) in rows)).hexdigest()[:16]


def write_seeded_checkpoint(name, path):
    torch = pytest.importorskip("torch")
    contents = torch.load(io.BytesIO(lzma.decompress((DIRECTORY / name).read_bytes())), weights_only=True)
    weights = contents["weights"]
    contents["weights"] = {
        key: torch.from_numpy(generate_seeded_weights(key, tuple(weights[key].shape))) for key in weights
    }
    torch.save(contents, path)
    return path


@pytest.mark.parametrize("name", GALLERIES)
def test_gallery_format_3_keeps_all_data_after_write(name, request, tmp_path):
    location, expected = restore_writable_gallery_copy(name, request, tmp_path), GALLERIES[name]
    with Embedder(MODEL) as embedder, Gallery(location, embedder) as gallery:
        gallery.rename("courier", "courier")  # a write applies any schema migration
        assert json.loads(json.dumps(gallery.people())) == expected["people"]
        assert {key: gallery.resolve(int(key)) for key in expected["merged"]} == expected["merged"]
        assert gallery.keep_crops
    assert hash_blobs(run_sql_query(location, "SELECT vector FROM views ORDER BY id")) == expected["vectors"]
    assert hash_blobs(run_sql_query(location, "SELECT jpeg FROM crops ORDER BY view_id, number")) == expected["crops"]
    ttls = run_sql_query(location, "SELECT id, lifetime FROM people")
    assert {str(person_id): ttl for person_id, ttl in ttls} == expected["ttls"]
    cameras = run_sql_query(location, "SELECT name, state FROM cameras")
    assert {camera: json.loads(state) for camera, state in cameras} == expected["cameras"]


@pytest.mark.parametrize("name", GALLERIES)
def test_recognizer_matches_identities_stored_in_gallery_format_3(name, request, tmp_path):
    location = restore_writable_gallery_copy(name, request, tmp_path)
    walks = [render_synthetic_tracklet(person, 24, rng) for rng in [np.random.default_rng(0)] for person in (1, 2, 3)]
    boxes = [[64 * index, 0, 64 * index + 64, 128] for index in range(3)]
    with Recognizer(MODEL, location) as recognizer:
        for crops in zip(*walks, strict=True):
            people = recognizer.camera("door").update(np.hstack(crops), boxes, [1, 2, 3], color="rgb")
    assert [(person.id, person.name) for person in people] == [(1, None), (2, "courier"), (3, None)]


@pytest.mark.slow
@pytest.mark.parametrize("name", CHECKPOINTS)
def test_checkpoint_format_2_gives_stored_embeddings(name, tmp_path):
    with Embedder(write_seeded_checkpoint(name, tmp_path / "ckpt.pt")) as embedder:
        assert embedder.manifest.space == CHECKPOINTS[name]["space"]
        vectors = embedder.embed(generate_sequences(), color="rgb")
    np.testing.assert_allclose(compute_random_projections(vectors), CHECKPOINTS[name]["fingerprints"], atol=1e-3)


@pytest.mark.slow
def test_training_resumes_from_paused_checkpoint_format_2(cli, tmp_path):
    path = write_seeded_checkpoint("paused.pt.xz", tmp_path / "ckpt.pt")
    write_synthetic_dataset(tmp_path / "people", train=12, test=0, frames=2)
    model = "backbone=osnet_x0_25", "height=64", "width=32", "rows=2"
    settings = [*(f"--set=model.{setting}" for setting in model), "--set=weights=none", "--set=run.evaluations=0"]
    arguments = "train", tmp_path / "people", "--recipe=hcstnet-small", *settings, "--max-steps=2", "--resume"
    assert "from step 1 of 400" in cli(*arguments, "-o", path).output
