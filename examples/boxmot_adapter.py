"""Lets BoxMOT's trackers use an edgereid model:

    tracker = boxmot.BotSort(reid_model=BoxmotReid(Embedder("model.plan")))

BoxMOT is under the AGPL and is no dependency of edgereid. Install it yourself, in a separate environment.
"""

import numpy as np
from numpy.typing import NDArray

from edgereid import Embedder


class BoxmotReid:
    def __init__(self, embedder: Embedder) -> None:
        self._embedder = embedder
        self._rng = np.random.default_rng(0)

    def get_features(self, boxes: NDArray[np.float32], bgr_image: NDArray[np.uint8]) -> NDArray[np.floating]:
        result = self._embedder.embed_boxes(bgr_image, boxes, color="bgr")
        # BoxMOT raises on a row of zeros. A random unit vector matches no identity and no other invalid box.
        noise = self._rng.standard_normal(result.vectors[~result.valid].shape)
        result.vectors[~result.valid] = noise / np.linalg.norm(noise, axis=1, keepdims=True)
        return result.vectors
