"""Decodes image files and PIL images to 8-bit RGB, and applies their EXIF orientation."""

import io
import os
import re
from pathlib import Path

import numpy as np
from PIL import Image, ImageFile, ImageOps

from edgereid_runtime.arrays import Array, Pixels
from edgereid_runtime.errors import EdgeReidError, summarize_error

MAX_PIXELS = 50_000_000
_FORMATS = ("JPEG", "PNG", "BMP", "WEBP", "TIFF")
_STUCK_PIXEL_MARGIN = 0.25  # a pixel is hot or dead if it lies outside the image's range by this fraction of it


def decode_image(source: "Image.Image | str | os.PathLike[str]") -> Pixels:
    """Returns an image file or PIL image as EXIF-oriented uint8 RGB [H, W, 3], or raises EdgeReidError."""
    if not isinstance(source, Image.Image | str | os.PathLike):
        raise EdgeReidError(f"A crop is a uint8 array, a PIL image or a path, not {type(source).__name__}.")
    try:
        if isinstance(source, Image.Image):
            return _convert_to_rgb(source)
        with Image.open(source, formats=_FORMATS) as image:
            return _convert_to_rgb(image)
    except Image.DecompressionBombError as error:
        raise EdgeReidError(f"Cannot read the image {source}: it has over {MAX_PIXELS:,} pixels") from error
    except (OSError, SyntaxError, ValueError) as error:
        raise EdgeReidError(f"Cannot read the image {source}: {summarize_error(error)}") from error


def _convert_to_rgb(image: Image.Image) -> Pixels:
    if not 0 < image.width * image.height <= MAX_PIXELS:
        raise ValueError(f"it is {image.width} x {image.height}, and must have 1 to {MAX_PIXELS:,} pixels")
    if isinstance(image, ImageFile.ImageFile):
        if image.tile and image.fp is None:
            raise ValueError("its file was closed before it was read")
        if ImageFile.LOAD_TRUNCATED_IMAGES:  # the application has told Pillow to pad truncated files
            _check_not_truncated(image)
        if image.mode.startswith("RGB") and re.search(";16[BLN]", str(image.tile)):
            # Pillow would keep only the high bytes, which leaves a 12-bit image nearly black.
            return _min_max_normalize_to_uint8(_decode_with_opencv(_read_file_bytes(image), as_bgr=True)[..., ::-1])
        image.load()
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith(("I", "F")):
        image = Image.fromarray(_min_max_normalize_to_uint8(np.asarray(image)))
    return np.asarray(image if image.mode == "RGB" else image.convert("RGB"))


class _StrictStream(io.BytesIO):
    """A byte stream that raises if a decoder reads past its end."""

    def read(self, size: int | None = -1, /) -> bytes:
        """Raises OSError at the end of the file, where a plain stream would return nothing."""
        if not (data := super().read(size)):
            raise OSError("it is cut off")
        return data


def _check_not_truncated(image: ImageFile.ImageFile) -> None:
    if not (data := _read_file_bytes(image)):
        return
    if image.format in ("PNG", "BMP", "WEBP"):
        _decode_with_opencv(data, as_bgr=False)
    else:  # OpenCV 4.9 also pads a truncated JPEG, and supports fewer TIFF variants
        Image.open(_StrictStream(data)).load()


def _read_file_bytes(image: ImageFile.ImageFile) -> bytes:
    """Returns the contents of the file that `image` was opened from, or b"" if it no longer exists."""
    if image.tile and image.fp:
        image.fp.seek(0)
        return image.fp.read()
    path = Path(os.fsdecode(image.filename))
    return path.read_bytes() if path.is_file() else b""


def _decode_with_opencv(data: bytes, as_bgr: bool) -> Array:
    import cv2

    flags = cv2.IMREAD_COLOR | cv2.IMREAD_ANYDEPTH if as_bgr else cv2.IMREAD_UNCHANGED
    intensities = cv2.imdecode(np.frombuffer(data, np.uint8), flags)
    if intensities is None:
        raise ValueError("it is cut off or damaged")
    return intensities


def _min_max_normalize_to_uint8(intensities: Array) -> Pixels:
    """Min-max normalizes intensities to 0-255, since the range that an infrared camera uses is unknown."""
    if not np.isfinite(intensities).all():
        raise ValueError("it holds NaN or infinity")
    intensities = _replace_stuck_pixels(intensities)
    shifted = intensities.astype(np.float64) - intensities.min()
    pixels: Pixels = np.rint(shifted * 255 / (shifted.max() or 1)).astype(np.uint8)
    return pixels


def _replace_stuck_pixels(intensities: Array) -> Array:
    """Replaces hot and dead pixels with the local median, since one outlier would set the min-max range."""
    import cv2

    local_median = cv2.medianBlur(intensities.astype(np.float32), 5)
    margin = _STUCK_PIXEL_MARGIN * (local_median.max() - local_median.min())
    is_stuck = (intensities > local_median.max() + margin) | (intensities < local_median.min() - margin)
    return np.where(is_stuck, local_median, intensities)
