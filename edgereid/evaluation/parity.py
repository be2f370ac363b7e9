"""Implements the parity check, which decides whether a model matches its reference."""

import math
from typing import Literal

import numpy as np

from edgereid.data.model_labeled import MARKER_FILE_NAME
from edgereid.evaluation.comparison import Comparison
from edgereid.evaluation.intervals import MIN_BOOTSTRAP_IDENTITIES, compute_accuracy_change
from edgereid_runtime.arrays import Array, Floats, compute_row_cosines, iter_similarity_rows
from edgereid_runtime.errors import CheckError
from edgereid_runtime.formats.manifest import Accuracy, BoxParity, Parity, Precision

MIN_COSINE: dict[Precision, float] = {"fp32": 0.9999, "fp16": 0.999, "int8": 0.98}
DEFAULT_MAX_DROP: dict[Precision, float] = {"fp32": 0.1, "fp16": 0.1, "int8": 0.5}

_MIN_VARIANCE = 5e-4
_MIN_IDENTITIES_TO_PROVE = 20
MIN_GAIN_OVER_PIXELS = 10  # mAP points; untrained and ImageNet networks do not exceed the raw-pixel baseline
_NEIGHBOR_SAMPLE_SIZE = 4096
_MAX_NEIGHBOR_COUNT = 30  # reaches beyond a crop's own track, whose frames stay neighbors under any projection
# A projection may lose this fraction of nearest neighbors: base + slope * max_map_drop_points.
_NEIGHBOR_LOSS_BASE, _NEIGHBOR_LOSS_SLOPE = 0.1, 0.05


def evaluate_parity(comparison: Comparison, max_drop: float | None = None) -> Parity:
    """Computes the verdict: "failed" if a check fails, "unproved" if the evidence is inconclusive, else "proved".

    Args:
        comparison: The embeddings of the model and of its reference.
        max_drop: The maximum mAP drop, in percentage points. By default, the precision's `DEFAULT_MAX_DROP`.

    Returns:
        The verdict, with its reason and its measurements.
    """
    max_drop = DEFAULT_MAX_DROP[comparison.precision] if max_drop is None else max_drop
    cosines = compute_row_cosines(comparison.vectors, comparison.aligned_reference_vectors)
    accuracies = {
        name: compute_accuracy_change(protocol, comparison.reference_vectors, comparison.vectors)
        for name, protocol in comparison.protocols.items()
    }
    verdict: Literal["proved", "unproved", "failed"]
    failure = (
        _find_drift_failure(comparison, cosines)
        or _find_accuracy_failure(accuracies, max_drop)
        or _find_projection_failure(comparison, accuracies, max_drop)
    )
    if failure:
        verdict, reason = "failed", failure
    elif inconclusive_reason := _get_inconclusive_reason(comparison, accuracies, max_drop):
        verdict, reason = "unproved", inconclusive_reason
    else:
        verdict, reason = "proved", f"mAP drops by at most {max_drop}, with 95% confidence"
    neighbor_recall = _compute_neighbor_recall(comparison.reference_vectors, comparison.vectors, 1)
    return Parity(
        verdict=verdict,
        reason=reason,
        data=_classify_evaluation_data(comparison),
        sequences=len(cosines),
        lowest_cosine=float(cosines.min()),
        mean_cosine=float(cosines.mean()),
        neighbour_agreement=float(neighbor_recall.mean()),
        simulated=comparison.is_simulated,
        max_drop=max_drop,
        protocol=_describe_protocol(comparison),
        accuracy=accuracies,
    )


def enforce_parity_verdict(parity: Parity | BoxParity, strict: bool, message_suffix: str = "") -> None:
    """Raises CheckError if the verdict is "failed" or, with `strict`, "unproved"."""
    if parity.verdict == "failed" or (strict and parity.verdict != "proved"):
        raise CheckError(f"Parity {parity.verdict}: {parity.reason}.{message_suffix}")


def is_above_pixel_baseline(comparison: Comparison, accuracies: dict[str, Accuracy]) -> bool:
    """Returns whether the mAP clearly exceeds that of raw pixels. It does not for untrained models or trivial data."""
    if comparison.pixel_map is None:
        return True
    return accuracies["all"].map.model >= comparison.pixel_map + MIN_GAIN_OVER_PIXELS


def compute_total_variance(vectors: Floats) -> float:
    """Returns the summed variance of vectors [N, E]. For unit vectors it is 1 minus the mean cosine of all pairs."""
    return float(vectors.var(axis=0).sum())


def _describe_protocol(comparison: Comparison) -> str:
    if not comparison.protocols:
        return ""
    return comparison.protocols["all"].name + (", model-labelled" if comparison.is_model_labeled else "")


def _classify_evaluation_data(comparison: Comparison) -> Literal["labelled", "unlabelled", "generated"]:
    if comparison.protocols:
        return "labelled"
    return "generated" if comparison.is_generated else "unlabelled"


def _find_drift_failure(comparison: Comparison, cosines: Floats) -> str | None:
    """Returns a failure reason if the embeddings have collapsed, or their mean cosine to the reference is too low."""
    reference_variance = compute_total_variance(comparison.reference_vectors)
    min_variance = max(_MIN_VARIANCE, reference_variance / 2)
    if len(cosines) > 1 and compute_total_variance(comparison.vectors) < min_variance:
        is_reference_collapsed = reference_variance < _MIN_VARIANCE
        hint = ", in the reference too, as they do when pixels are scaled twice" if is_reference_collapsed else ""
        return f"the embeddings of different inputs barely differ{hint}"
    min_cosine = MIN_COSINE[comparison.precision]
    # Each modality is checked separately, so that many visible-light sequences cannot mask a few infrared failures.
    for qualifier, mask in (("", ~comparison.is_infrared), (" on infrared", comparison.is_infrared)):
        if not mask.any():
            continue
        mean = cosines[mask].mean()
        if np.isnan(mean) or mean < min_cosine:
            return f"the mean cosine{qualifier} is {mean:.5f}, and {comparison.precision} needs {min_cosine}"
    return None


def _find_accuracy_failure(accuracies: dict[str, Accuracy], max_map_drop_points: float) -> str | None:
    """Returns a failure reason if the whole confidence interval of an mAP change is below `-max_map_drop_points`."""
    for name, accuracy in accuracies.items():
        if accuracy.map.interval[1] < -max_map_drop_points:
            drop = accuracy.map.reference - accuracy.map.model
            return f"mAP ({name}) drops by {drop:.2f}, and the budget is {max_map_drop_points}"
    return None


def _find_projection_failure(
    comparison: Comparison, accuracies: dict[str, Accuracy], max_map_drop_points: float
) -> str | None:
    """Returns a failure reason if a projection loses too many of the full-width model's nearest neighbors.

    Those neighbors substitute for the ground truth only if there are too few labeled identities.
    """
    full, projected = comparison.reference_vectors, comparison.aligned_reference_vectors
    has_labels = accuracies and accuracies["all"].people >= MIN_BOOTSTRAP_IDENTITIES
    if full.shape == projected.shape or comparison.is_generated or has_labels:
        return None
    max_loss = _NEIGHBOR_LOSS_BASE + _NEIGHBOR_LOSS_SLOPE * max_map_drop_points
    for neighbor_count in (1, min(_MAX_NEIGHBOR_COUNT, len(full) // 4 + 1)):
        losses = 1 - _compute_neighbor_recall(full, projected, neighbor_count)
        standard_error = losses.std() / np.sqrt(len(losses))
        if losses.mean() - 2 * standard_error > max_loss:
            return (
                f"the projection to {projected.shape[1]} dimensions loses {losses.mean():.0%} of the full-width "
                f"model's nearest neighbors, and the limit is {max_loss:.0%}"
            )
    return None


def _get_inconclusive_reason(
    comparison: Comparison, accuracies: dict[str, Accuracy], max_map_drop_points: float
) -> str | None:
    """Returns why a model that fails no check is still "unproved", or None if it is "proved"."""
    if comparison.is_generated:
        return "generated frames show that the graph is intact, and nothing of its accuracy, which needs real data"
    if not accuracies:
        return "the embeddings agree, but only labeled data can prove accuracy"
    if comparison.is_model_labeled:
        return f"model-labeled data prove nothing until you have checked the labels and deleted {MARKER_FILE_NAME}"
    if not is_above_pixel_baseline(comparison, accuracies):
        return (
            f"nothing shows that the model identifies people: it scores {accuracies['all'].map.model:.1f} mAP where "
            f"raw pixels score {comparison.pixel_map:.1f}"
        )
    for name, accuracy in accuracies.items():
        drop = accuracy.map.reference - accuracy.map.model
        if drop > max_map_drop_points:
            return (
                f"mAP ({name}) drops by {drop:.2f}, above the budget of {max_map_drop_points}, "
                "on too few data to be sure"
            )
    may_exceed_budget = any(
        accuracy.people >= MIN_BOOTSTRAP_IDENTITIES and accuracy.map.interval[0] < -max_map_drop_points
        for accuracy in accuracies.values()
    )
    if accuracies["all"].people < _MIN_IDENTITIES_TO_PROVE or may_exceed_budget:
        return f"no check failed, but the data are too few to prove that mAP drops by at most {max_map_drop_points}"
    return None


def _compute_neighbor_recall(reference_vectors: Floats, vectors: Floats, neighbor_count: int) -> Floats:
    """Returns, per sampled row, the fraction of its `neighbor_count` reference neighbors that `vectors` preserve."""
    before, after = (
        _find_nearest_neighbors(reference_vectors, neighbor_count),
        _find_nearest_neighbors(vectors, neighbor_count),
    )
    is_preserved = (before[:, :, None] == after[:, None]).any(axis=2)
    recall: Floats = is_preserved.mean(axis=1)
    return recall


def _find_nearest_neighbors(vectors: Floats, count: int) -> Array:
    """Returns the indices [S, count] of the nearest neighbors within an evenly spaced sample of S vectors."""
    stride = math.ceil(len(vectors) / _NEIGHBOR_SAMPLE_SIZE)
    sample = vectors[::stride]
    neighbors = []
    for index, similarities in enumerate(iter_similarity_rows(sample, sample)):
        similarities[index] = -np.inf
        neighbors.append(np.argpartition(similarities, -count)[-count:].copy())
    return np.array(neighbors)
