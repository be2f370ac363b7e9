"""Deterministic weights and crops, so that tests can store another implementation's outputs instead of its files."""

import math
import zlib

import numpy as np
import torch


def sample_uniform_seeded_by_name(name, shape):
    """Returns values in [-1, 1), seeded by `name`. NumPy guarantees that RandomState's stream is stable."""
    return np.random.RandomState(zlib.crc32(name.encode())).uniform(-1, 1, shape)


def generate_seeded_state_dict(state):
    """Returns a state dict whose values depend only on the names and shapes in `state`."""
    weights = {}
    for name, tensor in state.items():
        values = sample_uniform_seeded_by_name(name, tensor.shape)
        if tensor.ndim > 1:
            values *= math.sqrt(3 / math.prod(tensor.shape[1:]))
        elif name.endswith(("weight", "running_var")):
            values = 1 + values / 2
        else:
            values = values / 5 + (3.5 if name.endswith(".p") else 0)
        if ".theta." in name:  # fast-reid's non-local blocks are cubic, and would grow without bound
            values /= 10
        weights[name] = torch.tensor(values).to(tensor.dtype)
    return weights


def generate_seeded_crop(height, width):
    """Returns RGB noise on a vertical gradient, so that the rows differ in their mean."""
    gradient = np.linspace(-60, 60, height)[:, None, None]
    return (128 + gradient + 60 * sample_uniform_seeded_by_name("crop", (height, width, 3))).astype(np.uint8)


def compute_normalized_random_projection(vector):
    """Returns a fixed random projection of the L2-normalized `vector` to six values."""
    return sample_uniform_seeded_by_name("sketch", (6, len(vector))) @ vector / np.linalg.norm(vector)
