"""Computes IDF1 and error rates of a recognizer's per-box ids against the ground truth."""

from collections import Counter
from collections.abc import Hashable, Iterable, Sequence

import lap
import msgspec
import numpy as np

from edgereid_runtime.errors import EdgeReidError


class IdentityScores(msgspec.Struct, frozen=True):
    """Holds the accuracy of a recognizer's ids against the ground truth.

    Attributes:
        idf1: The IDF1 in percent: the F1 score over boxes, after matching true identities to ids one to one. An
            undecided box is a false negative.
        ids: The number of distinct predicted ids.
        people: The number of ground-truth identities.
        undecided: The percentage of boxes that have no id.
        wrong: The percentage of boxes with another identity's id. An id belongs to the identity with most of its boxes.
    """

    idf1: float
    ids: int
    people: int
    undecided: float
    wrong: float


def score_predicted_ids(ground_truth: Sequence[Hashable], predicted_ids: Sequence[int | None]) -> IdentityScores:
    """Scores the predicted ids of a set of boxes.

    Args:
        ground_truth: The true identity of each box.
        predicted_ids: The predicted id of each box, or None if it was undecided.

    Returns:
        The scores.

    Raises:
        EdgeReidError: The arguments are empty, or differ in length.
    """
    box_count = len(ground_truth)
    if not box_count or box_count != len(predicted_ids):
        raise EdgeReidError(
            f"Scoring needs at least one box and one predicted id per box, but got {len(predicted_ids)} ids for "
            f"{box_count} boxes."
        )
    pair_counts = Counter(pair for pair in zip(ground_truth, predicted_ids, strict=True) if pair[1] is not None)
    majority_counts: dict[int | None, int] = {}
    for (_, predicted_id), count in pair_counts.items():
        majority_counts[predicted_id] = max(count, majority_counts.get(predicted_id, 0))
    decided_count = pair_counts.total()
    return IdentityScores(
        idf1=100 * 2 * _count_id_true_positives(pair_counts) / (box_count + decided_count),
        ids=len(majority_counts),
        people=len(set(ground_truth)),
        undecided=100 * (box_count - decided_count) / box_count,
        wrong=100 * (decided_count - sum(majority_counts.values())) / box_count,
    )


def _count_id_true_positives(pair_counts: Counter[tuple[Hashable, int | None]]) -> int:
    """Returns IDTP: the number of correct boxes under the optimal one-to-one assignment of identities to ids."""
    if not pair_counts:
        return 0
    rows = _factorize_labels(identity for identity, _ in pair_counts)
    columns = _factorize_labels(predicted_id for _, predicted_id in pair_counts)
    confusion_matrix = np.zeros((max(rows) + 1, max(columns) + 1))
    confusion_matrix[rows, columns] = list(pair_counts.values())
    cost, _, _ = lap.lapjv(-confusion_matrix, extend_cost=True)
    return round(-float(cost))


def _factorize_labels(labels: Iterable[Hashable]) -> list[int]:
    """Maps labels, which need not be sortable, to integers in order of first occurrence."""
    codes: dict[Hashable, int] = {}
    return [codes.setdefault(label, len(codes)) for label in labels]
