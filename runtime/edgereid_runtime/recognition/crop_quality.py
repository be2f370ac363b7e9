"""Estimates how well each box shows its person."""

from typing import NamedTuple

import numpy as np

from edgereid_runtime.arrays import Pixels
from edgereid_runtime.images.boxes import Box, FrameCrops

# The embeddings of smaller or flatter crops converge, so that different people match.
MIN_CROP_HEIGHT = 40  # pixels
_MIN_CONTRAST, _MAX_NOISY_CONTRAST = 3, 12  # standard deviations of 8-bit cell means; by day, it is about 40
_MIN_CONTRAST_TO_NOISE = 2
_FULL_DETAIL_HEIGHT = 128  # pixels
_BACKGROUND_OCCLUSION = 0.35  # a person behind another shows in only part of the intersection of their boxes
_EDGE_VISIBILITY = 0.75  # a box that touches the frame's edge may have been clipped to it
_MIN_ASPECT_RATIO, _MAX_ASPECT_RATIO = 1.5, 4.0  # height over width, for a whole pedestrian
_MIN_VISIBILITY = 0.02


class Overlap(NamedTuple):
    """Describes the intersection of a box with the box in row `other_row`."""

    other_row: int
    iou: float
    occluded_fraction: float


def find_overlaps(crops: FrameCrops) -> dict[int, list[Overlap]]:
    """Returns the overlaps of each valid box that has any, by row. A sweep line avoids comparing all pairs."""
    overlaps: dict[int, list[Overlap]] = {}
    boxes, active_rows = crops.boxes, list[int]()
    for row in sorted(crops.valid, key=boxes.__getitem__):
        box = boxes[row]
        active_rows = [other for other in active_rows if boxes[other][2] > box[0]]
        for other in active_rows:
            if (height := min(box[3], boxes[other][3]) - max(box[1], boxes[other][1])) > 0:
                intersection = height * (min(box[2], boxes[other][2]) - box[0])
                iou = intersection / (_compute_area(box) + _compute_area(boxes[other]) - intersection)
                front, back = (row, other) if box[3] > boxes[other][3] else (other, row)  # lower feet are nearer
                for first, second, factor in (front, back, _BACKGROUND_OCCLUSION), (back, front, 1):
                    fraction = factor * intersection / _compute_area(boxes[first])
                    overlaps.setdefault(first, []).append(Overlap(second, iou, fraction))
        active_rows.append(row)
    return overlaps


def estimate_visibility(crops: FrameCrops, row: int, overlaps: list[Overlap]) -> float:
    """Returns 1 for a whole, unoccluded person, and less for an occluded, truncated or oddly shaped box."""
    left, top, right, bottom = box = crops.boxes[row]
    (height, width), (frame_height, frame_width) = crops.get_crop(row).shape[:2], crops.frame_size
    unoccluded = max(0, 1 - sum(overlap.occluded_fraction for overlap in overlaps))
    in_frame = min(1, height * width / _compute_area(box))
    shape = min(1, height / width / _MIN_ASPECT_RATIO, _MAX_ASPECT_RATIO * width / height)
    is_at_edge = min(left, top, frame_width - right, frame_height - bottom) < 1
    return max(_MIN_VISIBILITY, float(unoccluded * in_frame * shape) ** 2 * (_EDGE_VISIBILITY if is_at_edge else 1))


def compute_crop_weight(visibility: float, height: int, confidence: float) -> float:
    """Returns the evidence in a crop that is `height` pixels high, where a large and clear one has 1."""
    return max(_MIN_VISIBILITY, visibility * confidence * min(1.0, height / _FULL_DETAIL_HEIGHT) ** 0.5)


def is_identifiable(crop: Pixels) -> bool:
    """Returns whether a crop has enough detail to tell people apart."""
    if len(crop) < MIN_CROP_HEIGHT:
        return False
    import cv2  # imported lazily, so that the command line starts without it

    rows = np.atleast_3d(crop)[:: len(crop) // MIN_CROP_HEIGHT]
    gray = np.ascontiguousarray(rows[..., min(1, rows.shape[2] - 1)])  # green approximates luminance
    contrast = cv2.resize(gray, (4, 10), interpolation=cv2.INTER_AREA).std()
    if contrast >= _MAX_NOISY_CONTRAST:
        return True
    noise = np.median(np.abs(np.diff(gray.astype(np.int16))))
    return bool(contrast >= max(_MIN_CONTRAST, _MIN_CONTRAST_TO_NOISE * noise))


def _compute_area(box: Box) -> float:
    return (box[2] - box[0]) * (box[3] - box[1])
