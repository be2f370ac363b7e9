"""Tests whether a frame differs from the one that the detector last processed."""

import numpy as np

from edgereid_runtime.arrays import Pixels

_THUMBNAIL_SIDE = 192  # of the longer side; the smallest person that a detector finds covers about 7 x 3 pixels
_MIN_CHANGED_PIXEL_COUNT = 4
# A pixel has changed if a channel differs by this fraction of the mean brightness, which suits dim scenes too.
_CHANGE_THRESHOLD_FRACTION = 0.1
_MIN_CHANGE_THRESHOLD = 4  # of 255


def create_thumbnail(frame: Pixels) -> Pixels:
    """Returns a small copy [H, W, C] of a frame. Area averaging suppresses sensor and compression noise."""
    import cv2

    scale = min(1.0, _THUMBNAIL_SIDE / max(frame.shape[:2]))
    size = max(1, round(scale * frame.shape[1])), max(1, round(scale * frame.shape[0]))
    # Area averaging has a vectorized path for a factor of exactly 2, which is several times faster.
    while (height := frame.shape[0] // 2) >= size[1] and (width := frame.shape[1] // 2) >= size[0]:
        half = cv2.resize(frame[: 2 * height, : 2 * width], (width, height), interpolation=cv2.INTER_AREA)
        frame = np.asarray(half, np.uint8)
    return np.atleast_3d(np.asarray(cv2.resize(frame, size, interpolation=cv2.INTER_AREA), np.uint8))


def has_motion(reference: Pixels, thumbnail: Pixels) -> bool:
    """Returns whether two results of `create_thumbnail` differ by more than noise."""
    import cv2

    if reference.shape != thumbnail.shape:
        return True
    mean_brightness = sum(cv2.sumElems(reference)) / reference.size
    threshold = int(max(_MIN_CHANGE_THRESHOLD, _CHANGE_THRESHOLD_FRACTION * mean_brightness))
    is_unchanged = cv2.inRange(cv2.absdiff(reference, thumbnail), (0,) * 4, (threshold,) * 4)
    return is_unchanged.size - cv2.countNonZero(is_unchanged) >= _MIN_CHANGED_PIXEL_COUNT
