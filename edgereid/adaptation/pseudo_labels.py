"""Clusters tracks into identities with the recognizer's score model, whose statistics it fits to the clusters."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from edgereid.adaptation.footage import Track, sample_evenly
from edgereid.progress import track_progress
from edgereid_runtime.arrays import Array, Floats, Pixels, l2_normalize
from edgereid_runtime.embedding.embedder import Embedder
from edgereid_runtime.formats.manifest import Manifest
from edgereid_runtime.matching.score_model import PairScorer, ScoreModel, Template
from edgereid_runtime.matching.score_normalization import DomainKey
from edgereid_runtime.matching.scoring import compute_log_prior_odds
from edgereid_runtime.recognition.clustering import cluster_by_average_linkage

_CROPS_PER_TRACKLET = 4
_ITERATION_COUNT = 4
_RETURN_LOG_ODDS = 2.0  # that a track shows someone who has another track


class Tracklet(NamedTuple):
    """Holds the part of a track under one lighting, with the unit embeddings [N, E] of a few of its crops."""

    track: Track
    domain: DomainKey
    vectors: Floats

    @property
    def vector(self) -> Floats:
        """The normalized mean embedding."""
        return l2_normalize(self.vectors.mean(axis=0))

    @property
    def crops(self) -> list[Pixels]:
        """All of the track's crops under this lighting."""
        return self.track.get_crops(self.domain.lighting)


def embed_tracklets(tracks: Sequence[Track], embedder: Embedder) -> list[Tracklet]:
    """Returns the tracklets of `tracks`, in order."""
    samples = {
        (track, DomainKey(track.camera, lighting)): sample_evenly(track.get_crops(lighting), _CROPS_PER_TRACKLET)
        for track in tracks
        for lighting in dict.fromkeys(track.lightings)
    }
    sequences = [[crop] for crops in samples.values() for crop in crops]
    vectors = embedder.embed(track_progress(sequences, "Embedding", len(sequences)), color="rgb")
    groups = np.split(vectors, np.cumsum([len(crops) for crops in samples.values()])[:-1])
    return [Tracklet(*key, group) for key, group in zip(samples, groups, strict=True)]


def cluster_tracklets(tracklets: Sequence[Tracklet], manifest: Manifest) -> Array:
    """Returns a label for each of `tracklets`, which are in track order.

    The tracklets of one track share a label, and tracks that overlap in time on one camera never do.
    """
    templates = [
        Template(key, l2_normalize(vectors.mean(axis=0)), domain, len(vectors), track.start_time, track.end_time)
        for key, (track, domain, vectors) in enumerate(tracklets)
    ]
    track_indices, cannot_link = _get_track_indices(tracklets), compute_cannot_link_mask(tracklets)
    _, bounds = np.unique(track_indices, return_index=True)
    weights = np.sqrt([template.weight for template in templates]).astype(np.float32)
    labels = track_indices
    for _ in range(_ITERATION_COUNT):
        scorer = PairScorer(_fit_score_model(templates, labels, track_indices, cannot_link, manifest), templates)
        log_prior_odds = compute_log_prior_odds(len(set(labels.tolist()))) + _RETURN_LOG_ODDS
        log_odds = next(scorer.iter_log_likelihood_ratios([slice(None)])) + log_prior_odds
        scores = np.where(cannot_link, -np.inf, log_odds * np.outer(weights, weights))
        sums = np.add.reduceat(np.add.reduceat(scores, bounds), bounds, axis=1)
        labels = cluster_by_average_linkage(sums, np.add.reduceat(weights, bounds)[:, None])[track_indices]
    return labels


def compute_cannot_link_mask(tracklets: Sequence[Tracklet]) -> Array:
    """Returns whether each two of `tracklets` belong to different tracks that overlap in time on one camera."""
    cameras, track_indices = np.array([tracklet.track.camera for tracklet in tracklets]), _get_track_indices(tracklets)
    starts, ends = np.array([(tracklet.track.start_time, tracklet.track.end_time) for tracklet in tracklets]).T
    overlaps = (starts[:, None] <= ends) & (starts <= ends[:, None])
    mask: Array = overlaps & (cameras[:, None] == cameras) & (track_indices[:, None] != track_indices)
    return mask


def _get_track_indices(tracklets: Sequence[Tracklet]) -> Array:
    indices: dict[Track, int] = {}
    return np.array([indices.setdefault(tracklet.track, len(indices)) for tracklet in tracklets])


def _fit_score_model(
    templates: list[Template], labels: Array, track_indices: Array, cannot_link: Array, manifest: Manifest
) -> ScoreModel:
    """Returns a score model with each domain's mean and impostors, and the scores and time gaps within clusters."""
    model = ScoreModel(manifest)
    rows_by_domain: dict[DomainKey, list[int]] = defaultdict(list)
    for row, template in enumerate(templates):
        rows_by_domain[template.domain].append(row)
    vectors = np.array([template.vector for template in templates])
    for key, rows in rows_by_domain.items():
        domain = model.get_domain(key)
        for label in set(labels[rows].tolist()):
            domain.set_identity_vector(label, l2_normalize(vectors[rows][labels[rows] == label].mean(axis=0)))
        for cosine in (vectors[rows] @ vectors[rows].T)[np.triu(cannot_link[np.ix_(rows, rows)])].tolist():
            domain.add_impostor_distance(1 - cosine)
    scorer = PairScorer(model, templates)
    scores = scorer.compute_scores(slice(None)) / np.outer(scorer.reliabilities, scorer.reliabilities)
    ends = np.array([template.end_time for template in templates])
    for row, template in enumerate(templates):
        is_earlier = (ends <= template.end_time) & (track_indices != track_indices[row])
        for domain_index, key in enumerate(scorer.domains):
            is_candidate = is_earlier & (scorer.domain_indices == domain_index)
            if (is_match := is_candidate & (labels == labels[row])).any():
                gaps = template.start_time - ends[is_match], template.start_time - ends[is_candidate]
                model.add_match(template.domain, key, float(scores[row, is_match].mean()), gaps, 1)
    return model
