"""Samples the frames of a video for a detector's calibration and parity check."""

from pathlib import Path
from typing import NamedTuple

import numpy as np

from edgereid.progress import track_progress
from edgereid_runtime.arrays import Pixels
from edgereid_runtime.detection.preprocessing import letterbox_frame
from edgereid_runtime.formats.manifest import DetectorManifest
from edgereid_runtime.video.files import Video, scan_video

_SAMPLE_COUNT = 64


class FrameSplit(NamedTuple):
    """Holds two disjoint samples of letterboxed RGB frames."""

    calibration: list[Pixels]
    evaluation: list[Pixels]


def scan_detector_data(data: Path | None) -> Video | None:
    """Returns the video file, or the directory of videos or frames, that the argument `data` names."""
    return None if data is None else scan_video(data, track_progress=track_progress)[0]


def sample_frames(video: Video | None, manifest: DetectorManifest) -> FrameSplit:
    """Samples evenly spaced frames, and assigns them alternately to evaluation and calibration."""
    if video is None:
        return FrameSplit([], [])
    indices = set(np.linspace(0, len(video.times) - 1, _SAMPLE_COUNT).round().astype(int).tolist())
    frames = [
        letterbox_frame(frame, (manifest.height, manifest.width), "bgr")
        for frame in video.read_frames(indices.__contains__)
        if frame is not None
    ]
    return FrameSplit(frames[1::2], frames[::2])
