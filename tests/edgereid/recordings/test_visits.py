"""The visits and the report of `recognize`, end to end, on the test model and synthetic identities."""

import shutil
from datetime import datetime
from pathlib import Path

import pytest
from support.videos import write_video_and_mot_tracks
from support.visits import load_counts

from edgereid import Gallery

START = datetime(2026, 5, 17, 9, 30)
DOOR = ("door.mp4", "door.txt")


def write_walking_people(path, tracks):
    """Writes a video at 10 fps and its track file. Everyone moves by 3 pixels per frame."""
    boxes = [(track, crop, left + 3 * frame, [frame]) for track, crop, left, frames in tracks for frame in frames]
    write_video_and_mot_tracks(path, boxes)


@pytest.fixture(autouse=True)
def working_directory(crops, get_export, tmp_path, monkeypatch):
    """Writes 3 s of video with two people. The tracker loses the first for half a second."""
    first, second = crops[0], crops[3]
    tracks = [(1, first, 10, range(1, 12)), (3, first, 10, range(17, 32)), (2, second, 200, range(11, 32))]
    write_walking_people(tmp_path / "door.mp4", tracks)
    (tmp_path / "model.onnx").symlink_to(get_export())
    monkeypatch.chdir(tmp_path)


def load_intervals_and_counts():
    """Returns each visit's start and end in seconds since `START`, and the counts."""
    with Gallery("site.db") as gallery:
        times = [(visit.start, visit.end) for visit in gallery.list_visits()]
        return [tuple(round(time - START.timestamp(), 2) for time in pair) for pair in times], load_counts(gallery)


def test_repeated_run_keeps_visits_and_counts_even_after_erasure(cli):
    command = ("recognize", "model.onnx", *DOOR, "--gallery", "site.db")
    cli(*command, "--start", START.isoformat())
    expected = load_intervals_and_counts()
    assert expected[0] == [(0, 3), (1, 3)]
    assert "counted only once" in cli(*command).stderr
    assert load_intervals_and_counts() == expected
    with Gallery("site.db") as gallery:
        gallery.remove(gallery.list_visits()[0].person_id)
    cli(*command)
    assert load_intervals_and_counts() == expected


def test_repeated_run_with_corrected_start_and_file_name_moves_visits(cli):
    cli("recognize", "model.onnx", *DOOR, "--gallery", "site.db")
    shutil.move("door.mp4", "entrance.mp4")
    cli("recognize", "model.onnx", "entrance.mp4", "door.txt", "--gallery", "site.db", "--start", START.isoformat())
    assert load_intervals_and_counts()[0] == [(0, 3), (1, 3)]


def test_file_of_processed_directory_keeps_its_date_and_visits_of_other_files(cli, crops):
    write_walking_people(Path("hall/1.mp4"), [(1, crops[6], 10, range(1, 21))])
    write_walking_people(Path("hall/2.mp4"), [(2, crops[9], 200, range(1, 21))])
    cli("recognize", "model.onnx", "hall", "hall", "--gallery", "site.db", "--start", START.isoformat())
    cli("recognize", "model.onnx", "hall/2.mp4", "hall/2.txt", "--gallery", "site.db")
    assert load_intervals_and_counts()[0] == [(0, 1.9), (2, 3.9)]


def test_report_has_timelines_and_crops_without_stored_gallery(cli):
    before = set(Path().iterdir())
    assert "report.html" in cli("recognize", "model.onnx", *DOOR, "--report", "report.html").stdout
    assert set(Path().iterdir()) - before == {Path("people.csv"), Path("report.html")}
    timelines = Path("report.html").read_text("utf-8").split('class="person"')[1:]
    assert ["<img" in timeline for timeline in timelines] == [True, True]
    assert ("3 s in view" in timelines[0], "2 s in view" in timelines[1]) == (True, True)


@pytest.mark.parametrize(("report", "message"), [("door.txt", "must be a .html file"), ("g.html", "also the gallery")])
def test_invalid_report_path_is_rejected_before_gallery_is_created(cli, report, message):
    assert message in cli("recognize", "model.onnx", *DOOR, "--gallery", "g.html", "--report", report, expect=2).stderr
    assert not Path("g.html").exists()
