"""Checks whether a new crop shows the same person as a tracklet, which detects a tracker's ID switches."""

import math

from edgereid_runtime.matching.score_model import ScoreModel
from edgereid_runtime.matching.score_normalization import DomainKey
from edgereid_runtime.matching.scoring import compute_log_likelihood_ratios
from edgereid_runtime.recognition.crop_encoder import CropFeatures
from edgereid_runtime.recognition.tracklet import Tracklet

_SAME_LIGHTING_GENUINE_MEAN, _CHANGED_LIGHTING_GENUINE_MEAN = 0.7, 0.55
_MIN_APPEARANCE_CHANGE = 0.1  # relative to the impostor distance


def compute_match_log_ratio(model: ScoreModel, tracklet: Tracklet, features: CropFeatures) -> float:
    """Compares a crop with the tracklet's mean appearance, and with its last crop, which follows gradual changes.

    It uses the cosine without centering, so that it holds before a domain has statistics.
    """
    if tracklet.last_vector is None:
        return math.inf
    templates = tracklet.get_templates()
    domain = DomainKey(tracklet.camera, features.lighting)
    template = max(templates, key=lambda template: (template.domain == domain, template.weight))
    normalizations = [model.get_domain(key).get_normalization() for key in (domain, template.domain)]
    distance, std = max((estimate.impostor_distance, estimate.impostor_std) for estimate in normalizations)
    cosine = max(float(template.vector @ features.vector), float(tracklet.last_vector @ features.vector))
    genuine_mean = _SAME_LIGHTING_GENUINE_MEAN if template.domain == domain else _CHANGED_LIGHTING_GENUINE_MEAN
    return float(compute_log_likelihood_ratios(1 - (1 - cosine) / distance, genuine_mean, std))


def has_appearance_changed(model: ScoreModel, tracklet: Tracklet, features: CropFeatures) -> bool:
    """Returns whether a crop differs from the tracklet's last one by more than the noise of a static object."""
    if tracklet.last_vector is None or features.lighting not in tracklet.appearances:
        return False
    normalization = model.get_domain(DomainKey(tracklet.camera, features.lighting)).get_normalization()
    distance = min(normalization.impostor_distance, 1 - normalization.impostor_mean)  # the lower of both estimates
    change = (1 - float(tracklet.last_vector @ features.vector)) * len(features.tokens) ** 2  # a window averages it out
    return change > _MIN_APPEARANCE_CHANGE * distance
