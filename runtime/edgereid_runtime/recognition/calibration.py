"""Updates the score model from tracklets, without labels.

Tracklets that share a frame are impostors. Genuine pairs come from online expectation-maximization: each candidate
match counts with its posterior probability, so no threshold censors the low scores of a hard camera.
"""

from collections.abc import Iterable

import numpy as np

from edgereid_runtime.arrays import Array, Floats
from edgereid_runtime.matching.score_model import PairScorer, ScoreModel, Template
from edgereid_runtime.matching.scoring import compute_log_prior_odds
from edgereid_runtime.recognition.identity_cache import IdentityCache
from edgereid_runtime.recognition.tracklet import Tracklet

MIN_CROP_COUNT = 3
_MAX_IMPOSTOR_PAIRS = 8  # of one tracklet
_CANDIDATE_TEMPLATES, _CANDIDATE_IDENTITIES = 64, 16
_MIN_MATCH_PROBABILITY = 0.05


def add_within_track_samples(model: ScoreModel, tracklet: Tracklet) -> None:
    """Records the mean distance between a tracklet's crops, which follows from the length of their mean."""
    for template in _list_reliable_templates(tracklet):
        appearance = tracklet.appearances[template.domain.lighting]
        distance = (1 - float(appearance.mean @ appearance.mean)) * appearance.crop_count / (appearance.crop_count - 1)
        model.get_domain(template.domain).statistics.within_track_distances.add_sample(distance)


def add_impostor_samples(model: ScoreModel, tracklet: Tracklet, overlapping: Iterable[Tracklet]) -> None:
    """Records the distances from `tracklet` to the tracklets that were in a frame with it."""
    others = [template for other in overlapping for template in _list_reliable_templates(other)]
    for template in _list_reliable_templates(tracklet):
        for other in [other for other in others if other.domain == template.domain][:_MAX_IMPOSTOR_PAIRS]:
            model.get_domain(template.domain).add_impostor_distance(1 - float(template.vector @ other.vector))


def add_genuine_samples(cache: IdentityCache, tracklet: Tracklet) -> None:
    """Records an ended tracklet's return probability, and its best match in each domain."""
    model = cache.score_model
    query = max(tracklet.get_templates(), key=lambda template: template.weight)
    identity_indices, candidates = _find_candidates(cache, tracklet, query)
    scorer = PairScorer(model, [query, *candidates])
    ratios = next(scorer.iter_log_likelihood_ratios([slice(1)]))[0, 1:]
    # The scores that templates of unlimited weight would have.
    scores = scorer.compute_scores(slice(1))[0, 1:] / (scorer.reliabilities[0] * scorer.reliabilities[1:])
    log_prior_odds, return_log_odds = compute_log_prior_odds(len(cache)), model.estimate_return_log_odds(query.domain)
    posteriors = _compute_posteriors(ratios + log_prior_odds + return_log_odds, identity_indices)
    model.get_domain(query.domain).statistics.returns.add_sample(float(posteriors.sum()))
    for domain_index in np.unique(scorer.domain_indices[1:]).tolist():
        (rows,), domain = np.nonzero(scorer.domain_indices[1:] == domain_index), scorer.domains[domain_index]
        # A domain is also scored separately, since a duplicate identity elsewhere could take all of the probability.
        domain_posteriors = _compute_posteriors(
            ratios[rows] + log_prior_odds + min(0, return_log_odds), identity_indices[rows]
        )
        probabilities = np.maximum(domain_posteriors, posteriors[: len(domain_posteriors)] * (domain_posteriors > 0))
        if (probability := float(probabilities.max())) >= _MIN_MATCH_PROBABILITY:
            rows = rows[identity_indices[rows] == probabilities.argmax()]
            starts, ends = cache.get_template_times(domain)
            other_ends = ends[starts != query.start_time] if domain == query.domain else ends
            gaps = (
                query.start_time - np.array([candidates[row].end_time for row in rows]),
                query.start_time - other_ends,
            )
            model.add_match(query.domain, domain, float(scores[rows].mean()), gaps, probability)


def _find_candidates(cache: IdentityCache, tracklet: Tracklet, query: Template) -> tuple[Array, list[Template]]:
    """Returns the other camera templates of the identities nearest to `query`, each with its identity's rank."""
    own_keys = {appearance.key for appearance in tracklet.appearances.values()}
    (matches,) = cache.search_templates([query], _CANDIDATE_TEMPLATES)
    ids = list(dict.fromkeys(identity_id for identity_id, _ in matches))[:_CANDIDATE_IDENTITIES]
    ranked = [
        (rank, template)
        for rank, identity in enumerate(filter(None, map(cache.get, ids)))
        for template in identity.templates.values()
        if template.domain.camera and template.key not in own_keys
    ]
    return np.array([rank for rank, _ in ranked], np.intp), [template for _, template in ranked]


def _compute_posteriors(log_odds: Floats, identity_indices: Array) -> Floats:
    """Returns the probability of each identity, given its templates' log odds. The remainder is a new person's."""
    counts = np.bincount(identity_indices)
    odds = np.exp(np.bincount(identity_indices, log_odds) / np.maximum(counts, 1)) * (counts > 0)
    posteriors: Floats = odds / (1 + odds.sum())
    return posteriors


def _list_reliable_templates(tracklet: Tracklet) -> list[Template]:
    return [
        template
        for template in tracklet.get_templates()
        if tracklet.appearances[template.domain.lighting].crop_count >= MIN_CROP_COUNT
    ]
