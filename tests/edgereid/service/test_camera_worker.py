"""Frame dropping, batching and backoff."""

import threading
import time
from contextlib import closing

import numpy as np
from support.stream_servers import wait_until

from edgereid.service import camera_worker, frame_buffer
from edgereid.service.camera_worker import CameraWorker
from edgereid.service.frame_buffer import FrameBuffer
from edgereid_runtime.video.streams import StreamError, StreamFrame


def create_frame(time=0.0):
    return StreamFrame(np.zeros((2, 2, 3), np.uint8), time)


def test_buffer_keeps_only_newest_frame_and_counts_dropped_ones():
    buffer = FrameBuffer()
    for frame_time in range(5):
        buffer.put_frame("door", create_frame(frame_time))
    batch = buffer.take_batch(0)
    assert (batch.frames["door"].time, batch.dropped_counts["door"]) == (4, 4)
    assert not buffer.take_batch(0).frames


def test_batch_waits_for_connected_cameras_but_not_for_disconnected_ones(monkeypatch):
    buffer = FrameBuffer()
    for camera in ("door", "hall", "yard"):
        buffer.put_frame(camera, create_frame())
    buffer.mark_disconnected("yard")
    batch = buffer.take_batch(0)
    assert (set(batch.frames), batch.disconnected_cameras) == ({"door", "hall"}, {"yard"})
    monkeypatch.setattr(frame_buffer, "_MAX_BATCH_DELAY_S", 10_000)
    buffer.put_frame("door", create_frame())
    threading.Timer(0.1, buffer.put_frame, ("hall", create_frame())).start()
    assert set(buffer.take_batch(0).frames) == {"door", "hall"}


def test_stalled_camera_does_not_hold_back_batch():
    buffer = FrameBuffer()
    buffer.put_frame("hall", create_frame())
    buffer.take_batch(0)
    buffer.put_frame("door", create_frame())
    assert set(buffer.take_batch(0).frames) == {"door"}


def test_backoff_doubles_to_limit_and_resets_only_after_stable_connection(monkeypatch):
    frame_counts, delays = iter([0, 0, 1, 0, 0, 0, 0, 2, 0]), []

    class FakeStream:
        def __init__(self, *_):
            self._frame_count = next(frame_counts, 0)

        def read_frame(self):
            time.sleep(0.002)
            self._frame_count -= 1
            if self._frame_count < 0:
                raise StreamError("The stream ended.")
            return create_frame()

        interrupt = close = lambda _: None

    class FakeEvent(threading.Event):
        def wait(self, timeout=None):
            return super().wait() if timeout is None else delays.append(timeout)

    monkeypatch.setattr(camera_worker, "LiveStream", FakeStream)
    monkeypatch.setattr(camera_worker, "_STABLE_CONNECTION_S", 0)
    monkeypatch.setattr(threading, "Event", FakeEvent)
    with closing(CameraWorker("door", None, 5, 10, FrameBuffer())):
        wait_until(lambda: len(delays) >= 9)
    assert delays[:9] == [1, 2, 4, 8, 16, 30, 30, 1, 2]
