"""Simulates lighting changes and infrared, for training augmentation and for fitting the match threshold."""

import zlib
from dataclasses import dataclass

import numpy as np
from PIL import Image, ImageFilter

from edgereid_runtime.arrays import Pixels

LUMINANCE_WEIGHTS = np.array([0.299, 0.587, 0.114], np.float32)


@dataclass(frozen=True)
class LightingTransform:
    """A photometric transform that models the lighting and the camera's response. The default is the identity."""

    exposure: float = 1  # gain of all channels
    color_cast: tuple[float, float, float] = (1, 1, 1)  # gains of red, green and blue
    saturation: float = 1  # 0 is monochrome
    haze: float = 0  # blend weight of white, as in glare or fog
    gamma: float = 1  # above 1 darkens the shadows
    noise_std: float = 0  # Gaussian sensor noise, in 8-bit levels
    resolution_scale: float = 1  # downsampling factor of the height and width, as for a distant person

    def apply(self, pixels: Pixels, rng: np.random.Generator) -> Pixels:
        """Returns a transformed copy of RGB `pixels` [..., W, 3]. `rng` draws the noise."""
        import cv2  # lazy, so that the CLI starts without it

        rows = pixels.reshape(-1, *pixels.shape[-2:])
        if self.resolution_scale < 1:
            size = rows.shape[1::-1]
            small_size = [max(1, round(side * self.resolution_scale)) for side in size]
            rows = np.asarray(cv2.resize(cv2.resize(rows, small_size, interpolation=cv2.INTER_AREA), size), np.uint8)
        color_matrix = self.saturation * np.eye(3) + (1 - self.saturation) * LUMINANCE_WEIGHTS
        levels = (np.arange(256) / 255) ** self.gamma * (1 - self.haze) + self.haze
        lookup_table = 255 * self.exposure * levels[:, None, None] * self.color_cast
        output = cv2.LUT(cv2.transform(rows, color_matrix), np.rint(lookup_table).clip(0, 255).astype(np.uint8))
        if self.noise_std:
            output = (output + self.noise_std * rng.standard_normal(output.shape, np.float32)).round().clip(0, 255)
        return np.asarray(output, np.uint8).reshape(pixels.shape)


def sample_lighting_transform(rng: np.random.Generator) -> LightingTransform:
    """Samples an exposure from -2.5 to +1 stops, and each other photometric change with probability 0.2 to 0.4."""

    def choose_value(probability: float, value: float, default: float) -> float:
        return value if rng.random() < probability else default

    gains = np.exp(rng.uniform(-0.5, 0.5, 3) * choose_value(0.4, 1, 0))
    red, green, blue = (gains / gains.max()).tolist()
    return LightingTransform(
        exposure=2 ** rng.uniform(-2.5, 1),
        color_cast=(red, green, blue),
        saturation=choose_value(0.25, max(0, rng.uniform(-0.5, 1)), 1),
        haze=choose_value(0.2, rng.uniform(0, 0.5), 0),
        gamma=choose_value(0.3, 2 ** rng.uniform(-1, 1), 1),
        noise_std=choose_value(0.25, rng.uniform(0, 8), 0),
    )


def simulate_infrared(rgb: Pixels) -> Pixels:
    """Converts an RGB crop [H, W, 3] to simulated near infrared, which no weighted sum of R, G and B reproduces.

    Most dyes are transparent in near infrared, so saturated cloth becomes bright whatever its visible luminance.
    Illuminator falloff, blur and sensor noise are added. The noise is seeded by the crop, so the result is repeatable.
    """
    rng = np.random.default_rng(zlib.crc32(rgb.tobytes()))
    red, green, blue = rgb.transpose(2, 0, 1).astype(np.float32) / 255
    max_channel = np.maximum(np.maximum(red, green), blue)
    saturation = (max_channel - np.minimum(np.minimum(red, green), blue)) / (max_channel + 0.1)
    reflectance = (1 - saturation) * (0.8 * red + 0.2 * blue) ** 0.7 + saturation * 0.85
    illumination = 1 - 0.3 * np.linspace(-1, 1, rgb.shape[0])[:, None] ** 2
    image = Image.fromarray((255 * reflectance * illumination).astype(np.uint8))
    blurred = np.asarray(image.filter(ImageFilter.GaussianBlur(rgb.shape[0] / 160)))
    gray = blurred * rng.uniform(0.85, 1.15) + rng.normal(0, 5, blurred.shape)
    return np.repeat(gray.clip(0, 255).astype(np.uint8)[..., None], 3, axis=2)
