"""mAP, CMC and mINP, against hand-computed values and an independent evaluator."""

import tracemalloc

import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from edgereid import EdgeReidError
from edgereid.evaluation.metrics import EvaluationProtocol, Trial, compute_retrieval_scores, has_true_matches


def compute_reference_retrieval_scores(vectors, identity_ids, cameras, trial, is_sysu):
    """Returns scikit-learn's mAP, with CMC and mINP from a full sort, and the number of skipped queries."""
    average_precision_score = pytest.importorskip("sklearn.metrics").average_precision_score
    rows = []
    for query in trial.queries:
        identity_id, camera, similarities = identity_ids[query], cameras[query], vectors @ vectors[query]
        gallery = [index for index in trial.gallery if (identity_ids[index], cameras[index]) != (identity_id, camera)]
        gallery = [index for index in gallery if not (is_sysu and (camera, cameras[index]) == (3, 2))]
        gallery.sort(key=lambda index: (-similarities[index], identity_ids[index] == identity_id))  # impostors win ties
        ranked_ids = identity_ids[gallery].tolist()
        is_genuine = identity_ids[gallery] == identity_id
        if is_genuine.any():
            first_rank = (list(dict.fromkeys(ranked_ids)) if is_sysu else ranked_ids).index(identity_id) + 1
            average_precision = average_precision_score(is_genuine, similarities[gallery])
            inverse_negative_penalty = is_genuine.sum() / (np.flatnonzero(is_genuine)[-1] + 1)
            rows.append([average_precision, *(first_rank <= k for k in (1, 5, 10, 20)), inverse_negative_penalty])
    return 100 * np.mean(rows, axis=0), len(trial.queries) - len(rows)


@given(seed=st.integers(0, 10**6), levels=st.sampled_from([1, 2, 3, 50]), is_sysu=st.booleans())
def test_scores_equal_independent_evaluator_including_ties(seed, levels, is_sysu):
    rng = np.random.default_rng(seed)
    vectors = rng.integers(levels, size=(70, 3)).astype(np.float32)  # few levels give many exact ties
    identity_ids, cameras = rng.integers(25, size=70), rng.integers(1, 4, size=70)
    trial = Trial(np.arange(15), np.arange(10, 70))
    protocol = EvaluationProtocol(
        "", identity_ids, cameras, [trial], (3, 2) if is_sysu else None, has_identity_level_cmc=is_sysu
    )
    assume(has_true_matches(protocol))
    expected, skipped = compute_reference_retrieval_scores(vectors, identity_ids, cameras, trial, is_sysu)
    scores = compute_retrieval_scores(protocol, vectors)
    actual = [scores.map, scores.rank1, scores.rank5, scores.rank10, scores.rank20, scores.minp]
    np.testing.assert_allclose(actual, expected)
    assert (scores.skipped_queries, scores.queries) == (skipped, 15 - skipped)


def test_retrieval_scores_equal_hand_computed_values():
    # After the same-camera match is dropped, the ranking is: impostor, genuine, impostor, genuine.
    vectors = np.array([[1], [0.99], [0.9], [0.8], [0.7], [0.6]], np.float32)
    protocol = EvaluationProtocol(
        "", np.array([1, 1, 2, 1, 3, 1]), np.array([0, 0, 0, 1, 1, 1]), [Trial([0], np.arange(1, 6))]
    )
    scores = compute_retrieval_scores(protocol, vectors)
    assert (scores.map, scores.rank1, scores.rank5, scores.minp) == (50, 0, 100, 50)


def test_protocol_without_true_matches_is_rejected():
    with pytest.raises(EdgeReidError, match="No query has a true match"):
        compute_retrieval_scores(
            EvaluationProtocol("", np.arange(3), np.arange(3), [Trial(np.arange(3), np.arange(3))]), np.eye(3)
        )


def test_peak_memory_is_below_full_similarity_matrix():
    count = 50_000
    vectors = np.random.default_rng(0).standard_normal((count, 8), np.float32)
    protocol = EvaluationProtocol(
        "", np.arange(count) // 2, np.arange(count), [Trial(np.arange(3000), np.arange(count))]
    )
    tracemalloc.start()
    compute_retrieval_scores(protocol, vectors)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 300e6  # the full similarity matrix would take 600 MB
