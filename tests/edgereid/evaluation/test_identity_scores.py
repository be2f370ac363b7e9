"""IDF1 and the error rates, against hand-computed values and SciPy's assignment solver."""

import numpy as np
import pytest
from scipy.optimize import linear_sum_assignment

from edgereid.evaluation.identity_scores import IdentityScores, score_predicted_ids
from edgereid_runtime.errors import EdgeReidError


@pytest.mark.parametrize(
    ("ground_truth", "predicted_ids", "expected"),
    [
        ("aabb", [7, 7, 0, 0], IdentityScores(idf1=100, ids=2, people=2, undecided=0, wrong=0)),
        ("aaaa", [1, 1, 1, 2], IdentityScores(idf1=75, ids=2, people=1, undecided=0, wrong=0)),
        ("aaab", [1, 1, 1, 1], IdentityScores(idf1=75, ids=1, people=2, undecided=0, wrong=25)),
        ("aaaaa", [None, None, 1, 1, 1], IdentityScores(idf1=75, ids=1, people=1, undecided=40, wrong=0)),
        ("ab", [None, None], IdentityScores(idf1=0, ids=0, people=2, undecided=100, wrong=0)),
        # A greedy assignment would match 3 boxes, and the optimal one matches 4.
        ("aaaaabbc", [1, 1, 1, 2, 2, 1, 1, 1], IdentityScores(idf1=50, ids=2, people=3, undecided=0, wrong=37.5)),
    ],
)
def test_identity_scores_equal_hand_computed_values(ground_truth, predicted_ids, expected):
    assert score_predicted_ids(ground_truth, predicted_ids) == expected


@pytest.mark.parametrize(("identity_count", "id_count"), [(12, 12), (5, 30), (30, 5)])
def test_idf1_equals_scipy_assignment(identity_count, id_count):
    rng = np.random.default_rng(identity_count)
    ground_truth, predicted_ids = rng.integers(identity_count, size=600), rng.integers(id_count, size=600)
    is_decided = rng.random(600) < 0.8
    confusion_matrix = np.zeros((identity_count, id_count))
    np.add.at(confusion_matrix, (ground_truth[is_decided], predicted_ids[is_decided]), 1)
    true_positives = confusion_matrix[linear_sum_assignment(confusion_matrix, maximize=True)].sum()
    precision, recall = true_positives / is_decided.sum(), true_positives / 600
    scores = score_predicted_ids(ground_truth.tolist(), np.where(is_decided, predicted_ids, None).tolist())
    assert scores.idf1 == pytest.approx(200 * precision * recall / (precision + recall))


@pytest.mark.parametrize(("ground_truth", "predicted_ids"), [("", []), ("ab", [1])])
def test_empty_or_mismatched_inputs_are_rejected(ground_truth, predicted_ids):
    with pytest.raises(EdgeReidError, match="one predicted id per box"):
        score_predicted_ids(ground_truth, predicted_ids)
