"""`recognize` under default settings, with small boxes, a stored TTL and a server that fails."""

import csv
import re
import sqlite3
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
from support.videos import read_people_csv, write_video_and_mot_tracks

from edgereid import Recognizer
from edgereid.data.synthetic import render_synthetic_tracklet


@pytest.fixture
def two_person_recording(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    crops = [render_synthetic_tracklet(person, 1, np.random.default_rng(0))[0] for person in range(2)]
    return write_video_and_mot_tracks(
        tmp_path / "door.avi", [(n, crops[n], 10 + 95 * n, range(1, 21)) for n in range(2)]
    )


def test_small_boxes_are_undecided_and_reported(cli, stored_model, two_person_recording):
    video, tracks = two_person_recording
    tracks.write_text(re.sub(r"105,\d+,64,128", "125,50,14,32", tracks.read_text()))
    result = cli("recognize", stored_model, video, tracks)
    assert "20 undecided boxes of camera door are under 40 pixels" in result.stderr
    assert {(row["track"], row["final_id"]) for row in read_people_csv()} == {("0", "1"), ("1", "")}


def test_default_run_keeps_stored_ttl(cli, stored_model, two_person_recording):
    for options in ["--forget-after", "never"], []:
        cli("recognize", stored_model, *two_person_recording, "--gallery", "people.db", *options)
    assert {row["final_id"] for row in read_people_csv()} == {"1", "2"}
    with closing(sqlite3.connect("people.db")) as database:
        assert database.execute("SELECT lifetime, expires FROM people").fetchall() == [(None, None)] * 2


def test_database_failure_exits_nonzero_and_reports_data_loss(
    cli, stored_model, two_person_recording, server, url, monkeypatch
):
    get_camera = Recognizer.camera

    def kill_server_and_get_camera(recognizer, name):
        server.kill()
        return get_camera(recognizer, name)

    monkeypatch.setattr(Recognizer, "camera", kill_server_and_get_camera)
    try:
        result = cli("recognize", stored_model, *two_person_recording, "--gallery", url, "--json", expect=2)
    finally:
        server.start()
    assert "are lost" in result.stderr


def test_people_csv_is_readable_with_documented_encoding(cli, stored_model, two_person_recording):
    manual = (Path(__file__).parents[3] / "docs" / "recordings.md").read_text("utf-8")
    cli("recognize", stored_model, *two_person_recording)
    with Path("people.csv").open(encoding=re.search(r"utf-8[\w-]*", manual)[0], newline="") as file:
        assert next(csv.DictReader(file))["camera"] == "door"
