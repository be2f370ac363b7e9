"""Compares the adapted model with its source on held-out tracks, without labels.

Both models together cluster the tracks, so the pseudo-labels favor neither. Each must then retrieve the cluster of a
held-out crop, which is much harder from one crop than it was from whole tracks and their times.
"""

from collections.abc import Collection, Sequence
from typing import NamedTuple

import msgspec
import numpy as np

from edgereid.adaptation.footage import Track
from edgereid.adaptation.pseudo_labels import Tracklet, cluster_tracklets, compute_cannot_link_mask
from edgereid.evaluation.intervals import compute_sign_flip_p_value
from edgereid.evaluation.metrics import EvaluationProtocol, Trial, has_true_matches, rank_gallery
from edgereid_runtime.arrays import Array, Floats, l2_normalize
from edgereid_runtime.errors import CheckError
from edgereid_runtime.formats.manifest import Manifest

MIN_GAIN = 1.0  # in points of mAP
MAX_P_VALUE = 0.05
MIN_QUERY_TRACKLET_COUNT = 5  # with fewer, the permutation test cannot reach `MAX_P_VALUE`
_MIN_DOMAIN_SIZE = 8  # in tracklets; the mean of a smaller domain is shrunk toward zero


class SelfCheck(NamedTuple):
    """Holds both models' mAP on the held-out crops, in percent, and the p-value of a gain."""

    source_map: float
    adapted_map: float
    p_value: float

    @property
    def is_improvement(self) -> bool:
        """Whether the gain is both large enough and significant."""
        return self.adapted_map - self.source_map >= MIN_GAIN and self.p_value <= MAX_P_VALUE


def compare_on_held_out_tracks(
    source: Sequence[Tracklet], adapted: Sequence[Tracklet], held_out: Collection[Track], manifest: Manifest
) -> SelfCheck:
    """Compares two models' embeddings of the same tracklets. `manifest` is the source model's.

    Raises:
        CheckError: No held-out track has a match.
    """
    domain_indices = np.unique([tracklet.domain.name for tracklet in source], return_inverse=True)[1]
    source, adapted = (_subtract_domain_means(tracklets, domain_indices) for tracklets in (source, adapted))
    labels = _cluster_with_both_models(source, adapted, manifest)
    rows = [row for row, tracklet in enumerate(source) if tracklet.track in held_out]
    # The gallery is all tracklets, and the queries are the crops of the held-out ones.
    items = np.array([*range(len(source)), *(row for row in rows for _ in source[row].vectors)])
    trial = Trial(np.arange(len(source), len(items)), np.arange(len(source)))
    # A query must find its cluster in other domains, or, if the cluster has only one, in its other tracklets.
    spans_domains = ((labels[:, None] == labels) & (domain_indices[:, None] != domain_indices)).any(axis=1)
    groups = np.where(spans_domains, domain_indices, np.arange(len(source)))
    protocol = EvaluationProtocol("self-check", labels[items], groups[items], [trial])
    if not has_true_matches(protocol):
        raise CheckError("No held-out track matches another, so no model was checked or written. Pass more footage.")
    before, after = (
        rank_gallery(protocol, trial, _stack_gallery_and_queries(tracklets, rows)) for tracklets in (source, adapted)
    )
    p_value = compute_sign_flip_p_value(items[after.queries], after.average_precision - before.average_precision)
    source_map, adapted_map = (100 * float(ranking.average_precision.mean()) for ranking in (before, after))
    return SelfCheck(source_map, adapted_map, p_value)


def measure_impostor_distance(tracklets: Sequence[Tracklet], held_out: Collection[Track]) -> float | None:
    """Returns the median daytime distance from held-out tracklets to others in the same frame, if there are any."""
    tracklets = [tracklet for tracklet in tracklets if tracklet.domain.lighting == "day"]
    if not (rows := [row for row, tracklet in enumerate(tracklets) if tracklet.track in held_out]):
        return None
    vectors = np.array([tracklet.vector for tracklet in tracklets])
    distances = 1 - (vectors[rows] @ vectors.T)[compute_cannot_link_mask(tracklets)[rows]]
    distances = distances[distances > 0]  # duplicate boxes are no impostors
    return float(np.median(distances)) if len(distances) else None


def _cluster_with_both_models(source: Sequence[Tracklet], adapted: Sequence[Tracklet], manifest: Manifest) -> Array:
    """Clusters on the sum of both models' cosines, each divided by its standard deviation so that neither dominates."""
    source_scale, adapted_scale = (
        np.std((vectors @ vectors.T)[np.triu_indices(len(vectors), 1)]) ** -0.5
        for vectors in (np.array([tracklet.vector for tracklet in tracklets]) for tracklets in (source, adapted))
    )
    joined = [
        before._replace(vectors=l2_normalize(np.hstack([source_scale * before.vectors, adapted_scale * after.vectors])))
        for before, after in zip(source, adapted, strict=True)
    ]
    return cluster_tracklets(joined, msgspec.structs.replace(manifest, embedding_width=joined[0].vectors.shape[1]))


def _subtract_domain_means(tracklets: Sequence[Tracklet], domain_indices: Array) -> list[Tracklet]:
    in_domain = (np.unique(domain_indices)[:, None] == domain_indices).astype(np.float32)
    sums = in_domain @ np.array([tracklet.vectors.mean(axis=0) for tracklet in tracklets])
    means = sums / in_domain.sum(axis=1, keepdims=True).clip(_MIN_DOMAIN_SIZE)
    return [
        tracklet._replace(vectors=l2_normalize(tracklet.vectors - means[index]))
        for tracklet, index in zip(tracklets, domain_indices, strict=True)
    ]


def _stack_gallery_and_queries(tracklets: Sequence[Tracklet], query_rows: list[int]) -> Floats:
    return np.vstack([*(tracklet.vector for tracklet in tracklets), *(tracklets[row].vectors for row in query_rows)])
