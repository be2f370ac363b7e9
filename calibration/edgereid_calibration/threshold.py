"""Fits the match threshold to impostor scores, under the recorded lighting and under simulated lighting."""

from collections.abc import Sequence
from dataclasses import dataclass

import msgspec
import numpy as np

from edgereid_runtime.arrays import Array, Floats, l2_normalize
from edgereid_runtime.formats.manifest import Lighting, Threshold
from edgereid_runtime.matching.fitted_threshold import FittedThreshold

MIN_IDENTITY_COUNT = 5  # per modality, so that a few grayscale crops do not count as night data
_CROSS_VALIDATION_REPEATS = 5
_COVARIANCE_RIDGE = 1e-5
_MAX_LIGHTING_RANK_FRACTION = 1 / 8  # of the embedding width; the other dimensions must still separate identities
_SAMPLING_MARGIN = 0.25  # divided by sqrt(identity count): unseen identities include harder impostors


@dataclass(frozen=True)
class LabeledEmbeddings:
    """Holds the embeddings of N clips with their labels.

    Attributes:
        vectors: The L2-normalized embeddings [N, E].
        identity_ids: The identity of each clip, as integers [N].
        source_groups: The recording of each clip, as integers [N]. Two clips of one recording are no genuine pair.
        infrared: Whether each clip is infrared, as booleans [N].
    """

    vectors: Floats
    identity_ids: Array
    source_groups: Array
    infrared: Array

    def select_rows(self, rows: Array) -> "LabeledEmbeddings":
        """Returns the clips that `rows`, a mask or an index array, selects."""
        return LabeledEmbeddings(
            self.vectors[rows], self.identity_ids[rows], self.source_groups[rows], self.infrared[rows]
        )

    def count_identities(self) -> int:
        """Returns the number of distinct identities."""
        return len(np.unique(self.identity_ids))

    def get_genuine_mask(self) -> Array:
        """Returns an upper-triangular mask [N, N] of the pairs with one identity and two source groups."""
        is_same_identity = self.identity_ids[:, None] == self.identity_ids
        mask: Array = np.triu(is_same_identity & (self.source_groups[:, None] != self.source_groups))
        return mask

    def get_impostor_masks(self) -> dict[str, Array]:
        """Returns an upper-triangular mask [N, N] of the impostor pairs, for each of "day", "cross" and "night"."""
        is_impostor = np.triu(self.identity_ids[:, None] != self.identity_ids)
        infrared_counts = self.infrared.astype(np.uint8)[:, None] + self.infrared
        return {name: is_impostor & (infrared_counts == count) for count, name in enumerate(("day", "cross", "night"))}


def fit_threshold(
    recorded: LabeledEmbeddings, relit: Sequence[LabeledEmbeddings], false_accept_rate: float, frames: int
) -> Threshold | None:
    """Fits and cross-validates a match threshold. Returns None if the data are too few for `false_accept_rate`.

    Args:
        recorded: The test identities' clips under their recorded lighting.
        relit: A sample of those clips under each simulated lighting.
        false_accept_rate: The target false accept rate of one comparison.
        frames: The length of the longest clip, which the result records.
    """
    day, night = recorded.select_rows(~recorded.infrared), recorded.select_rows(recorded.infrared)
    has_day, has_night = day.count_identities() >= MIN_IDENTITY_COUNT, night.count_identities() >= MIN_IDENTITY_COUNT
    is_covered = {"day": has_day, "night": has_night, "cross": has_day and has_night}
    cosines = recorded.vectors @ recorded.vectors.T
    impostor_cosines = {
        name: cosines[mask]
        for name, mask in recorded.get_impostor_masks().items()
        if is_covered[name] and mask.sum() * false_accept_rate >= 1
    }
    if not impostor_cosines:
        return None

    identity_count = recorded.count_identities()
    # Clip pairs of the same two identities are correlated, so the identity pairs also bound the resolvable rate.
    identity_pair_count = identity_count * (identity_count - 1) // 2
    pair_count = min(identity_pair_count, *map(len, impostor_cosines.values()))
    if pair_count * false_accept_rate < 1:
        return None
    # The curve runs from `false_accept_rate` down to 1 / pair_count, and each step at most halves the rate.
    step_count = int(np.ceil(np.log2(false_accept_rate * pair_count)))
    rates = np.geomspace(false_accept_rate, 1 / pair_count, 1 + step_count)
    similarities = np.max([np.quantile(scores, 1 - rates) for scores in impostor_cosines.values()], axis=0)
    base_threshold = Threshold(
        curve=list(zip(rates.tolist(), similarities.tolist(), strict=True)),
        frames=frames,
        people=identity_count,
        modalities=list(impostor_cosines),
        false_accept_rate=0,
        true_accept_rate=0,
    )

    modalities = [clips for name, clips in (("day", day), ("night", night)) if is_covered[name]]
    fold_rates = _cross_validate_accept_rates(base_threshold, recorded, modalities, relit)
    if not fold_rates:
        return None
    false_accept_rate, true_accept_rate = np.mean(fold_rates, axis=0).tolist()
    threshold = _add_lighting_model_to_threshold(base_threshold, modalities, relit)
    return msgspec.structs.replace(threshold, false_accept_rate=false_accept_rate, true_accept_rate=true_accept_rate)


def compute_pairwise_match_mask(threshold: Threshold, vectors: Floats) -> Array:
    """Returns a mask [N, N] of whether each vector would match in a gallery that holds only one other vector."""
    rule = FittedThreshold(threshold, vectors.shape[1])
    residuals, _, lighting_indices = rule.project_out_lighting(vectors)
    thresholds = rule.get_thresholds(template_count=1)[lighting_indices]
    is_match: Array = residuals @ residuals.T >= np.maximum(thresholds[:, None], thresholds)
    return is_match


def _add_lighting_model_to_threshold(
    base_threshold: Threshold, modalities: Sequence[LabeledEmbeddings], relit: Sequence[LabeledEmbeddings]
) -> Threshold:
    """Adds a nuisance subspace, a lighting classifier and a threshold curve for each lighting to `base_threshold`.

    Each recorded modality counts as one lighting.
    """
    lightings = [*modalities, *relit]
    means = np.array([clips.vectors.mean(axis=0) for clips in lightings])
    rank = int(means.shape[1] * _MAX_LIGHTING_RANK_FRACTION)
    _, _, singular_vectors = np.linalg.svd(means, full_matrices=False)
    stored_basis = singular_vectors[:rank].astype("<f2")
    basis = stored_basis.astype(np.float32)  # with the rounding that a gallery will read

    impostor_scores = [_compute_impostor_scores(clips, basis) for clips in lightings]
    score_means, score_stds = np.array([(scores.mean(), scores.std() + 1e-6) for scores in impostor_scores]).T
    z_scores = [
        (scores - mean) / std for scores, mean, std in zip(impostor_scores, score_means, score_stds, strict=True)
    ]
    recorded_z_scores, relit_z_scores = z_scores[: len(modalities)], z_scores[len(modalities) :]
    quantiles = [1 - rate for rate, _ in base_threshold.curve]
    # A simulated lighting has too few pairs to estimate a tail, so it takes that of its source modality.
    recorded_tails = [np.quantile(scores, quantiles) for scores in recorded_z_scores]
    z_thresholds = np.array(recorded_tails + recorded_tails[:1] * len(relit))
    if relit:  # pooling the simulated lightings gives a more stable tail estimate
        z_thresholds = np.maximum(z_thresholds, np.quantile(np.concatenate(relit_z_scores), quantiles))
    z_thresholds *= 1 + _SAMPLING_MARGIN / np.sqrt(modalities[0].count_identities())
    thresholds = np.tanh(score_means[:, None] + score_stds[:, None] * z_thresholds)  # inverse Fisher transform

    classifier = _fit_lighting_classifier([clips.vectors @ basis.T for clips in lightings])
    lighting = Lighting(stored_basis.tobytes(), classifier.round(3).tolist(), thresholds.round(5).tolist())
    return msgspec.structs.replace(base_threshold, lighting=lighting)


def _fit_lighting_classifier(class_samples: Sequence[Floats]) -> Floats:
    """Returns LDA's weights and bias for each class. Nearest-mean fails, as identities vary along these axes too."""
    centers = np.array([samples.mean(axis=0) for samples in class_samples], float)
    centered = np.concatenate([samples - center for samples, center in zip(class_samples, centers, strict=True)])
    covariance = centered.T @ centered / len(centered) + _COVARIANCE_RIDGE * np.eye(centers.shape[1])
    weights = np.linalg.solve(covariance, centers.T).T
    biases = -(weights * centers).sum(axis=1) / 2
    return np.column_stack([weights, biases])


def _compute_impostor_scores(clips: LabeledEmbeddings, nuisance_basis: Floats) -> Floats:
    """Returns the Fisher transform of each impostor pair's cosine, after `nuisance_basis` is projected out.

    The transform stabilizes the variance of cosines near 1.
    """
    residuals = l2_normalize(clips.vectors - clips.vectors @ nuisance_basis.T @ nuisance_basis)
    is_impostor = np.triu(clips.identity_ids[:, None] != clips.identity_ids)
    cosines = (residuals @ residuals.T)[is_impostor]
    scores: Floats = np.arctanh(cosines.clip(-0.9999, 0.9999))
    return scores


def _cross_validate_accept_rates(
    base_threshold: Threshold,
    recorded: LabeledEmbeddings,
    modalities: Sequence[LabeledEmbeddings],
    relit: Sequence[LabeledEmbeddings],
) -> list[tuple[float, float]]:
    """Runs repeated two-fold cross-validation over identities. Returns each fold's false and true accept rates."""
    rng = np.random.default_rng(0)
    fold_rates = []
    for _ in range(_CROSS_VALIDATION_REPEATS):
        identity_ids = rng.permutation(np.unique(recorded.identity_ids))
        for train_ids in (identity_ids[::2], identity_ids[1::2]):
            train_modalities = [clips.select_rows(np.isin(clips.identity_ids, train_ids)) for clips in modalities]
            train_relit = [clips.select_rows(np.isin(clips.identity_ids, train_ids)) for clips in relit]
            held_out = recorded.select_rows(~np.isin(recorded.identity_ids, train_ids))
            impostor_masks = [
                mask for name, mask in held_out.get_impostor_masks().items() if name in base_threshold.modalities
            ]
            genuine_mask = held_out.get_genuine_mask()
            can_fit = all(clips.count_identities() > 1 for clips in train_modalities + train_relit)
            can_test = genuine_mask.any() and all(mask.any() for mask in impostor_masks)
            if can_fit and can_test:
                threshold = _add_lighting_model_to_threshold(base_threshold, train_modalities, train_relit)
                is_match = compute_pairwise_match_mask(threshold, held_out.vectors)
                false_accept_rate = max(is_match[mask].mean() for mask in impostor_masks)
                fold_rates.append((float(false_accept_rate), float(is_match[genuine_mask].mean())))
    return fold_rates
