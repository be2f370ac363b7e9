"""Passes the newest frame of each camera from its worker thread to the recognizer's thread."""

import threading
from collections import Counter
from typing import NamedTuple

from edgereid_runtime.video.streams import StreamFrame

_MAX_BATCH_DELAY_S = 0.05  # cameras at 20 fps or more all deliver within this time of a sampling tick


class FrameBatch(NamedTuple):
    """Holds what changed since the previous batch.

    Attributes:
        frames: The newest frame of each camera that has one.
        dropped_counts: For each camera, the number of frames that were replaced before they could be taken.
        disconnected_cameras: The cameras whose connection ended. Any frame of theirs is from a later connection.
    """

    frames: dict[str, StreamFrame]
    dropped_counts: Counter[str]
    disconnected_cameras: set[str]


class FrameBuffer:
    """Holds at most one frame per camera, so that a slow recognizer drops frames and never lags. It is thread-safe."""

    def __init__(self) -> None:
        self._condition = threading.Condition()
        self._batch = FrameBatch({}, Counter(), set())
        self._connected_cameras = set[str]()

    def put_frame(self, camera: str, frame: StreamFrame) -> None:
        """Replaces the camera's frame."""
        with self._condition:
            self._batch.dropped_counts[camera] += camera in self._batch.frames
            self._batch.frames[camera] = frame
            self._connected_cameras.add(camera)
            self._condition.notify()

    def mark_disconnected(self, camera: str) -> None:
        """Discards the camera's frame, and stops batches from waiting for it."""
        with self._condition:
            if camera in self._connected_cameras:
                self._connected_cameras.remove(camera)
                self._batch.frames.pop(camera, None)
                self._batch.disconnected_cameras.add(camera)

    def take_batch(self, timeout: float) -> FrameBatch:
        """Waits up to `timeout` seconds for a frame, then briefly for the other connected cameras."""
        with self._condition:
            if self._condition.wait_for(lambda: self._batch.frames, timeout):
                self._condition.wait_for(lambda: self._connected_cameras <= set(self._batch.frames), _MAX_BATCH_DELAY_S)
            batch, self._batch = self._batch, FrameBatch({}, Counter(), set())
            return batch
