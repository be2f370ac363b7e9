"""Reads a live source: an RTSP or HTTP URL, a USB camera or a GStreamer pipeline.

Each connection is decoded in a child process, for three reasons. OpenCV holds a process-wide lock while FFmpeg
connects, so an unresponsive camera would block the others. A decoder that hangs or crashes can be killed and replaced.
And OpenCV, FFmpeg and GStreamer print URLs, with their credentials, to stdout and stderr.
"""

import errno
import json
import os
import socket
import struct
import subprocess
import sys
import threading
from contextlib import suppress
from dataclasses import dataclass, field
from http import HTTPStatus
from typing import IO, Literal, NamedTuple

import numpy as np

from edgereid_runtime.arrays import Pixels
from edgereid_runtime.errors import EdgeReidError
from edgereid_runtime.video import stream_decoder

# The first frame also waits for the child's imports, FFmpeg's probing and a keyframe.
_STARTUP_TIMEOUT_S = 20.0
DECODER_ENVIRONMENT = {
    "OPENCV_FFMPEG_LOGLEVEL": "24",  # FFmpeg logs an HTTP status as a warning
    "PYTHONUNBUFFERED": "1",  # OpenCV prints that log to C's stdout
    "OPENCV_FFMPEG_THREADS": "2",  # each thread after the first adds a frame of delay, and the default is one per core
    "OPENBLAS_NUM_THREADS": "1",
}
_NETWORK_ERRORS = errno.ECONNREFUSED, errno.ECONNRESET, errno.EHOSTUNREACH, errno.ENETUNREACH, errno.ETIMEDOUT
# The child's output is only searched for these keys and never quoted, so no part of an address can reach a message.
_MESSAGE_BY_OUTPUT = {
    stream_decoder.LAG_ERROR: f"{stream_decoder.LAG_ERROR}. Use a stream with a lower resolution or frame rate",
    stream_decoder.PIXEL_FORMAT_ERROR: f"{stream_decoder.PIXEL_FORMAT_ERROR}. Convert them to video/x-raw,format=BGR",
    **{os.strerror(code): os.strerror(code) for code in _NETWORK_ERRORS},
    **{
        f"{prefix} {status.value}": f"The server replied {status.value} {status.phrase}"
        for status in HTTPStatus
        for prefix in ("failed:", "HTTP error")
        if status >= HTTPStatus.BAD_REQUEST
    },
    "Failed to resolve hostname": "The host name does not resolve",
}
_OPEN_FAILURE_MESSAGE_BY_KIND = {
    "url": "The URL cannot be opened as a video. Test it with ffprobe",
    "usb": "The device is missing or busy, or this user may not open it",
    "gstreamer": "The pipeline does not start. Test it with gst-launch-1.0",
}


class StreamError(EdgeReidError):
    """Reports why a live source delivers no more frames. The message contains no part of its address."""


@dataclass(frozen=True)
class StreamSource:
    """Identifies a live source.

    Attributes:
        kind: How `address` is opened: by FFmpeg, Video4Linux or GStreamer.
        address: The URL, device path or pipeline. It may contain credentials.
    """

    kind: Literal["url", "usb", "gstreamer"]
    address: str = field(repr=False)


class StreamFrame(NamedTuple):
    """Holds a frame's BGR pixels [H, W, 3], and the `time.monotonic()` at which it was due, had nothing buffered it."""

    pixels: Pixels
    time: float


class LiveStream:
    """Holds one connection to a live source. Call `close` to end it.

    Args:
        source: The source to open.
        fps: The maximum number of frames per second to return. The others are decoded and discarded.
        timeout: The seconds for which the source may stall, or an RTSP source lag, before `read_frame` raises.
    """

    def __init__(self, source: StreamSource, fps: float, timeout: float) -> None:
        self._read_timeout = timeout + 1 / fps
        self._kind, self._has_frames = source.kind, False
        self._error_message: str | None = None
        # Unlike a pipe, a socket can deliver a frame in one system call, without waiting for the GIL every 64 KB.
        self._socket, child_socket = socket.socketpair()
        with child_socket:
            # They are not arguments, which other users can list.
            settings = {"kind": source.kind, "address": source.address, "fps": fps, "max_lag": timeout}
            self._socket.sendall(json.dumps(settings).encode() + b"\n")
            self._process = subprocess.Popen(
                [sys.executable, stream_decoder.__file__],
                stdin=child_socket.fileno(),
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                env=os.environ | DECODER_ENVIRONMENT,
                start_new_session=True,  # Ctrl-C must reach only the parent
            )
        self._output_reader = threading.Thread(target=self._scan_output, args=(self._process.stdout,), daemon=True)
        self._output_reader.start()

    def read_frame(self) -> StreamFrame:
        """Waits for the next frame. Raises StreamError if the source cannot be opened, ends, stalls or lags."""
        timeout = self._read_timeout + (0 if self._has_frames else _STARTUP_TIMEOUT_S)
        # `settimeout` would make the socket non-blocking, which disables MSG_WAITALL.
        timeval = struct.pack("ll", *divmod(round(timeout * 1e6), 10**6))
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, timeval)
        try:
            header = bytearray(stream_decoder.FRAME_HEADER.size)
            self._receive_into(memoryview(header))
            height, width, time = stream_decoder.FRAME_HEADER.unpack(header)
            pixels = np.empty((height, width, 3), np.uint8)
            self._receive_into(pixels.reshape(-1).data)
        except BlockingIOError:
            raise StreamError(f"No frame arrived for {timeout:.0f} s.") from None
        except (EOFError, ConnectionError):
            self.close()  # waits for the rest of the output
            default_message = "The stream ended" if self._has_frames else _OPEN_FAILURE_MESSAGE_BY_KIND[self._kind]
            raise StreamError(f"{self._error_message or default_message}.") from None
        self._has_frames = True
        return StreamFrame(pixels, time)

    def interrupt(self) -> None:
        """Makes `read_frame` raise StreamError. Any thread may call it."""
        with suppress(OSError):  # already closed
            self._socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        """Kills the decoder."""
        self._process.kill()
        self._process.wait()
        self._output_reader.join()
        self._socket.close()

    def _receive_into(self, buffer: memoryview) -> None:
        while buffer:
            if not (byte_count := self._socket.recv_into(buffer, 0, socket.MSG_WAITALL)):
                raise EOFError
            buffer = buffer[byte_count:]

    def _scan_output(self, output: IO[bytes]) -> None:
        with output:
            for line in output:
                text = line.decode(errors="replace")
                messages = (message for key, message in _MESSAGE_BY_OUTPUT.items() if key in text)
                self._error_message = next(messages, self._error_message)
