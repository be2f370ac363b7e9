"""Detects and tracks the people in a recording that has no track file."""

import logging
import math
from array import array
from collections.abc import Generator
from contextlib import closing
from dataclasses import replace
from itertools import chain, pairwise
from typing import NamedTuple

import numpy as np

from edgereid.progress import track_progress
from edgereid.recordings.recording import Recording, TrackedVideoFrame
from edgereid.recordings.track_file import TrackFile
from edgereid_runtime.arrays import Array, Pixels
from edgereid_runtime.detection.detector import Detector
from edgereid_runtime.tracking.frame_tracker import DEFAULT_DETECTION_RATE, FrameTracker, compute_period_indices
from edgereid_runtime.tracking.tracker import TrackedBoxes
from edgereid_runtime.video.files import Video

log = logging.getLogger(__name__)


class _TrackerUpdate(NamedTuple):
    frame_index: int
    pixels: Pixels
    tracked: TrackedBoxes


class DetectionPass:
    """Detects and tracks people while it decodes a recording, so that a consumer of the frames need not decode it.

    The tracker is given one frame in `frame_step`, or by default `DEFAULT_DETECTION_RATE` frames per second.

    Attributes:
        frame_step: The number of frames from one detection to the next, rounded up.
    """

    def __init__(self, recording: Recording, detector: Detector, frame_step: int | None = None) -> None:
        self._recording, self._detector = recording, detector
        self._is_selected = select_detection_frames(recording.video, frame_step)
        self.frame_step = frame_step or math.ceil(recording.video.fps / DEFAULT_DETECTION_RATE)
        self._values = array("d")  # for each yielded box: frame index, track id, corners and score

    def iter_tracked_frames(self) -> Generator[TrackedVideoFrame, None, None]:
        """Yields the frames that have boxes of confirmed tracks, including the first box of each. Call it once."""
        with closing(self._iter_tracker_updates()) as updates:
            # A tentative track is confirmed or deleted in the next update, so one frame of lookahead suffices.
            for update, next_update in pairwise(chain(updates, [None])):
                assert update
                index, pixels, (boxes, scores, track_ids, is_confirmed) = update
                next_ids = next_update.tracked.track_ids if next_update else track_ids[:0]
                if (is_kept := is_confirmed | np.isin(track_ids, next_ids)).any():
                    rows = np.column_stack([np.full(len(boxes), index), track_ids, boxes, scores])[is_kept]
                    self._values.extend(rows.flat)
                    yield TrackedVideoFrame(index, pixels, rows[:, 2:6], track_ids[is_kept], rows[:, 6])
        if not self._values:
            log.info(f"No person was detected in {self._recording.video.path}.")

    def build_recording(self) -> Recording:
        """Returns the recording with the boxes that `iter_tracked_frames` has yielded."""
        rows = np.array(self._values).reshape(-1, 7)
        indices, tracks = rows[:, :2].T.astype(np.int64)
        boxes = TrackFile.from_video_boxes(self._recording.video.path, indices, tracks, rows[:, 2:6], rows[:, 6])
        return replace(self._recording, boxes=boxes, frame_step=self.frame_step)

    def _iter_tracker_updates(self) -> Generator[_TrackerUpdate, None, None]:
        camera, video, is_selected = self._recording.camera, self._recording.video, self._is_selected
        tracker = FrameTracker(self._detector, detection_rate=None)
        with (
            closing(video.read_frames(lambda index: index < len(is_selected) and is_selected[index])) as frames,
            closing(track_progress(frames, "Detecting", len(video.times))) as frames_with_progress,
        ):
            for index, pixels in enumerate(frames_with_progress):
                if pixels is not None:
                    result = tracker.track_frames({camera: pixels}, "bgr", video.times[index])[camera]
                    yield _TrackerUpdate(index, pixels, result.tracked)


def select_detection_frames(video: Video, frame_step: int | None) -> Array:
    """Returns whether each frame of `video` is given to the tracker."""
    if frame_step:
        period_indices = np.arange(len(video.times)) // frame_step
    else:
        period_indices = compute_period_indices(video.times, DEFAULT_DETECTION_RATE)
    is_selected: Array = np.diff(period_indices, prepend=-1) > 0
    return is_selected


def detect_and_track_people(recording: Recording, detector: Detector, frame_step: int | None = None) -> Recording:
    """Runs a whole `DetectionPass`, and returns `recording` with its boxes."""
    detection = DetectionPass(recording, detector, frame_step)
    for _ in detection.iter_tracked_frames():
        pass
    return detection.build_recording()
