"""Tests threshold fitting on synthetic embeddings. Accept rates are always measured on held-out identities."""

import numpy as np
import pytest

from edgereid_calibration.threshold import LabeledEmbeddings, compute_pairwise_match_mask, fit_threshold
from edgereid_runtime.arrays import l2_normalize
from edgereid_runtime.matching.fitted_threshold import FittedThreshold, compute_gallery_capacity

WIDTH = 64
NIGHT_OFFSET, DUSK_OFFSET = l2_normalize(np.random.default_rng(9).standard_normal((2, WIDTH)))


def generate_embeddings(seed, identity_count=150, night=True):
    """Returns four clips per identity. With `night`, every other one is infrared, where impostors score higher."""
    rng, identity_ids = np.random.default_rng(seed), np.repeat(np.arange(identity_count), 4)
    centers = rng.standard_normal((identity_count, WIDTH))[identity_ids]
    vectors = l2_normalize(centers + 0.7 * rng.standard_normal(centers.shape))
    infrared = (np.arange(len(identity_ids)) % 2 == 1) & night
    vectors[infrared] = l2_normalize(vectors[infrared] * 0.9 ** np.arange(WIDTH) + NIGHT_OFFSET)
    return LabeledEmbeddings(vectors.astype(np.float32), identity_ids, np.arange(len(identity_ids)), infrared)


def shift_embeddings_to_dusk(day):
    return LabeledEmbeddings(
        l2_normalize(day.vectors + 2 * DUSK_OFFSET).astype(np.float32),
        day.identity_ids,
        day.source_groups,
        day.infrared,
    )


def measure_false_and_true_accept_rates(threshold, held_out):
    """Returns the false accept rate and the true accept rate."""
    is_match = compute_pairwise_match_mask(threshold, held_out.vectors)
    return is_match[held_out.identity_ids[:, None] != held_out.identity_ids].mean(), is_match[
        held_out.get_genuine_mask()
    ].mean()


def test_threshold_meets_false_accept_rate_per_modality_and_preserves_daylight_recall():
    threshold, held_out = (
        fit_threshold(generate_embeddings(0), [], false_accept_rate=0.01, frames=8),
        generate_embeddings(1),
    )
    day, night = held_out.select_rows(~held_out.infrared), held_out.select_rows(held_out.infrared)
    assert 0.005 < measure_false_and_true_accept_rates(threshold, day)[0] < 0.015
    assert 0.005 < measure_false_and_true_accept_rates(threshold, night)[0] < 0.015
    assert threshold.false_accept_rate == pytest.approx(0.01, rel=0.5)
    day_only_threshold = fit_threshold(generate_embeddings(0, night=False), [], false_accept_rate=0.01, frames=8)
    assert (
        measure_false_and_true_accept_rates(threshold, day)[1]
        > measure_false_and_true_accept_rates(day_only_threshold, day)[1] - 0.02
        > 0.9
    )


def test_false_accept_rate_holds_under_simulated_lighting():
    day, dusk = generate_embeddings(0, night=False), shift_embeddings_to_dusk(generate_embeddings(1, night=False))
    assert measure_false_and_true_accept_rates(fit_threshold(day, [], false_accept_rate=0.01, frames=8), dusk)[0] > 0.9
    false_accepts, true_accepts = measure_false_and_true_accept_rates(
        fit_threshold(day, [shift_embeddings_to_dusk(day)], false_accept_rate=0.01, frames=8), dusk
    )
    assert (false_accepts < 0.015, true_accepts > 0.9) == (True, True)


def test_threshold_rises_with_gallery_size_up_to_calibrated_capacity():
    threshold = fit_threshold(generate_embeddings(0), [], false_accept_rate=0.01, frames=8)
    thresholds = [
        FittedThreshold(threshold, WIDTH).get_thresholds(template_count)[0]
        for template_count in (1, 5, compute_gallery_capacity(threshold) + 1, 10**6)
    ]
    assert thresholds[0] < thresholds[1] < thresholds[2] == thresholds[3]


def test_too_few_identities_give_no_threshold():
    assert fit_threshold(generate_embeddings(0, identity_count=10), [], false_accept_rate=0.01, frames=8) is None
