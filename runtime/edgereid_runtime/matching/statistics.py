"""Defines the aggregate statistics that a gallery stores for each camera. They describe no single identity.

The value ranges are checked on load, and the field names in JSON are fixed.
"""

from typing import Annotated

import msgspec

from edgereid_runtime.matching.transition_prior import TransitionHistogram

MAX_SAMPLE_COUNT = 400


class RunningMoments(msgspec.Struct, array_like=True):
    """Holds a mean and a variance, which become exponentially weighted at `max_count` samples."""

    count: Annotated[float, msgspec.Meta(ge=0, le=MAX_SAMPLE_COUNT)] = 0
    mean: Annotated[float, msgspec.Meta(ge=0, le=2)] = 0
    variance: Annotated[float, msgspec.Meta(ge=0, le=1)] = 0

    def add_sample(self, value: float, weight: float = 1, max_count: int = MAX_SAMPLE_COUNT) -> None:
        """Updates the moments with `value`, which is clipped to the valid range. `weight` must be positive."""
        value = min(2.0, max(0.0, value))
        self.count = min(self.count + weight, max_count)
        deviation = value - self.mean
        step = weight / self.count
        # Clipped, because a rounding error beyond the range would make the stored statistics invalid.
        self.mean = min(2.0, max(0.0, self.mean + step * deviation))
        self.variance = min(1.0, (1 - step) * (self.variance + step * deviation**2))

    def compute_posterior_mean(self, prior_mean: float, prior_weight: float) -> float:
        """Returns the mean, shrunk toward a prior that has the weight of `prior_weight` samples."""
        return (self.count * self.mean + prior_weight * prior_mean) / (self.count + prior_weight)


class PairStatistics(msgspec.Struct):
    """Describes the matches of one domain's tracklets with earlier templates of another domain, or of the same."""

    genuine_scores: RunningMoments = msgspec.field(default_factory=RunningMoments)
    transitions: TransitionHistogram = msgspec.field(default_factory=TransitionHistogram)


class DomainStatistics(msgspec.Struct):
    """Holds the statistics of one camera under one lighting. A distance is one minus the raw cosine.

    Attributes:
        impostor_distances: The distances between tracklets that were in the same frame.
        within_track_distances: The distances between the crops of one tracklet.
        returns: The probabilities that tracklets showed a known identity.
        pairs: The statistics by the name of the earlier domain, least recently updated first.
        sequence: A logical timestamp of the last write.
    """

    impostor_distances: RunningMoments = msgspec.field(default_factory=RunningMoments, name="strangers")
    within_track_distances: RunningMoments = msgspec.field(default_factory=RunningMoments)
    returns: RunningMoments = msgspec.field(default_factory=RunningMoments)
    pairs: dict[str, PairStatistics] = {}
    sequence: int = 0
