"""Letterboxes a frame into a detector's input. Calibration, the parity check and inference all share this code."""

import numpy as np

from edgereid_runtime.arrays import Pixels
from edgereid_runtime.images.preprocessing import Color, preprocess_crop

PADDING_VALUE = 114  # the gray that YOLOX and Ultralytics pad with in training


def compute_fitted_size(frame_size: tuple[int, ...], input_size: tuple[int, int]) -> tuple[int, int]:
    """Returns the largest height and width within `input_size` that have the aspect ratio of `frame_size`."""
    scale = min(input_size[0] / frame_size[0], input_size[1] / frame_size[1])
    return max(1, round(scale * frame_size[0])), max(1, round(scale * frame_size[1]))


def letterbox_frame(frame: Pixels, input_size: tuple[int, int], color: Color | None) -> Pixels:
    """Returns `frame` as RGB [height, width, 3] of `input_size`: scaled to fit, at the top left, and padded."""
    import cv2  # deferred, so that the CLI starts without OpenCV

    height, width = compute_fitted_size(frame.shape, input_size)
    # Resizing comes before the color conversion, which then has fewer pixels. The result is the same.
    resized = cv2.resize(frame, (width, height), interpolation=cv2.INTER_LINEAR)
    letterboxed = np.full((*input_size, 3), PADDING_VALUE, np.uint8)
    letterboxed[:height, :width] = preprocess_crop(resized, height, width, color)
    return letterboxed
