"""Outputs and files of commit 423d8b4. If one of these fails, users' galleries or files are invalidated.

The files beside this one came from that commit's code, on seeded weights and generated people. Never regenerate them.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from support.released import compute_random_projections, generate_crops, generate_seeded_weights, generate_sequences

from edgereid import Embedder, Gallery

DIRECTORY = Path(__file__).parent / "423d8b4"
CHECKPOINTS, BACKBONES = (json.loads((DIRECTORY / f"{name}.json").read_text()) for name in ("checkpoints", "backbones"))
EXPORTS = {
    index.with_name(name): expected
    for index in sorted(DIRECTORY.parent.glob("*/exports.json"))
    for name, expected in json.loads(index.read_text()).items()
}


def write_seeded_checkpoint(stored, path):
    """Writes a stored checkpoint with seeded weights, because the real ones are too large to commit."""
    torch = pytest.importorskip("torch")
    shapes = BACKBONES[stored["contents"]["model"]["backbone"]] | stored["shapes"]
    weights = {name: torch.from_numpy(generate_seeded_weights(name, shape)) for name, shape in shapes.items()}
    torch.save(stored["contents"] | {"weights": weights}, path)
    return path


def assert_contains_fields(actual, stored):
    """Asserts that `actual` has every stored field with its value. A later release may add fields."""
    if isinstance(stored, dict):
        for key, value in stored.items():
            assert_contains_fields(actual[key], value)
    else:
        assert actual == stored


@pytest.mark.parametrize("name", CHECKPOINTS)
def test_checkpoint_format_1_gives_stored_embeddings(name, tmp_path):
    stored = CHECKPOINTS[name]
    with Embedder(write_seeded_checkpoint(stored, tmp_path / "ckpt.pt")) as embedder:
        assert embedder.manifest.space == stored["space"]
        vectors = embedder.embed(generate_sequences(), color="rgb")
    np.testing.assert_allclose(compute_random_projections(vectors), stored["fingerprints"], atol=1e-4)


@pytest.mark.parametrize("path", EXPORTS, ids=lambda path: path.name)
def test_export_keeps_manifest_and_gives_stored_embeddings(cli, path):
    stored = EXPORTS[path]
    assert_contains_fields(json.loads(cli("info", path, "--json").stdout), stored["info"])
    with Embedder(path) as embedder:
        vectors = embedder.embed(generate_sequences(), color="rgb")
        tracks = embedder.tracks()
        for crop in generate_crops()[:11]:
            tracked = tracks.update(crop[:55, :21], [[0, 0, 21, 55]], [1], color="rgb").vectors
    tolerance = 0.01 if stored["info"]["precision"] == "int8" else 1e-5  # CPUs round a few integers differently
    np.testing.assert_allclose(vectors, stored["vectors"], atol=tolerance)
    np.testing.assert_allclose(tracked, stored["tracked"], atol=tolerance)


@pytest.mark.filterwarnings("ignore:The gallery has outgrown")
def test_gallery_format_1_keeps_vectors_and_accepts_new_ones(tmp_path):
    path = shutil.copyfile(DIRECTORY / "people.db", tmp_path / "people.db")
    embedder = Embedder(DIRECTORY / "sequence.onnx")
    vectors = embedder.embed(generate_sequences(), color="rgb")
    with Gallery(path, embedder) as gallery:
        assert gallery.names() == {"resident": 2, "visitor é 人": 1}  # the visitor expires in the year 2127
        actual = [matches[0] for matches in gallery.search(vectors[:3])]
        assert [match.name for match in actual] == ["resident", "resident", "visitor é 人"]
        assert [match.score for match in actual] == pytest.approx([1, 1, 1], abs=1e-5)
        gallery.add("newcomer", vectors[3])
    with Gallery(path, embedder) as gallery:
        assert gallery.names() == {"newcomer": 1, "resident": 2, "visitor é 人": 1}
