"""Computes the features of the scheduled crops. It is the only stage that runs the model."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from edgereid_runtime.arrays import Floats, Pixels
from edgereid_runtime.embedding.batching import embed_next_frame_per_history
from edgereid_runtime.embedding.embedder import Embedder
from edgereid_runtime.images.boxes import FrameCrops
from edgereid_runtime.images.lighting import classify_lighting
from edgereid_runtime.images.preprocessing import preprocess_crop
from edgereid_runtime.recognition.crop_quality import is_identifiable


class CropInput(NamedTuple):
    """Selects the box in `row` of a frame. `past_tokens` are the earlier frames of a sequence model's window."""

    crops: FrameCrops
    row: int
    past_tokens: list[Floats]


class CropFeatures(NamedTuple):
    """Holds the model's results for one crop.

    Attributes:
        vector: The unit-length embedding of the window that ends with this crop.
        tokens: The tokens of that window.
        lighting: The crop's lighting class.
        pixels: The resized RGB crop.
    """

    vector: Floats
    tokens: list[Floats]
    lighting: str
    pixels: Pixels


class CropEncoder:
    """Runs an embedder on crops."""

    def __init__(self, embedder: Embedder) -> None:
        self._embedder = embedder

    def is_identifiable(self, crops: FrameCrops, row: int) -> bool:
        """Returns whether the box in `row` has enough detail to tell people apart."""
        return is_identifiable(crops.get_crop(row))

    def encode_crops(self, inputs: Sequence[CropInput]) -> list[CropFeatures]:
        """Embeds the crops of all cameras together, in as few model calls as possible."""
        manifest, max_batch = self._embedder.manifest, self._embedder.backend.max_batch
        features = []
        for start in range(0, len(inputs), max_batch):
            batch = inputs[start : start + max_batch]
            frames = np.empty((len(batch), manifest.height, manifest.width, 3), np.uint8)
            for (crops, row, _), frame in zip(batch, frames, strict=True):
                preprocess_crop(crops.get_crop(row), manifest.height, manifest.width, crops.color, out=frame)
            histories = [item.past_tokens for item in batch]
            windows = embed_next_frame_per_history(self._embedder.run_graph, manifest, histories, frames)
            for frame, (tokens, vector) in zip(frames, windows, strict=True):
                features.append(CropFeatures(vector, tokens, classify_lighting(frame), frame))
        return features
