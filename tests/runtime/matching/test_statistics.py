"""Running moments, against numpy."""

import msgspec
import numpy as np
import pytest

from edgereid_runtime.matching.statistics import RunningMoments


@pytest.mark.parametrize("sample_count", [1, 2, 50])
def test_weighted_moments_equal_numpys_and_stay_loadable(sample_count):
    for values, weights in np.random.default_rng(0).uniform(0.05, 1, (100, 2, sample_count)):
        moments = RunningMoments()
        for value, weight in zip(values.tolist(), weights.tolist(), strict=True):
            moments.add_sample(value, weight)
        loaded = msgspec.json.decode(msgspec.json.encode(moments), type=RunningMoments)
        mean = np.average(values, weights=weights)
        assert (loaded.mean, loaded.variance) == pytest.approx(
            (mean, np.average((values - mean) ** 2, weights=weights))
        )
