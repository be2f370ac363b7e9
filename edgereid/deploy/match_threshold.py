"""Fits the match threshold on embeddings of the test identities, as recorded and under simulated lighting."""

import logging
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
from msgspec.structs import replace

from edgereid.data.dataset import Tracklet
from edgereid.data.lighting import LightingTransform, sample_lighting_transform, simulate_infrared
from edgereid.data.sampling import group_stills_into_tracklets, sample_stratified_clips
from edgereid.evaluation.embedding import embed_with_prefetch
from edgereid.evaluation.evaluation_set import encode_labels_as_sorted_indices
from edgereid_calibration.threshold import MIN_IDENTITY_COUNT, LabeledEmbeddings, fit_threshold
from edgereid_runtime.arrays import Floats, Pixels, l2_normalize
from edgereid_runtime.embedding.embedder import Embedder
from edgereid_runtime.formats.manifest import Threshold
from edgereid_runtime.matching.background_cohort import embed_background_cohort

log = logging.getLogger(__name__)

_RECORDED_CLIP_COUNT = 4096
_RELIT_CLIP_COUNT = 36  # at most one per identity
_MIN_TRUE_ACCEPT_RATE = 0.05
_MIN_ODDS_RATIO = 5  # the odds of accepting a genuine pair, divided by those of accepting an impostor pair
_COLOR_CASTS = [(1, 0.55, 0.2), (0.35, 0.6, 1), (0.5, 1, 0.5), (1, 0.4, 0.8), (1, 0.15, 0.15)]
_VISIBLE_TRANSFORMS = [
    LightingTransform(saturation=0),
    LightingTransform(exposure=0.25),
    LightingTransform(exposure=0.1, noise_std=3),
    LightingTransform(exposure=0.05),
    LightingTransform(exposure=0.01, noise_std=2),
    LightingTransform(exposure=0.5, noise_std=15),
    LightingTransform(resolution_scale=0.25),
    LightingTransform(resolution_scale=0.1),
    LightingTransform(exposure=2.5),
    LightingTransform(haze=0.6),
    LightingTransform(exposure=0.6, haze=0.7),
    *(LightingTransform(color_cast=color_cast) for color_cast in _COLOR_CASTS),
]
_INFRARED_TRANSFORMS = [LightingTransform(), LightingTransform(exposure=0.4, color_cast=(1, 0.8, 1))]
_RANDOM_VISIBLE_TRANSFORM_COUNT, _RANDOM_INFRARED_TRANSFORM_COUNT = 12, 3


def fit_match_threshold(
    model: Embedder,
    tracklets: Sequence[Tracklet],
    false_accept_rate: float,
    cached_vectors: Mapping[Tracklet, Floats] | None = None,
) -> Threshold | None:
    """Fits the match threshold on full windows, where impostor similarities are highest.

    Args:
        model: The model that the threshold is for.
        tracklets: The labeled tracklets of the test identities.
        false_accept_rate: The target fraction of impostor pairs that are accepted.
        cached_vectors: Embeddings that `model` has already computed, so that stills are not embedded again.

    Returns:
        The threshold, or None if the data yield no usable one. The reason is then logged.
    """
    window = model.manifest.track_window
    full_tracklets = [tracklet for tracklet in tracklets if len(tracklet) >= window]
    is_from_stills = model.manifest.window == 1 and 2 * len(full_tracklets) < len(tracklets)
    if is_from_stills:
        full_tracklets = group_stills_into_tracklets(tracklets)
    tracklet_indices = sample_stratified_clips(full_tracklets, _RECORDED_CLIP_COUNT, window, seed=0, stride=window)
    clips = list(tracklet_indices)
    min_identity_count = _compute_min_identity_count(false_accept_rate)
    threshold = None
    if len({clip.person for clip in clips}) >= min_identity_count:
        groups = [index if clip.source_group is None else clip.source_group for clip, index in tracklet_indices.items()]
        recorded = LabeledEmbeddings(
            vectors=_embed_clips(model, clips, cached_vectors or {}),
            identity_ids=encode_labels_as_sorted_indices([clip.person for clip in clips]),
            source_groups=np.array(groups),
            infrared=np.array([clip.infrared for clip in clips]),
        )
        relit = _embed_under_simulated_lighting(model, clips, recorded)
        threshold = fit_threshold(recorded, relit, false_accept_rate, frames=max(len(clip) for clip in clips))
    if threshold is None:
        samples = "stills" if is_from_stills else f"sequences of {window} frames"
        log.info(
            f"No match threshold was fitted: `false_accept_rate={false_accept_rate}` needs at least "
            f"{min_identity_count} test identities, each with several {samples}."
        )
    elif not _has_usable_accept_rates(threshold):
        log.info(
            "The fitted match threshold was discarded: its true accept rate is only "
            f"{threshold.true_accept_rate:.1%}, at a false accept rate of {threshold.false_accept_rate:.1%}. "
            "The model needs more training."
        )
        return None
    elif threshold.lighting:
        cohort = embed_background_cohort(model).astype("<f2").tobytes()
        threshold = replace(threshold, lighting=replace(threshold.lighting, background_cohort=cohort))
    return threshold


def _compute_min_identity_count(false_accept_rate: float) -> int:
    """Returns the smallest identity count n whose n (n - 1) / 2 impostor pairs reach 1 / `false_accept_rate`."""
    return int(np.ceil(0.5 + np.sqrt(0.25 + 2 / false_accept_rate)))


def _embed_clips(model: Embedder, clips: Sequence[Tracklet], cached_vectors: Mapping[Tracklet, Floats]) -> Floats:
    """Returns the clips' embeddings [N, E]. A single-image model's are pooled from its stills, if all are cached."""
    still_vectors = {item.frames[0]: vector for item, vector in cached_vectors.items() if len(item) == 1}
    frames = {frame for clip in clips for frame in clip.frames}
    if model.manifest.window != 1 or not frames.issubset(still_vectors):
        return embed_with_prefetch(model, clips)
    sums = [np.sum([still_vectors[frame] for frame in clip.frames], axis=0) for clip in clips]
    return l2_normalize(np.array(sums))


def _has_usable_accept_rates(threshold: Threshold) -> bool:
    true_rate, false_rate = threshold.true_accept_rate, threshold.false_accept_rate
    # The odds ratio is cross-multiplied, since a rate may be 0.
    has_min_odds_ratio = true_rate * (1 - false_rate) >= _MIN_ODDS_RATIO * false_rate * (1 - true_rate)
    return true_rate >= _MIN_TRUE_ACCEPT_RATE and has_min_odds_ratio


def _embed_under_simulated_lighting(
    model: Embedder, clips: Sequence[Tracklet], recorded: LabeledEmbeddings
) -> list[LabeledEmbeddings]:
    """Samples one clip per identity, visible-light if there are enough. Returns their embeddings per transform."""
    use_visible = len(np.unique(recorded.identity_ids[~recorded.infrared])) >= MIN_IDENTITY_COUNT
    is_eligible = ~recorded.infrared if use_visible else recorded.infrared
    rng = np.random.default_rng(0)
    # Sorted by file path, so that adding infrared data does not change which visible-light clips are sampled.
    sorted_rows = sorted(np.flatnonzero(is_eligible).tolist(), key=lambda row: clips[row].frames)
    candidates = rng.permutation(sorted_rows)
    _, first_occurrences = np.unique(recorded.identity_ids[candidates], return_index=True)
    rows = candidates[np.sort(first_occurrences)[:_RELIT_CLIP_COUNT]]
    sample = recorded.select_rows(rows)

    visible_clips = [list(clips[row]) for row in rows]
    infrared_clips = visible_clips
    if use_visible:
        infrared_clips = [list(map(simulate_infrared, crops)) for crops in visible_clips]
    visible_transforms = _VISIBLE_TRANSFORMS + [
        sample_lighting_transform(rng) for _ in range(_RANDOM_VISIBLE_TRANSFORM_COUNT)
    ]
    infrared_transforms = _INFRARED_TRANSFORMS + [
        sample_lighting_transform(rng) for _ in range(_RANDOM_INFRARED_TRANSFORM_COUNT)
    ]

    def relight_clip(crops: list[Pixels], transform: LightingTransform) -> Iterator[Pixels]:
        return (transform.apply(crop, rng) for crop in crops)

    sequences = [relight_clip(crops, transform) for transform in visible_transforms for crops in visible_clips]
    sequences += [relight_clip(crops, transform) for transform in infrared_transforms for crops in infrared_clips]
    vectors_by_transform = embed_with_prefetch(model, sequences).reshape(-1, len(rows), model.manifest.embedding_width)
    return [
        LabeledEmbeddings(vectors, sample.identity_ids, sample.source_groups, sample.infrared)
        for vectors in vectors_by_transform
    ]
