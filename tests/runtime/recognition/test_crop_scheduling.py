"""Which crops are embedded, and in how many calls."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from support.recognizer_harness import RecognizerHarness

CROWD = {track: track for track in range(20)}


def test_confirmed_tracks_are_reverified_rarely_and_in_small_batches():
    with RecognizerHarness() as harness:
        harness.run_frames(CROWD, 50)
        harness.backend.batch_sizes.clear()
        harness.run_frames(CROWD, 300)
    assert 20 * 30 / 2.5 <= sum(harness.backend.batch_sizes) <= 20 * 30 / 2  # 30 s, at intervals of up to 2.5 s
    assert max(harness.backend.batch_sizes) <= 5


@pytest.mark.parametrize("budget", [1, 8])
def test_budget_caps_crops_per_update_without_starving_tracks(budget):
    with RecognizerHarness(budget=budget) as harness:
        for _ in range(90):
            previous_crop_count = sum(harness.backend.batch_sizes)
            (result,) = harness.run_frames(CROWD, 1)
            assert sum(harness.backend.batch_sizes) - previous_crop_count <= budget
    assert len({person.id for person in result.values()}) == 20


def test_new_track_has_priority_over_confirmed_tracks():
    with RecognizerHarness(budget=1) as harness:
        harness.run_frames(CROWD, 70)  # all tracks have an id, and most still request crops
        assert harness.run_frames(CROWD | {20: 20}, 8)[-1][20]


def test_occluded_box_is_not_embedded():
    with RecognizerHarness() as harness:
        harness.run_frames({1: (1, 0)}, 5)
        frame, _, _ = harness.render_frame({1: (1, 0)})
        occluder_box, occluded_box = [10, 10, 34, 58], [14, 6, 36, 50]
        harness.backend.batch_sizes.clear()
        for index in range(4):
            boxes, time = [occluded_box, occluder_box], 0.6 + index / 10
            harness.recognizer.camera("door").update(frame, boxes, [2, -1], color="rgb", time=time)
        assert harness.backend.batch_sizes == []


def test_multi_camera_update_batches_crops_across_cameras():
    with RecognizerHarness() as harness:
        for index in range(10):
            frames = {"door": harness.render_frame({1: 1, 2: 2}), "hall": harness.render_frame({1: 3, 2: 4, 3: 5})}
            people = harness.recognizer.update(frames, color="rgb", time=index / 10)
    assert harness.backend.batch_sizes[:2] == [5, 5]
    assert sorted(person.id for result in people.values() for person in result) == [1, 2, 3, 4, 5]
    assert [len(people[camera]) for camera in frames] == [2, 3]


def test_concurrent_camera_threads_share_identities():
    def run_camera(camera):
        harness.identify_tracks_and_close_camera({0: camera, 1: 10 + camera, 2: 20 + camera}, camera=str(camera))
        return harness.identify_tracks_and_close_camera({0: camera, 1: 30}, camera=str(camera))

    with RecognizerHarness() as harness, ThreadPoolExecutor(4) as pool:
        ids_by_camera = list(pool.map(run_camera, range(4)))
        harness.recognizer.camera("0").close()
        assert len({harness.recognizer.resolve(ids[1]) for ids in ids_by_camera}) == 1
        assert len(harness.recognizer.gallery.people()) == 13
