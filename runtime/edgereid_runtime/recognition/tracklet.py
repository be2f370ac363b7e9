"""Defines a tracklet: a part of one track that shows one person, and the unit that gets an identity."""

import secrets
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field

from edgereid_runtime.arrays import Floats, l2_normalize
from edgereid_runtime.gallery.crops import encode_crop_as_jpeg
from edgereid_runtime.images.boxes import Box
from edgereid_runtime.matching.score_model import Template
from edgereid_runtime.matching.score_normalization import DomainKey
from edgereid_runtime.recognition.crop_encoder import CropFeatures

_MAX_CROP_COUNT = 16  # above this, an appearance is an exponential moving average
_MAX_STORED_CROPS = 4
_MAX_INTERVAL_COUNT = 8


@dataclass(slots=True, eq=False)
class Appearance:
    """Accumulates a tracklet's embeddings under one lighting.

    Attributes:
        key: The key of its template in the gallery.
        mean: The weighted mean of the embeddings, which is not normalized.
        crop_count: The number of crops.
        weight: The sum of their weights.
        jpegs: The best few crops with their weights, if the gallery stores crops.
    """

    key: int
    mean: Floats
    crop_count: int = 0
    weight: float = 0
    jpegs: list[tuple[float, bytes]] = field(default_factory=list)


@dataclass(slots=True, eq=False)
class Tracklet:
    """Holds the times and appearance of a tracklet. Only its `TrackManager` modifies it.

    Attributes:
        stream_time: The `StreamClock`'s time at `end_time`, or None if the update had no timestamp.
        intervals: The first and last update index of each period in which it was visible.
        appearances: Its appearance under each lighting.
        last_vector: The embedding of its latest crop.
        tokens: The tokens of a sequence model's window, while that fills.
        is_confirmed: Whether it may create an identity.
        key: The key of its visit in the gallery.
    """

    camera: str
    track_id: Hashable
    start_time: float
    end_time: float
    stream_time: float | None
    box: Box
    intervals: list[tuple[int, int]] = field(default_factory=list)
    appearances: dict[str, Appearance] = field(default_factory=dict)
    crop_count: int = 0
    last_vector: "Floats | None" = None
    tokens: list[Floats] = field(default_factory=list)
    is_confirmed: bool = False
    is_ended: bool = False
    key: int = field(default_factory=lambda: secrets.randbits(62))
    _templates: list[Template] = field(default_factory=list)  # a cache

    def extend_interval(self, update_index: int, follows_gap: bool) -> None:
        """Records that the tracklet is visible at `update_index`."""
        if follows_gap or not self.intervals:
            self.intervals = [*self.intervals[1 - _MAX_INTERVAL_COUNT :], (update_index, update_index)]
        else:
            self.intervals[-1] = self.intervals[-1][0], update_index

    def overlaps_in_time(self, other: "Tracklet") -> bool:
        """Returns whether both were visible in one frame, which is a cannot-link constraint."""
        return self.camera == other.camera and any(
            first <= other_last and other_first <= last
            for first, last in self.intervals
            for other_first, other_last in other.intervals
        )

    def add_crop(self, features: CropFeatures, weight: float, create_key: Callable[[], int], keeps_crops: bool) -> None:
        """Adds a crop to the appearance of its lighting."""
        if not (appearance := self.appearances.get(features.lighting)):
            appearance = self.appearances[features.lighting] = Appearance(create_key(), features.vector)
        appearance.crop_count += 1
        decay = _MAX_CROP_COUNT / (_MAX_CROP_COUNT + 1) if appearance.crop_count > _MAX_CROP_COUNT else 1
        appearance.weight = weight + decay * appearance.weight
        # A window of several frames already includes the earlier crops, so it counts for each of them.
        step = min(1, weight * len(features.tokens) / appearance.weight)
        appearance.mean = appearance.mean + step * (features.vector - appearance.mean)
        self.crop_count, self.last_vector, self._templates = self.crop_count + 1, features.vector, []
        self.tokens = features.tokens if appearance.crop_count > 1 else features.tokens[-1:]
        if keeps_crops and (len(appearance.jpegs) < _MAX_STORED_CROPS or weight > appearance.jpegs[-1][0]):
            jpegs = [*appearance.jpegs, (weight, encode_crop_as_jpeg(features.pixels))]
            appearance.jpegs = sorted(jpegs, key=lambda item: -item[0])[:_MAX_STORED_CROPS]

    def get_templates(self) -> list[Template]:
        """Returns a snapshot of each appearance."""
        if not self._templates or self._templates[0].end_time != self.end_time:
            times = self.start_time, self.end_time
            self._templates = [
                Template(
                    appearance.key,
                    l2_normalize(appearance.mean),
                    DomainKey(self.camera, lighting),
                    appearance.weight,
                    *times,
                )
                for lighting, appearance in self.appearances.items()
            ]
        return self._templates
