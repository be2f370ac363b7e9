"""Identity assignment. The labels of the synthetic people are the ground truth."""

from itertools import chain

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.recognizer_harness import RecognizerHarness, get_identity_ids_by_track

from edgereid import Recognizer
from edgereid.data.synthetic_frames import paste_crops


@pytest.fixture
def harness():
    with RecognizerHarness() as harness:
        yield harness


def dim_frame(frame):
    return frame // 4


@pytest.mark.parametrize("shift", [0, 1.5])
def test_ids_persist_across_returns_and_cameras(shift):
    with RecognizerHarness(shift=shift) as harness:
        first = harness.identify_tracks_and_close_camera({n: n for n in range(6)})
        second = harness.identify_tracks_and_close_camera({10 + n: n for n in (4, 2, 6, 7)})
        other_camera = harness.identify_tracks_and_close_camera({n: n for n in (7, 0, 8, 3)}, camera="hall")
        resolve = harness.recognizer.resolve
        pairs = {(track % 10, resolve(id)) for track, id in chain(first.items(), second.items(), other_camera.items())}
    assert len(pairs) == len(dict(pairs)) == len({id for _, id in pairs}) == 9


def test_event_order_for_arrival_return_and_departure(harness):
    harness.identify_tracks_and_close_camera({"a": 1, "b": 2})
    (*_, last) = harness.run_frames({"c": 2})
    harness.run_frames({"c": 2, "brief": 3}, frame_count=1)
    harness.run_frames({}, frame_count=52)
    events = [(event.kind, event.track, event.person and event.person.id) for event in harness.events]
    assert events == [
        *[("arrival", "a", 1), ("arrival", "b", 2), ("departure", "a", 1), ("departure", "b", 2)],
        *[("return", "c", 2), ("departure", "c", 2), ("departure", "brief", None)],
    ]
    assert (last["c"].returning, harness.events[0].person.returning) == (True, False)
    assert harness.events[-1].time == pytest.approx(4.1)


def test_track_keeps_id_through_missed_detections(harness):
    harness.run_frames({1: 1, 2: 2})
    for gap in 1, 4, 25:
        harness.run_frames({1: 1}, gap)
        assert {result[2] and result[2].id for result in harness.run_frames({1: 1, 2: 2}, 3)} == {2}
    assert harness.get_event_kinds() == ["arrival", "arrival"]


@pytest.mark.parametrize(
    ("swapped", "max_recovery_frames"), [({1: (2, 1), 2: (1, 0)}, 4), ({1: (2, 0), 2: (1, 1)}, 30)]
)
def test_id_switch_is_corrected_with_and_without_box_jump(harness, swapped, max_recovery_frames):
    harness.run_frames({1: (1, 0), 2: (2, 1), 3: (3, 2)}, 25)
    results = harness.run_frames(swapped | {3: (3, 2)}, max_recovery_frames)
    assert get_identity_ids_by_track(results[-1]) == {1: 2, 2: 1, 3: 3}
    corrections = {
        (event.track, event.previous_id, event.person.id, event.swapped)
        for event in harness.events
        if event.kind == "correction"
    }
    assert corrections == {(1, 1, 2, True), (2, 2, 1, True)}


def test_reused_track_id_never_reports_previous_identity(harness):
    harness.run_frames({1: (1, 0), 2: (2, 1)})
    results = [get_identity_ids_by_track(result)[1] for result in harness.run_frames({1: (3, 4), 2: (2, 1)})]
    assert (1 in results, results[-1]) == (False, 3)


def test_temporary_occlusion_creates_no_duplicate_identity(harness):
    harness.run_frames({1: 1, 2: 2}, 30)
    harness.run_frames({1: 99, 2: 2}, 45)  # an occluder fills the box
    assert get_identity_ids_by_track(harness.run_frames({1: 1, 2: 2}, 10)[-1]) == {1: 1, 2: 2}
    assert harness.get_event_kinds() == ["arrival", "arrival"]


def test_persistent_appearance_change_assigns_new_identity(harness):
    harness.run_frames({1: 1, 2: 2}, 30)
    assert get_identity_ids_by_track(harness.run_frames({1: 3, 2: 2}, 110)[-1]) == {1: 3, 2: 2}


def test_departure_during_reverification_reports_previous_id(harness):
    harness.run_frames({1: 1, 2: 2}, 100)
    last_seen = harness.time
    for _ in range(200):
        if harness.run_frames({1: 3, 2: 2}, 1)[0][1] is None:
            break
    harness.recognizer.camera("door").close()
    departure = next(event for event in harness.events if (event.kind, event.track) == ("departure", 1))
    assert (departure.person, departure.previous_id) == (None, 1)
    assert harness.recognizer.gallery.people()[0].last_seen >= last_seen


def test_co_occurring_lookalikes_are_never_merged(tmp_path):
    with RecognizerHarness(tmp_path / "people.db") as harness:
        assert len(set(harness.identify_tracks_and_close_camera({1: 7, 2: 7, 3: 8, 4: 9}).values())) == 4
    with RecognizerHarness(tmp_path / "people.db", time=10) as harness:
        for track in range(4):
            harness.identify_tracks_and_close_camera({track: 7})
        assert len(harness.recognizer.gallery.people()) == 4


def test_duplicate_box_creates_no_identity(harness):
    harness.run_frames({1: (1, 0), 2: (2, 1)})
    results = harness.run_frames({1: (1, 0), 2: (2, 1), 3: (1, 0.02)}, 60)
    assert {tuple(get_identity_ids_by_track(result).values()) for result in results} == {(1, 2, None)}


def test_people_who_never_co_occur_get_distinct_stable_ids(harness):
    visits = [(label, harness.identify_tracks_and_close_camera({0: label})[0]) for label in [1, 2, 3] * 5]
    pairs = {(label, harness.recognizer.resolve(id)) for label, id in visits}
    assert len(pairs) == len({id for _, id in pairs}) == 3


def test_mean_centering_preserves_id_with_single_identity(harness):
    ids = [harness.identify_tracks_and_close_camera({0: 1})[0] for _ in range(20)]
    assert {harness.recognizer.resolve(id) for id in ids} == {1}


def test_duplicate_identity_is_merged_and_its_id_is_not_reused(harness):
    # With no impostor statistics, matching is strict, so a second look at a blurred person creates a duplicate.
    harness.identify_tracks_and_close_camera({0: 1})
    second = harness.identify_tracks_and_close_camera({0: 1}, frame_filter=lambda frame: cv2.blur(frame, (9, 9)))[0]
    harness.identify_tracks_and_close_camera({0: 1, 1: 2, 2: 3})
    (merge,) = [event for event in harness.events if event.kind == "merge"]
    assert (second, merge.previous_id, merge.person.id, harness.recognizer.resolve(2)) == (2, 2, 1, 1)
    assert [person.id for person in harness.recognizer.gallery.people()] == [1, 3, 4]


def test_lighting_with_high_impostor_cosine_causes_no_false_match(harness):
    day = harness.identify_tracks_and_close_camera({n: n for n in range(6)})
    harness.backend.shift = 3  # the impostor cosine is now 0.9
    night = [harness.identify_tracks_and_close_camera({0: label}, frame_filter=dim_frame)[0] for label in range(10, 16)]
    assert len({*map(harness.recognizer.resolve, [*day.values(), *night])}) == 12


def test_person_tracked_across_lighting_change_is_reidentified_in_new_lighting(harness):
    harness.run_frames({1: 1, 2: 2})
    harness.backend.shift = 3
    assert harness.identify_tracks_and_close_camera({1: 1, 2: 2}, 80, frame_filter=dim_frame) == {1: 1, 2: 2}
    assert harness.identify_tracks_and_close_camera({3: 2, 4: 5}, frame_filter=dim_frame) == {3: 2, 4: 3}


def test_template_count_is_bounded_per_lighting(harness):
    for frame_filter in [lambda frame: frame] * 12 + [dim_frame] * 12:
        harness.identify_tracks_and_close_camera({1: 1, 2: 2}, frame_filter=frame_filter)
    assert [person.vectors for person in harness.recognizer.gallery.people()] == [16, 16]


track_layouts = st.dictionaries(
    st.integers(0, 4), st.tuples(st.integers(0, 3), st.sampled_from([0, 0.1, 1, 2, 3])), max_size=5
)


@given(
    st.lists(st.tuples(track_layouts, st.integers(1, 25), st.booleans()), max_size=10), st.sampled_from([None, 1, 3])
)
def test_ids_are_unique_per_frame_and_stored_for_any_tracker_output(clips, budget):
    with RecognizerHarness(budget=budget) as harness:
        reported_ids = set()
        for tracks, frame_count, is_dim in clips:
            for people in harness.run_frames(tracks, frame_count, frame_filter=dim_frame if is_dim else np.asarray):
                ids = [person.id for person in people.values() if person]
                assert len(ids) == len(set(ids))
                reported_ids |= set(ids)
        assert None not in map(harness.recognizer.gallery.resolve, reported_ids)
        assert max(harness.backend.batch_sizes, default=0) <= (budget or 5)


def test_sequence_model_recognizes_every_returning_person(embedder, split):
    visits = [item for item in split.evaluation_set.items if item.camera == "day1"][:8]
    reported_ids = []
    with Recognizer(embedder) as recognizer:
        door = recognizer.camera("door")
        for order, frames in ([0, 1, 2, 3], range(4)), ([4, 5, 6, 7], range(4)), ([6, 1, 3, 4], range(4, 8)):
            for step, index in enumerate([*frames] * 5):
                crops = [visits[label].read_crop(index) for label in order]
                placements = [(slot, crop, 70 * slot + 2, 2) for slot, crop in enumerate(crops)]
                people = door.update(
                    *paste_crops(np.zeros((132, 280, 3), np.uint8), placements), color="rgb", time=step / 10
                )
            door.close()
            reported_ids += [person.id for person in people]
        ids = list(map(recognizer.resolve, reported_ids))
    assert len(set(ids[:8])) == 8
    assert ids[8:] == [ids[index] for index in (6, 1, 3, 4)]


@pytest.mark.parametrize("frame_filter", [np.asarray, dim_frame])
@pytest.mark.parametrize(("empty_frame_count", "seconds"), [(20, 0), (0, 8 * 3600)])
def test_new_person_with_same_track_id_and_box_after_gap_gets_new_identity(
    harness, frame_filter, empty_frame_count, seconds
):
    harness.run_frames({1: 1}, 30)
    harness.run_frames({}, empty_frame_count)
    harness.time += seconds
    results = harness.run_frames({1: 2}, frame_filter=frame_filter)
    assert {get_identity_ids_by_track(result)[1] for result in results} == {None, 2}
    harness.recognizer.camera("door").close()
    assert harness.recognizer.gallery.people()[0].last_seen < 10


def test_ids_are_assigned_at_one_frame_per_minute(harness):
    for _ in range(8):
        harness.time += 60
        (people,) = harness.run_frames({1: 1, 2: 2}, 1)
    assert get_identity_ids_by_track(people) == {1: 1, 2: 2}


def test_tracks_of_inactive_camera_time_out(harness):
    harness.run_frames({1: 1}, camera="hall")
    harness.run_frames({}, 310)
    assert harness.get_event_kinds() == ["arrival", "departure"]


def test_permanently_overlapping_tracks_embed_few_crops(harness):
    assert get_identity_ids_by_track(harness.run_frames({1: (1, 0), 2: (2, 0.15)}, 300)[-1]) == {1: 1, 2: 2}
    assert sum(harness.backend.batch_sizes) <= 2 * (7 + 30 / 1.9)  # a few at the start, then each 1.9 to 2.5 s
