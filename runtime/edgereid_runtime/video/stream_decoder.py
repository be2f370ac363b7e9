"""The child process of `streams.LiveStream`, which decodes one live source and sends its frames.

It runs as a script, and imports only OpenCV. Its stdin is a socket that carries one line of JSON settings to it, and
the frames from it.
"""

import json
import math
import os
import socket
import struct
import sys
import threading
import time
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import cv2

# The height, the width and the `time.monotonic()` at which the frame was due. BGR pixels follow.
FRAME_HEADER = struct.Struct("IId")
PIXEL_FORMAT_ERROR = "The frames are not 8-bit BGR"
LAG_ERROR = "Decoding fell behind the stream"

_MAX_FAILED_GRABS = 100  # consecutive; OpenCV reports a corrupt packet and the end of the stream alike
_WARM_UP_S = 1.0  # discards the burst of old frames that FFmpeg buffered while it probed the stream
_MAX_CLOCK_DRIFT = 0.002  # seconds per second, between the camera and this host


class LagEstimator:
    """Estimates how long a frame was buffered, by comparing arrival intervals with timestamp intervals."""

    def __init__(self) -> None:
        self._lag, self._timestamp, self._arrival_time = 0.0, math.inf, 0.0

    def estimate_lag(self, timestamp: float, arrival_time: float) -> float:
        """Returns the lag in seconds, from a frame's time on the camera's clock and its arrival on the host's."""
        if timestamp > self._timestamp:  # timestamps can be missing, and FFmpeg's can jump back soon after it connects
            arrival_interval = (1 - _MAX_CLOCK_DRIFT) * (arrival_time - self._arrival_time)
            self._lag = max(0.0, self._lag + arrival_interval - (timestamp - self._timestamp))
        self._timestamp, self._arrival_time = timestamp, arrival_time
        return self._lag


def _open_capture(kind: str, address: str) -> "cv2.VideoCapture":
    import cv2

    cv2.setNumThreads(1)
    if kind != "url":
        return cv2.VideoCapture(address, cv2.CAP_V4L2 if kind == "usb" else cv2.CAP_GSTREAMER)
    parameters = [cv2.CAP_PROP_OPEN_TIMEOUT_MSEC, 0, cv2.CAP_PROP_READ_TIMEOUT_MSEC, 0]  # the parent has the timeouts
    return cv2.VideoCapture(address, cv2.CAP_FFMPEG, parameters)


def _send_frames(connection: socket.socket, kind: str, address: str, fps: float, max_lag: float) -> None:
    """Decodes every frame, and sends up to `fps` per second, until the stream ends."""
    import cv2

    capture = _open_capture(kind, address)
    # RTP carries the camera's clock. FFmpeg assumes 25 fps for Motion JPEG over HTTP, whatever its rate.
    lag_estimator = LagEstimator() if kind == "url" and address.startswith("rtsp") else None
    next_tick = pixels = None
    while any(capture.grab() for _ in range(_MAX_FAILED_GRABS)):
        now, timestamp = time.monotonic(), capture.get(cv2.CAP_PROP_POS_MSEC) / 1000
        lag = lag_estimator.estimate_lag(timestamp, now) if lag_estimator else 0.0
        if lag > max_lag:  # only a new connection discards the backlog
            sys.exit(LAG_ERROR)
        if next_tick is None:
            next_tick = math.ceil((now + _WARM_UP_S) * fps)
        # All cameras sample on the same ticks of the host's clock, so that their frames arrive as a batch.
        if (tick := int(now * fps)) < next_tick:
            continue
        next_tick = max(next_tick + 1, tick)  # one missed tick is made up, in case the source also runs at `fps`
        is_read, pixels = capture.retrieve(pixels)
        if is_read:
            if pixels.shape[2:] != (3,) or pixels.dtype != "uint8":
                sys.exit(PIXEL_FORMAT_ERROR)
            connection.sendall(FRAME_HEADER.pack(*pixels.shape[:2], now - lag))
            connection.sendall(pixels.data)


def _exit_with_parent(connection: socket.socket) -> None:
    """Ends this process once the parent's socket closes, even if OpenCV is blocked."""
    try:
        connection.recv(1)
    finally:
        os._exit(0)


def _run() -> None:
    connection = socket.socket(fileno=os.dup(sys.stdin.fileno()))
    settings = json.loads(sys.stdin.readline())
    threading.Thread(target=_exit_with_parent, args=(connection,), daemon=True).start()
    _send_frames(connection, **settings)


if __name__ == "__main__":
    _run()
