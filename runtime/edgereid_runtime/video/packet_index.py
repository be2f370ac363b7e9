"""Reads a video's timestamps from its packets, which is 100 times faster than decoding, and seeks by them."""

from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from edgereid_runtime.arrays import Array

if TYPE_CHECKING:
    import cv2

_MAX_FAILED_GRABS = 1000  # consecutive; OpenCV reports a corrupt packet, an audio-only gap and the end alike
_MAX_INTERVAL_DEVIATION = 0.5  # relative to the median; a longer interval may be a lost packet
_TIMESTAMP_TOLERANCE_S = 1e-4
_SEEK_MARGIN_FRAMES = 16  # OpenCV seeks to a keyframe at least this far before its target


class PacketIndex(NamedTuple):
    """Holds the timestamp in seconds of each of N frames, and the index of its latest keyframe, both [N]."""

    timestamps: Array
    keyframe_indices: Array


def grab_next_frame(capture: "cv2.VideoCapture") -> int | None:
    """Grabs the next frame. Returns the number of failed grabs before it, or None at the end of the video."""
    return next((count for count in range(_MAX_FAILED_GRABS) if capture.grab()), None)


def read_packet_index(capture: "cv2.VideoCapture") -> PacketIndex | None:
    """Reads all packets of a new `capture`. Returns None unless their timestamps have a constant rate."""
    import cv2  # deferred, so that the CLI starts without OpenCV

    if not capture.set(cv2.CAP_PROP_FORMAT, -1):  # disables decoding
        return None
    packets = []
    while grab_next_frame(capture) is not None:
        packets.append((capture.get(cv2.CAP_PROP_POS_MSEC) / 1000, capture.get(cv2.CAP_PROP_LRF_HAS_KEY_FRAME)))
    if len(packets) < 2:
        return None
    timestamps, is_keyframe = np.array(sorted(packets)).T  # B-frames are stored out of order
    intervals = np.diff(timestamps)
    median_interval = np.median(intervals)
    if not (np.abs(intervals - median_interval) < _MAX_INTERVAL_DEVIATION * median_interval).all():
        return None
    return PacketIndex(timestamps, np.maximum.accumulate(np.arange(len(packets)) * (is_keyframe > 0)))


class FrameSeeker:
    """Grabs frames of a new `capture` in ascending order. It seeks where that decodes fewer frames."""

    def __init__(self, capture: "cv2.VideoCapture", packet_index: PacketIndex) -> None:
        self._capture, self._packet_index = capture, packet_index
        self._index, self._timestamp = 0, -np.inf  # of the last requested frame, and of the last grabbed one

    def grab_frame(self, index: int) -> bool:
        """Returns whether the decoder has produced a frame with the timestamp of frame `index`."""
        import cv2

        timestamps, keyframe_indices = self._packet_index
        if keyframe_indices[max(0, index - 1 - _SEEK_MARGIN_FRAMES)] > self._index:
            self._capture.set(cv2.CAP_PROP_POS_MSEC, 1000 * timestamps[index - 1])
        self._index = index
        while self._timestamp < timestamps[index] - _TIMESTAMP_TOLERANCE_S:
            if grab_next_frame(self._capture) is None:
                return False
            self._timestamp = self._capture.get(cv2.CAP_PROP_POS_MSEC) / 1000
        return bool(self._timestamp < timestamps[index] + _TIMESTAMP_TOLERANCE_S)
