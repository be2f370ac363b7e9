"""Converts a detector's candidates to the boxes of one frame."""

from typing import NamedTuple

import numpy as np

from edgereid_runtime.arrays import Floats
from edgereid_runtime.detection.preprocessing import compute_fitted_size
from edgereid_runtime.formats.manifest import DetectorManifest
from edgereid_runtime.images.boxes import MAX_BOXES


class Detections(NamedTuple):
    """Holds the people that a `Detector` found in one frame, in descending order of score.

    Attributes:
        boxes: The boxes as float32 [N, 4], each x1, y1, x2, y2 in the frame's pixels, clipped to the frame.
        scores: The confidence of each box as float32 [N], from 0 to 1.
    """

    boxes: Floats
    scores: Floats


def map_candidates_to_frame(
    candidates: Floats, manifest: DetectorManifest, frame_size: tuple[int, ...], min_score: float
) -> Detections:
    """Returns the `candidates` [C, 5] that reach `min_score`, unsorted, in the pixels of a frame of `frame_size`."""
    candidates = candidates[candidates[:, 4] >= min_score]
    fitted_height, fitted_width = compute_fitted_size(frame_size, (manifest.height, manifest.width))
    frame_extent = np.array([frame_size[1], frame_size[0]] * 2, np.float32)
    scale = frame_extent / np.array([fitted_width, fitted_height] * 2, np.float32)
    boxes: Floats = np.clip(candidates[:, :4] * scale, 0, frame_extent)
    is_in_frame = (boxes[:, 2:] > boxes[:, :2]).all(axis=1)  # a box in the padding is empty after clipping
    return Detections(boxes[is_in_frame], candidates[is_in_frame, 4])


def apply_nms(candidates: Detections, max_iou: float) -> Detections:
    """Sorts by score, and removes each box whose IoU with a remaining box of a higher score exceeds `max_iou`."""
    import cv2

    boxes, scores = candidates
    xywh_boxes = np.hstack([boxes[:, :2], boxes[:, 2:] - boxes[:, :2]])
    kept = cv2.dnn.NMSBoxes(xywh_boxes.tolist(), scores.tolist(), 0, max_iou, top_k=MAX_BOXES)
    indices = np.array(kept, int)
    return Detections(boxes[indices], scores[indices])
