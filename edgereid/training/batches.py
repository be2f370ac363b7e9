"""Samples training batches. Each depends only on the seed and its index, so a resumed run reproduces them."""

from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from edgereid.data.dataset import Tracklet
from edgereid.data.lighting import sample_lighting_transform
from edgereid.training.augmentation import augment_clip, convert_to_grayscale, overwrite_whole_or_lower_frame
from edgereid.training.recipes.schema import Recipe
from edgereid_runtime.arrays import Pixels
from edgereid_runtime.errors import EdgeReidError
from edgereid_runtime.images.preprocessing import preprocess_crop

_FRAME_CACHE_BYTES = 2**28  # enough to decode a small dataset only once


class Batch(NamedTuple):
    """B training clips and their identity labels.

    For the tri-directional loss the rows are three equal blocks: visible, infrared and grayscale.
    """

    clips: Tensor  # uint8 [B, T, H, W, 3]
    labels: Tensor  # [B]


class BatchDataset(torch.utils.data.Dataset[Batch | EdgeReidError]):
    """A map-style dataset whose items are whole batches, from P x K identity sampling or from shuffling.

    Args:
        tracklets: The training tracklets.
        recipe: Supplies the seed, the sampler, the augmentation and the input size.
        window: The model's window, which is the clip length unless `data.clip_frames` is set.

    Attributes:
        identity_count: The number of training identities.
        batches_per_epoch: The number of batches in an epoch.
        ranking: The recipe's ranking loss, or "triplet" if the data lack the modalities for "tri-directional".
    """

    def __init__(self, tracklets: list[Tracklet], recipe: Recipe, window: int) -> None:
        self._tracklets, self._recipe = tracklets, recipe
        self._frame_cache: dict[Path, Pixels] = {}
        self._clip_length = recipe.data.clip_frames or window
        self._tracklets_by_person: dict[str, list[Tracklet]] = defaultdict(list)
        for tracklet in tracklets:
            self._tracklets_by_person[tracklet.person].append(tracklet)
        self._people = list(self._tracklets_by_person)
        self._label_by_person = {person: label for label, person in enumerate(self._people)}
        self.identity_count = len(self._people)
        if self.identity_count < 2:
            raise EdgeReidError(f"Training needs at least two training people, but the data have {len(self._people)}.")

        samples_identities = recipe.data.sampler == "people"
        bimodal_count = sum(map(_has_both_modalities, self._tracklets_by_person.values()))
        self._pairs_modalities = samples_identities and 2 * bimodal_count >= self.identity_count
        self.ranking = recipe.loss.ranking
        if self.ranking == "tri-directional" and not self._pairs_modalities:
            self.ranking = "triplet"
        self._instance_count = recipe.data.instances
        if self.ranking == "triplet" and not self._pairs_modalities:
            self._instance_count = max(2, self._instance_count)  # otherwise a clip's only positive is itself

        # An epoch samples the population (identities or tracklets) without replacement.
        self._population_size = self.identity_count if samples_identities else len(tracklets)
        requested_count = recipe.data.people if samples_identities else recipe.data.batch_size
        self._sample_size = min(self._population_size, requested_count)
        self.batches_per_epoch = self._population_size // self._sample_size

    def __getitem__(self, batch_index: int) -> Batch | EdgeReidError:
        try:
            return self.load_batch(batch_index)
        except EdgeReidError as error:
            return error  # if a worker raised it, DataLoader would embed a traceback in the message

    def load_batch(self, batch_index: int) -> Batch:
        """Decodes and augments a batch. `batch_index` is zero-based, and continues across epochs."""
        epoch, index_in_epoch = divmod(batch_index, self.batches_per_epoch)
        order = np.random.default_rng([self._recipe.seed, 0, epoch]).permutation(self._population_size)
        rng = np.random.default_rng([self._recipe.seed, 1, batch_index])
        start = index_in_epoch * self._sample_size
        tracklets = self._select_tracklets(order[start : start + self._sample_size].tolist(), rng)
        clips = np.stack([self._sample_clip(tracklet, rng) for tracklet in tracklets])
        labels = [self._label_by_person[tracklet.person] for tracklet in tracklets]
        if self.ranking == "tri-directional":
            visible_count = len(tracklets) // 2
            clips = np.concatenate([clips, convert_to_grayscale(clips[:visible_count])])
            labels += labels[:visible_count]
        return Batch(torch.from_numpy(clips), torch.tensor(labels))

    def _select_tracklets(self, indices: list[int], rng: np.random.Generator) -> list[Tracklet]:
        """Returns a batch's tracklets. `indices` are tracklet indices for the "shuffled" sampler, else labels."""
        if self._recipe.data.sampler == "shuffled":
            return [self._tracklets[index] for index in indices]
        selected = []
        modalities = (False, True) if self._pairs_modalities else (None,)  # None selects from both modalities
        for infrared in modalities:
            for label in indices:
                tracklets = self._tracklets_by_person[self._people[label]]
                # An identity with only one modality uses it for both blocks.
                candidates = [tracklet for tracklet in tracklets if tracklet.infrared == infrared] or tracklets
                order = np.resize(rng.permutation(len(candidates)), self._instance_count)  # repeats if too few
                selected += [candidates[index] for index in order]
        return selected

    def _sample_clip(self, tracklet: Tracklet, rng: np.random.Generator) -> Pixels:
        config = self._recipe.data
        last_start = max(0, len(tracklet) - self._clip_length)
        start = int(rng.integers(last_start + 1))
        indices = [(start + offset) % len(tracklet) for offset in range(self._clip_length)]  # a short tracklet loops
        clip = np.stack([self._load_frame(tracklet, index) for index in indices])
        for frame in clip:
            if rng.random() < config.intruders:
                occluder = self._sample_camera_frame(tracklet.camera, rng)
                overwrite_whole_or_lower_frame(frame, occluder, rng)
        if config.lighting and rng.random() < config.lighting:
            clip = sample_lighting_transform(rng).apply(clip, rng)
        return augment_clip(clip, rng, config.crop_padding, config.erasing)

    def _sample_camera_frame(self, camera: str, rng: np.random.Generator) -> Pixels:
        candidates = [tracklet for tracklet in self._tracklets if tracklet.camera == camera]
        tracklet = candidates[rng.integers(len(candidates))]
        return self._load_frame(tracklet, int(rng.integers(len(tracklet))))

    def _load_frame(self, tracklet: Tracklet, index: int) -> Pixels:
        path, model = tracklet.frames[index], self._recipe.model
        if path in self._frame_cache:
            return self._frame_cache[path]
        frame = preprocess_crop(tracklet.read_crop(index), model.height, model.width, "rgb")
        has_capacity = len(self._frame_cache) * frame.nbytes < _FRAME_CACHE_BYTES
        # DataLoader workers do not cache: they have idle cores, and each would hold its own copy.
        if has_capacity and not torch.utils.data.get_worker_info():
            self._frame_cache[path] = frame
        return frame


def _has_both_modalities(tracklets: list[Tracklet]) -> bool:
    return len({tracklet.infrared for tracklet in tracklets}) == 2
