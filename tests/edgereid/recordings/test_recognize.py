"""The `recognize` command end to end, on the test model and synthetic identities."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import cv2
import numpy as np
import pytest
from support.videos import read_people_csv, write_two_camera_recordings, write_video_and_mot_tracks

from edgereid import EdgeReidError, Gallery
from edgereid.api import recognize
from edgereid.data.layouts import read_dataset
from edgereid.data.model_labeled import MARKER_FILE_NAME
from edgereid.evaluation.identity_scores import score_predicted_ids

DOOR, HALL = ("door.mp4", "door.txt"), ("hall.mp4", "hall.txt")


@pytest.fixture(scope="module")
def one_crop_per_identity(crops):
    return crops[:36:3]


@pytest.fixture(scope="module")
def recordings_directory(one_crop_per_identity, tmp_path_factory):
    write_two_camera_recordings(directory := tmp_path_factory.mktemp("site"), one_crop_per_identity)
    return directory


@pytest.fixture(autouse=True)
def working_directory(recordings_directory, get_export, tmp_path, monkeypatch):
    shutil.copytree(recordings_directory, tmp_path, dirs_exist_ok=True)
    (tmp_path / "model.onnx").symlink_to(get_export())
    monkeypatch.chdir(tmp_path)


def read_final_ids_by_camera_and_track():
    return {(row["camera"], int(row["track"])): row["final_id"] for row in read_people_csv()}


def test_ids_persist_across_reappearances_and_cameras_and_only_csv_is_written(cli):
    before = set(Path().iterdir())
    result = json.loads(cli("recognize", "model.onnx", *DOOR, *HALL, "--json").stdout)
    assert set(Path().iterdir()) - before == {Path("people.csv")}
    assert Path("people.csv").stat().st_mode & 0o777 == 0o600
    ids = read_final_ids_by_camera_and_track()
    assert [ids["door", track] for track in range(13, 17)] == [ids["door", track] for track in range(1, 5)]
    assert [ids["hall", track] for track in range(1, 5)] == [ids["door", track] for track in range(5, 9)]
    assert len(set(ids.values())) == len(result["people"]) == 12
    assert result["people"][0]["tracks"] == {"door": [1, 13]}

    actual = [
        [float(row[name]) for name in ("frame", "track", "left", "top", "width", "height")] for row in read_people_csv()
    ]
    expected = [sorted(np.loadtxt(tracks, delimiter=",")[:, :6].tolist()) for _, tracks in (DOOR, HALL)]
    assert actual == expected[0] + expected[1]
    assert read_people_csv()[-1]["seconds"] == "6.7"


def test_short_recording_skips_backend_selection(cli, stored_model, monkeypatch):
    monkeypatch.delenv("EDGEREID_BACKEND")
    selection_calls = []
    monkeypatch.setattr(
        "edgereid_runtime.embedding.loaded_model.select_fastest_backend", lambda *_: selection_calls.append(1)
    )
    cli("recognize", stored_model, *DOOR)
    assert read_final_ids_by_camera_and_track()
    assert not selection_calls


def test_printed_live_idf1_matches_idf1_computed_from_csv(cli):
    Path("truth.csv").write_text("track,person\n1,A\n2,A\n13,A\n3,B\n")  # deliberately mislabeled
    output = cli("recognize", "model.onnx", *DOOR, "--truth", "truth.csv")
    assert "no label for 12 of the 16 tracks" in output.stderr
    printed = {line.split()[0]: line.split()[1:] for line in output.stdout.splitlines() if line}
    assert printed["final"] == ["75.0", "3", "2", "0.0%", "0.0%"]
    scored = [row for row in read_people_csv() if row["track"] in ("1", "2", "3", "13")]
    live = [int(row["live_id"]) if row["live_id"] else None for row in scored]
    assert (
        printed["live"][0] == f"{score_predicted_ids([row['track'] == '3' for row in scored], live).idf1:.1f}" != "75.0"
    )


def test_gallery_persists_ids_and_names_and_csv_escapes_formulas(cli, embedder):
    cli("recognize", "model.onnx", *DOOR, "--gallery", "site.db", "--forget-after", "never")
    first_run_ids = read_final_ids_by_camera_and_track()
    with Gallery("site.db", embedder) as gallery:
        gallery.rename(int(first_run_ids["door", 5]), '=1+2, "Zoë"')
    Path("hall.mp4").rename("@hall.mp4")
    assert "kept as people.1.csv" in cli("recognize", "model.onnx", "@hall.mp4", "hall.txt", "--gallery=site.db").stderr
    assert (read_people_csv()[0]["final_id"], read_people_csv()[0]["name"]) == (
        first_run_ids["door", 5],
        '\'=1+2, "Zoë"',
    )
    assert (read_people_csv()[0]["camera"], read_people_csv("people.1.csv")[0]["camera"]) == ("'@hall", "door")


def test_annotated_video_has_all_frames_and_one_color_per_identity():
    (path,) = recognize("model.onnx", [DOOR], annotate=".").annotated
    video = cv2.VideoCapture(str(path))
    frames = [frame.astype(int) for _, frame in iter(video.read, (False, None))]
    assert (len(frames), video.get(cv2.CAP_PROP_FPS)) == (96, 10)
    first, other_identity, returned, empty = (
        frames[n][7:9, 10:18].mean(axis=(0, 1)) for n in (5, 30, 80, 95)
    )  # a label
    assert np.abs(first - returned).max() < 15 < np.abs(first - other_identity).max()
    assert np.ptp(empty) < 15 < np.ptp(first)  # gray background, colored label


def test_saved_crops_form_dataset_without_occluded_boxes(one_crop_per_identity):
    a, b, c, d = one_crop_per_identity[:4]
    long_visit, occluded_visit, second_visit = (
        (1, a, 10, range(1, 61)),
        (3, c, 150, range(11, 21)),
        (4, b, 300, range(41, 61)),
    )
    pair = write_video_and_mot_tracks(
        Path("yard.avi"), [long_visit, (2, b, 120, range(1, 21)), occluded_visit, second_visit, (5, d, 200, [55])]
    )
    result = recognize("model.onnx", [pair], save_crops="found")
    dataset = read_dataset(Path("found"))
    sequences = {tracklet.frames[0].parent.name: tracklet for tracklet in dataset.train + dataset.test}
    assert "track-3" not in sequences
    assert [int(file.stem) for file in sequences["track-2"].frames] == list(range(1, 11))
    assert [len(sequences["track-1"]), sequences["track-1"].frames[-1].stem] == [32, "000060"]
    assert sequences["track-1"].person != sequences["track-2"].person == sequences["track-4"].person
    assert np.abs(sequences["track-4"].read_crop(0).astype(int) - b).mean() < 8
    assert result.crops == sum(map(len, sequences.values()))
    assert {file.name for file in Path("found").iterdir() if file.is_file()} == {
        MARKER_FILE_NAME,
        "contact-sheet-1.jpg",
    }
    assert Path("found").stat().st_mode & 0o777 == 0o700


def test_failed_crop_export_leaves_empty_directory(stored_model, monkeypatch):
    monkeypatch.setattr("edgereid.recordings.crops.write_contact_sheets", lambda *_: Path("missing/file").touch())
    with pytest.raises(FileNotFoundError):
        recognize(stored_model, [HALL], save_crops="found")
    assert list(Path("found").iterdir()) == []


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--detector yolox-s", "applies only to videos without tracks"),
        ("-o truth.csv --truth truth.csv", "is also an input"),
        ("--gallery ./people.csv --overwrite", "is also the gallery"),
        ("-o people.txt", "must be a .csv"),
        ("--save-crops .", "--save-crops must be a new or empty directory"),
        ("--save-crops door.txt/found", "door.txt"),
        ("--annotate door.txt", "Cannot write"),
        ("--annotate caf\udce9", "is not UTF-8"),
        ("--budget 0", "--budget cannot be 0"),
        ("--forget-after soon", "--forget-after cannot be 'soon'"),
        ("--forget-after -1", "--forget-after cannot be"),
    ],
)
def test_invalid_arguments_are_rejected_without_writing_files(arguments, message, cli, stored_model):
    before = set(Path().iterdir())
    assert message in cli("recognize", stored_model, *DOOR, "--gallery=site.db", *arguments.split(), expect=2).stderr
    assert set(Path().iterdir()) == before


def test_camera_url_is_rejected_without_revealing_password(cli):
    message = cli("recognize", "model.onnx", "rtsp://admin:secret@camera.invalid/1", "door.txt", expect=2).stderr
    assert "not a URL" in message
    assert "secret" not in message


def test_recordings_argument_rejects_single_pair_instead_of_list():
    with pytest.raises(EdgeReidError, match="list of pairs"):
        recognize("model.onnx", DOOR)


def test_recognize_runs_with_runtime_dependencies_only():
    block_imports = "import sys; sys.modules.update(dict.fromkeys(['torch', 'onnx', 'onnx_ir', 'scipy', 'matplotlib']))"
    arguments = ["recognize", "model.onnx", *DOOR, "--truth=truth.csv", "--annotate=videos", "--save-crops=found"]
    command = [sys.executable, "-c", f"{block_imports}; from edgereid.cli import main; main()", *arguments]
    assert "Found 12 people in 320 boxes" in subprocess.check_output(command, text=True)
