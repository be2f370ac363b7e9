"""Decides whether a query matches a template of a gallery.

The cosine is normalized by the query's impostor mean, which a cohort estimates (T-norm). A score matches if its LLR
plus the prior odds reaches the operating point: that of the model's fitted threshold, or else a default one.
"""

import logging

import numpy as np

from edgereid_runtime.arrays import Array, Floats
from edgereid_runtime.embedding.embedder import Embedder
from edgereid_runtime.errors import EdgeReidError
from edgereid_runtime.matching.background_cohort import embed_background_cohort
from edgereid_runtime.matching.fitted_threshold import FittedThreshold, compute_gallery_capacity
from edgereid_runtime.matching.scoring import (
    MIN_PRIOR_IMPOSTOR_DISTANCE,
    compute_log_likelihood_ratios,
    compute_log_prior_odds,
    get_prior_impostor_distance,
)

log = logging.getLogger("edgereid")

_GENUINE_MEAN, _IMPOSTOR_STD = 0.6, 0.15  # of normalized scores, across cameras
_DEFAULT_MIN_LOG_ODDS = 1.8  # a score of 0.42 against one template
_SCORE_GRID = np.linspace(-1, 0.99, 200)  # ends below 1, so that a vector always matches its own copy
_MAX_IMPOSTOR_MEAN = 1 - MIN_PRIOR_IMPOSTOR_DISTANCE

_MIN_GALLERY_COHORT_SIZE = 3
_GALLERY_COHORT_FACTOR = 1.25  # lighting that raises impostor scores also widens their distribution
_BACKGROUND_NEIGHBOR_COUNT = 4
_BACKGROUND_COHORT_FACTOR = 2.0  # a drawn person is less similar to a query than a real impostor in the same lighting


class MatchRule:
    """Applies the rule for one model. It is not thread-safe."""

    def __init__(self, embedder: Embedder) -> None:
        manifest = embedder.manifest
        self._embedder, self._threshold = embedder, manifest.threshold
        self._fitted = FittedThreshold(manifest.threshold, manifest.embedding_width) if manifest.threshold else None
        # A threshold without a lighting model was fitted on raw cosines, which must stay unnormalized.
        self._uses_cohort = not manifest.threshold or manifest.threshold.lighting is not None
        self._background_cohort: Floats | None = None
        # A fitted threshold includes the daytime impostor mean, and the minimum distance means that it is unknown.
        distance = get_prior_impostor_distance(manifest)
        self._min_impostor_mean = 0 if manifest.threshold or distance <= MIN_PRIOR_IMPOSTOR_DISTANCE else 1 - distance

    def project_out_lighting(self, vectors: Floats) -> tuple[Floats, Floats, Array]:
        """Returns what `FittedThreshold.project_out_lighting` does. Without a fit, there is one lighting class."""
        if self._fitted:
            return self._fitted.project_out_lighting(vectors)
        return vectors, np.ones(len(vectors), np.float32), np.zeros(len(vectors), np.int64)

    def compute_min_scores(self, template_count: int) -> Floats:
        """Returns, per lighting class, the score at the operating point among `template_count` templates."""
        ratios = compute_log_likelihood_ratios(_SCORE_GRID, _GENUINE_MEAN, _IMPOSTOR_STD)
        min_log_odds: Floats = np.array([_DEFAULT_MIN_LOG_ODDS])
        fitted_scores: Floats = _SCORE_GRID[:1]
        if self._fitted and self._threshold:
            # The fit sets the operating point up to its capacity. Beyond that, the prior odds keep falling.
            fitted_count = min(template_count, compute_gallery_capacity(self._threshold))
            fitted_scores = self._fitted.get_thresholds(fitted_count)
            min_log_odds = np.interp(fitted_scores, _SCORE_GRID, ratios) + compute_log_prior_odds(fitted_count)
        # The log odds rise with the score, so inverting them once saves computing them for every template.
        min_scores = np.interp(min_log_odds - compute_log_prior_odds(template_count), ratios, _SCORE_GRID)
        bounded: Floats = np.maximum(min_scores, fitted_scores)
        return bounded

    def prepare_background_cohort(self, gallery_cohort_size: int) -> None:
        """Loads the background cohort, once, if a gallery cohort of this size is too small."""
        if self._uses_cohort and gallery_cohort_size < _MIN_GALLERY_COHORT_SIZE and self._background_cohort is None:
            vectors = self._fitted.background_cohort if self._fitted else None
            try:
                vectors = embed_background_cohort(self._embedder) if vectors is None else vectors
            except EdgeReidError as error:  # a gallery outlives its embedder, and works in a forked child
                log.warning(f"Among 1 to 3 people, only near copies match, since the model cannot run: {error}")
                vectors = np.empty((0, self._embedder.manifest.embedding_width), np.float32)
            self._background_cohort, _, _ = self.project_out_lighting(vectors)

    def normalize_scores(self, cosines: Floats, query: Floats, gallery_cohort_cosines: Floats) -> Floats:
        """Returns scores on which impostors have a mean of 0 and a copy has 1. Lighting is already projected out.

        Args:
            cosines: The cosines between `query` and some templates.
            query: The query [E].
            gallery_cohort_cosines: The cosines between `query` and a template each of other identities.
        """
        if not self._uses_cohort:
            return cosines
        means = [self._min_impostor_mean]
        if len(gallery_cohort_cosines):
            means.append(_GALLERY_COHORT_FACTOR * float(np.median(gallery_cohort_cosines)))
        if len(gallery_cohort_cosines) < _MIN_GALLERY_COHORT_SIZE:
            means.append(self._estimate_background_mean(query))
        mean = min(_MAX_IMPOSTOR_MEAN, max(means))
        return (cosines - mean) / (1 - mean)

    def _estimate_background_mean(self, query: Floats) -> float:
        """Returns the impostor mean that the nearest drawn people predict, as in adaptive score normalization."""
        if self._background_cohort is None or not len(self._background_cohort):
            return _MAX_IMPOSTOR_MEAN
        nearest_cosines = np.sort(self._background_cohort @ query)[-_BACKGROUND_NEIGHBOR_COUNT:]
        return _BACKGROUND_COHORT_FACTOR * float(nearest_cosines.mean())
