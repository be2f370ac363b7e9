"""Samples training batches from pseudo-labeled tracklets. A proxy stands for one identity in one domain."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from edgereid.adaptation.config import AdaptationConfig
from edgereid.adaptation.pseudo_labels import Tracklet
from edgereid.data.lighting import simulate_infrared
from edgereid.models.config import ModelConfig
from edgereid.training.augmentation import augment_clip, convert_to_grayscale
from edgereid_runtime.arrays import Array, Floats, Pixels, l2_normalize
from edgereid_runtime.images.preprocessing import preprocess_crop
from edgereid_runtime.matching.score_normalization import DomainKey


class Proxy(NamedTuple):
    """Holds the crops of one identity in one domain, and their mean embedding."""

    label: int
    domain: DomainKey
    crops: list[Pixels]
    vector: Floats


class ProxyBatch(NamedTuple):
    """Holds B one-frame clips. The first rows are three equal blocks for the tri-directional loss."""

    clips: Tensor  # uint8 [B, 1, H, W, 3]
    proxy_indices: Tensor  # [B]
    is_simulated: Tensor  # bool [B]: whether the crop was converted to infrared or grayscale


def create_proxies(tracklets: Sequence[Tracklet], labels: Array) -> list[Proxy]:
    """Returns the proxies of the identities with several tracklets. A single one is often a missed match."""
    counts, groups = Counter(labels.tolist()), defaultdict(list)
    for tracklet, label in zip(tracklets, labels.tolist(), strict=True):
        if counts[label] > 1:
            groups[label, tracklet.domain].append(tracklet)
    return [
        Proxy(
            label,
            domain,
            [crop for tracklet in group for crop in tracklet.crops],
            l2_normalize(np.concatenate([tracklet.vectors for tracklet in group]).mean(axis=0)),
        )
        for (label, domain), group in groups.items()
    ]


class ProxyBatches(torch.utils.data.Dataset[ProxyBatch]):
    """A map-style dataset of batches, which sample the current `proxies` uniformly."""

    def __init__(self, model_config: ModelConfig, config: AdaptationConfig) -> None:
        self._size, self._config = (model_config.height, model_config.width), config
        self.proxies: list[Proxy] = []

    def __getitem__(self, batch_index: int) -> ProxyBatch:
        config, rng = self._config, np.random.default_rng([self._config.seed, batch_index])
        count = config.batch_size - 2 * config.triplet_count
        indices = rng.choice(len(self.proxies), count, replace=count > len(self.proxies)).tolist()
        # Daytime crops come first, since they are the sources of the simulated ones.
        indices.sort(key=lambda index: self.proxies[index].domain.lighting != "day")
        rows = [(self._sample_clip(index, rng), index, False) for index in indices]
        visible, others = rows[: config.triplet_count], rows[config.triplet_count :]
        infrared = [self._sample_infrared_row(index, rng) for _, index, _ in visible]
        gray = [(convert_to_grayscale(self._sample_clip(index, rng)), index, True) for _, index, _ in visible]
        columns = zip(*visible, *infrared, *gray, *others, strict=True)
        return ProxyBatch(*(torch.from_numpy(np.array(column)) for column in columns))

    def _sample_infrared_row(self, index: int, rng: np.random.Generator) -> tuple[Pixels, int, bool]:
        """Returns a clip of the identity of proxy `index`: in real infrared if it has any, and otherwise simulated."""
        candidates = [other for other, proxy in enumerate(self.proxies) if proxy.label == self.proxies[index].label]
        infrared = [other for other in candidates if self.proxies[other].domain.lighting == "infrared"]
        selected = int(rng.choice(infrared or candidates))
        clip = self._sample_clip(selected, rng)
        return clip if infrared else simulate_infrared(clip[0])[None], selected, not infrared

    def _sample_clip(self, index: int, rng: np.random.Generator) -> Pixels:
        crops = self.proxies[index].crops
        clip = preprocess_crop(crops[rng.integers(len(crops))], *self._size, "rgb")[None]
        return augment_clip(clip, rng, self._config.crop_padding, erasing_probability=0)
