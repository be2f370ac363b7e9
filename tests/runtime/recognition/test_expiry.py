"""Clocks and TTLs: no timestamp or date deletes data early, and unused data expires."""

import sqlite3
import time
from contextlib import closing

import numpy as np
import pytest
from support.recognizer_harness import RecognizerHarness

DAY_S, UNIX_TIME_S = 86400, 1.8e9


@pytest.fixture
def gallery_path(tmp_path):
    return tmp_path / "people.db"


def execute_sqlite_statement(gallery_path, statement):
    with closing(sqlite3.connect(gallery_path)) as database, database:
        return database.execute(statement).fetchall()


def count_identities(harness):
    return len(harness.recognizer.gallery.people())


@pytest.mark.parametrize("offset", [2 * DAY_S, -2 * DAY_S])
@pytest.mark.parametrize("frame_index", range(4))
def test_outlier_timestamp_expires_no_identity(offset, frame_index):
    with RecognizerHarness(time=UNIX_TIME_S) as harness:
        harness.identify_tracks_and_close_camera({1: 1, 2: 2}, camera="hall")
        for index in range(20):
            error = offset * (index == frame_index)
            harness.time += error
            for camera in "door", "hall":
                harness.run_frames({1: 3} if camera == "door" else {}, 1, camera)
            harness.time -= error
        assert {person.id for person in harness.recognizer.gallery.people()} >= {1, 2, 3}


def test_burst_of_outlier_timestamps_expires_no_identity():
    with RecognizerHarness(time=UNIX_TIME_S) as harness:
        harness.identify_tracks_and_close_camera({1: 1, 2: 2})
        for offset, frame_count in (2 * DAY_S, 10), (-2 * DAY_S, 20):
            harness.time += offset
            harness.run_frames({}, frame_count)
        assert count_identities(harness) == 2


def test_timestamp_expiry_continues_after_backward_jump_and_across_cameras():
    with RecognizerHarness(time=2 * DAY_S, forget_after=60) as harness:
        harness.run_frames({}, 20)
        harness.time = 0
        harness.run_frames({}, 20)
        harness.identify_tracks_and_close_camera({1: 1, 2: 2})
        harness.time += 600
        harness.run_frames({}, 20, camera="hall")
        assert count_identities(harness) == 0


@pytest.mark.parametrize("first_time", [0, UNIX_TIME_S - 7 * DAY_S])
def test_timestamps_do_not_expire_identities_stored_by_previous_recognizer(gallery_path, first_time):
    with RecognizerHarness(gallery_path, time=first_time) as harness:
        harness.identify_tracks_and_close_camera({1: 1, 2: 2})
    with RecognizerHarness(gallery_path, time=UNIX_TIME_S) as harness:
        assert harness.identify_tracks_and_close_camera({1: 1}) == {1: 1}
        harness.time += 2 * DAY_S  # a long recording, replayed faster than real time
        harness.run_frames({})
        assert count_identities(harness) == 2


def test_clock_offset_between_cameras_expires_no_identity():
    with RecognizerHarness() as harness:
        harness.identify_tracks_and_close_camera({1: 1, 2: 2})
        harness.time = UNIX_TIME_S
        harness.run_frames({}, camera="hall")
        assert count_identities(harness) == 2


def test_system_clock_correction_expires_no_identity(monkeypatch):
    with RecognizerHarness(time=time.time()) as harness:
        harness.identify_tracks_and_close_camera({1: 1, 2: 2})
        harness.time += 7 * DAY_S
        monkeypatch.setattr(time, "time", lambda: harness.time)
        harness.run_frames({})
        assert count_identities(harness) == 2


@pytest.mark.parametrize(
    ("stored_ttl", "settings", "expected"),
    [(None, {}, None), (7 * DAY_S, {}, 7 * DAY_S), (60, {}, DAY_S), (None, {"forget_after": DAY_S}, DAY_S)],
)
def test_only_explicit_ttl_shortens_stored_ttl(gallery_path, stored_ttl, settings, expected):
    with RecognizerHarness(gallery_path, forget_after=stored_ttl) as harness:
        harness.identify_tracks_and_close_camera({1: 1, 2: 2})
    with RecognizerHarness(gallery_path, time=10, **settings) as harness:
        assert harness.identify_tracks_and_close_camera({1: 1, 2: 3}) == {1: 1, 2: 3}
    assert execute_sqlite_statement(gallery_path, "SELECT lifetime FROM people ORDER BY id") == [
        (expected,),
        (stored_ttl,),
        (DAY_S,),
    ]


def test_oldest_template_is_evicted_after_system_clock_moves_backward(gallery_path):
    with RecognizerHarness(gallery_path) as harness:
        for _ in range(8):
            harness.identify_tracks_and_close_camera({1: 1, 2: 2})
    statement = "SELECT id FROM views WHERE person = 1 ORDER BY id"
    ids_before = execute_sqlite_statement(gallery_path, statement)
    execute_sqlite_statement(
        gallery_path, f"UPDATE views SET key = key + {3600 * 10**9}"
    )  # as if the date moved back an hour
    with RecognizerHarness(gallery_path, time=100) as harness:
        harness.identify_tracks_and_close_camera({1: 1, 2: 2})
    ids_after = execute_sqlite_statement(gallery_path, statement)
    assert (len(ids_after), ids_after[:-1]) == (8, ids_before[1:])


def test_track_with_invalid_boxes_ends_like_missing_track():
    with RecognizerHarness() as harness:
        harness.run_frames({1: 1})
        frame, _, track_ids = harness.render_frame({1: 1})
        door = harness.recognizer.camera("door")
        results = [door.update(frame, [[np.nan] * 4], track_ids, color="rgb", time=2.05 + n / 10) for n in range(60)]
        assert [person is not None for (person,) in results] == [True] * 50 + [False] * 10  # 5 s
    assert harness.get_event_kinds() == ["arrival", "departure"]


def test_statistics_of_unused_cameras_expire(gallery_path, monkeypatch):
    monkeypatch.setattr("edgereid_runtime.matching.score_model.MAX_UNUSED_CAMERA_COUNT", 5)
    with RecognizerHarness(gallery_path) as harness:
        harness.identify_tracks_and_close_camera({1: 7, 2: 8}, camera="door")
        for index in range(128):
            assert harness.identify_tracks_and_close_camera({1: 1, 2: 2}, 8, camera=f"recording {index}") == {
                1: 3,
                2: 4,
            }
        assert harness.identify_tracks_and_close_camera({1: 8, 2: 7}, camera="door") == {1: 2, 2: 1}
        assert len(harness.recognizer._pipeline.cache.score_model._domains) < 12
    with RecognizerHarness(gallery_path):
        pass
    expected = {"door", *(f"recording {index}" for index in range(128 - 8 - 5, 128))}  # 8 have templates
    assert {name for (name,) in execute_sqlite_statement(gallery_path, "SELECT name FROM cameras")} == expected


def test_erased_id_resolves_to_itself_in_recognizer_and_to_none_in_gallery():
    with RecognizerHarness() as harness:
        harness.identify_tracks_and_close_camera({1: 1})
        harness.recognizer.gallery.remove(1)
        assert (harness.recognizer.resolve(1), harness.recognizer.gallery.resolve(1)) == (1, None)
