"""Validates the input convention (normalization and channel order) that the user states for an external model.

The parity check cannot detect an incorrect convention, since the export and its source receive the same input.
"""

import logging
from dataclasses import replace

import numpy as np

from edgereid.data.dataset import Tracklet
from edgereid.data.duplicates import compute_pixel_vectors
from edgereid.evaluation.evaluation_set import EvaluationSet
from edgereid.evaluation.intervals import MIN_BOOTSTRAP_IDENTITIES, compute_sign_flip_p_value
from edgereid.evaluation.metrics import (
    EvaluationProtocol,
    Trial,
    compute_retrieval_scores,
    has_true_matches,
    iter_genuine_and_impostor_masks,
    rank_gallery,
)
from edgereid.evaluation.parity import MIN_GAIN_OVER_PIXELS, compute_total_variance
from edgereid.progress import track_progress
from edgereid_export.external.convention import Convention, list_common_conventions
from edgereid_export.external.model import ExternalModel
from edgereid_runtime.arrays import Array, Floats, Pixels, compute_row_cosines, l2_normalize
from edgereid_runtime.errors import CheckError
from edgereid_runtime.formats.manifest import Manifest
from edgereid_runtime.images.preprocessing import preprocess_crop

log = logging.getLogger(__name__)

# Exported manifests store these two caveats, and `get_convention_caveat` finds them by their text.
_UNCHECKED_CAVEAT = "the input convention is unchecked"
_SCALE_ONLY_CAVEAT = "of the input convention, only the scale was checked"
_LABELED_FRAME_COUNT = 768
_UNLABELED_FRAME_COUNT = 48
_FRAMES_PER_SEQUENCE = 4
_SEQUENCES_PER_IDENTITY = 8
# Under domain shift, a model can score significantly higher with an incorrect convention than with the correct one.
# So an outperformed convention is rejected only if it also falls to the raw-pixel baseline, or retains less than this
# fraction of the alternative's mAP above chance.
_MIN_RETAINED_FRACTION = 0.5
_SIGNIFICANCE_LEVEL = 0.05  # family-wise, over all alternative conventions
_CONFIRMATION_MARGIN = 5  # mAP points below the best convention
_CANDIDATE_GAIN_OVER_PIXELS = 15  # mAP points; scores near the raw-pixel baseline are no evidence for a convention


def check_input_convention(model: ExternalModel, evaluation_set: EvaluationSet | None) -> str:
    """Validates `model.convention`, by mAP if the data are labeled and otherwise by the model's response to scale.

    Returns:
        A caveat for the parity record that says what was not checked, or "" if labels confirm the convention.

    Raises:
        CheckError: The convention loses most of the model's accuracy, or its scale is off by a factor of 255.
    """
    if evaluation_set is None:
        return _UNCHECKED_CAVEAT
    if evaluation_set.protocols and _confirm_convention_by_map(model, evaluation_set):
        return ""
    if not model.has_uint8_input:
        _check_input_scale(model, evaluation_set)
    return _SCALE_ONLY_CAVEAT


def get_convention_caveat(manifest: Manifest) -> str:
    """Returns the convention caveat of an existing export, or "". A re-export inherits it with the graph."""
    reason = manifest.parity.reason if manifest.parity else ""
    return next((caveat for caveat in (_UNCHECKED_CAVEAT, _SCALE_ONLY_CAVEAT) if caveat in reason), "")


def _confirm_convention_by_map(model: ExternalModel, evaluation_set: EvaluationSet) -> bool:
    """Compares the stated convention's mAP with that of the common normalizations and of the other channel order.

    Returns:
        Whether the stated convention is close to the best one, on enough identities.

    Raises:
        CheckError: It is outperformed, and is near the raw-pixel baseline or below `_MIN_RETAINED_FRACTION`.
    """
    item_indices, protocol = _sample_labeled_subset(evaluation_set)
    if not has_true_matches(protocol):
        return False
    items = [evaluation_set.items[index] for index in item_indices]
    clips = [_sample_frames(model, item, _FRAMES_PER_SEQUENCE) for item in items]

    def embed_clips(convention: Convention) -> Floats:
        sums = [_embed_frames(model, clip, convention).sum(axis=0) for clip in clips]
        return _normalize_features(np.array(sums))

    stated = model.convention
    common = [] if model.has_uint8_input else list_common_conventions(stated.color)
    conventions = dict.fromkeys([stated, *common])  # an ordered set
    vectors = {convention: embed_clips(convention) for convention in track_progress(conventions, "Conventions")}
    scores = {convention: compute_retrieval_scores(protocol, vectors[convention]).map for convention in vectors}
    best_normalization = max(scores, key=scores.__getitem__)
    swapped = replace(best_normalization, color="bgr" if stated.color == "rgb" else "rgb")
    vectors[swapped] = embed_clips(swapped)
    scores[swapped] = compute_retrieval_scores(protocol, vectors[swapped]).map

    pixel_map = compute_retrieval_scores(protocol, compute_pixel_vectors(items)).map
    candidates = [convention for convention in vectors if scores[convention] >= pixel_map + _CANDIDATE_GAIN_OVER_PIXELS]

    def is_outperformed(convention: Convention, fraction: float) -> bool:
        # The Bonferroni correction counts every convention that was tried, since the data selected the candidates.
        level = _SIGNIFICANCE_LEVEL / (len(vectors) - 1)
        return any(
            _compute_map_retention_p_value(protocol, vectors[convention], vectors[candidate], fraction) < level
            for candidate in candidates
            if candidate != convention
        )

    if is_outperformed(stated, fraction=1):
        # Similar scores cannot distinguish conventions, so suggest the most common one that nothing outperforms.
        suggested = next(convention for convention in vectors if not is_outperformed(convention, fraction=1))
        comparison = (
            f"{stated}: on a sample of the test identities that gives {scores[stated]:.1f} mAP, "
            f"and {suggested} gives {scores[suggested]:.1f}."
        )
        if scores[stated] < pixel_map + MIN_GAIN_OVER_PIXELS or is_outperformed(stated, _MIN_RETAINED_FRACTION):
            raise CheckError(f"The model does not expect {comparison}")
        log.info(f"Check that the model was trained with {comparison} A correct convention can also score lower.")
        return False
    has_enough_identities = len(np.unique(protocol.identity_ids)) >= MIN_BOOTSTRAP_IDENTITIES
    return has_enough_identities and scores[stated] > max(scores.values()) - _CONFIRMATION_MARGIN


def _compute_map_retention_p_value(
    protocol: EvaluationProtocol, vectors: Floats, alternative_vectors: Floats, fraction: float
) -> float:
    """Tests the null hypothesis that `vectors` reach `fraction` of the mAP above chance of `alternative_vectors`."""
    constant_vectors = np.ones((len(vectors), 1))
    actual, alternative, chance = (
        rank_gallery(protocol, protocol.trials[0], rows) for rows in (vectors, alternative_vectors, constant_vectors)
    )
    required = chance.average_precision + fraction * (alternative.average_precision - chance.average_precision)
    return compute_sign_flip_p_value(protocol.identity_ids[actual.queries], required - actual.average_precision)


def _check_input_scale(model: ExternalModel, evaluation_set: EvaluationSet) -> None:
    """Raises CheckError if the model responds as if its input were off by a factor of 255. This needs no labels.

    Inputs that are 255 times too small collapse the embeddings to one vector. Inputs that are 255 times too large
    saturate the network, so that contrast has no effect.
    """
    item_indices = _select_evenly_spaced_indices(len(evaluation_set.items), _UNLABELED_FRAME_COUNT)
    frames = np.concatenate([_sample_frames(model, evaluation_set.items[index], 1) for index in item_indices])
    # Each frame is stretched to full brightness, since dark crops would mask the saturation.
    max_values = frames.max(axis=(1, 2, 3), keepdims=True).clip(1)
    frames = (frames * (255 / max_values)).astype(np.uint8)

    def measure_response(convention: Convention) -> tuple[float, float]:
        """Returns the embeddings' total variance, and their mean cosine distance to those at 4 times the contrast."""
        red, green, blue = (std / 4 for std in convention.std)
        vectors = _embed_frames(model, frames, convention)
        high_contrast_vectors = _embed_frames(model, frames, replace(convention, std=(red, green, blue)))
        return compute_total_variance(vectors), float(1 - compute_row_cosines(vectors, high_contrast_vectors).mean())

    stated = model.convention
    is_unscaled = max(stated.std) < 16
    alternative = Convention.from_preset("unit" if is_unscaled else "none", stated.color)
    variance, contrast_shift = measure_response(stated)
    alternative_variance, alternative_contrast_shift = measure_response(alternative)
    is_collapsed = alternative_variance > 3 * variance
    is_saturated = alternative_variance > variance and alternative_contrast_shift > max(0.05, 4 * contrast_shift)
    if is_collapsed or is_saturated:
        suggestion = f"{Convention.from_preset('imagenet')} or {alternative}" if is_unscaled else str(alternative)
        symptom = "are 255 times too large" if is_unscaled else "are scaled twice"
        raise CheckError(
            f"The model does not expect {stated}: it responds as if its pixels {symptom}. Try {suggestion}."
        )


def _sample_labeled_subset(evaluation_set: EvaluationSet) -> tuple[list[int], EvaluationProtocol]:
    """Samples one query per identity with its true matches. Returns their item indices and an all-vs-all protocol."""
    protocol, rng = evaluation_set.protocols["all"], np.random.default_rng(0)
    trial = protocol.trials[0]
    queries = rng.permutation(trial.queries)
    masks = iter_genuine_and_impostor_masks(protocol, Trial(queries, trial.gallery))
    selected: dict[int, None] = {}  # an ordered set
    sampled_identities, frame_count = set(), 0
    for query, (is_genuine, _) in zip(queries.tolist(), masks, strict=True):
        if is_genuine.any() and protocol.identity_ids[query] not in sampled_identities:
            sampled_identities.add(protocol.identity_ids[query])
            true_matches = rng.permutation(trial.gallery[is_genuine]).tolist()
            indices = [query, *true_matches[: _SEQUENCES_PER_IDENTITY - 1]]
            selected |= dict.fromkeys(indices)
            frame_count += sum(min(len(evaluation_set.items[index]), _FRAMES_PER_SEQUENCE) for index in indices)
        if frame_count >= _LABELED_FRAME_COUNT:
            break
    item_indices, all_rows = list(selected), np.arange(len(selected))
    return item_indices, EvaluationProtocol(
        protocol.name,
        protocol.identity_ids[item_indices],
        protocol.cameras[item_indices],
        [Trial(all_rows, all_rows)],
        source_groups=None if protocol.source_groups is None else protocol.source_groups[item_indices],
    )


def _sample_frames(model: ExternalModel, tracklet: Tracklet, frame_count: int) -> Pixels:
    """Returns up to `frame_count` evenly spaced frames of a tracklet, as RGB [N, H, W, 3] at the model's input size."""
    height, width = model.manifest.height, model.manifest.width
    indices = _select_evenly_spaced_indices(len(tracklet), frame_count)
    return np.stack([preprocess_crop(tracklet.read_crop(index), height, width, "rgb") for index in indices])


def _select_evenly_spaced_indices(length: int, index_count: int) -> Array:
    """Returns up to `index_count` distinct indices from 0 to `length - 1`."""
    return np.unique(np.linspace(0, length - 1, index_count).astype(int))


def _embed_frames(model: ExternalModel, frames: Pixels, convention: Convention) -> Floats:
    return _normalize_features(model.compute_features(frames, convention))


def _normalize_features(features: Floats) -> Floats:
    """Returns unit vectors. Zero or non-finite rows, which an incorrect convention can cause, become one constant."""
    with np.errstate(all="ignore"):
        vectors = l2_normalize(features.astype(np.float64))
    is_finite = np.isfinite(vectors).all(axis=1, keepdims=True)
    return np.where(is_finite, vectors, vectors.shape[1] ** -0.5)
