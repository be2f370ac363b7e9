"""Estimates the impostor distribution of a domain, which is one camera under one lighting, without labels.

A domain shifts all embeddings in the same direction, so its mean is subtracted. The mean of a few identities is mostly
those identities, so it is shrunk toward zero. The remaining shift raises all impostor cosines to `impostor_mean`.
"""

import math
from typing import NamedTuple

import numpy as np

from edgereid_runtime.arrays import Floats
from edgereid_runtime.matching.scoring import MIN_PRIOR_IMPOSTOR_DISTANCE
from edgereid_runtime.matching.statistics import DomainStatistics, RunningMoments

_MAX_SAMPLE_IDENTITIES, _MAX_PAIRWISE_IDENTITIES = 128, 32
_HALF_SHRINKAGE_IDENTITIES = 8
_RECENT_PAIR_COUNT = 8
_HIGH_PRIOR_DISTANCE, _PRIOR_DISTANCE_WEIGHT = 0.8, 0.5  # the weight is in pairs
# The impostor scores of a model that is known to keep impostors far apart also vary less. The weight is in identities.
_PRIOR_STD_DISTANCES, _PRIOR_STDS, _PRIOR_STD_WEIGHT = (0.1, 0.7), (0.3, 0.16), 4
_MIN_IMPOSTOR_MEAN, _MAX_IMPOSTOR_MEAN = -0.1, 0.9999  # among many unit vectors, the mean cosine is not negative
_IMPOSTOR_TO_TRACK_RATIOS = 3, 5  # a low and a typical ratio of impostor distance to within-track distance
_MIN_SEPARABILITY_PAIRS = 3
_STD_PER_MAD = 1.4826


class DomainKey(NamedTuple):
    """Identifies a domain. Enrolled templates have the camera None and the lighting ""."""

    camera: str | None
    lighting: str

    @property
    def name(self) -> str:
        """The key as text, for JSON."""
        return f"{self.lighting}:{self.camera or ''}"

    @property
    def assumed_lighting(self) -> str:
        """The lighting, which is taken to be daylight for enrolled templates."""
        return self.lighting or "day"


class Normalization(NamedTuple):
    """Holds a domain's current estimates.

    Attributes:
        center: The vector to subtract, [E].
        impostor_distance: One minus the mean raw cosine of impostors. It is an overestimate, so that a track is not
            split by its own variation.
        impostor_mean: The mean cosine of centered impostors. Without data it is high, which makes matching strict.
        impostor_std: The standard deviation of impostors' normalized scores.
        separability: 1, falling to 0 where different people are as similar as the crops of one track, as in uniforms.
    """

    center: Floats
    impostor_distance: float
    impostor_mean: float
    impostor_std: float
    separability: float


class Domain:
    """Holds one vector for each of a domain's latest identities, and derives its `Normalization`."""

    def __init__(self, key: DomainKey, statistics: DomainStatistics, width: int, daytime_distance: float) -> None:
        self.statistics, self._width = statistics, width
        self._prior_distance = daytime_distance if key.assumed_lighting == "day" else MIN_PRIOR_IMPOSTOR_DISTANCE
        self._prior_std = float(np.interp(daytime_distance, _PRIOR_STD_DISTANCES, _PRIOR_STDS))
        self._vectors: dict[int, Floats] = {}  # by identity id, oldest first
        self._recent_distances = RunningMoments()
        self._normalization: Normalization | None = None
        self._change_count = 0

    def set_identity_vector(self, identity_id: int, vector: "Floats | None") -> None:
        """Replaces an identity's vector in the sample, or removes it if `vector` is None."""
        self._change_count += 1
        self._vectors.pop(identity_id, None)
        if vector is not None:
            self._vectors[identity_id] = vector
            if len(self._vectors) > _MAX_SAMPLE_IDENTITIES:
                del self._vectors[next(iter(self._vectors))]

    def add_impostor_distance(self, distance: float) -> None:
        """Records the distance between two tracklets that were in the same frame."""
        self.statistics.impostor_distances.add_sample(distance)
        self._recent_distances.add_sample(distance, max_count=_RECENT_PAIR_COUNT)
        self._change_count += 1

    def get_normalization(self) -> Normalization:
        """Returns the estimates. They are recomputed once a quarter of the sample has changed."""
        if self._normalization is None or self._change_count > len(self._vectors) // 4:
            self._normalization, self._change_count = self._estimate_normalization(), 0
        return self._normalization

    def _estimate_normalization(self) -> Normalization:
        count, vectors = len(self._vectors), np.array([*self._vectors.values()], np.float32).reshape(-1, self._width)
        mean = vectors.sum(axis=0) / max(1, count)
        center = mean * count**2 / (count**2 + _HALF_SHRINKAGE_IDENTITIES**2)
        squared_norm = max(1e-6, 1 - float((2 * mean - center) @ center))
        latest = vectors[-_MAX_PAIRWISE_IDENTITIES:]
        # Medians, because some pairs of identities are duplicates of one person.
        identity_distance = 1 - _compute_median(_compute_pair_cosines(latest))
        distance = self._estimate_impostor_distance(identity_distance, self._prior_distance)
        high_distance = self._overestimate_impostor_distance(identity_distance)
        cosines = _compute_pair_cosines(latest - mean)
        sample_std = _STD_PER_MAD * _compute_median(np.abs(cosines - _compute_median(cosines)))
        weight = max(0, count - 3)
        variance = (_PRIOR_STD_WEIGHT * self._prior_std**2 + weight * sample_std**2) / (_PRIOR_STD_WEIGHT + weight)
        impostor_mean = min(_MAX_IMPOSTOR_MEAN, max(_MIN_IMPOSTOR_MEAN, 1 - distance / squared_norm))
        separability = self._estimate_separability()
        return Normalization(center, high_distance, impostor_mean, math.sqrt(variance), separability)

    def _estimate_impostor_distance(self, identity_distance: float, prior: float) -> float:
        """Averages `prior`, the distance between identities, and that between co-occurring tracklets."""
        pairs, recent = self.statistics.impostor_distances, self._recent_distances
        lower_bound = min(self._prior_distance, pairs.mean) if pairs.count else self._prior_distance
        # Duplicate identities are close, so they must not lower the estimate, which would cause more duplicates.
        distances = min(prior, pairs.mean) if pairs.count else prior, max(lower_bound, identity_distance), pairs.mean
        weights = _PRIOR_DISTANCE_WEIGHT, max(0, len(self._vectors) - 1), pairs.count
        distance = float(np.dot(distances, weights)) / sum(weights)
        if recent.count == _RECENT_PAIR_COUNT:  # follows a lighting change that the classifier misses
            distance = min(distance, recent.mean + math.sqrt(recent.variance))
        return min(1, max(1e-4, distance))

    def _overestimate_impostor_distance(self, identity_distance: float) -> float:
        """Uses the variation within tracks as a prior and as a lower bound."""
        within_track = self.statistics.within_track_distances
        low, typical = (min(_HIGH_PRIOR_DISTANCE, ratio * within_track.mean) for ratio in _IMPOSTOR_TO_TRACK_RATIOS)
        prior = max(self._prior_distance, typical) if within_track.count else _HIGH_PRIOR_DISTANCE
        return max(low, self._estimate_impostor_distance(identity_distance, prior))

    def _estimate_separability(self) -> float:
        impostors, within_track = self.statistics.impostor_distances, self.statistics.within_track_distances
        if impostors.count < _MIN_SEPARABILITY_PAIRS:
            return 1
        return min(1, max(0, impostors.mean / max(1e-6, within_track.mean) - 1))


def _compute_pair_cosines(vectors: Floats) -> Floats:
    unit_vectors = vectors / (np.linalg.norm(vectors, axis=1, keepdims=True) + 1e-9)
    cosines: Floats = (unit_vectors @ unit_vectors.T)[np.tri(len(vectors), k=-1, dtype=bool)]
    return cosines


def _compute_median(values: Floats) -> float:
    return float(np.median(values)) if len(values) else 0
