"""Learns the transition times between two cameras, as evidence of identity.

For each confident appearance match, one histogram counts the observed time gap, and another the gaps of all candidates,
which are the expected counts if time is uninformative. The evidence is the log of their ratio, under a gamma prior.
It is about 0 for uninformative times, and high for an overlap in time if two cameras have overlapping views.
"""

from typing import Annotated

import msgspec
import numpy as np

from edgereid_runtime.arrays import Array, Floats

BIN_COUNT = 26  # bin 0 is an overlap in time, and the others are logarithmic, up to about a day
UNKNOWN_GAP_BIN = BIN_COUNT
_BINS_PER_OCTAVE = 1.5
_PRIOR_COUNT = 3.0
_MAX_TOTAL_COUNT = 1000  # above this, old counts decay
_MIN_LOG_RATIO, _MAX_LOG_RATIO = -2.3, 5.0
_SMOOTHING_KERNEL = np.array([0.25, 0.5, 0.25])

_Counts = Annotated[
    list[Annotated[float, msgspec.Meta(ge=0, le=2 * _MAX_TOTAL_COUNT)]],
    msgspec.Meta(min_length=BIN_COUNT, max_length=BIN_COUNT),
]


def get_gap_bins(gaps_s: Floats) -> Array:
    """Returns the bin of each gap between one tracklet's end and another's start. A NaN gap is unknown."""
    bins = np.minimum(np.ceil(_BINS_PER_OCTAVE * np.log2(1 + np.maximum(gaps_s, 0))), BIN_COUNT - 1)
    indices: Array = np.fmin(bins, UNKNOWN_GAP_BIN).astype(np.intp)
    return indices


class TransitionHistogram(msgspec.Struct, array_like=True):
    """Holds the observed and expected counts of each time gap, for one ordered pair of cameras."""

    observed: _Counts = msgspec.field(default_factory=lambda: [0.0] * BIN_COUNT)
    expected: _Counts = msgspec.field(default_factory=lambda: [0.0] * BIN_COUNT)

    def add_match(self, matched_gaps_s: Floats, candidate_gaps_s: Floats, weight: float) -> None:
        """Counts `weight` matches, given the gaps to the matched identity's templates and to all templates."""
        observed, expected = _count_gaps(matched_gaps_s), _count_gaps(candidate_gaps_s)
        if observed.any() and expected.any():
            decay = min(1, _MAX_TOTAL_COUNT / max(1, sum(self.observed), sum(self.expected)))
            self.observed = (decay * np.array(self.observed) + weight * observed / observed.sum()).round(4).tolist()
            self.expected = (decay * np.array(self.expected) + weight * expected / expected.sum()).round(4).tolist()

    def compute_log_ratios(self) -> Floats:
        """Returns the evidence of each bin in nats, followed by 0 for `UNKNOWN_GAP_BIN`."""
        observed, expected = (
            np.concatenate([counts[:1], np.convolve(counts[1:], _SMOOTHING_KERNEL, "same"), [0]]) + _PRIOR_COUNT
            for counts in (self.observed, self.expected)
        )
        log_ratios: Floats = np.log(observed / expected).clip(_MIN_LOG_RATIO, _MAX_LOG_RATIO)
        return log_ratios


def _count_gaps(gaps_s: Floats) -> Array:
    return np.bincount(get_gap_bins(gaps_s), minlength=BIN_COUNT)[:BIN_COUNT]
