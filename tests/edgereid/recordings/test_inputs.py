"""Containers, directories and track formats, through the public call."""

import json
import runpy
import signal
import struct
import subprocess
import sys
from datetime import datetime, timezone
from pathlib import Path

import cv2
import numpy as np
import pytest
from support.videos import HEIGHT, WIDTH, read_people_csv, run_ffmpeg, write_video_and_mot_tracks

from edgereid import EdgeReidError, Embedder, Gallery, Recognizer
from edgereid.api import recognize
from edgereid.data.synthetic import render_synthetic_tracklet

H264 = ("-c:v", "libx264", "-preset", "veryfast", "-g", 10)


@pytest.fixture(autouse=True)
def door_recording(stored_model, tmp_path, monkeypatch):
    """Writes 40 frames at 10 fps. Tracks 1 and 2 are in the first 20, and swap positions as tracks 3 and 4."""
    monkeypatch.chdir(tmp_path)
    Path("model.onnx").symlink_to(stored_model)
    crops = [render_synthetic_tracklet(person, 1, np.random.default_rng(0))[0] for person in range(2)]
    first, second = range(1, 21), range(21, 41)
    visits = [
        (1, crops[0], 10, first),
        (2, crops[1], 300, first),
        (3, crops[1], 10, second),
        (4, crops[0], 300, second),
    ]
    write_video_and_mot_tracks(Path("door.mp4"), visits)


@pytest.fixture
def recorded_recognizer_updates(monkeypatch):
    """Records the time, frame and boxes of each update of the real recognizer."""
    calls, update = [], Recognizer.update

    def record_update(recognizer, frames, **options):
        calls.extend((options["time"], frame, boxes) for frame, boxes, *_ in frames.values())
        return update(recognizer, frames, **options)

    monkeypatch.setattr(Recognizer, "update", record_update)
    return calls


def run_recognize_and_read_csv(video, tracks="door.txt", **options):
    recognize("model.onnx", [(video, tracks)], overwrite=True, **options)
    return read_people_csv()


def get_unique_timestamps(rows):
    return sorted({float(row["seconds"]) for row in rows})


def select_columns(rows, names="frame seconds track left top width height final_id"):
    return [[row[name] for name in names.split()] for row in rows]


@pytest.mark.parametrize("name", ["gap.mp4", "gap.mkv", "gap.ts"])
def test_output_timestamps_preserve_recording_gap(name, recorded_recognizer_updates):
    run_ffmpeg("-i", "door.mp4", "-vf", "setpts='PTS+gte(N,20)*600/TB'", "-fps_mode", "vfr", *H264, name)
    expected = [index / 10 + 600 * (index >= 20) for index in range(40)]
    rows = run_recognize_and_read_csv(name)
    assert get_unique_timestamps(rows) == pytest.approx(expected)
    assert [time - recorded_recognizer_updates[0][0] for time, *_ in recorded_recognizer_updates] == pytest.approx(
        expected, abs=1e-3
    )
    assert all(row["final_id"] for row in rows)


def test_output_timestamps_follow_jittered_video_timestamps():
    jitter = "settb=1/1000,setpts='N*100+mod(N*7,30)'"
    run_ffmpeg("-i", "door.mp4", "-vf", jitter, "-fps_mode", "passthrough", "-enc_time_base", "1/1000", *H264, "j.ts")
    assert get_unique_timestamps(run_recognize_and_read_csv("j.ts")) == pytest.approx(
        [n / 10 + n * 7 % 30 / 1000 for n in range(40)]
    )


@pytest.mark.parametrize(("name", "options"), [("copy.avi", {}), ("raw.h264", {"fps": 10})])
def test_output_timestamps_ignore_incorrect_header_frame_rate(name, options):
    run_ffmpeg("-i", "door.mp4", *H264, "h264.mp4")
    run_ffmpeg("-i", "h264.mp4", "-c", "copy", name)
    assert get_unique_timestamps(run_recognize_and_read_csv(name, **options)) == pytest.approx(np.arange(40) / 10)


@pytest.mark.parametrize(("name", "codec"), [("bad.mp4", H264), ("bad.avi", ("-c:v", "mjpeg"))])
@pytest.mark.parametrize("packet_index", [0, 8])
def test_corrupt_packet_is_skipped_and_frames_stay_aligned(name, codec, packet_index, cli, recorded_recognizer_updates):
    run_ffmpeg("-i", "door.mp4", *codec, name)
    probe = subprocess.check_output(["ffprobe", "-v", "error", "-show_packets", "-of", "json", name])
    packet = json.loads(probe)["packets"][packet_index]
    with Path(name).open("rb+") as file:
        file.seek(int(packet["pos"]))
        file.write(bytes(int(packet["size"])))
    assert "cannot be decoded" in cli("recognize", "model.onnx", name, "door.txt", "--annotate", "videos").stderr
    assert get_unique_timestamps(read_people_csv()) == pytest.approx(np.arange(40) / 10)
    changes = [
        np.abs(recorded_recognizer_updates[index][1].astype(int) - recorded_recognizer_updates[index - 1][1]).mean()
        for index in range(15, 40)
    ]
    assert 15 + np.argmax(changes) == 20  # where the people swap


def test_decoding_continues_after_audio_only_gap():
    video = ("-vf", "setpts='PTS+gte(N,20)*100/TB'", "-fps_mode", "vfr", *H264)
    silence = ("-f", "lavfi", "-i", "anullsrc=r=8000:cl=mono:n=80:d=104")  # 10,000 packets in the gap
    run_ffmpeg("-i", "door.mp4", *silence, *video, "-c:a", "pcm_u8", "-max_interleave_delta", 0, "audio.mkv")
    assert get_unique_timestamps(run_recognize_and_read_csv("audio.mkv"))[19:21] == [1.9, 102.0]


def test_rotation_tag_is_applied_when_opencv_default_is_off(monkeypatch, recorded_recognizer_updates):
    run_ffmpeg("-i", "door.mp4", "-vf", "transpose=cclock", "sideways.mp4")
    # The display matrix is edited directly, since ffmpeg's option for it differs between versions.
    data = bytearray(Path("sideways.mp4").read_bytes())
    struct.pack_into(">9i", data, data.rindex(b"tkhd") + 44, 0, 1 << 16, 0, -1 << 16, 0, 0, 0, 0, 1 << 30)
    Path("tagged.mp4").write_bytes(data)
    open_capture, upright = cv2.VideoCapture, cv2.VideoCapture("door.mp4").read()[1]

    def open_with_opencv_4_11_default(*arguments):
        capture = open_capture(*arguments)
        capture.set(cv2.CAP_PROP_ORIENTATION_AUTO, 0)
        return capture

    monkeypatch.setattr(cv2, "VideoCapture", open_with_opencv_4_11_default)
    run_recognize_and_read_csv("tagged.mp4")
    assert np.abs(recorded_recognizer_updates[0][1].astype(int) - upright).mean() < 5


def split_video_into_two_files(frame_count):
    Path("parts").mkdir()
    run_ffmpeg("-i", "door.mp4", "-frames:v", frame_count, *H264, "parts/9.mp4")
    run_ffmpeg("-i", "door.mp4", "-vf", f"trim=start_frame={frame_count},setpts=PTS-STARTPTS", *H264, "parts/10.mp4")


@pytest.mark.parametrize("tracks", ["door.txt", "parts"])
def test_video_directory_gives_same_rows_as_concatenated_video(tracks):
    split_video_into_two_files(15)
    boxes = np.loadtxt("door.txt", delimiter=",")[:, :6]
    np.savetxt("parts/9.txt", boxes[boxes[:, 0] <= 15])
    np.savetxt("parts/10.txt", boxes[boxes[:, 0] > 15] - [15, 0, 0, 0, 0, 0])
    rows = run_recognize_and_read_csv("parts", tracks)
    assert {row["camera"] for row in rows} == {"parts"}
    assert select_columns(rows) == select_columns(run_recognize_and_read_csv("door.mp4"))


def test_track_ids_reused_by_next_file_become_new_tracks():
    split_video_into_two_files(20)
    Path("parts/9.txt").write_text("".join(f"{frame},1,10,24,64,128\n" for frame in range(1, 21)))
    Path("parts/10.txt").write_text("".join(f"{frame},1,300,24,64,128\n" for frame in range(1, 21)))
    assert [row["track"] for row in run_recognize_and_read_csv("parts", "parts")] == ["1"] * 20 + ["11"] * 20
    Path("parts/9.txt").write_text("")
    assert run_recognize_and_read_csv("parts", "parts")[0]["frame"] == "21"
    Path("parts/9.txt").unlink()
    with pytest.raises(EdgeReidError, match=r"Expected 9\.txt"):
        run_recognize_and_read_csv("parts", "parts")


def test_image_directory_gives_same_rows_as_video_and_rejects_mixed_resolutions():
    Path("images").mkdir()
    run_ffmpeg("-i", "door.mp4", "images/%d.bmp")
    assert select_columns(run_recognize_and_read_csv("images", fps=10)) == select_columns(
        run_recognize_and_read_csv("door.mp4")
    )
    cv2.imwrite("images/30.bmp", np.zeros((80, 200, 3), np.uint8))
    with pytest.raises(EdgeReidError, match=r"resolution changes from 400 x 160 .* to 200 x 80 in images.30"):
        run_recognize_and_read_csv("images")


def test_start_option_sets_first_seen_timestamps_in_gallery(cli):
    cli("recognize", "model.onnx", "door.mp4", "door.txt", "--gallery=site.db", "--start=2020-05-17T09:30:00Z")
    start = datetime(2020, 5, 17, 9, 30, tzinfo=timezone.utc).timestamp()
    with Gallery("site.db", Embedder("model.onnx")) as gallery:
        assert [person.first_seen - start for person in gallery.people()] == pytest.approx([0, 0], abs=1)


@pytest.mark.parametrize("option", ["--start=yesterday", "--fps=0", "--fps=nan", "--frame-step=0", "--track-size=640"])
def test_invalid_option_error_names_option(option, cli):
    message = cli("recognize", "model.onnx", "door.mp4", "door.txt", option, expect=2).stderr
    assert f"{option.split('=')[0]} cannot be" in message


@pytest.mark.parametrize("confidence", ["", "0.87 "])
def test_ultralytics_labels_give_same_rows_as_mot_file(confidence):
    Path("labels").mkdir()
    for frame, track, left, top, width, height in np.loadtxt("door.txt", delimiter=",")[:, :6]:
        box = f"{(left + width / 2) / WIDTH} {(top + height / 2) / HEIGHT} {width / WIDTH} {height / HEIGHT}"
        with Path(f"labels/door_{frame:.0f}.txt").open("a") as file:
            file.write(f"0 {box} {confidence}{track:.0f}\n2 {box} {confidence}{track + 50:.0f}\n0 {box} {confidence}\n")
    Path("labels/hall_1.txt").write_text("0 0.5 0.5 0.1 0.5 99\n")
    assert select_columns(run_recognize_and_read_csv("door.mp4", "labels")) == select_columns(
        run_recognize_and_read_csv("door.mp4")
    )


def test_live_update_treats_duplicate_track_id_as_untracked():
    video = cv2.VideoCapture("door.mp4")
    with Recognizer("model.onnx") as recognizer:
        for index in range(20):
            top = min(24, 3 + 7 * index)
            frame, boxes = video.read()[1], [[10, top, 74, top + 128], [300, top, 364, top + 128]]
            first, second = recognizer.camera("door").update(frame, boxes, [7, 7], color="bgr", time=index / 10)
    assert first is not None
    assert second is None


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")
@pytest.mark.parametrize(
    ("function", "option"), [("annotation._draw_boxes", "annotate"), ("crops.write_contact_sheets", "save_crops")]
)
def test_sigterm_removes_partial_output(function, option):
    script = f"""
import signal, edgereid.recordings.annotation, edgereid.recordings.crops
edgereid.recordings.{function} = lambda *_: signal.raise_signal(signal.SIGTERM)
edgereid.recognize("model.onnx", [("door.mp4", "door.txt")], {option}="output")
"""
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == -signal.SIGTERM
    assert list(Path("output").iterdir()) == []


def test_example_reads_space_separated_tracks_with_header(capsys):
    main = runpy.run_path(Path(__file__).parents[3] / "examples" / "recognise_video.py")["main"]
    Path("spaces.txt").write_text("frame id left top width height\n" + Path("door.txt").read_text().replace(",", " "))
    main("model.onnx", "door.mp4", "door.txt")
    expected = capsys.readouterr().out
    main("model.onnx", "door.mp4", "spaces.txt")
    assert capsys.readouterr().out == expected != ""
