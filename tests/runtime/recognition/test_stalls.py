"""A slow callback, a locked file or a full disk does not stop recognition. Timeouts only end a test that would hang."""

import sqlite3
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

import pytest
from support.galleries import simulate_full_disk, wait_until
from support.recognizer_harness import RecognizerHarness, get_identity_ids_by_track

from edgereid import Embedder, Recognizer


def test_blocked_callback_does_not_block_other_cameras():
    entered, released, events = threading.Event(), threading.Event(), []

    def record_event(event):
        entered.set()
        assert released.wait(30)
        events.append((event.kind, event.camera))

    with RecognizerHarness() as harness, ThreadPoolExecutor(1) as pool:
        harness.recognizer.close()
        harness.recognizer = Recognizer(Embedder(harness.backend), on_event=record_event)
        blocked = pool.submit(harness.run_frames, {1: 1})
        assert entered.wait(30)
        assert get_identity_ids_by_track(harness.run_frames({1: 2}, camera="hall")[-1]) == {1: 2}
        harness.recognizer.camera("hall").close()
        assert events == []
        released.set()
        blocked.result()
    assert events == [("arrival", "door"), ("arrival", "hall"), ("departure", "hall"), ("departure", "door")]


@contextmanager
def hold_read_lock(path):
    with closing(sqlite3.connect(path, isolation_level=None)) as database:
        database.execute("BEGIN")
        database.execute("SELECT * FROM people").fetchall()
        yield


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's limits")
@pytest.mark.parametrize(
    "block_writes", [hold_read_lock, lambda _: simulate_full_disk()], ids=["read lock", "full disk"]
)
def test_recognition_continues_while_gallery_is_unwritable_and_writes_are_replayed(tmp_path, block_writes, caplog):
    with RecognizerHarness(path := tmp_path / "people.db") as harness:
        harness.identify_tracks_and_close_camera({1: 1, 2: 2})
        with block_writes(path):
            assert harness.identify_tracks_and_close_camera({1: 2, 2: 3, 3: 1}) == {1: 2, 2: 3, 3: 1}
            assert str(path) in caplog.text
        wait_until(lambda: "is back" in caplog.text)
        assert [person.id for person in harness.recognizer.gallery.people()] == [1, 2, 3]
