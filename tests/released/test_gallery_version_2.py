"""A gallery that commit a9a8330 wrote in January 2027, from generated images. Never regenerate it."""

import shutil
import sys
import time
from contextlib import nullcontext
from pathlib import Path

import pytest
from support.galleries import simulate_full_disk
from support.released import generate_sequences

from edgereid import Embedder, Gallery

DIRECTORY, YEAR_S = Path(__file__).parent, 365 * 86400


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's limits")
@pytest.mark.parametrize("disk_context", [nullcontext, simulate_full_disk])
def test_gallery_format_2_keeps_vectors_and_expiry_times(tmp_path, monkeypatch, disk_context):
    path = shutil.copyfile(DIRECTORY / "a9a8330" / "people.db", tmp_path / "people.db")
    embedder = Embedder(DIRECTORY / "423d8b4" / "sequence.onnx")
    vectors = embedder.embed(generate_sequences(), color="rgb")
    with disk_context(), Gallery(path, embedder) as gallery:
        top_matches = [matches[0] for matches in gallery.search(vectors, threshold=0)]
        assert [match.name for match in top_matches] == ["resident", "resident", "visitor é 人", "resident"]
        assert [match.score for match in top_matches] == pytest.approx([1] * 4, abs=1e-5)
        remaining = []
        for year in (2076, 2078, 2126, 2128):  # one vector was added for 50 years, and the visitor for 100
            monkeypatch.setattr(time, "time", lambda year=year: (year - 1970) * YEAR_S)
            remaining.append(list(gallery.names().values()))
        assert remaining == [[3, 1], [2, 1], [2, 1], [2]]
    monkeypatch.undo()
    with Gallery(path, embedder) as gallery:
        gallery.add("newcomer", vectors[3])
        people = [(person.id, person.name, person.vectors) for person in gallery.people()]
    assert people == [(1, "resident", 3), (2, "visitor é 人", 1), (3, "newcomer", 1)]
