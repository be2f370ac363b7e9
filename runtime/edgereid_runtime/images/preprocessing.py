"""Converts and resizes a crop to model input. Training, calibration and inference all share this code."""

import os
from typing import Literal, TypeAlias

import numpy as np
from PIL import Image

from edgereid_runtime.arrays import Array, Pixels
from edgereid_runtime.errors import EdgeReidError
from edgereid_runtime.images.decode import decode_image

Color = Literal["rgb", "bgr"]
Crop: TypeAlias = "Array | Image.Image | str | os.PathLike[str]"

_GRAY_SHAPES, _COLOR_SHAPES = ((), (1,)), ((3,), (4,))  # the trailing dimensions of an image array


def preprocess_crop(
    crop: Crop, height: int, width: int, color: Color | None = None, out: "Pixels | None" = None
) -> Pixels:
    """Returns one crop as uint8 RGB [height, width, 3], in `out` if that is given.

    `color` is the channel order of an array. It does not apply to a file.
    """
    import cv2  # imported lazily, so that the command line starts without it

    pixels: Array
    pixels, color = load_pixels_and_channel_order(crop, color)
    if pixels.shape[2:] in _GRAY_SHAPES:
        pixels = cv2.cvtColor(pixels, cv2.COLOR_GRAY2RGB)
    elif color == "bgr" and pixels.size > 3 * height * width:  # the two steps commute, so convert the smaller image
        resized = cv2.resize(pixels, (width, height), interpolation=cv2.INTER_LINEAR)
        return np.asarray(cv2.cvtColor(resized, cv2.COLOR_BGR2RGB, out), np.uint8)
    elif color == "bgr":
        pixels = cv2.cvtColor(pixels, cv2.COLOR_BGR2RGB)  # which drops a fourth channel too
    elif pixels.shape[2] == 4:
        pixels = cv2.cvtColor(pixels, cv2.COLOR_RGBA2RGB)
    return np.asarray(cv2.resize(pixels, (width, height), out, interpolation=cv2.INTER_LINEAR), np.uint8)


def load_pixels_and_channel_order(image: Crop, color: Color | None) -> tuple[Pixels, Color | None]:
    """Returns an image as a valid uint8 array, with its channel order. An array is not copied."""
    if isinstance(image, np.ndarray):
        return _validate_crop_array(image, color), color
    if isinstance(image, Image.Image) and color == "bgr" and Image.getmodebase(image.mode) != "L":
        raise EdgeReidError(
            'A PIL image is RGB, and color is "bgr". Pass color="rgb", or, if the image was made from a BGR array, '
            "pass that array."
        )
    return decode_image(image), "rgb"


def _validate_crop_array(array: Pixels, color: Color | None) -> Pixels:
    if array.dtype != np.uint8:
        raise EdgeReidError(f"A crop must be uint8 (0 to 255), not {array.dtype}: the model scales it itself.")
    if array.size == 0 or array.ndim < 2 or array.shape[2:] not in _GRAY_SHAPES + _COLOR_SHAPES:
        raise EdgeReidError(f"A crop must have the shape [H, W, 3], [H, W, 4] or [H, W], not {list(array.shape)}.")
    if array.shape[2:] in _COLOR_SHAPES and color not in ("rgb", "bgr"):
        raise EdgeReidError(f'A color array needs color="rgb" or color="bgr" (as OpenCV gives), not {color!r}.')
    return array
