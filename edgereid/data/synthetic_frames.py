"""Composes camera frames from person crops, with the boxes and track ids that a tracker would report."""

import math
from collections.abc import Hashable, Iterable, Iterator
from itertools import count
from typing import TypeVar

import numpy as np

from edgereid_runtime.arrays import Array, Pixels
from edgereid_runtime.images.generated import draw_test_images

CROWD_CROP_SIZE = (240, 100)  # height and width of a person in a 1080p frame
_SLOT_SIZE, _COLUMN_COUNT = (264, 120), 15
_SWAY_PIXELS = 60  # amplitude of the crowd's horizontal motion; a track that barely moves gets no identity
_BACKGROUND_LEVEL = 110

_TrackId = TypeVar("_TrackId", bound=Hashable)


def paste_crops(
    frame: Pixels, placements: Iterable[tuple[_TrackId, Pixels, int, int]]
) -> tuple[Pixels, Array, list[_TrackId]]:
    """Pastes each (track id, crop, left, top) into `frame`, in place. A later crop occludes an earlier one.

    Returns the frame, the [N, 4] boxes as x1, y1, x2, y2, and the track ids: the arguments of `Camera.update`.
    """
    boxes, track_ids = [], []
    for track_id, crop, left, top in placements:
        right, bottom = left + crop.shape[1], top + crop.shape[0]
        frame[top:bottom, left:right] = crop
        boxes.append([left, top, right, bottom])
        track_ids.append(track_id)
    return frame, np.reshape(boxes, (-1, 4)), track_ids


def generate_crowd_frames(track_count: int, track_length: int) -> Iterator[tuple[Pixels, Array, list[int]]]:
    """Yields frames of `track_count` unoccluded people without end, as `paste_crops` returns them, in one buffer.

    After `track_length` frames, a new identity takes over a track's grid slot. Track starts are evenly staggered.
    """
    slot_height, slot_width = _SLOT_SIZE
    row_count = math.ceil(track_count / _COLUMN_COUNT)
    frame = np.full(
        (max(1080, row_count * slot_height + 24), _COLUMN_COUNT * slot_width + 2 * _SWAY_PIXELS, 3),
        _BACKGROUND_LEVEL,
        np.uint8,
    )
    crops: dict[int, Pixels] = {}  # by track id
    for frame_index in count():
        frame[: row_count * slot_height] = _BACKGROUND_LEVEL
        placements = []
        for slot in range(track_count):
            track_id = slot + track_count * ((frame_index + slot * track_length // track_count) // track_length)
            row, column = divmod(slot, _COLUMN_COUNT)
            left = column * slot_width + 10 + round(_SWAY_PIXELS * (1 + math.sin(frame_index / 16)))
            crop = crops[track_id] if track_id in crops else _generate_test_crop(track_id)
            placements.append((track_id, crop, left, row * slot_height + 12))
        crops = {track_id: crop for track_id, crop, _, _ in placements}
        yield paste_crops(frame, placements)


def _generate_test_crop(seed: int) -> Pixels:
    """Returns a test image with a color palette and noise that depend on `seed`."""
    rng = np.random.default_rng(seed)
    palette = rng.integers(30, 210, 256, np.uint8)
    noise = rng.integers(0, 16, (*CROWD_CROP_SIZE, 1), np.uint8)
    # The first test image has too little contrast for a recognizer to use.
    crop: Pixels = palette[draw_test_images(*CROWD_CROP_SIZE)[1 + seed % 3]] + noise
    return crop
