"""The `gallery` commands that manage people, and the HTML page."""

import base64
import json
import os
import sqlite3
import sys
from contextlib import closing
from html.parser import HTMLParser

import numpy as np
import pytest
from PIL import Image
from support.galleries import create_identity

from edgereid import Embedder, Gallery
from edgereid.data.synthetic import render_synthetic_tracklet
from edgereid.reports import gallery_page
from edgereid_runtime.gallery.crops import decode_crop
from edgereid_runtime.gallery.gallery import open_sync_client

CROPS = render_synthetic_tracklet(1, 8, np.random.default_rng(0))


class PageParser(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.texts, self.images = set(), [], []
        self.feed(path.read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        if tag == "img":
            self.images.append(decode_crop(base64.b64decode(dict(attributes)["src"].partition(",")[2])))

    def handle_data(self, text):
        self.texts.append(text)


@pytest.fixture
def sequence_directory(tmp_path):
    (directory := tmp_path / "sequence").mkdir()
    for index, crop in enumerate(CROPS):
        Image.fromarray(crop).save(directory / f"{index}.jpg", quality=90)
    return directory


def test_commands_distinguish_names_from_ids(gallery, location, vectors, cli):
    gallery.add("2", vectors[0])
    gallery.add("id:3", vectors[1])
    client = open_sync_client(gallery)
    assert [create_identity(client, vector, time=1.8e9) for vector in vectors[2:4]] == [3, 4]
    assert json.loads(cli("gallery", "list", location, "--json").stdout) == {"2": 1, "id:3": 1}
    rows = [line.split() for line in cli("gallery", "list", location).stdout.splitlines()]
    assert (rows[1], rows[4][:3], rows[4][-1]) == (["2", "1", "id:1"], ["(unnamed)", "1", "id:4"], "door")
    assert "write id:4" in cli("gallery", "remove", location, "4", expect=2).stderr
    assert "who is id:2" in cli("gallery", "remove", location, "id:3", expect=2).stderr
    assert "merge" in cli("gallery", "rename", location, "id:4", "2", expect=2).stderr
    cli("gallery", "remove", location, "2")
    cli("gallery", "rename", location, "id:2", "ann")
    cli("gallery", "merge", location, "id:3", "ann")
    cli("gallery", "remove", location, "id:4")
    cli("gallery", "remove", location, "id:4", expect=2)
    assert json.loads(cli("gallery", "list", location, "--json", "--people").stdout) == [
        {"id": 2, "name": "ann", "first_seen": 1.8e9, "last_seen": 1.8e9 + 1, "cameras": ["door"], "vectors": 2}
    ]


def test_command_with_invalid_arguments_leaves_gallery_file_unchanged(
    path, open_gallery, stored_model, sequence_directory, vectors, cli
):
    open_gallery(path).add("ann", vectors[0])
    original, add_command = path.read_bytes(), ("gallery", "add", path, stored_model)
    assert "rename GALLERY id:1" in cli(*add_command, "id:1", sequence_directory, expect=2).stderr
    assert "is an id" in cli("gallery", "rename", path, "ann", "id:2", expect=2).stderr
    assert "A name must" in cli(*add_command, "", sequence_directory, "--keep-crops", expect=2).stderr
    assert "--expire-after -1" in cli(*add_command, "bea", sequence_directory, "--expire-after=-1", expect=2).stderr
    assert "requires --json" in cli("gallery", "list", path, "--people", expect=2).stderr
    assert path.read_bytes() == original


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's clocks")
@pytest.mark.parametrize("person", ["visitor", "id:1", "1984"])
def test_remove_erases_person_who_appears_expired_under_clock_skew(clocks, path, open_gallery, vectors, cli, person):
    open_gallery(path, expire_after=3600).add("visitor" if person == "id:1" else person, vectors[0])
    clocks.simulate_reboot(clocks.date + 10**8)
    assert open_gallery(path).names() == {}
    cli("gallery", "remove", path, person)
    clocks.date -= 10**8
    assert open_gallery(path).names() == {}


def test_html_page_writer_holds_no_gallery_lock_between_batches(path, open_gallery, vectors, tmp_path, monkeypatch):
    def format_row_after_locking(person):
        """A test double that acquires the file's lock, or raises at once."""
        with closing(sqlite3.connect(path, timeout=0)) as database:
            database.execute("BEGIN EXCLUSIVE")
        return [f"person number {person.id}"]

    gallery = open_gallery(path, keep_crops=True)
    for name, vector in zip("abcdd", vectors, strict=False):
        gallery.add(name, vector, [CROPS[:1]])
    monkeypatch.setattr(gallery_page, "format_person_row", format_row_after_locking)
    monkeypatch.setattr(gallery_page, "_BATCH_PEOPLE", 3)
    gallery_page.write_gallery_page(page_path := tmp_path / "people.html", gallery)
    assert (page_path.read_text().count("person number"), len(PageParser(page_path).images)) == (4, 5)


def test_html_page_shows_stored_crops_escapes_names_and_is_owner_only(
    path, stored_model, sequence_directory, vectors, cli, tmp_path
):
    name, page_path = "<script>é</script>", tmp_path / "people.html"
    cli("gallery", "add", path, stored_model, name, sequence_directory, "--keep-crops")
    with Embedder(stored_model) as embedder, Gallery(path, embedder) as gallery:
        create_identity(open_sync_client(gallery), vectors[0, :24], camera="<b>door")
    cli("gallery", "list", path, "--page", page_path)
    page = PageParser(page_path)
    assert (len(page.images), page.tags & {"script", "b"}, {name, "<b>door"} <= set(page.texts)) == (4, set(), True)
    assert np.abs(page.images[0].astype(int) - Image.open(sequence_directory / "0.jpg")).mean() < 4
    assert os.name != "posix" or page_path.stat().st_mode & 0o777 == 0o600
    assert "not a gallery page" in cli("gallery", "list", path, "--page", path, expect=2).stderr
    cli("gallery", "erase-crops", path)
    cli("gallery", "list", path, "--page", page_path)
    assert PageParser(page_path).images == []
