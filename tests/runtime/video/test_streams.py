"""Live sources, on a Motion JPEG server and on mediamtx, both on loopback."""

import socket
import subprocess
import sys
import threading
import time
from contextlib import ExitStack, closing, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import cv2
import numpy as np
import psutil
import pytest
from support.stream_servers import LOGIN, PASSWORD, USER, RtspServer, find_free_port, kill_process, wait_until
from support.videos import run_ffmpeg

from edgereid_runtime.video import streams
from edgereid_runtime.video.stream_decoder import LagEstimator
from edgereid_runtime.video.streams import LiveStream, StreamError, StreamSource

pytestmark = pytest.mark.slow
BGR_COLOR = (200, 90, 20)


def encode_jpeg_part(color):
    jpeg = cv2.imencode(".jpg", np.full((48, 64, 3), color, np.uint8))[1].tobytes()
    return b"--frame\r\nContent-Type: image/jpeg\r\nContent-Length: %d\r\n\r\n%b\r\n" % (len(jpeg), jpeg)


class MotionJpegHandler(BaseHTTPRequestHandler):
    """Serves /video at 100 frames per second, after a burst of black ones, while the server's state is "live"."""

    def do_GET(self):
        if self.path != "/video":
            return self.send_error(403)
        self.send_response(200)
        self.send_header("Content-Type", "multipart/x-mixed-replace; boundary=frame")
        self.end_headers()
        with suppress(ConnectionError):
            self.wfile.write(20 * encode_jpeg_part((0, 0, 0)))
            while self.server.state == "live":
                self.wfile.write(encode_jpeg_part(BGR_COLOR))
                time.sleep(0.01)
            if self.server.state == "stalled":
                self.rfile.read()
        return None

    def log_message(self, *_):
        pass


@pytest.fixture
def http_server():
    with ThreadingHTTPServer(("127.0.0.1", 0), MotionJpegHandler) as server:
        server.state, server.url = "live", f"http://{LOGIN}@127.0.0.1:{server.server_port}/video"
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def silent_url():
    """The URL of a server that accepts connections and never replies."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        yield f"rtsp://{LOGIN}@127.0.0.1:{server.getsockname()[1]}/door"


@pytest.fixture
def open_stream(capfd):
    """Opens streams, and afterward checks that they wrote nothing to this process's stdout or stderr."""
    with ExitStack() as stack:
        yield lambda address, kind="url", fps=10, timeout=60: stack.enter_context(
            closing(LiveStream(StreamSource(kind, address), fps, timeout))
        )
    assert tuple(capfd.readouterr()) == ("", "")


def read_until_error(stream):
    with pytest.raises(StreamError) as error:
        [stream.read_frame() for _ in range(300)]
    return str(error.value)


def find_decoder_process(parent):
    return next(child for child in parent.children() if "stream_decoder" in " ".join(child.cmdline()))


def test_frames_are_current_bgr_and_limited_to_fps(open_stream, http_server):
    stream = open_stream(http_server.url, fps=10)
    frames = [stream.read_frame() for _ in range(8)]
    np.testing.assert_allclose(frames[0].pixels, np.full((48, 64, 3), BGR_COLOR), atol=4)
    assert frames[-1].time - frames[0].time > 0.5  # 8 frames span at least 7 ticks, and the source sends them in 0.08 s


def test_failures_are_named_without_credentials(open_stream, http_server, tmp_path, monkeypatch):
    monkeypatch.setenv("OPENCV_FFMPEG_DEBUG", "1")
    monkeypatch.setenv("OPENCV_FFMPEG_LOGLEVEL", "56")
    assert read_until_error(open_stream(f"rtsp://{LOGIN}@127.0.0.1:{find_free_port()}/")) == "Connection refused."
    assert read_until_error(open_stream(f"{http_server.url}?key={PASSWORD}")) == "The server replied 403 Forbidden."
    stream = open_stream(http_server.url)
    stream.read_frame()
    http_server.state = "ended"
    assert read_until_error(stream) == "The stream ended."
    assert "device is missing" in read_until_error(open_stream(str(tmp_path / "video0"), "usb"))


def test_credentials_are_absent_from_arguments_and_repr(open_stream, silent_url):
    open_stream(silent_url)
    text = f"{find_decoder_process(psutil.Process()).cmdline()} {StreamSource('url', silent_url)}"
    assert USER not in text
    assert PASSWORD not in text


def test_stalled_source_times_out(open_stream, http_server, silent_url, monkeypatch):
    stream = open_stream(http_server.url, timeout=1)
    stream.read_frame()
    http_server.state = "stalled"
    assert read_until_error(stream) == "No frame arrived for 1 s."
    monkeypatch.setattr(streams, "_STARTUP_TIMEOUT_S", 0)
    assert read_until_error(open_stream(silent_url, timeout=1)) == "No frame arrived for 1 s."


def test_unresponsive_source_does_not_block_another_and_can_be_interrupted(open_stream, http_server, silent_url):
    silent_stream = open_stream(silent_url, timeout=10_000)
    open_stream(http_server.url).read_frame()
    threading.Timer(0.1, silent_stream.interrupt).start()
    read_until_error(silent_stream)


def test_decoder_exits_when_parent_is_killed(silent_url):
    code = "import sys, edgereid_runtime.video.streams as s; s.LiveStream(s.StreamSource('url', sys.argv[1]), 1, 999)"
    command = [sys.executable, "-c", f"{code}; print(flush=True); input()", silent_url]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as parent:
        parent.stdout.readline()
        decoder = find_decoder_process(psutil.Process(parent.pid))
        kill_process(parent)
    with suppress(psutil.NoSuchProcess):
        wait_until(lambda: decoder.status() == psutil.STATUS_ZOMBIE)


def test_rtsp_backlog_ends_connection(open_stream, tmp_path):
    run_ffmpeg("-f", "lavfi", "-i", "testsrc=64x48:20", "-t", 5, "-g", 5, "-pix_fmt", "yuv420p", tmp_path / "door.mp4")
    with closing(RtspServer(tmp_path)) as server:
        server.publish_video("door", tmp_path / "door.mp4")
        stream = open_stream(server.get_url("door"), timeout=2)
        for _ in range(10):
            stream.read_frame()
        decoder = find_decoder_process(psutil.Process())
        decoder.suspend()  # as a decoder that gets too little CPU time
        time.sleep(3)
        decoder.resume()
        assert read_until_error(stream).startswith("Decoding fell behind the stream.")


@pytest.mark.parametrize("clock_rate", [0.999, 1, 1.001])
def test_lag_estimate_ignores_clock_offset_and_drift(clock_rate):
    estimator = LagEstimator()
    assert max(estimator.estimate_lag(second * clock_rate, 5000 + second) for second in range(20_000)) < 1e-6
    assert estimator.estimate_lag(20_000 * clock_rate, 25_000 + 4) == pytest.approx(4, abs=0.02)


@pytest.mark.parametrize("timestamps", [[3, 4, 5, -1, 0, 1], [0, 0, 0, 0, 0, 0], [1, 2, 90, 91, 92, 93]])
def test_timestamp_discontinuity_is_not_lag(timestamps):
    estimator = LagEstimator()
    assert [estimator.estimate_lag(timestamp, second) for second, timestamp in enumerate(timestamps)] == [0] * 6
