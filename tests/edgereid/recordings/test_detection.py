"""`recognize` on videos without track files. The detector is a test double."""

import json
from pathlib import Path

import cv2
import numpy as np
import pytest
from support.fake_detector import FakeBlobDetector
from support.videos import read_people_csv, write_video, write_video_and_mot_tracks

from edgereid.data.synthetic_frames import paste_crops
from edgereid.recordings.interpolation import interpolate_missing_boxes
from edgereid.recordings.recording import Recording, pair_videos_with_tracks
from edgereid.recordings.replay import BoxAssignments
from edgereid.recordings.track_file import TrackFile
from edgereid_runtime.video.files import Video

VISITS = [(0, 10), (1, 70), (0, 130)]  # the person, and the index of the first of 31 frames
SPEED = 8  # pixels per frame


@pytest.fixture(scope="module")
def door_video(crops, tmp_path_factory):
    frames = np.zeros((180, 160, 400, 3), np.uint8)
    for person, first_index in VISITS:
        for step in range(31):
            paste_crops(frames[first_index + step], [(0, np.maximum(crops[3 * person], 60), 16 + SPEED * step, 16)])
    return write_video(tmp_path_factory.mktemp("videos") / "door.avi", frames)


@pytest.fixture
def detector(monkeypatch, tmp_path, stored_model):
    detector = FakeBlobDetector()
    monkeypatch.setattr("edgereid.api.recording_inputs.get_or_export_cached_detector", lambda *_: stored_model)
    monkeypatch.setattr("edgereid.api.recording_inputs.Detector", lambda *_, **__: detector)
    monkeypatch.chdir(tmp_path)
    return detector


@pytest.mark.parametrize(("options", "frame_step"), [([], 2), (["--frame-step=5"], 5), (["--fps=15"], 3)])
def test_video_alone_gives_identified_box_in_every_frame(options, frame_step, door_video, detector, get_export, cli):
    cli("recognize", get_export(), door_video, *options)
    expected = [
        (index + 1, track, 16 + SPEED * (index - first_index))
        for track, (_, first_index) in enumerate(VISITS, 1)
        for index in range(
            -(-first_index // frame_step) * frame_step, (first_index + 30) // frame_step * frame_step + 1
        )
    ]
    rows = read_people_csv()
    assert [(int(row["frame"]), int(row["track"])) for row in rows] == [box[:2] for box in expected]
    np.testing.assert_allclose([float(row["left"]) for row in rows], [box[2] for box in expected], atol=2)
    first, other, returned = dict.fromkeys((row["track"], row["final_id"]) for row in rows)
    assert "" != first[1] == returned[1] != other[1] != ""
    # The first frame, and for each visit its frames, the departure, and one more while the track is lost.
    assert len(detector.batch_sizes) <= 1 + 3 * (30 / frame_step + 1 + 2)


def test_video_alone_is_decoded_once_and_gives_same_table_as_separate_detection_pass(
    door_video, detector, get_export, cli, monkeypatch
):
    decoded_paths, read_frames = [], Video.read_frames
    monkeypatch.setattr(Video, "read_frames", lambda *args: decoded_paths.append(args[0].path) or read_frames(*args))
    cli("recognize", get_export(), door_video, "-o", "single_pass.csv")
    assert decoded_paths == [door_video]
    Path("truth.csv").write_text("track,person\n1,A\n2,B\n3,A\n")  # which needs all tracks before recognition
    result = cli("recognize", get_export(), door_video, "--truth=truth.csv", "--json")
    assert json.loads(result.stdout)["final"]["idf1"] == 100
    assert Path("single_pass.csv").read_bytes() == Path("people.csv").read_bytes()


def test_detection_without_confirmation_is_omitted(detector, stored_model, cli):
    frames = np.zeros((12, 160, 400, 3), np.uint8)
    frames[4:, 16:144, 16:80] = frames[6, 16:144, 200:264] = frames[11, 16:144, 300:364] = 200
    cli("recognize", stored_model, write_video("door.avi", frames), "--frame-step=1")
    assert [(row["frame"], row["track"]) for row in read_people_csv()] == [(str(frame), "1") for frame in range(5, 13)]


def test_model_defaults_to_published_one(door_video, detector, stored_model, cli, monkeypatch):
    paths_by_name = {"intel-0287": stored_model}
    monkeypatch.setattr("edgereid.api.recognition.get_or_export_cached_model", lambda name: paths_by_name[str(name)])
    assert "93 boxes" in cli("recognize", door_video).stdout


def test_empty_tracked_and_untracked_videos_combine(door_video, detector, get_export, crops, cli):
    hall = write_video_and_mot_tracks("hall.mp4", [(7, np.maximum(crops[3], 60), 10, range(1, 21))])
    empty = write_video("yard.avi", np.zeros((10, 48, 64, 3), np.uint8))
    result = cli("recognize", get_export(), empty, *hall, door_video, "--annotate=.", "--save-crops=found", "--json")
    assert "No person was detected in yard.avi" in result.stderr
    people = [person["tracks"] for person in json.loads(result.stdout)["people"]]
    assert sorted(people, key=len) == [{"door": [1, 3]}, {"hall": [7], "door": [2]}]
    assert cv2.VideoCapture("yard.annotated.mp4").get(cv2.CAP_PROP_FRAME_COUNT) == 10
    assert {int(file.stem) % 2 for file in Path("found").glob("*/camera-door/*/*.jpg")} == {1}  # detected frames


def test_video_without_people_gives_empty_table(detector, stored_model, cli):
    video = write_video("yard.avi", np.zeros((10, 48, 64, 3), np.uint8))
    assert "Found 0 people in 0 boxes" in cli("recognize", stored_model, video).stdout
    assert read_people_csv() == []


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("model.onnx", "no VIDEO follows"),
        ("missing.mp4", "no video file or directory at missing.mp4"),
        ("intel-287 door.avi", "neither a file nor a published model"),
        ("yolox-nano door.avi", "is a person detector"),
        ("door.avi --track-size=640x360", "--track-size applies only to track files"),
        ("model.onnx door.txt door.avi", "Put each video before its track file"),
        ("rtsp://admin:secret@camera.invalid/1", "not a URL"),
    ],
)
def test_invalid_arguments_are_refused_before_detection(arguments, message, door_video, detector, cli):
    Path("door.avi").symlink_to(door_video)
    Path("door.txt").write_text("1,1,0,0,10,20\n")
    assert message in cli("recognize", *arguments.split(), expect=2).stderr
    assert detector.batch_sizes == []


@pytest.mark.parametrize(
    "expected",
    [
        [("door.mp4", None), ("hall.mkv", "hall.csv"), ("dump.raw", None)],
        [("door.mp4", "gt"), ("dump.raw", "missing.log")],
        [("door.mp4", None), ("clips", None), ("images", "labels")],
        [("clips", "tracks"), ("door.mp4", "."), ("both", "both")],
    ],
)
def test_paths_are_paired_by_suffix_or_content(expected, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    nested_names = ["clips/1.mp4", "tracks/1.txt", "images/1.jpg", "labels/1.txt", "both/2.mp4", "both/2.txt"]
    for name in ["door.mp4", "door.txt", "gt", "dump.raw", *nested_names]:
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_bytes(b"\0" if name == "dump.raw" else b"1,1")
    pairs = pair_videos_with_tracks([Path(name) for pair in expected for name in pair if name])
    assert pairs == [(Path(video), tracks and Path(tracks)) for video, tracks in expected]


def test_interpolation_follows_timestamps_and_never_repeats_id_in_frame():
    video = Video(Path("door.mp4"), [], 100, 100, np.array([0, 1, 2, 5, 10.0]), 1)
    frames, tracks, lefts = np.array([[0, 1, 0], [2, 2, 70], [4, 1, 50]]).T
    boxes = TrackFile.from_video_boxes(video.path, frames, tracks, lefts[:, None] + [0.0, 0, 9, 9], np.ones(3))
    ids = np.array([8, 8, 8])
    result = interpolate_missing_boxes(BoxAssignments(Recording("door", video, boxes), ids, ids, ids > 0))
    assert result.recording.boxes.tracks.tolist() == [1, 1, 2, 1, 1]
    assert result.recording.boxes.corners[:, 0].tolist() == [0, 5, 70, 25, 50]
    assert result.is_consistent.tolist() == [True, False, True, False, True]


def test_rerun_that_fails_in_detection_keeps_earlier_visits(door_video, detector, get_export, cli, monkeypatch):
    def interrupt_detection(*_, **__):
        raise KeyboardInterrupt

    cli("recognize", get_export(), door_video, "--gallery=people.db")
    expected = cli("gallery", "visits", "people.db", "--json").stdout
    assert json.loads(expected)
    monkeypatch.setattr(detector, "detect_batch", interrupt_detection)
    cli("recognize", get_export(), door_video, "--gallery=people.db", expect=130)
    assert cli("gallery", "visits", "people.db", "--json").stdout == expected
