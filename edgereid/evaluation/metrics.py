"""Computes the retrieval metrics AP, CMC and INP for each query, in bounded memory."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from edgereid.evaluation.reranking import iter_reranked_similarity_rows
from edgereid.results import Scores
from edgereid_runtime.arrays import Array, Floats, iter_similarity_rows
from edgereid_runtime.errors import EdgeReidError


@dataclass(frozen=True)
class Trial:
    """Holds one query/gallery split, as item indices."""

    queries: Array
    gallery: Array


@dataclass(frozen=True)
class EvaluationProtocol:
    """Defines how N embedded items are scored. A query ignores gallery items with the same identity and camera.

    Attributes:
        name: The description that is reported with the scores.
        identity_ids: Each item's identity as an integer, [N].
        cameras: Each item's camera as an integer, [N].
        trials: The query/gallery splits, whose scores are averaged.
        excluded_camera_pair: A query camera, and a gallery camera whose items its queries ignore.
        has_identity_level_cmc: Whether CMC counts each identity once, at its best rank.
        source_groups: Each item's source group as an integer, [N]. A query also ignores its own group, such as its
            duplicates.
        has_trapezoidal_ap: Whether AP is the area under the precision-recall curve by the trapezoid rule.
    """

    name: str
    identity_ids: Array
    cameras: Array
    trials: Sequence[Trial]
    excluded_camera_pair: tuple[int, int] | None = None
    has_identity_level_cmc: bool = False
    source_groups: "Array | None" = None
    has_trapezoidal_ap: bool = False

    @property
    def ap_definition(self) -> str:
        """The description of AP that is reported with the scores."""
        rule = "trapezoid rule over recall" if self.has_trapezoidal_ap else "precision averaged at each hit"
        return f"{rule}; tied items all take the last rank of their group"


@dataclass(frozen=True)
class Rankings:
    """Holds one trial's results. Each array has one entry per query that has a true match.

    Attributes:
        queries: The query's item index.
        average_precision: AP by the protocol's definition, from 0 to 1.
        first_rank: The 1-based rank of the best true match.
        inverse_negative_penalty: The precision at the last true match.
    """

    queries: Array
    average_precision: Floats
    first_rank: Floats
    inverse_negative_penalty: Floats


def compute_retrieval_scores(protocol: EvaluationProtocol, vectors: Floats, *, rerank: bool = False) -> Scores:
    """Returns mAP, CMC and mINP of the items' unit vectors [N, E], in percent and averaged over the trials."""
    rankings = [rank_gallery(protocol, trial, vectors, rerank=rerank) for trial in protocol.trials]
    trial_scores = []
    for ranking in rankings:
        cmc = [(ranking.first_rank <= k).mean() for k in (1, 5, 10, 20)]
        trial_scores.append([ranking.average_precision.mean(), *cmc, ranking.inverse_negative_penalty.mean()])
    mean_ap, rank1, rank5, rank10, rank20, minp = (100 * np.mean(trial_scores, axis=0)).tolist()
    trial, query_count = protocol.trials[0], len(rankings[0].queries)
    skipped_count = len(trial.queries) - query_count
    return Scores(mean_ap, rank1, rank5, rank10, rank20, minp, query_count, skipped_count, len(trial.gallery))


def has_true_matches(protocol: EvaluationProtocol) -> bool:
    """Returns whether any query has a true match, which scoring requires."""
    return any(is_genuine.any() for is_genuine, _ in iter_genuine_and_impostor_masks(protocol, protocol.trials[0]))


def rank_gallery(protocol: EvaluationProtocol, trial: Trial, vectors: Floats, *, rerank: bool = False) -> Rankings:
    """Ranks a trial's gallery for each of its queries, given the unit vectors [N, E] of all items.

    Re-ranking uses this trial's queries and gallery, but no other item and no label.

    Raises:
        EdgeReidError: No query has a true match.
    """
    gallery_identities = protocol.identity_ids[trial.gallery]
    iterate_similarities = iter_reranked_similarity_rows if rerank else iter_similarity_rows
    similarity_rows = iterate_similarities(vectors[trial.queries], vectors[trial.gallery])
    masks = iter_genuine_and_impostor_masks(protocol, trial)
    results = []
    for query, similarities, (is_genuine, is_impostor) in zip(trial.queries, similarity_rows, masks, strict=True):
        if not is_genuine.any():
            continue
        genuine_scores = np.sort(similarities[is_genuine])[::-1]
        # Only impostors above the last true match affect a metric, so only they are sorted.
        impostor_scores = np.sort(similarities[is_impostor & (similarities >= genuine_scores[-1])])
        true_positives = len(genuine_scores) - np.searchsorted(genuine_scores[::-1], genuine_scores)
        false_positives = len(impostor_scores) - np.searchsorted(impostor_scores, genuine_scores)
        ranks = true_positives + false_positives
        precision = true_positives / ranks
        average_precision = precision.mean()
        if protocol.has_trapezoidal_ap:
            previous_precision = np.where(ranks > 1, (true_positives - 1) / np.maximum(ranks - 1, 1), 1)
            average_precision = (average_precision + previous_precision.mean()) / 2
        first_rank = 1 + false_positives[0]
        if protocol.has_identity_level_cmc:
            first_rank = 1 + len(np.unique(gallery_identities[is_impostor & (similarities >= genuine_scores[0])]))
        results.append((query, average_precision, first_rank, precision[-1]))
    if not results:
        raise EdgeReidError(
            f"No query has a true match under the protocol {protocol.name!r}: "
            "each test identity needs at least two sequences."
        )
    columns = [np.array(column) for column in zip(*results, strict=True)]
    return Rankings(*columns)


def iter_genuine_and_impostor_masks(protocol: EvaluationProtocol, trial: Trial) -> Iterator[tuple[Array, Array]]:
    """Yields each query's genuine mask and impostor mask over the gallery. Items in neither mask are ignored."""
    identity_ids, cameras = protocol.identity_ids[trial.gallery], protocol.cameras[trial.gallery]
    source_groups = None if protocol.source_groups is None else protocol.source_groups[trial.gallery]
    for query in trial.queries:
        query_camera = protocol.cameras[query]
        is_same_identity = identity_ids == protocol.identity_ids[query]
        is_genuine = is_same_identity & (cameras != query_camera)
        is_impostor = ~is_same_identity
        if protocol.source_groups is not None:
            is_genuine &= source_groups != protocol.source_groups[query]
        if protocol.excluded_camera_pair and query_camera == protocol.excluded_camera_pair[0]:
            is_included = cameras != protocol.excluded_camera_pair[1]
            is_genuine, is_impostor = is_genuine & is_included, is_impostor & is_included
        yield is_genuine, is_impostor
