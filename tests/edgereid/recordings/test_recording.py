"""Validation of video and track pairs, camera names and ground truth."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from support.videos import write_video

from edgereid import EdgeReidError
from edgereid.recordings.ground_truth import read_ground_truth
from edgereid.recordings.recording import derive_camera_names, open_recordings

MOVING_TRACK = np.array([[frame, 1, 10 + 12 * frame, 40, 30, 70] for frame in range(1, 21)], float)


@pytest.fixture(scope="module")
def video(tmp_path_factory):
    """Twenty frames of 320 x 160, each 10 levels brighter than the one before."""
    frames = [np.full((160, 320, 3), 10 * index, np.uint8) for index in range(20)]
    return write_video(tmp_path_factory.mktemp("videos") / "09:30.avi", frames)


def write_tracks_and_open_recording(video, rows, directory):
    np.savetxt(directory / "tracks.txt", rows)
    return open_recordings([(video, directory / "tracks.txt")])[0]


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        (MOVING_TRACK + np.array([1, 0, 0, 0, 0, 0]), "up to frame 21, and only 20 frames"),
        (MOVING_TRACK * [1e12, 1, 1, 1, 1, 1], "only 20 frames"),
        (MOVING_TRACK * [1, 1, 2, 2, 2, 2], "lie outside the 320 x 160 frames"),
        (MOVING_TRACK / [1, 1, 320, 160, 320, 160], "are normalized"),
        (np.hstack([MOVING_TRACK[:, :4], MOVING_TRACK[:, 2:4] + MOVING_TRACK[:, 4:]]), "look like corners"),
    ],
)
def test_tracks_inconsistent_with_video_are_rejected(rows, message, video, tmp_path):
    with pytest.raises(EdgeReidError, match=message):
        write_tracks_and_open_recording(video, rows, tmp_path)


@pytest.mark.parametrize("box", [(0, 0, 64, 128), (60, 5, 200, 155), (-20, 30, 40, 150), (300, 100, 40, 100)])
def test_large_and_edge_boxes_pass_format_check(box, video, tmp_path):
    assert (
        write_tracks_and_open_recording(video, [[frame, 1, *box] for frame in range(1, 21)], tmp_path).frame_count == 20
    )


def test_too_small_header_frame_count_is_ignored(video, tmp_path, monkeypatch):
    monkeypatch.setattr("edgereid.recordings.recording.estimate_frame_count", lambda _: 3)
    assert write_tracks_and_open_recording(video, MOVING_TRACK, tmp_path).frame_count == 20


def test_empty_missing_and_text_files_are_rejected_as_video(video, tmp_path):
    (tmp_path / "empty.mp4").touch()
    for path, message in ((tmp_path / "empty.mp4", "not a video"), (tmp_path / "missing.mp4", "no video file")):
        with pytest.raises(EdgeReidError, match=message):
            write_tracks_and_open_recording(path, MOVING_TRACK, tmp_path)
    with pytest.raises(EdgeReidError, match="is given as a video, but is a text file"):
        open_recordings([(tmp_path / "tracks.txt", video)])


@pytest.mark.parametrize(
    ("videos", "cameras"),
    [
        ("door.mp4 b/hall.avi", "door hall"),
        ("door/0900.mp4 hall/0900.mp4 yard.mp4", "door-0900 hall-0900 yard"),
        ("a/day/v.mp4 b/day/v.mp4", "a-day-v b-day-v"),
        ("door.mp4 door.avi", "door.mp4 door.avi"),
        ("cafe\u0301.mp4 caf\udce9.mp4", "café caf_"),
        ("a/Door.mp4 b/door.mp4", "a-Door b-door"),
    ],
)
def test_camera_names_are_shortest_unique_names(videos, cameras):
    assert derive_camera_names([Path(name) for name in videos.split()]) == cameras.split()


def test_duplicate_video_is_rejected():
    with pytest.raises(EdgeReidError, match="given twice"):
        derive_camera_names([Path("door.mp4"), Path("a/../door.mp4")])


@pytest.fixture
def parse_ground_truth(video, tmp_path):
    recording = write_tracks_and_open_recording(video, MOVING_TRACK, tmp_path)

    def read(text, cameras=("door",)):
        (tmp_path / "truth.csv").write_text(text, "utf-8")
        videos = {camera: replace(recording.video, path=Path(camera, "v.mp4")) for camera in cameras}
        recordings = [replace(recording, camera=camera, video=video) for camera, video in videos.items()]
        return read_ground_truth(tmp_path / "truth.csv", recordings)

    return read


@pytest.mark.parametrize(
    "text",
    [
        "track,person\n1,Zoë A\n2,B\n3,\n",
        "1,Zoë A\n# a comment\n#3,C\n2,B",
        '1 "Zoë A"\n2 B',
        "\ufeffWho is who\nPerson;Note;Track ID\n Zoe\u0308 A ;a, b;1,0\nB;;2\nB;again;2",
        "video,track,person\nv.mp4,1,Zoë A\ndoor,2,B\nhall,1,C",
    ],
)
def test_ground_truth_formats_parse_to_same_labels(text, parse_ground_truth):
    assert parse_ground_truth(text) == {("door", 1): "Zoë A", ("door", 2): "B"}


def test_ground_truth_matches_camera_by_name_or_video_path(parse_ground_truth):
    ground_truth = parse_ground_truth("camera,track,person\ndoor,1,A\nhall/v.mp4,1,B", ("door", "hall"))
    assert ground_truth == {("door", 1): "A", ("hall", 1): "B"}


@pytest.mark.parametrize(
    ("text", "cameras", "message"),
    [
        ("track,person\n1,A\n1,B", ["door"], "line 3: track 1 is 'B' here, and 'A'"),
        ("track,person\none,A", ["door"], "line 2: the track must be an integer"),
        ("track,person\n1,A\n#N/A,B", ["door"], "line 3: '#N/A' is a spreadsheet error"),
        ("#REF!,B\n1,A", ["door"], "line 1: '#REF!' is a spreadsheet error"),
        ("track,person\n1,#N/A", ["door"], "line 2: '#N/A' is a spreadsheet error"),
        ("track,person\n1,A, B", ["door"], "line 2: there are more than 2 cells"),
        ("track,person\n5,A", ["door"], "names none of the tracks of door"),
        ("1,1,10,40,30,70", ["door"], "does not have the columns"),
        ("track,person\n1,A", ["door", "hall"], "line 1: there are several videos"),
        ("video,track,person\nv.mp4,1,A", ["door", "hall"], "line 2: 'v.mp4' could be the camera door or hall"),
    ],
)
def test_invalid_ground_truth_is_rejected(text, cameras, message, parse_ground_truth):
    with pytest.raises(EdgeReidError, match=message):
        parse_ground_truth(text, cameras)
