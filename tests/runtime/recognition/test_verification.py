"""ID switches, sparse boxes, static objects and uniforms. The labels of the synthetic people are the ground truth."""

import cv2
import numpy as np
import pytest
from support.recognizer_harness import RecognizerHarness, get_identity_ids_by_track, render_person_crop

from edgereid import EdgeReidError, RecognizerConfig
from edgereid.data.synthetic_frames import paste_crops


@pytest.fixture
def harness():
    with RecognizerHarness() as harness:
        yield harness


def run_at_frame_rate(harness, tracks, seconds, fps, **options):
    """Returns the id of track 1 in each frame."""
    ids = []
    for _ in range(round(seconds * fps)):
        harness.time += 1 / fps - 0.1
        ids.append(get_identity_ids_by_track(harness.run_frames(tracks, 1, **options)[0]).get(1))
    return ids


def run_static_crop(harness, crop, offsets):
    """Returns the person of a track that shows `crop` unchanged, at each horizontal offset in turn."""
    people = []
    for offset in offsets:
        harness.time += 0.1
        inputs = paste_crops(np.zeros((68, 200, 3), np.uint8), [(1, crop, 10 + offset, 10)])
        people += harness.recognizer.camera("door").update(*inputs, color="rgb", time=harness.time)
    return people


@pytest.mark.parametrize("fps", [1, 7, 60])
@pytest.mark.parametrize("brightness_divisor", [1, 4])
def test_id_is_withdrawn_within_three_seconds_of_silent_id_switch(harness, fps, brightness_divisor):
    assert run_at_frame_rate(harness, {1: 1}, 9, fps)[-1] == 1
    ids = run_at_frame_rate(harness, {1: 2}, 10, fps, frame_filter=lambda frame: frame // brightness_divisor)
    assert (1 in ids[3 * fps :], ids[-1]) == (False, 2)


def test_track_with_box_on_every_fortieth_frame_keeps_one_id(harness):
    ids = []
    for _ in range(5):
        ids.append(get_identity_ids_by_track(harness.run_frames({1: 1}, 1)[0])[1])
        harness.run_frames({}, 39)
    assert ids[3:] == [1, 1]  # three crops of this size confirm a track
    assert harness.get_event_kinds() == ["arrival"]


def test_static_object_creates_no_identity_despite_box_jitter(harness):
    people = run_static_crop(harness, render_person_crop(1, harness.rng), harness.rng.integers(0, 4, 300))
    assert (set(people), harness.recognizer.gallery.people()) == ({None}, [])


def test_person_who_stops_moving_keeps_id(harness):
    people = run_static_crop(harness, render_person_crop(1, harness.rng), [*range(0, 40, 4), *[40] * 600])
    assert {person and person.id for person in people[10:]} == {1}


@pytest.mark.parametrize(("score", "frame_count", "expected_count"), [(0.9, 30, 1), (0.4, 30, 0), (0.9, 2, 0)])
def test_short_or_low_confidence_track_creates_no_identity(harness, score, frame_count, expected_count):
    camera = harness.recognizer.camera("door")
    for index in range(frame_count):
        camera.update(*harness.render_frame({1: 1}), scores=[score], color="rgb", time=index / 10)
    camera.close()
    assert len(harness.recognizer.gallery.people()) == expected_count


def test_people_in_one_uniform_who_were_seen_together_give_no_returns(harness):
    harness.identify_tracks_and_close_camera(dict.fromkeys(range(4), 7))
    ids = [harness.identify_tracks_and_close_camera({0: 7})[0] for _ in range(4)]
    harness.recognizer.recluster()
    assert list(map(harness.recognizer.resolve, ids)) == [5, 6, 7, 8]


@pytest.mark.parametrize("scores", [[0.5, 0.5], [1.5], ["high"]])
def test_invalid_scores_are_refused(harness, scores):
    with pytest.raises(EdgeReidError, match="`scores`"):
        harness.recognizer.camera("door").update(*harness.render_frame({1: 1}), scores=scores, color="rgb")


@pytest.mark.parametrize("setting", [{"track_timeout": -1}, {"min_confidence": 2}, {"clustering_window": "1h"}])
def test_invalid_config_error_includes_field_name(setting):
    with pytest.raises(EdgeReidError, match=next(iter(setting))):
        RecognizerConfig(**setting)


def test_match_threshold_above_bounded_evidence_prevents_returns():
    with RecognizerHarness(config=RecognizerConfig(match_threshold=10)) as harness:
        assert [harness.identify_tracks_and_close_camera({0: 1})[0] for _ in range(2)] == [1, 2]


@pytest.mark.parametrize("offset", [100, -100])
def test_track_id_that_resumes_after_time_jump_departs_before_it_returns(harness, offset):
    harness.run_frames({1: 1, 2: 2, 3: 3})
    harness.time += offset
    harness.events.clear()
    harness.run_frames({1: 2})
    assert [(event.kind, event.person.id) for event in harness.events if event.track == 1] == [
        ("departure", 1),
        ("return", 2),
    ]


def test_lookalike_who_took_id_of_missing_track_is_corrected_when_it_reappears(harness):
    harness.run_frames({1: (1, 0), 2: (2, 1), 3: (3, 2)}, 400)
    assert harness.run_frames({4: (1, 3)}, 30)[-1][4].id == 1
    assert get_identity_ids_by_track(harness.run_frames({4: (1, 3), 1: (1, 0)}, 4)[-1]) == {1: 1, 4: 4}


def test_id_switch_is_detected_with_weak_model_before_any_impostor_was_seen():
    with RecognizerHarness(shift=1) as harness:  # the impostor cosine is 0.5
        assert run_at_frame_rate(harness, {1: 1}, 5, 10)[-1] == 1
        assert 1 not in run_at_frame_rate(harness, {1: 2}, 8, 10)[30:]


def test_mismatching_crop_of_low_visibility_does_not_become_reference(harness):
    run_at_frame_rate(harness, {1: 1}, 5, 10)
    for _ in range(80):  # another person, in a box that is far too wide
        harness.time += 0.1
        frame, _, _ = harness.render_frame({1: 2})
        frame[10:58, 10:100] = cv2.resize(frame[10:58, 10:34], (90, 48), interpolation=cv2.INTER_NEAREST)
        harness.recognizer.camera("door").update(frame, [[10, 10, 100, 58]], [1], color="rgb", time=harness.time)
    assert 1 not in run_at_frame_rate(harness, {1: 2}, 5, 10)[30:]
