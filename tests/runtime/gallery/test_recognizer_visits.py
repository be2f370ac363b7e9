"""The visits and counts that a real `Recognizer` stores, with a test double of a model."""

import sqlite3
from contextlib import closing

from support.galleries import wait_until
from support.recognizer_harness import RecognizerHarness
from support.visits import load_counts

NOON = 1_779_019_200.0


def list_durations(gallery):
    return [round(visit.duration, 1) for visit in gallery.list_visits()]


def sum_site_counts(gallery, metric):
    return sum(count for key, count in load_counts(gallery).items() if key[1:3] == (metric, ""))


def test_time_in_view_excludes_absence_and_bridges_track_change(location):
    with RecognizerHarness(location, time=NOON) as harness:
        for tracks, frame_count in [({1: 7}, 20), ({}, 10), ({2: 7}, 21), ({}, 200), ({3: 7}, 21), ({}, 60)]:
            harness.run_frames(tracks, frame_count)
        assert list_durations(gallery := harness.recognizer.gallery) == [5, 2]
        assert [sum_site_counts(gallery, metric) for metric in ("people", "seconds")] == [1, 7]


def test_forward_date_jump_during_track_adds_no_time_in_view():
    with RecognizerHarness(time=NOON, forget_after=None) as harness:
        harness.run_frames({1: 7}, 21)
        harness.time += 86400
        harness.identify_tracks_and_close_camera({1: 7}, 21)
        assert list_durations(harness.recognizer.gallery) == [2, 2]


def test_erased_visit_is_not_stored_again_while_person_stays_in_view():
    with RecognizerHarness(time=NOON) as harness:
        gallery = harness.recognizer.gallery
        gallery.remove(harness.run_frames({1: 7}, 50)[-1][1].id)
        erasure_time = harness.time
        harness.identify_tracks_and_close_camera({1: 7}, 30)
        assert [visit.start > erasure_time for visit in gallery.list_visits()] == [True]


def test_counts_outlive_expiry_by_stream_time():
    with RecognizerHarness(time=NOON, forget_after=10) as harness:
        harness.identify_tracks_and_close_camera({1: 7, 2: 8}, 21)
        expected = load_counts(gallery := harness.recognizer.gallery)
        harness.run_frames({}, 200)
        assert (gallery.list_visits(), load_counts(gallery), sum_site_counts(gallery, "people")) == ([], expected, 2)


def test_visit_during_outage_is_stored_afterwards(path):
    with RecognizerHarness(path, time=NOON) as harness:
        with closing(sqlite3.connect(path, timeout=30)) as database:
            database.execute("BEGIN EXCLUSIVE")
            harness.identify_tracks_and_close_camera({1: 7}, 21)
        assert wait_until(lambda: list_durations(harness.recognizer.gallery)) == [2]
