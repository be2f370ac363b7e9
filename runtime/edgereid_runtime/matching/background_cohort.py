"""Embeds a background cohort: drawn people under varied lighting, who are impostors to every query.

Lighting that dominates an embedding makes all people similar, including the drawn ones under similar lighting. So a
query's nearest cohort members predict its impostor scores, and no real person's embedding is needed.
"""

from collections.abc import Callable, Iterator
from itertools import cycle, islice
from weakref import WeakKeyDictionary

import numpy as np
from numpy.random import RandomState  # the legacy generator, whose stream is frozen
from PIL import Image

from edgereid_runtime.arrays import Floats, Pixels
from edgereid_runtime.embedding.embedder import Embedder

COHORT_SIZE = 256
_HEIGHT, _WIDTH = 128, 64
_Y, _X = np.linspace(-1, 1, _HEIGHT)[:, None, None], np.linspace(-1, 1, _WIDTH)[:, None]
_SKIN_COLOR, _HAIR_LEVEL = (150, 115, 100), 45
_cohorts: "WeakKeyDictionary[Embedder, Floats]" = WeakKeyDictionary()


def embed_background_cohort(embedder: Embedder) -> Floats:
    """Returns the cohort's embeddings [COHORT_SIZE, E], which are computed once per embedder."""
    if embedder not in _cohorts:
        _cohorts[embedder] = embedder.embed(([crop] for crop in iter_cohort_crops()), color="rgb")
    return _cohorts[embedder]


def iter_cohort_crops() -> Iterator[Pixels]:
    """Yields the cohort's RGB crops, which are the same in every call."""
    rng = RandomState(0)
    for apply_lighting in islice(cycle(_LIGHTING_TRANSFORMS), COHORT_SIZE):
        exposure = 2 ** rng.uniform(-1, 0.7)
        yield (apply_lighting(_draw_person(rng), rng) * exposure).clip(0, 255).astype(np.uint8)


def _draw_person(rng: RandomState) -> Floats:
    """Returns a standing person in muted colors, with an irregular outline and a texture, as levels [H, W, 3]."""
    y = ((_Y + 1) / 2 + rng.uniform(-0.03, 0.03) + 0.012 * _sample_smooth_noise(rng, 8, 4))[..., 0]
    x = np.abs(_X + rng.uniform(-0.1, 0.1) + 0.06 * _sample_smooth_noise(rng, 8, 4))[..., 0]
    background, trousers, shirt = (
        level * np.exp(rng.normal(0, log_std) + rng.normal(0, 0.1, 3))
        for level, log_std in [(135, 0.2), (65, 0.4), (65, 0.5)]
    )
    torso_half_width, torso_half_height = rng.uniform(0.5, 0.75), rng.uniform(0.165, 0.225)
    is_head = (x / 0.26) ** 2 + ((y - 0.1) / 0.075) ** 2 < 1
    image = np.full((_HEIGHT, _WIDTH, 3), background)
    image[(y > 0.5) & (y < 0.97) & (np.abs(x - 0.2) < 0.4 - 0.25 * y)] = trousers
    image[(x / torso_half_width) ** 4 + ((y - 0.15) / torso_half_height - 1) ** 4 < 1] = shirt
    image[is_head] = _SKIN_COLOR
    image[is_head & (y < rng.uniform(0.06, 0.16))] = _HAIR_LEVEL
    image *= np.exp(0.12 * _sample_smooth_noise(rng, 10, 6) + 0.1 * _sample_smooth_noise(rng, 32, 20))
    for axis in (0, 1):  # a 3 x 3 box blur
        image = (np.roll(image, 1, axis) + image + np.roll(image, -1, axis)) / 3
    return image


def _sample_smooth_noise(rng: RandomState, row_count: int, column_count: int) -> Floats:
    """Returns a grid of standard normal values, interpolated to [H, W, 1]."""
    grid = Image.fromarray(rng.normal(0, 1, (row_count, column_count)).astype(np.float32))
    return np.asarray(grid.resize((_WIDTH, _HEIGHT), Image.Resampling.BICUBIC))[..., None]


def _sample_wave(rng: RandomState, min_frequency: float, max_frequency: float) -> Floats:
    """Returns a sine or square plane wave [H, W, 1] from -1 to 1. Frequencies are in radians per half height."""
    angle = rng.choice([0, np.pi / 2, rng.uniform(0, np.pi)], p=[0.3, 0.15, 0.55])
    frequency = np.exp(rng.uniform(np.log(min_frequency), np.log(max_frequency)))
    phases = frequency * (_Y * np.cos(angle) + _X / 2 * np.sin(angle)) + rng.uniform(0, 2 * np.pi)
    wave: Floats = np.clip(np.sin(phases) * rng.choice([1, 1, 8]), -1, 1)
    return wave


def _apply_stripes(image: Floats, rng: RandomState) -> Floats:
    return image * (1 + rng.uniform(0.3, 0.7) * _sample_wave(rng, 4, 32))


def _apply_spotlight(image: Floats, rng: RandomState) -> Floats:
    squared_distances = (_Y - rng.uniform(-0.3, 0.3)) ** 2 + (_X - rng.uniform(-0.3, 0.3)) ** 2
    gains: Floats = 1.6 * np.exp(-rng.uniform(1, 3) * squared_distances)
    return image * gains


def _apply_flare(image: Floats, rng: RandomState) -> Floats:
    flare = rng.uniform(40, 100) * (1 + _sample_wave(rng, 0.7, 2))
    lit: Floats = rng.uniform(0.7, 1.8) * image + flare * rng.uniform(0.7, 1, 3)
    return lit


def _apply_infrared(image: Floats, rng: RandomState) -> Floats:
    """Returns a monochrome image with lifted shadows, illuminator falloff and sensor noise."""
    levels = 255 * (image.mean(axis=2, keepdims=True) / 255) ** rng.uniform(0.3, 1) * (1 - 0.3 * _Y**2)
    tinted: Floats = (levels + rng.normal(0, 5, levels.shape)) * np.exp(rng.normal(0, rng.choice([0, 0.15]), 3))
    return tinted


def _apply_color_cast(image: Floats, rng: RandomState) -> Floats:
    log_gains = rng.permutation([0, rng.uniform(-1, 0), rng.uniform(-2.5, -0.5)])
    gains: Floats = np.exp(log_gains + rng.uniform(-0.3, 0.3, 3) * _sample_wave(rng, 0.7, 2))
    return image * gains


# Stripes vary in the most parameters, so they get the most samples.
_LIGHTING_TRANSFORMS: list[Callable[[Floats, RandomState], Floats]] = [
    *[_apply_stripes] * 4,
    *(_apply_spotlight, _apply_flare, _apply_infrared, _apply_color_cast),
]
