"""The order and times in which `Replay` sends frames to a recognizer."""

import time
from types import SimpleNamespace

import numpy as np
import pytest
from support.videos import write_video_and_mot_tracks

from edgereid import EdgeReidError
from edgereid.recordings import replay as replay_module
from edgereid.recordings.recording import open_recordings
from edgereid.recordings.replay import Replay

CROP = np.full((128, 64, 3), 200, np.uint8)


class FakeRecognizer:
    """A test double that records its updates, and identifies no one."""

    def __init__(self):
        self.updates, self.closed = [], {}

    def camera(self, name):
        return SimpleNamespace(close=lambda: self.closed.setdefault(name, len(self.updates)))

    def update(self, inputs, *, color, time):
        self.updates.append((time, sorted(inputs)))
        return {name: [None] * len(ids) for name, (_, _, ids, _) in inputs.items()}

    def recluster(self):
        pass


def test_videos_run_concurrently_in_batches_and_end_at_current_time(tmp_path, monkeypatch):
    monkeypatch.setattr(replay_module, "MAX_CONCURRENT_VIDEOS", 2)
    videos = {"a": (10, 3), "b": (5, 3), "c": (10, 2)}  # fps, and the only frame with a box
    pairs = [
        write_video_and_mot_tracks(tmp_path / f"{name}.avi", [(1, CROP, 9, [last_frame])], 6, fps)
        for name, (fps, last_frame) in videos.items()
    ]
    before, replay, after = time.time(), Replay(open_recordings(pairs)), time.time()
    replay.run(recognizer := FakeRecognizer())
    times, cameras = zip(*recognizer.updates, strict=True)
    assert ["".join(names) for names in cameras] == ["ab", "a", "ab", "b", "c", "c"]
    assert np.subtract(times, times[0]) == pytest.approx([0, 0.1, 0.2, 0.4, 0.6, 0.7], abs=1e-5)
    assert before - 0.11 < times[-1] < after
    assert recognizer.closed == {"a": 3, "b": 4, "c": 6}


def test_truncated_video_is_rejected(tmp_path):
    noise = np.random.default_rng(0).integers(256, size=CROP.shape)
    video, tracks = write_video_and_mot_tracks(tmp_path / "door.avi", [(1, noise, 9, range(1, 21))])
    video.write_bytes(video.read_bytes()[: video.stat().st_size // 2])
    with pytest.raises(EdgeReidError, match=r"up to frame 20, and only \d+ frames .* truncated"):
        open_recordings([(video, tracks)])
