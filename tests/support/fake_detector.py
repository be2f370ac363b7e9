"""Defines a test double of a `Detector`."""

import cv2
import numpy as np

from edgereid_runtime.detection.detector import Detections


class FakeBlobDetector:
    """A test double that detects each region that differs from the top left pixel, and records its batch sizes."""

    def __init__(self, score=0.9):
        self.score, self.batch_sizes = score, []

    def detect_batch(self, frames, *, color=None, min_score=0.3):
        self.batch_sizes.append(len(frames))
        return [self._detect_regions(frame) for frame in frames]

    def _detect_regions(self, frame):
        is_foreground = (np.abs(frame.astype(np.int16) - frame[0, 0]) > 25).any(axis=2).astype(np.uint8)
        regions = cv2.connectedComponentsWithStats(is_foreground)[2][1:]
        regions = regions[regions[:, cv2.CC_STAT_AREA] > 200].astype(np.float32)
        boxes = np.hstack([regions[:, :2], regions[:, :2] + regions[:, 2:4]])
        return Detections(boxes, np.full(len(boxes), self.score, np.float32))

    def __enter__(self):
        return self

    def __exit__(self, *_):
        pass
