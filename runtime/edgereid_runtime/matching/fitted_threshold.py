"""Decodes a model's match threshold, which depends on the lighting and rises with the gallery's size.

A lighting change shifts all embeddings in the same direction, which raises impostor scores. So embeddings are compared
after nuisance projection, which removes those directions, against the threshold of their lighting class.
"""

import numpy as np

from edgereid_runtime.arrays import Array, Floats
from edgereid_runtime.errors import EdgeReidError
from edgereid_runtime.formats.manifest import Lighting, Threshold

_MIN_RESIDUAL_NORM = 1e-6


class FittedThreshold:
    """Decodes a stored `Threshold` into arrays, for unit vectors of `width` values.

    Attributes:
        background_cohort: The stored embeddings of the background cohort [N, E], or None in an older export.
    """

    def __init__(self, threshold: Threshold, width: int) -> None:
        # A threshold without a lighting fit has one lighting class, and no directions to project out.
        cosine_thresholds = [cosine for _, cosine in threshold.curve]
        lighting = threshold.lighting or Lighting(directions=b"", classifier=[[0]], limits=[cosine_thresholds])
        self._false_accept_rates = np.array([rate for rate, _ in threshold.curve])
        try:
            classifier = np.array(lighting.classifier, np.float32, ndmin=2)
            self._weights, self._biases = classifier[:, :-1], classifier[:, -1]
            class_count, rank = self._weights.shape
            self._directions = np.frombuffer(lighting.directions, "<f2").reshape(rank, width).astype(np.float32)
            self._thresholds = np.array(lighting.limits).reshape(class_count, len(threshold.curve))
            cohort = np.frombuffer(lighting.background_cohort, "<f2").reshape(-1, width).astype(np.float32)
        except (ValueError, IndexError) as error:
            raise EdgeReidError(f"The model's match threshold is corrupt ({error}). Export the model again.") from error
        self.background_cohort = cohort if len(cohort) else None

    def project_out_lighting(self, vectors: Floats) -> tuple[Floats, Floats, Array]:
        """Removes the lighting directions from `vectors` [N, E].

        Returns:
            The normalized residuals [N, E], their norms before normalization [N], and the lighting classes [N].
        """
        coordinates = vectors @ self._directions.T
        residuals = vectors - coordinates @ self._directions
        norms = np.maximum(np.linalg.norm(residuals, axis=1), _MIN_RESIDUAL_NORM)
        class_scores = coordinates @ self._weights.T + self._biases
        return residuals / norms[:, None], norms, class_scores.argmax(axis=1)

    def get_thresholds(self, template_count: int) -> Floats:
        """Returns, per lighting class, the minimum residual cosine of a match among `template_count` templates.

        Each template can cause a false accept, so the target rate is divided among them.
        """
        log_rates = np.log(self._false_accept_rates)
        log_capacities = log_rates[0] - log_rates  # the gallery size that each point of the curve supports
        position = np.interp(np.log(max(1, template_count)), log_capacities, np.arange(len(log_rates)))
        lower, upper = self._thresholds[:, int(np.floor(position))], self._thresholds[:, int(np.ceil(position))]
        thresholds: Floats = lower + (upper - lower) * (position % 1)
        return thresholds


def compute_gallery_capacity(threshold: Threshold) -> int:
    """Returns the maximum vector count for which the fitted curve maintains the target false accept rate."""
    target_rate, _ = threshold.curve[0]
    lowest_rate, _ = threshold.curve[-1]
    return round(target_rate / lowest_rate)
