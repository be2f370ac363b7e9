"""Persistence of a recognizer's gallery: restarts, crashes, mutations, TTLs, input errors and shutdown."""

import gc
import itertools
import os
import subprocess
import sys
import threading
import tracemalloc
from pathlib import Path

import pytest
from support.recognizer_harness import RecognizerHarness, get_identity_ids_by_track, render_person_crop

from edgereid import EdgeReidError, Embedder, Gallery, Recognizer
from edgereid_runtime.matching.index import VectorIndex

DAY_S = 86400


@pytest.fixture
def path(tmp_path):
    return tmp_path / "people.db"


def test_identities_timestamps_and_cameras_persist_across_restart(path):
    with RecognizerHarness(path) as harness:
        harness.identify_tracks_and_close_camera({1: 1, 2: 2})
    with RecognizerHarness(path, time=100) as harness:
        assert harness.identify_tracks_and_close_camera({1: 2, 2: 3}, camera="hall") == {1: 2, 2: 3}
        second = harness.recognizer.gallery.people()[1]
    assert (second.first_seen, second.last_seen) == pytest.approx((0.1, 102))
    assert list(second.cameras) == ["door", "hall"]


def test_impostor_statistics_persist_after_identities_are_erased(path):
    def is_matched_immediately(harness):
        harness.identify_tracks_and_close_camera({0: 50}, frame_count=3)
        return harness.run_frames({0: 50}, 1)[-1][0] is not None

    with RecognizerHarness() as harness:
        assert not is_matched_immediately(harness)
    with RecognizerHarness(path) as harness:
        for identity_id in harness.identify_tracks_and_close_camera({n: n for n in range(6)}).values():
            harness.recognizer.gallery.remove(identity_id)
    with RecognizerHarness(path, time=2 * DAY_S) as harness:
        assert is_matched_immediately(harness)
        assert len(harness.recognizer.gallery.people()) == 1


def test_enrolled_identity_is_recognized_by_any_of_its_templates():
    with RecognizerHarness() as harness:
        crops = [[render_person_crop(outfit, harness.rng) for _ in range(4)] for outfit in (1, 2, 3)]
        harness.recognizer.gallery.add("resident", harness.recognizer.embedder.embed(crops, color="rgb"))
        for outfit in 3, 1:
            people = harness.run_frames({outfit: outfit, 8: 8, 9: 9}, 30)[-1]
            assert [person.name for person in people.values()] == ["resident", None, None]


def test_rename_merge_and_remove_take_effect_on_next_frame():
    with RecognizerHarness() as harness:
        gallery = harness.recognizer.gallery
        harness.identify_tracks_and_close_camera({0: 3, 1: 4})
        harness.run_frames({1: 1, 2: 2})
        gallery.rename(3, "courier")
        assert harness.run_frames({1: 1, 2: 2}, 1)[0][1].name == "courier"
        gallery.merge(4, 1)
        assert get_identity_ids_by_track(harness.run_frames({1: 1, 2: 2}, 1)[0]) == {1: 3, 2: 1}
        assert (harness.events[-1].kind, harness.events[-1].previous_id) == ("merge", 4)
        gallery.remove("courier")
        people = [result[1] for result in harness.run_frames({1: 1, 2: 2})]
        assert (people[0], people[-1].id, people[-1].name, people[-1].returning) == (None, 5, None, False)


def test_identity_erased_during_inference_is_not_recreated():
    with RecognizerHarness() as harness:
        harness.run_frames({1: 1}, 16)
        original_run = harness.backend.run

        def erase_and_run(inputs):
            harness.recognizer.gallery.remove(1)
            harness.recognizer.resolve(1)  # applies pending changes, as another camera's thread would
            return original_run(inputs)

        harness.backend.run = erase_and_run
        assert harness.run_frames({1: 1}, 1) == [{1: None}]
        harness.run_frames({}, 40)
        assert harness.recognizer.gallery.people() == []
    assert [(event.kind, bool(event.person)) for event in harness.events] == [("arrival", True), ("departure", False)]


def test_active_track_does_not_inherit_name_of_same_id_in_replaced_gallery_file(path):
    with RecognizerHarness(other := path.with_name("other.db")) as harness:
        harness.identify_tracks_and_close_camera({1: 7})
        harness.recognizer.gallery.rename(1, "resident")
    with RecognizerHarness(path) as harness:
        assert harness.run_frames({1: 1})[-1][1].id == 1
        harness.recognizer.gallery.people()
        other.replace(path)
        harness.recognizer.gallery.people()
        assert {result[1].name for result in harness.run_frames({1: 1}) if result[1]} == {None}


def test_unnamed_identity_expires_one_day_after_last_seen(path):
    with RecognizerHarness(path) as harness:
        harness.identify_tracks_and_close_camera({1: 1, 2: 2, 3: 3})
        harness.recognizer.gallery.rename(1, "resident")
        harness.time = DAY_S - 10
        assert harness.identify_tracks_and_close_camera({2: 2}) == {2: 2}
        harness.time = DAY_S + 10
        harness.run_frames({}, 2)  # the second timestamp confirms the first
        assert harness.identify_tracks_and_close_camera({1: 1, 2: 2, 3: 3}) == {1: 1, 2: 2, 3: 4}


def test_default_ttl_does_not_expire_identities_stored_without_ttl(path):
    with RecognizerHarness(path, forget_after=None) as harness:
        harness.identify_tracks_and_close_camera({1: 1, 2: 2})
    with RecognizerHarness(path, time=30 * DAY_S) as harness:
        harness.run_frames({}, 1)
        assert len(harness.recognizer.gallery.people()) == 2


def test_visible_identity_does_not_expire():
    with RecognizerHarness(forget_after=4) as harness:
        assert harness.identify_tracks_and_close_camera({1: 1}, frame_count=200) == {1: 1}


@pytest.mark.slow
def test_memory_and_file_size_are_bounded(path, monkeypatch):
    monkeypatch.setattr("edgereid_runtime.gallery.storage.writer._MAX_CHANGE_LOG_ROWS", 100)  # full after one period
    memory_sizes, file_sizes = [], []
    with RecognizerHarness(path, forget_after=10) as harness:
        for period in range(4):
            if period == 2:
                tracemalloc.start()
            for visit in range(50 * period, 50 * period + 50):
                harness.run_frames({"stationary": 0, visit: 1 + visit, -2 - visit: 1000 + visit}, 8)
            harness.events.clear()
            harness.backend.batch_sizes.clear()
            harness.recognizer.gallery.people()
            gc.collect()
            memory_sizes.append(tracemalloc.get_traced_memory()[0])
            file_sizes.append(path.stat().st_size)
        tracemalloc.stop()
    assert memory_sizes[3] < 1.4 * memory_sizes[2]
    assert file_sizes[3] < 1.2 * file_sizes[0]


CREATE_IDENTITIES_SCRIPT = """
import itertools, os, sys
from support.recognizer_harness import RecognizerHarness
harness = RecognizerHarness(sys.argv[1], forget_after=None)
for label in itertools.count(int(sys.argv[2])):
    for people in harness.run_frames({label: label}, 8):
        if people[label]:
            os.write(1, b"%d %d\\n" % (label, people[label].id))  # one write, which SIGKILL cannot truncate
"""


@pytest.mark.slow
def test_reported_ids_persist_and_are_not_reused_after_sigkill(path):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(Path(__file__).parents[2]), *sys.path])}
    reported = set()
    for run_index, line_count in enumerate([1, 7, 30, 2]):
        command = [sys.executable, "-c", CREATE_IDENTITIES_SCRIPT, path, str(1000 * run_index)]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment) as process:
            output = [process.stdout.readline() for _ in range(line_count)]
            process.kill()
            reported |= {tuple(map(int, line.split())) for line in [*output, *process.stdout]}
    assert len(reported) == len({id for _, id in reported}) >= 4
    with RecognizerHarness(path) as harness:
        assert {id for _, id in reported} <= {person.id for person in harness.recognizer.gallery.people()}


def test_id_is_stored_before_it_is_reported(path):
    reported_ids = set()
    with RecognizerHarness(path) as harness, Gallery(path, harness.recognizer.embedder) as reader:
        for track in range(5):
            for _ in range(8):
                if person := harness.run_frames({track: track}, 1)[0][track]:
                    assert reader.resolve(person.id) == person.id
                    reported_ids.add(person.id)
    assert len(reported_ids) == 5


@pytest.mark.parametrize(
    ("settings", "message"),
    [({"budget": 0}, "budget"), ({"budget": 1.5}, "budget"), ({"forget_after": 0}, "forget_after")],
)
def test_invalid_setting_error_includes_parameter_name(settings, message):
    with pytest.raises(EdgeReidError, match=message):
        RecognizerHarness(**settings)


def test_invalid_update_raises_without_side_effects():
    with RecognizerHarness() as harness:
        door, (frame, boxes, ids) = harness.recognizer.camera("door"), harness.render_frame({1: 1, 2: 2})
        for message, call in {
            "each box": lambda: door.update(frame, boxes, [1], color="rgb"),
            "color": lambda: door.update(frame, boxes, ids),
            "seconds": lambda: door.update(frame, boxes, ids, color="rgb", time=1.8e12),
            "camera name": lambda: harness.recognizer.update(frame),
            "non-empty": lambda: harness.recognizer.camera(""),
        }.items():
            with pytest.raises(EdgeReidError, match=message):
                call()
        assert door.update(frame, boxes, None, color="rgb") == [None, None]
    assert (harness.backend.batch_sizes, harness.events) == ([], [])
    with pytest.raises(EdgeReidError, match="closed"):
        door.update(frame, boxes, ids, color="rgb")


def test_gallery_of_another_model_is_refused(stored_model):
    with RecognizerHarness() as harness, pytest.raises(EdgeReidError, match="another model"):
        Recognizer(stored_model, harness.recognizer.gallery)


def test_callback_exception_propagates_and_later_events_are_delivered():
    events = []

    def record_event(event):
        events.append(event)
        if len(events) == 1:
            raise KeyError

    with RecognizerHarness() as harness:
        harness.recognizer.close()
        harness.recognizer = Recognizer(Embedder(harness.backend), on_event=record_event)
        with pytest.raises(KeyError):
            harness.run_frames({1: 1, 2: 2})
        assert harness.identify_tracks_and_close_camera({1: 1, 2: 2}) == {1: 1, 2: 2}
    assert [event.kind for event in events] == ["arrival", "arrival", "departure", "departure"]


def test_close_delivers_every_departure_before_raising_callback_exception():
    tracks = []

    def raise_on_departure(event):
        if event.kind == "departure":
            tracks.append(event.track)
            raise KeyError

    with RecognizerHarness() as harness:
        harness.recognizer.close()
        harness.recognizer = Recognizer(Embedder(harness.backend), on_event=raise_on_departure)
        harness.run_frames({1: 1, 2: 2, 3: 3})
        with pytest.raises(KeyError):
            harness.recognizer.close()
    assert tracks == [1, 2, 3]


def test_garbage_collected_recognizer_stores_identities_and_stops_thread(path):
    existing_threads = set(threading.enumerate())
    harness = RecognizerHarness(path)
    harness.identify_tracks_and_close_camera({1: 1, 2: 2})
    (thread,) = (
        thread for thread in set(threading.enumerate()) - existing_threads if thread.name == "edgereid-gallery"
    )
    del harness
    gc.collect()
    thread.join(10)
    assert not thread.is_alive()
    with RecognizerHarness(path, time=100) as harness:
        assert harness.identify_tracks_and_close_camera({1: 2, 2: 1}) == {1: 2, 2: 1}


@pytest.mark.parametrize("interrupt_step", range(1, 15))
def test_close_succeeds_after_keyboard_interrupt_during_template_replacement(interrupt_step):
    steps = itertools.count(1)

    def raise_interrupt(frame, *_):
        if frame.f_code in (VectorIndex.add.__code__, VectorIndex.remove.__code__):
            if next(steps) == interrupt_step:
                raise KeyboardInterrupt
            return raise_interrupt
        return None

    with RecognizerHarness() as harness:
        harness.run_frames({1: 1, 2: 2}, 7)
        sys.settrace(raise_interrupt)
        try:
            with pytest.raises(KeyboardInterrupt):
                harness.run_frames({1: 1, 2: 2}, 500)
        finally:
            sys.settrace(None)
    assert harness.get_event_kinds().count("departure") == 2
