"""`bench --tracks` with a detector."""

import json
from itertools import islice
from unittest import mock

import cv2
import numpy as np
import pytest
from support.detectors import get_or_export_small_detector
from support.videos import write_video

from edgereid import Detector, Recognizer
from edgereid.data.synthetic_frames import generate_crowd_frames
from edgereid_runtime.tracking.tracker import Tracker


@pytest.fixture
def command(stored_model, cache_directory):
    scene = "--tracks=3", "--fps=10", "--stay=1", "--seconds=0", "--backend=onnxruntime"
    return "bench", "--engine", stored_model, *scene, "--detector", get_or_export_small_detector(cache_directory)


def spy_on_method(owner, name):
    return mock.patch.object(owner, name, autospec=True, side_effect=getattr(owner, name))


def test_bench_decodes_every_frame_and_detects_five_times_per_second(command, cli, tmp_path):
    video = write_video(tmp_path / "door.avi", np.zeros((8, 48, 64, 3), np.uint8))
    capture = mock.Mock(wraps=cv2.VideoCapture())
    with (
        spy_on_method(Detector, "detect_batch") as detect,
        spy_on_method(Tracker, "update") as track,
        mock.patch("cv2.VideoCapture", return_value=capture),
    ):
        result = json.loads(cli(*command, "--video", video, "--json").stdout)
    assert result["calls"] == 10  # after 10 frames of warm-up
    assert detect.call_count == capture.retrieve.call_count == 10
    assert [len(call.args[1]) for call in track.call_args_list] == [3] * 10
    assert (capture.open.call_count, capture.grab.call_count) == (3, 20 + 3)  # one grab fails before each open
    assert 0 < result["decoding_fraction"] < result["decoding_fraction"] + result["detection_fraction"] < 1


def test_bench_without_video_reports_synthetic_clip(command, cli):
    output = cli(*command).stdout
    assert "synthetic MPEG-4 clip" in output
    assert "including decoding, detection and tracking" in output


def test_bench_rejects_invalid_video_arguments(command, stored_model, cli, tmp_path):
    (empty_video := tmp_path / "empty.mp4").touch()
    assert "OpenCV can decode" in cli(*command, "--video", empty_video, expect=2).stderr
    assert "must be an existing file" in cli(*command, "--video", tmp_path / "missing.mp4", expect=2).stderr
    assert "needs --tracks" in cli("bench", "--engine", stored_model, "--detector=yolox-nano", expect=2).stderr
    assert "needs --detector" in cli(*command[:-2], "--video", empty_video, expect=2).stderr


def test_benchmark_crowd_moves_enough_to_create_identities(stored_model):
    with Recognizer(stored_model) as recognizer:
        camera = recognizer.camera("door")
        for index, arguments in enumerate(islice(generate_crowd_frames(1, track_length=125), 125)):
            (person,) = camera.update(*arguments, color="bgr", time=index / 25)
    assert person
