"""Validates a tracker's boxes and ids, and crops the boxes from a video frame."""

import math
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from edgereid_runtime.arrays import Pixels
from edgereid_runtime.errors import EdgeReidError
from edgereid_runtime.images.preprocessing import Color, Crop, load_pixels_and_channel_order

if TYPE_CHECKING:
    from numpy.typing import ArrayLike

MAX_BOXES = 2048
_MIN_WIDTH_PIXELS, _MIN_HEIGHT_PIXELS = 4, 8  # smaller crops have so little detail that they all match
_MIN_VISIBLE_FRACTION = 0.2

Box = list[float]  # x1, y1, x2, y2


class FrameCrops:
    """Validates the boxes of one video frame, and provides a zero-copy crop for each valid one.

    Attributes:
        color: The channel order of the crops.
        boxes: Every box as it was given, before clipping.
        count: The number of boxes, valid and invalid.
        frame_size: The frame's height and width.
        valid: The row indices of the valid boxes.
    """

    def __init__(self, frame: Crop, boxes: "ArrayLike", color: Color | None) -> None:
        self._pixels, self.color = load_pixels_and_channel_order(frame, color)
        self.boxes = _parse_boxes(boxes)
        self.count, self.frame_size = len(self.boxes), self._pixels.shape[:2]
        height, width = self.frame_size
        self.valid = [row for row, box in enumerate(self.boxes) if _is_valid_box(box, height, width)]
        if len(self.valid) < self.count:
            _reject_normalized_or_xywh_boxes(self.boxes, height, width)

    def get_crop(self, row: int) -> Pixels:
        """Returns the crop of a valid box, as a numpy view of the frame."""
        x1, y1, x2, y2 = map(round, self.boxes[row])
        return self._pixels[max(y1, 0) : y2, max(x1, 0) : x2]

    def iter_clips(self, rows: Iterable[int]) -> Iterator[tuple[int, list[Pixels]]]:
        """Yields (row, single-frame clip) for each of `rows`, which must be valid."""
        return ((row, [self.get_crop(row)]) for row in rows)


def normalize_and_deduplicate_track_ids(track_ids: Iterable[Hashable] | None, box_count: int) -> Sequence[Hashable]:
    """Returns one id per box, which is None for an untracked box and for each repetition of an id."""
    if track_ids is None:
        return [None] * box_count
    # tolist and item, because the elements of a torch tensor hash by identity and would each start a new track.
    ids = track_ids.tolist() if hasattr(track_ids, "tolist") else track_ids
    try:
        ids = [value if type(value) is int and value != -1 else _normalize_track_id(value) for value in ids]
        unique_ids = set(ids) - {None}
    except (TypeError, ValueError) as error:
        raise EdgeReidError(f"track_ids must be a flat list of numbers or strings: {error}") from error
    if len(ids) != box_count:
        raise EdgeReidError(f"There are {box_count} boxes and {len(ids)} track ids: each box needs one.")
    if len(unique_ids) + ids.count(None) < len(ids):
        first_rows = {track_id: row for row, track_id in reversed(list(enumerate(ids)))}
        return [track_id if first_rows[track_id] == row else None for row, track_id in enumerate(ids)]
    return ids


def parse_scores(scores: "ArrayLike | None", box_count: int) -> list[float]:
    """Returns one detector confidence per box, which is 1 where it is unknown (None or NaN)."""
    if scores is None:
        return [1.0] * box_count
    try:
        values = np.asarray(_convert_tensors_to_lists(scores), np.float64).reshape(box_count)
    except (TypeError, ValueError) as error:
        raise EdgeReidError(f"`scores` must hold one number for each of the {box_count} boxes: {error}") from error
    if (is_invalid := (values < 0) | (values > 1)).any():
        raise EdgeReidError(f"`scores` must be confidences from 0 to 1, got {values[is_invalid][0]}.")
    confidences: list[float] = np.fmin(values, 1).tolist()
    return confidences


def _normalize_track_id(track_id: Any) -> Hashable:
    """Returns an id as a Python value, with None for an untracked box, and whole numbers as integers."""
    value: Hashable = track_id.item() if hasattr(track_id, "item") else track_id
    if value == -1 or (isinstance(value, float) and math.isnan(value)):
        return None
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _parse_boxes(boxes: "ArrayLike") -> list[Box]:
    try:
        numbers = boxes if isinstance(boxes, np.ndarray) else _convert_tensors_to_lists(boxes)
        corners = np.asarray(numbers, np.float64)
    except (TypeError, ValueError) as error:
        raise EdgeReidError(f"boxes must be numbers of the shape [N, 4]: {error}") from error
    if corners.shape[:1] == (0,):
        return []
    if corners.ndim != 2 or corners.shape[1] != 4:
        raise EdgeReidError(f"boxes must have the shape [N, 4], as x1, y1, x2, y2, not {list(corners.shape)}.")
    if len(corners) > MAX_BOXES:
        raise EdgeReidError(f"A frame may have at most {MAX_BOXES} boxes, and `boxes` has {len(corners)}.")
    rows: list[Box] = corners.tolist()
    return rows


def _convert_tensors_to_lists(values: Any) -> Any:
    """Converts torch tensors, also nested in a list, to lists. Unlike numpy, this accepts any device and gradients."""
    if hasattr(values, "tolist"):
        return values.tolist()
    if isinstance(values, list | tuple):
        return [_convert_tensors_to_lists(value) for value in values]
    return values


def _is_valid_box(box: Box, height: int, width: int) -> bool:
    x1, y1, x2, y2 = box
    if 0 <= x1 < x2 - _MIN_WIDTH_PIXELS - 1 and 0 <= y1 < y2 - _MIN_HEIGHT_PIXELS - 1 and x2 <= width and y2 <= height:
        return True  # fast path, which nearly every box takes
    if not all(map(math.isfinite, box)):
        return False
    x1, y1, x2, y2 = map(round, box)
    visible_width, visible_height = min(x2, width) - max(x1, 0), min(y2, height) - max(y1, 0)
    if visible_width < _MIN_WIDTH_PIXELS or visible_height < _MIN_HEIGHT_PIXELS:
        return False
    # A person close to the camera exceeds the frame, so the visible fraction is relative to the part that could fit.
    max_visible_area = min(x2 - x1, width) * min(y2 - y1, height)
    return visible_width * visible_height >= _MIN_VISIBLE_FRACTION * max_visible_area


def _reject_normalized_or_xywh_boxes(boxes: list[Box], height: int, width: int) -> None:
    """Raises EdgeReidError if the boxes appear to be normalized or xywh. A few invalid xyxy boxes are accepted."""
    boxes = [box for box in boxes if all(map(math.isfinite, box)) and max(box) > 0]  # drop a detector's padding
    if not boxes:
        return
    # A detector's boxes can extend slightly beyond the frame.
    if np.abs(boxes).max() < 1.5 and np.mod(boxes, 1).any():
        raise EdgeReidError(
            f"The boxes run from 0 to 1, and must be in pixels: `boxes` has {list(boxes[0])}. "
            "Multiply x1 and x2 by the frame's width, and y1 and y2 by its height."
        )
    x, y, w, h = np.array(boxes).T
    min_aspect_ratio = 1 if len(boxes) > 1 else 1.8  # a single box must have a standing person's shape
    is_upright = (w > 0) & (min_aspect_ratio * w <= h) & (h <= 6 * w)
    is_center_in_frame = (x + w / 2 < width) & (y + h / 2 < height)
    is_plausible_xywh = is_upright & is_center_in_frame
    # Tracker errors invert a box by a few pixels at most.
    is_inverted_xyxy = (x > 1.25 * w) | (y > 1.25 * h)
    is_only_xywh = is_plausible_xywh & is_inverted_xyxy
    if is_plausible_xywh.mean() > 0.5 and is_only_xywh.sum() >= min(2, len(boxes)):
        raise EdgeReidError(
            "The boxes look like x, y, width, height, and must be corners: x1, y1, x2, y2. "
            f"`boxes` has {list(boxes[is_only_xywh.argmax()])}. "
            "For a top left corner and a size, pass x, y, x + width, y + height."
        )
