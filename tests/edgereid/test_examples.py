import runpy
from pathlib import Path

import numpy as np
from support.fake_detector import FakeBlobDetector
from support.videos import write_two_camera_recordings, write_video

from edgereid.data.synthetic_frames import paste_crops

EXAMPLES = Path(__file__).parents[2] / "examples"


def test_boxmot_adapter_returns_unit_vector_for_valid_and_invalid_boxes(embedder, frame_and_boxes):
    frame, boxes = frame_and_boxes
    adapter = runpy.run_path(EXAMPLES / "boxmot_adapter.py")["BoxmotReid"](embedder)
    features = adapter.get_features(np.vstack([boxes[:2], np.zeros((2, 4))]), frame[..., ::-1])
    np.testing.assert_allclose(features[:2], embedder.embed_boxes(frame, boxes[:2], color="rgb").vectors, atol=1e-5)
    np.testing.assert_allclose(np.linalg.norm(features, axis=1), 1, atol=1e-5)
    assert np.abs(np.triu(features @ features.T, 1)[:, 2:]).max() < 0.2


def test_video_example_distinguishes_new_identity_from_reappearance(get_export, crops, tmp_path, capsys):
    write_two_camera_recordings(tmp_path, crops[:36:3])
    runpy.run_path(EXAMPLES / "recognise_video.py")["main"](
        get_export(), f"{tmp_path}/door.mp4", f"{tmp_path}/door.txt"
    )
    lines = capsys.readouterr().out.splitlines()
    arrival = next(line for line in lines if line.startswith("track 1:"))
    name = arrival.removeprefix("track 1: ").removesuffix(" arrives")
    assert {f"track 1: {name} leaves", f"track 13: {name} returns", f"track 13: {name} leaves"} <= set(lines)


def test_frames_example_reports_arrival_and_return(get_export, crops, tmp_path, capsys):
    frames = np.zeros((110, 160, 240, 3), np.uint8)
    for index in [*range(30), *range(80, 110)]:
        paste_crops(frames[index], [(0, np.maximum(crops[0], 60), 16 + 4 * (index % 80), 16)])
    video = write_video(tmp_path / "door.avi", frames)
    runpy.run_path(EXAMPLES / "recognize_frames.py")["main"](get_export(), FakeBlobDetector(), str(video))
    lines = capsys.readouterr().out.splitlines()
    assert sorted(lines) == ["arrival: person 1", "departure: person 1", "departure: person 1", "return: person 1"]
