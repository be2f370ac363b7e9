"""Keeps one camera connected."""

import logging
import threading
import time
from contextlib import closing
from functools import partial

from edgereid.service.frame_buffer import FrameBuffer
from edgereid_runtime.video.streams import LiveStream, StreamError, StreamSource

log = logging.getLogger("edgereid.watch")

MIN_BACKOFF_S, MAX_BACKOFF_S = 1, 30
_STABLE_CONNECTION_S = 10  # a connection that delivers frames for this long resets the backoff


class CameraWorker:
    """Puts a camera's frames in `buffer` from a thread, and reconnects with exponential backoff, until `close`.

    Attributes:
        state: "connecting" until the first attempt has an outcome, then "connected" or "disconnected".
        frame_size: The height and width of the latest frame, or None.
    """

    def __init__(self, name: str, source: StreamSource, fps: float, timeout: float, buffer: FrameBuffer) -> None:
        self.state = "connecting"
        self.frame_size: tuple[int, int] | None = None
        self._name, self._buffer = name, buffer
        self._open_stream = partial(LiveStream, source, fps, timeout)
        self._stream: LiveStream | None = None
        self._backoff = MIN_BACKOFF_S
        self._stop_requested = threading.Event()
        self._thread = threading.Thread(target=self._run, name=f"edgereid-camera-{name}", daemon=True)
        self._thread.start()

    def close(self) -> None:
        """Ends the connection and the thread."""
        self._stop_requested.set()
        if self._stream:
            self._stream.interrupt()
        self._thread.join()

    def _run(self) -> None:
        while not self._stop_requested.is_set():
            try:
                self._read_stream()
            except (StreamError, OSError, MemoryError) as error:  # the last two: no resources for a process or a frame
                if self._stop_requested.is_set():
                    return
                self.state = "disconnected"
                self._buffer.mark_disconnected(self._name)
                reason = str(error).removesuffix(".") or "Out of memory"
                log.warning(f"Camera {self._name}: disconnected. {reason}. Retrying in {self._backoff} s.")
                self._stop_requested.wait(self._backoff)
                self._backoff = min(2 * self._backoff, MAX_BACKOFF_S)

    def _read_stream(self) -> None:
        with closing(self._open_stream()) as self._stream:
            first_frame_time = None
            while not self._stop_requested.is_set():
                frame = self._stream.read_frame()
                height, width, _ = frame.pixels.shape
                self.frame_size, self.state = (height, width), "connected"
                if first_frame_time is None:
                    first_frame_time = time.monotonic()
                    log.info(f"Camera {self._name}: connected, {width} x {height}.")
                elif time.monotonic() - first_frame_time > _STABLE_CONNECTION_S:
                    self._backoff = MIN_BACKOFF_S
                self._buffer.put_frame(self._name, frame)
