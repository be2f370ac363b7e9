"""`Camera.process_frame`: the rate limit, the motion gate and batching, with test doubles of both models."""

import numpy as np
import pytest
from support.fake_detector import FakeBlobDetector
from support.recognizer_harness import HEIGHT, WIDTH, FakePatternBackend, render_person_crop

from edgereid import EdgeReidError, Embedder, Recognizer
from edgereid_runtime.detection.motion_gate import create_thumbnail, has_motion


def render_frame(lefts_by_label):
    frame = np.zeros((80, 320, 3), np.uint8)
    for label, left in lefts_by_label.items():
        frame[10 : 10 + HEIGHT, round(left) : round(left) + WIDTH] = render_person_crop(label, np.random.default_rng(0))
    return frame


@pytest.fixture
def events():
    return []


@pytest.fixture
def recognizer(events):
    with Recognizer(Embedder(FakePatternBackend()), detector=FakeBlobDetector(), on_event=events.append) as recognizer:
        yield recognizer


def process_scene(recognizer, get_lefts, start, end, fps=25):
    camera, times = recognizer.camera("door"), np.arange(start * fps, end * fps) / fps
    return [camera.process_frame(render_frame(get_lefts(time)), color="rgb", time=time) for time in times]


@pytest.mark.parametrize("fps", [7, 12, 30])
def test_detects_five_times_per_second_and_extrapolates_between(recognizer, fps):
    results = process_scene(recognizer, lambda time: {0: 10 + 40 * time}, 0, 4, fps)
    assert len(recognizer.detector.batch_sizes) == 20
    assert [result.track_ids.tolist() for result in results] == [[1]] * 4 * fps
    lefts = [result.boxes[0, 0] for result in results[fps:]]
    np.testing.assert_allclose(lefts, 10 + 40 * np.arange(fps, 4 * fps) / fps, atol=1.5)
    (person,) = {result.people[0] for result in results[-fps:]}
    assert person is not None


def test_empty_still_scene_needs_no_detection_and_reports_departure(recognizer, events):
    process_scene(recognizer, lambda time: {0: 10 + 40 * time} if time < 3 else {}, 0, 6)
    recognizer.detector.batch_sizes.clear()
    results = process_scene(recognizer, lambda _: {}, 6, 45, fps=5)
    assert recognizer.detector.batch_sizes == []
    assert results[-1].boxes.shape == (0, 4)
    assert [event.kind for event in events] == ["arrival", "departure"]
    process_scene(recognizer, lambda time: {0: 10 + 40 * (time - 45)}, 45, 48)
    assert events[-1].kind == "return"


def test_stationary_person_keeps_track_with_one_detection_per_second(recognizer, events):
    process_scene(recognizer, lambda time: {0: 10 + 40 * min(time, 2)}, 0, 3)
    recognizer.detector.batch_sizes.clear()
    results = process_scene(recognizer, lambda _: {0: 90}, 3, 63, fps=5)
    assert len(recognizer.detector.batch_sizes) == 60
    results += process_scene(recognizer, lambda time: {0: 90 + 40 * (time - 63)}, 63, 65)
    assert {tuple(result.track_ids) for result in results} == {(1,)}
    assert [event.kind for event in events] == ["arrival"]


def test_file_read_without_timestamps_is_still_tracked(recognizer):
    camera = recognizer.camera("door")
    results = [camera.process_frame(render_frame({0: 10 + 1.5 * index}), color="rgb") for index in range(120)]
    assert len(recognizer.detector.batch_sizes) >= 20
    assert results[-1].track_ids.tolist() == [1]
    assert results[-1].people != [None]


def test_cameras_share_batches_and_identities(recognizer):
    for time in np.arange(40) / 10:
        frames = {
            "door": render_frame({0: 10 + 30 * time}),
            "hall": render_frame({1: 20 * time + 5, 0: 280 - 20 * time}),
        }
        results = recognizer.process_frames(frames | {"yard": render_frame({})}, color="rgb", time=time)
    assert recognizer.detector.batch_sizes == [3] + [2] * 19
    assert recognizer.embedder.backend.batch_sizes[0] == 3
    other, same = results["hall"].people
    assert results["door"].people[0].id == same.id != other.id
    assert results["yard"].people == []


def test_refused_frame_changes_no_camera(recognizer):
    frame = render_frame({0: 10})
    with pytest.raises(EdgeReidError, match="uint8"):
        recognizer.process_frames({"door": frame, "hall": frame.astype(float)}, color="rgb", time=0)
    assert recognizer.camera("door").process_frame(frame, color="rgb", time=0).track_ids.tolist() == [1]
    assert recognizer.detector.batch_sizes == [1]


def test_closing_camera_or_recognizer_ends_extrapolation(recognizer):
    camera = recognizer.camera("door")
    camera.process_frame(render_frame({0: 10}), color="rgb", time=0)
    camera.close()
    assert camera.process_frame(render_frame({}), color="rgb", time=0.01).people == []
    recognizer.close()
    with pytest.raises(EdgeReidError, match="closed"):
        camera.process_frame(render_frame({}), color="rgb", time=0.02)


def test_invalid_arguments_are_named(recognizer):
    frame = render_frame({})
    with pytest.raises(EdgeReidError, match="`time`"):
        recognizer.camera("door").process_frame(frame, color="rgb", time=float("nan"))
    with pytest.raises(EdgeReidError, match="`frames`"):
        recognizer.process_frames(frame, color="rgb")
    with pytest.raises(EdgeReidError, match=r"`detection_rate`.* got 0"):
        Recognizer(recognizer.embedder, detection_rate=0)
    with Recognizer(recognizer.embedder) as other, pytest.raises(EdgeReidError, match="`detector` is None"):
        other.camera("door").process_frame(frame, color="rgb")


@pytest.mark.parametrize("brightness", [1, 0.15])
def test_motion_gate_ignores_noise_and_finds_small_person_in_bright_or_dim_scene(brightness):
    rng = np.random.default_rng(0)
    scene = np.tile(np.linspace(40, 220, 1280)[:, None], (720, 1, 3))
    occupied_scene = scene.copy()
    occupied_scene[300:350, 600:618] -= 50

    def capture_thumbnail(pixels):
        noise = 3 * rng.standard_normal(pixels.shape, np.float32)
        return create_thumbnail((brightness * pixels + noise).clip(0, 255).astype(np.uint8))

    reference = capture_thumbnail(scene)
    assert not has_motion(reference, capture_thumbnail(scene))
    assert has_motion(reference, capture_thumbnail(occupied_scene))
