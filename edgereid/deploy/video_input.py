"""Runs and times the decoding, detection and tracking that precede a recognizer, for `benchmark`."""

from collections.abc import Generator, Iterable
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from edgereid.data.synthetic_frames import generate_crowd_frames
from edgereid_runtime.arrays import Array, Pixels
from edgereid_runtime.detection.detector import Detections, Detector
from edgereid_runtime.errors import EdgeReidError
from edgereid_runtime.system.timing import Stopwatch
from edgereid_runtime.tracking.frame_tracker import FrameTracker
from edgereid_runtime.video.files import format_opencv_path

if TYPE_CHECKING:
    import cv2

_CLIP_FRAME_COUNT = 24


class _SceneDetector:
    """Runs a detector for its cost, and returns `boxes` instead, since the synthetic crops do not show people."""

    def __init__(self, detector: Detector) -> None:
        self._detector, self.boxes = detector, np.zeros((0, 4), np.float32)

    def detect_batch(self, frames: Iterable[Pixels], **options: Any) -> list[Detections]:
        scores = np.ones(len(self.boxes), np.float32)
        return [Detections(self.boxes, scores) for _ in self._detector.detect_batch(frames, **options)]


class VideoInput:
    """Decodes `video` in a loop, and detects and tracks in the synthetic scene at the default detection rate.

    Attributes:
        decoding: The time spent on decoding.
        detection: The time spent on the motion gate, detection and tracking.
    """

    def __init__(self, detector: Detector, video: Path) -> None:
        self._detector, self._captures = _SceneDetector(detector), _grab_frames_in_loop(video)
        self._tracker = FrameTracker(cast(Detector, self._detector))
        self.reset_stopwatches()

    def reset_stopwatches(self) -> None:
        """Sets `decoding` and `detection` to zero."""
        self.decoding, self.detection = Stopwatch(), Stopwatch()

    def process_frame(self, frame: Pixels, boxes: Array, time: float) -> bool:
        """Processes a BGR frame of the scene, and returns whether it is one that a recognizer would be given."""
        self._detector.boxes = boxes.astype(np.float32)
        with self.detection:
            is_detected = not self._tracker.track_frames({"": frame}, "bgr", time)[""].is_predicted
        with self.decoding:
            capture = next(self._captures)
            if is_detected:
                capture.retrieve()
        return is_detected

    def close(self) -> None:
        """Closes the video."""
        self._captures.close()


def write_crowd_video(path: Path, track_count: int) -> Path:
    """Writes a short clip of the synthetic scene in MPEG-4, since OpenCV's wheels have no H.264 encoder."""
    import cv2  # deferred, so that the CLI starts without OpenCV

    height, width, _ = next(generate_crowd_frames(track_count, 1))[0].shape
    writer = cv2.VideoWriter(format_opencv_path(path), cv2.VideoWriter.fourcc(*"mp4v"), 25, (width, height))
    for frame, _, _ in islice(generate_crowd_frames(track_count, _CLIP_FRAME_COUNT), _CLIP_FRAME_COUNT):
        writer.write(frame)
    writer.release()
    return path


def _grab_frames_in_loop(path: Path) -> Generator["cv2.VideoCapture", None, None]:
    """Yields the capture after each grab. It decodes on the calling thread, so that all of its time is measured."""
    import cv2

    capture = cv2.VideoCapture()
    try:
        while capture.grab() or (
            capture.open(format_opencv_path(path), cv2.CAP_FFMPEG, [cv2.CAP_PROP_N_THREADS, 1]) and capture.grab()
        ):
            yield capture
    finally:
        capture.release()
    raise EdgeReidError(f"`video=...` must be a file that OpenCV can decode, got {path}. Use H.264 in an .mp4 file.")
