"""Classifies the lighting condition of a crop."""

import numpy as np

from edgereid_runtime.arrays import Pixels

_MIN_DAY_INTENSITY = 72  # in daylight, the peak intensity of a crop exceeds this, even with dark clothing
_MIN_CHANNEL_RATIO = 0.45  # weakest channel over strongest; it is lower under a sodium lamp
# The allowed residual chroma after removing the tint, relative to brightness. JPEG artifacts grow with the tint.
_BASE_CHROMA, _CHROMA_PER_TINT, _MAX_CHROMA = 0.0035, 0.05, 0.014
_MAX_TINT = 0.45  # coefficient of variation of the channel means; a higher one indicates a colored lamp


def is_monochrome(rgb: Pixels) -> bool:
    """Returns whether an RGB crop [H, W, 3] has one hue at every brightness, as infrared has under any tint.

    A dim color image is not monochrome.
    """
    import cv2  # imported lazily, so that the command line starts without it

    # Cells of at least a JPEG block average out the noise.
    grid = np.clip([rgb.shape[1] // 8, rgb.shape[0] // 8], 2, [6, 12]).tolist()
    cells = cv2.resize(rgb.astype(np.float32), grid, interpolation=cv2.INTER_AREA).reshape(-1, 3)
    clipped = cv2.resize((rgb >= 250).astype(np.float32), grid, interpolation=cv2.INTER_AREA).reshape(-1, 3).max(axis=1)
    cells = cells[clipped <= max(0.05, float(np.median(clipped)))] + 1  # a clipped channel loses the tint
    mean = cells.mean(axis=0)
    # A camera's tint is either multiplicative or additive.
    residuals = (cells / mean, (cells - mean) / mean.mean())
    residual_chroma = min(np.sqrt(residual.var(axis=1).mean()) for residual in residuals)
    tint = mean.std() / mean.mean()
    max_chroma = min(_MAX_CHROMA, _BASE_CHROMA + _CHROMA_PER_TINT * tint)
    return bool(tint < _MAX_TINT and residual_chroma <= max_chroma)


def classify_lighting(rgb: Pixels) -> str:
    """Returns "infrared", "dim", "tinted" or "day" for an RGB crop [H, W, 3].

    It uses the 98th percentile of each channel, which depends more on the illumination than on the clothing.
    """
    if is_monochrome(rgb[::4, ::4] if len(rgb) >= 256 else rgb):
        return "infrared"
    sample = rgb[::8, ::8].reshape(-1, 3)
    peaks = np.sort(sample, axis=0, kind="stable")[len(sample) * 98 // 100]
    if peaks.max() < _MIN_DAY_INTENSITY:
        return "dim"
    return "tinted" if peaks.min() < _MIN_CHANNEL_RATIO * peaks.max() else "day"
