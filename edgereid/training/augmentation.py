"""Data augmentation for training clips, which are uint8 RGB frames [T, H, W, 3]."""

import math

import numpy as np

from edgereid.data.lighting import LUMINANCE_WEIGHTS
from edgereid_runtime.arrays import Pixels

_MEAN_COLOR = (124, 116, 104)  # ImageNet's mean, which the model normalizes to zero


def augment_clip(clip: Pixels, rng: np.random.Generator, crop_padding: int, erasing_probability: float) -> Pixels:
    """Returns a copy of `clip` after random translation, horizontal flip and random erasing.

    All frames share the translation and the flip, since the inter-frame loss compares positions.

    Args:
        clip: The frames, [T, H, W, 3].
        rng: The random generator.
        crop_padding: The maximum translation in each direction, in pixels.
        erasing_probability: The probability, per frame, that a rectangle is erased.
    """
    height, width = clip.shape[1:3]
    border = (crop_padding, crop_padding)
    top, left = rng.integers(2 * crop_padding + 1, size=2)
    clip = np.pad(clip, [(0, 0), border, border, (0, 0)])[:, top : top + height, left : left + width]
    if rng.random() < 0.5:
        clip = clip[:, :, ::-1]
    for frame in clip:
        if rng.random() < erasing_probability:
            _erase_rectangle(frame, rng)
    return clip


def convert_to_grayscale(clips: Pixels) -> Pixels:
    """Returns RGB pixels [..., 3] with their luminance in all three channels."""
    luminance = np.rint(clips @ LUMINANCE_WEIGHTS).astype(np.uint8)
    return np.repeat(luminance[..., None], 3, axis=-1)


def overwrite_whole_or_lower_frame(frame: Pixels, occluder: Pixels, rng: np.random.Generator) -> None:
    """Overwrites all or the lower part of `frame` with `occluder` in place, to simulate an occlusion or ID switch."""
    top = 0 if rng.random() < 0.5 else int(len(frame) * rng.uniform(0.2, 0.5))
    frame[top:] = occluder[: len(frame) - top]


def _erase_rectangle(frame: Pixels, rng: np.random.Generator) -> None:
    while True:
        area, aspect = rng.uniform(0.02, 0.4) * frame[..., 0].size, rng.uniform(0.3, 3.33)
        height, width = round(math.sqrt(area * aspect)), round(math.sqrt(area / aspect))
        if height < frame.shape[0] and width < frame.shape[1]:
            top, left = rng.integers(frame.shape[0] - height + 1), rng.integers(frame.shape[1] - width + 1)
            frame[top : top + height, left : left + width] = _MEAN_COLOR
            return
