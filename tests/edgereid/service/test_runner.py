"""The service's loop, with test doubles of the clock, the cameras and both models."""

import json
import signal
from collections import Counter
from types import SimpleNamespace

import numpy as np
from support.fake_detector import FakeBlobDetector
from support.recognizer_harness import HEIGHT, WIDTH, FakePatternBackend, render_person_crop

from edgereid.service import runner
from edgereid.service.config import WatchConfig
from edgereid.service.frame_buffer import FrameBatch
from edgereid_runtime.video.streams import StreamFrame


def test_track_survives_one_second_occlusion_at_120_fps(monkeypatch, capfd):
    fps, crop = 120, render_person_crop(0, np.random.default_rng(0))

    class FakeCameraBuffer:
        seconds = 0

        def take_batch(self, _):
            self.seconds += 1 / fps
            if self.seconds > 3:
                signal.raise_signal(signal.SIGTERM)
            pixels, left = np.zeros((80, 320, 3), np.uint8), round(10 + 40 * self.seconds)
            if not 1 < self.seconds < 2:
                pixels[10 : 10 + HEIGHT, left : left + WIDTH] = crop
            return FrameBatch({"door": StreamFrame(pixels, 0)}, Counter(), set())

    buffer = FakeCameraBuffer()
    monkeypatch.setattr(runner, "FrameBuffer", lambda: buffer)
    monkeypatch.setattr(runner, "time", SimpleNamespace(time=lambda: 1.8e9 + buffer.seconds))
    monkeypatch.setattr(runner, "get_or_export_cached_model", lambda _: FakePatternBackend())
    monkeypatch.setattr(runner, "_open_detector", lambda _: FakeBlobDetector())
    runner.run_service(WatchConfig({}, detector="detector.onnx", fps=fps))
    events = map(json.loads, capfd.readouterr().out.splitlines())
    assert [(event["kind"], event["track"]) for event in events] == [("arrival", 1), ("departure", 1)]
