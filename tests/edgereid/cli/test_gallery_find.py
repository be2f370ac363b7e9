"""`gallery find` on crops and photos. The detector is a test double."""

import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from support.fake_detector import FakeBlobDetector
from support.galleries import build_identity_mutations
from support.visits import commit_mutations, use_time_zone

from edgereid import Embedder, Gallery
from edgereid_runtime.gallery.sync.mutations import PutVisit

CROPS = np.random.default_rng(0).integers(60, 256, (2, 4, 2, 3), np.uint8).repeat(24, axis=1).repeat(24, axis=2)
BOXES = [[20, 10, 68, 106], [120, 10, 168, 106]]


@pytest.fixture
def run_find(stored_model, cli, tmp_path, monkeypatch):
    """Runs the command on a gallery that holds the first of `CROPS`, as an unnamed person with one visit."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("edgereid.models.catalog.user_cache_path", lambda *_, **__: tmp_path)
    monkeypatch.setattr("edgereid.cli.gallery_find.get_or_export_cached_detector", lambda source: source)
    monkeypatch.setattr("edgereid.cli.gallery_find.Detector", lambda *_, **__: FakeBlobDetector())
    photo = np.zeros((120, 200, 3), np.uint8)
    Image.fromarray(photo).save("empty.png")
    for index, (crop, (left, top, right, bottom)) in enumerate(zip(CROPS, BOXES, strict=True)):
        photo[top:bottom, left:right] = crop
        Image.fromarray(crop).save(f"{index}.png")
    Image.fromarray(photo).save("photo.png")
    with Embedder(stored_model) as embedder:
        Gallery("people.db", embedder).close()
        (vector,) = embedder.embed([["0.png"]])
    commit_mutations("people.db", [*build_identity_mutations(7, vector), PutVisit(7, 1, "door", 86400, 86412.5)])
    with use_time_zone("UTC0"):
        yield lambda *arguments, **options: cli("gallery", "find", "people.db", stored_model, *arguments, **options)


def test_crop_gives_score_and_visits_of_unnamed_match(run_find):
    lines = [line.split() for line in run_find("0.png").stdout.splitlines()]
    assert lines[0] == ["0.png:", "matches", "id:7"]
    assert ["id:7", "(unnamed)", "1.000", "yes", "1"] in lines
    assert "id:7 (unnamed) door 1970-01-02 00:00:00+00:00 1970-01-02 00:00:12+00:00 12.5" in map(" ".join, lines)


def test_unknown_person_gives_no_match_and_similar_people(run_find):
    output = run_find("1.png").stdout
    assert ("no match" in output, "id:7" in output, "door" in output) == (True, True, False)


@pytest.mark.parametrize("is_cached", [False, True])
def test_photo_gives_result_for_each_person(run_find, is_cached):
    if is_cached:
        Path("yolox_nano.onnx").touch()
    options = [] if is_cached else ["--detector", "mine.onnx"]
    photo, empty = json.loads(run_find("photo.png", "empty.png", "--json", *options).stdout)
    assert [person["box"] for person in photo["people"]] == BOXES
    (known,), (unknown,) = (person["candidates"] for person in photo["people"])
    assert (known["id"], known["is_match"], known["visits"][0]["duration"]) == (7, True, 12.5)
    assert not unknown["is_match"]
    assert empty == {"path": "empty.png", "people": []}


def test_photo_without_detector_is_refused_unless_declared_as_crop(run_find):
    assert "200 x 120 pixels" in run_find("photo.png", expect=2).stderr
    assert json.loads(run_find("photo.png", "--crop", "--json").stdout)[0]["people"][0]["box"] is None
