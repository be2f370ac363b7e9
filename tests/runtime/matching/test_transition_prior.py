"""The evidence of transition times, on simulated gaps whose true distribution is known."""

import numpy as np

from edgereid_runtime.matching.transition_prior import TransitionHistogram, get_gap_bins


def fit_log_ratios(draw_matched_gap):
    """Returns the evidence by gap, after 500 matches among candidates that are uniform over ten minutes."""
    rng, histogram = np.random.default_rng(0), TransitionHistogram()
    for _ in range(500):
        histogram.add_match(np.array([draw_matched_gap(rng)]), rng.uniform(0, 600, 50), weight=1)
    return lambda gaps: histogram.compute_log_ratios()[get_gap_bins(np.array(gaps))]


def test_typical_transition_time_is_positive_evidence_and_others_are_negative():
    typical, late, unknown = fit_log_ratios(lambda rng: rng.normal(20, 3))([20, 300, np.nan])
    assert (typical > 2, late < -2, unknown) == (True, True, 0)


def test_uninformative_times_give_no_evidence():
    assert np.abs(fit_log_ratios(lambda rng: rng.uniform(0, 600))([100, 200, 400])).max() < 0.3  # 2 sigma at 45 counts
