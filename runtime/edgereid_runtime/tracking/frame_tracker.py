"""Turns the frames of several cameras into tracked boxes, and runs the detector only as often as needed."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from numbers import Real
from time import monotonic
from typing import NamedTuple

import numpy as np

from edgereid_runtime.arrays import Array, Pixels
from edgereid_runtime.detection.detector import Detections, Detector
from edgereid_runtime.detection.motion_gate import create_thumbnail, has_motion
from edgereid_runtime.errors import EdgeReidError
from edgereid_runtime.images.preprocessing import Color, Crop, load_pixels_and_channel_order
from edgereid_runtime.tracking.tracker import MIN_SCORE, TrackedBoxes, Tracker

DEFAULT_DETECTION_RATE = 5.0  # per second
_MAX_DETECTION_AGE_S = 1.0  # in a still scene with tracks, in case the motion gate missed a change
_MIN_FRAME_INTERVAL_S = 1 / 30  # without timestamps, since a file is read faster than it plays
_TIME_TOLERANCE_S = 1e-3  # timestamps are often rounded to milliseconds


class TrackedFrame(NamedTuple):
    """Holds one frame's boxes. If `is_predicted`, they were extrapolated from an earlier frame."""

    tracked: TrackedBoxes
    is_predicted: bool


class _DetectedFrame(NamedTuple):
    thumbnail: Pixels
    detections: Detections
    time: float


@dataclass
class _CameraState:
    tracker: Tracker = field(default_factory=Tracker)
    detected: _DetectedFrame | None = None
    time: float = -math.inf  # of the last frame
    monotonic_time: float = -math.inf  # when that frame was given

    def estimate_frame_time(self, monotonic_time: float) -> float:
        """Returns the time of a frame that has no timestamp."""
        if self.detected is None:
            return monotonic_time
        return self.time + max(monotonic_time - self.monotonic_time, _MIN_FRAME_INTERVAL_S)

    def needs_detection(self, thumbnail: Pixels, time: float) -> bool:
        """Returns False if the last detections still describe the scene."""
        if self.detected is None:
            return True
        is_stale = self.tracker.has_tracks and abs(time - self.detected.time) > _MAX_DETECTION_AGE_S - _TIME_TOLERANCE_S
        return is_stale or has_motion(self.detected.thumbnail, thumbnail)


def validate_detection_rate(detection_rate: float | None) -> None:
    """Raises EdgeReidError unless `detection_rate` is None or a positive, finite number."""
    if detection_rate is not None and not (isinstance(detection_rate, Real) and 0 < detection_rate < math.inf):
        raise EdgeReidError(
            f"`detection_rate` must be a positive number of detections per second, got {detection_rate!r}."
        )


def compute_period_indices(times: "Array | list[float]", detection_rate: float) -> Array:
    """Returns the detection period of each time. All cameras share the periods, so their detections share a batch."""
    indices: Array = np.floor(np.add(times, _TIME_TOLERANCE_S) * detection_rate)
    return indices


class FrameTracker:
    """Detects and tracks people on any number of cameras. Each camera may have its own thread.

    A camera's tracker is updated with the first frame of each period of 1 / `detection_rate` seconds, or with every
    frame if that is None. An update reuses the last detections if the frame has not changed since they were made. A
    stationary person therefore keeps their track, and a scene that is empty and still needs no detection.
    """

    def __init__(self, detector: Detector, detection_rate: float | None = DEFAULT_DETECTION_RATE) -> None:
        self._detector, self._detection_rate = detector, detection_rate
        self._cameras: dict[str, _CameraState] = {}

    def track_frames(
        self, frames: Mapping[str, Crop], color: Color | None, time: float | None
    ) -> dict[str, TrackedFrame]:
        """Returns the tracked boxes of each camera's frame. If a frame is refused, no state changes."""
        pixels = {name: load_pixels_and_channel_order(frame, color)[0] for name, frame in frames.items()}
        cameras = {name: self._cameras.get(name) or _CameraState() for name in frames}
        now = monotonic()
        times = {name: cameras[name].estimate_frame_time(now) if time is None else float(time) for name in frames}
        thumbnails = {
            name: create_thumbnail(pixels[name]) for name in frames if self._is_due(cameras[name], times[name])
        }
        changed_names = [name for name in thumbnails if cameras[name].needs_detection(thumbnails[name], times[name])]
        if changed_names:
            batch = self._detector.detect_batch(
                [frames[name] for name in changed_names], color=color, min_score=MIN_SCORE
            )
            for name, detections in zip(changed_names, batch, strict=True):
                cameras[name].detected = _DetectedFrame(thumbnails[name], detections, times[name])
        self._cameras.update(cameras)
        results = {}
        for name, camera in cameras.items():
            camera.time, camera.monotonic_time = times[name], now
            if name in thumbnails and camera.detected:
                results[name] = TrackedFrame(camera.tracker.update(*camera.detected.detections, camera.time), False)
            else:
                results[name] = TrackedFrame(camera.tracker.predict_boxes(camera.time), True)
        return results

    def remove_camera(self, name: str) -> None:
        """Discards a camera's tracks. Its track ids start again from 1."""
        self._cameras.pop(name, None)

    def _is_due(self, camera: _CameraState, time: float) -> bool:
        if self._detection_rate is None:
            return True
        previous_period, period = compute_period_indices([camera.time, time], self._detection_rate)
        return bool(period != previous_period)
