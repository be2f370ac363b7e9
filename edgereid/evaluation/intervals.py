"""Computes confidence intervals and significance tests for paired differences in per-query scores.

The queries of one identity are correlated, so identities are the sampling unit.
"""

from statistics import NormalDist

import numpy as np

from edgereid.evaluation.metrics import EvaluationProtocol, Rankings, rank_gallery
from edgereid_runtime.arrays import Array, Floats
from edgereid_runtime.formats.manifest import Accuracy, Change

# A bootstrap of fewer identities underestimates the variance, so Student's t interval is used instead.
MIN_BOOTSTRAP_IDENTITIES = 10
_T_QUANTILES = (12.706, 4.303, 3.182, 2.776, 2.571, 2.447, 2.365, 2.306)  # 97.5%, for 1 to 8 degrees of freedom


def compute_accuracy_change(protocol: EvaluationProtocol, reference_vectors: Floats, vectors: Floats) -> Accuracy:
    """Returns the mAP and rank-1 of `reference_vectors` and of `vectors`, with the 95% interval of each change.

    Both arrays have one row per item of the protocol. Their widths may differ.
    """
    before = _rank_all_trials(protocol, reference_vectors)
    after = _rank_all_trials(protocol, vectors)
    identity_ids = protocol.identity_ids[after.queries]
    return Accuracy(
        people=len(np.unique(identity_ids)),
        map=_compute_score_change(identity_ids, before.average_precision, after.average_precision),
        rank1=_compute_score_change(identity_ids, before.first_rank == 1, after.first_rank == 1),
    )


def compute_sign_flip_p_value(identity_ids: Array, differences: Array) -> float:
    """Returns the one-sided p-value of a paired permutation test that the queries' mean difference is above zero.

    The signs of one identity's queries are flipped together.
    """
    sums = np.bincount(np.unique(identity_ids, return_inverse=True)[1], weights=differences)
    flips = np.random.default_rng(0).integers(2, size=(9999, len(sums)))
    # Flipping a subset gives a total at least as large as the observed one if the subset's sum is not positive.
    return float((1 + (flips @ sums <= 0).sum()) / (1 + len(flips)))


def _rank_all_trials(protocol: EvaluationProtocol, vectors: Floats) -> Rankings:
    """Returns the concatenated rankings of all trials."""
    rankings = [rank_gallery(protocol, trial, vectors) for trial in protocol.trials]
    return Rankings(
        queries=np.concatenate([ranking.queries for ranking in rankings]),
        average_precision=np.concatenate([ranking.average_precision for ranking in rankings]),
        first_rank=np.concatenate([ranking.first_rank for ranking in rankings]),
        inverse_negative_penalty=np.concatenate([ranking.inverse_negative_penalty for ranking in rankings]),
    )


def _compute_score_change(identity_ids: Array, before: Array, after: Array) -> Change:
    """Returns the means of two per-query scores in percent, and the 95% interval of their difference."""
    before, after = 100.0 * before, 100.0 * after
    _, identity_indices = np.unique(identity_ids, return_inverse=True)
    change_sums = np.bincount(identity_indices, weights=after - before)
    query_counts = np.bincount(identity_indices)
    use_bootstrap = len(query_counts) >= MIN_BOOTSTRAP_IDENTITIES
    compute_interval = _compute_bootstrap_interval if use_bootstrap else _compute_t_interval
    return Change(float(before.mean()), float(after.mean()), compute_interval(change_sums, query_counts))


def _compute_t_interval(change_sums: Array, query_counts: Array) -> tuple[float, float]:
    """Returns Student's t interval of the mean change, from each identity's summed change and query count."""
    identity_count, mean = len(query_counts), change_sums.sum() / query_counts.sum()
    if identity_count == 1:
        return -100, 100
    residuals = change_sums - mean * query_counts
    standard_error = np.std(residuals, ddof=1) / query_counts.mean() / np.sqrt(identity_count)
    margin = _T_QUANTILES[identity_count - 2] * standard_error
    low, high = np.clip([mean - margin, mean + margin], -100, 100).tolist()
    return low, high


def _compute_bootstrap_interval(change_sums: Array, query_counts: Array) -> tuple[float, float]:
    """Returns the percentile bootstrap interval of the mean change, resampling identities."""
    identity_count = len(query_counts)
    resamples = np.random.default_rng(0).integers(identity_count, size=(2000, identity_count))
    tail_percent = _compute_tail_percent(identity_count)
    mean_changes = change_sums[resamples].sum(1) / query_counts[resamples].sum(1)
    low, high = np.percentile(mean_changes, [tail_percent, 100 - tail_percent]).tolist()
    return low, high


def _compute_tail_percent(identity_count: int) -> float:
    """Returns the percentage to trim from each tail of the bootstrap distribution, which tends to 2.5.

    Plain percentile intervals are too narrow for small samples, so they are expanded to match Student's t.
    """
    degrees_of_freedom, z = max(1, identity_count - 1), NormalDist().inv_cdf(0.975)
    t = z + (z**3 + z) / (4 * degrees_of_freedom)
    return 100 * NormalDist().cdf(-t * (identity_count / degrees_of_freedom) ** 0.5)
