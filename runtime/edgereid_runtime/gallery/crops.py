"""Encodes crops as the small JPEGs that a gallery stores, and decodes them."""

import io
import os
from collections.abc import Sequence
from typing import TypeAlias

import numpy as np
from PIL import Image

from edgereid_runtime.arrays import Array
from edgereid_runtime.errors import EdgeReidError
from edgereid_runtime.images.decode import decode_image

RgbCrop: TypeAlias = "Array | Image.Image | str | os.PathLike[str]"
_MAX_CROPS_PER_VECTOR = 4
_MAX_WIDTH_PX, _MAX_HEIGHT_PX = 192, 384  # the largest common input size of re-ID models
_JPEG_QUALITY = 90


def encode_crop_as_jpeg(pixels_rgb: Array) -> bytes:
    """Returns the JPEG of a uint8 RGB crop [H, W, 3], downscaled to at most 384 x 192 pixels."""
    pixels = np.asarray(pixels_rgb)
    if pixels.dtype != np.uint8 or pixels.ndim != 3 or pixels.shape[2] != 3 or not pixels.size:
        raise EdgeReidError(f"A crop must be uint8 RGB of shape [H, W, 3], got {pixels.dtype} {list(pixels.shape)}.")
    image, file = Image.fromarray(np.ascontiguousarray(pixels)), io.BytesIO()
    image.thumbnail((_MAX_WIDTH_PX, _MAX_HEIGHT_PX))
    image.save(file, "JPEG", quality=_JPEG_QUALITY)
    return file.getvalue()


def encode_sampled_crops_as_jpegs(crops: Sequence[RgbCrop]) -> list[bytes]:
    """Returns the JPEGs of up to 4 evenly spaced crops of a sequence."""
    if isinstance(crops, Image.Image | str | os.PathLike):
        raise EdgeReidError(
            f"`crops` must hold a list of crops per vector, got a {type(crops).__name__}. For one crop, pass [[crop]]."
        )
    indices = np.linspace(0, len(crops) - 1, min(len(crops), _MAX_CROPS_PER_VECTOR)).round().astype(int)
    sampled = (crops[index] for index in indices)
    return [encode_crop_as_jpeg(crop if isinstance(crop, np.ndarray) else decode_image(crop)) for crop in sampled]


def decode_crop(jpeg: bytes) -> Array:
    """Returns the uint8 RGB pixels [H, W, 3] of a stored crop."""
    try:
        with Image.open(io.BytesIO(jpeg), formats=["JPEG"]) as image:
            return np.asarray(image.convert("RGB"))
    except OSError as error:
        raise EdgeReidError("The gallery is corrupt: a stored crop is not a valid JPEG. Restore a backup.") from error
