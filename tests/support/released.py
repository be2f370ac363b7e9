"""The inputs of the stored-output tests. They come from numpy's frozen legacy generator, and must never change."""

import zlib

import numpy as np


def generate_crops():
    """Returns 16 RGB crops of different sizes, each a coarse mosaic with a little noise."""
    rng = np.random.RandomState(0)
    crops = []
    for index in range(16):
        mosaic = rng.randint(0, 224, (5, 3, 3)).repeat(11 + index, axis=0).repeat(7 + index, axis=1)
        crops.append((mosaic + rng.randint(0, 32, mosaic.shape)).astype(np.uint8))
    return crops


def generate_sequences():
    """Returns sequences of one frame, a partial window, one window and two windows."""
    crops = generate_crops()
    return [crops[:1], crops[1:4], crops[4:12], crops]


def generate_seeded_weights(name, shape):
    """Returns a tensor that depends only on its name and shape, and is large enough to affect the output."""
    rng = np.random.RandomState(zlib.crc32(name.encode()))
    if name.endswith("num_batches_tracked"):
        return np.zeros(shape, np.int64)
    if name == "pixel_mean":
        values = rng.uniform(100, 130, shape)
    elif name == "pixel_scale":
        values = rng.uniform(0.015, 0.02, shape)
    elif len(shape) > 1:
        fan_in = shape[1] if len(shape) == 3 else np.prod(shape[1:])
        gain = 2 if len(shape) == 4 else 1  # a convolution's ReLU halves its signal
        values = rng.standard_normal(shape) * np.sqrt(gain / fan_in)
    elif name.endswith(("weight", "running_var")):
        values = rng.uniform(0.7, 1.3, shape)
    else:
        values = rng.uniform(-0.1, 0.1, shape)
    return values.astype(np.float32)


def compute_random_projections(vectors):
    """Returns a fixed random projection of each vector to 12 values of about unit variance."""
    return vectors @ np.random.RandomState(1).standard_normal((vectors.shape[1], 12))
