"""Converts a similarity score to the log odds that two templates show the same person.

A score is a cosine that is normalized so that impostors have a mean of 0 and a copy has 1. Impostor and genuine scores
are modeled as logistic distributions, because look-alikes make the tails exponential and not Gaussian. Between the two
means, the log-likelihood ratio (LLR) of those tails is linear in the score.
"""

import math

import numpy as np

from edgereid_runtime.arrays import Floats
from edgereid_runtime.formats.manifest import Manifest

MAX_LOG_LIKELIHOOD_RATIO = 20.0  # bounds the influence of one pair on an average
MIN_PRIOR_IMPOSTOR_DISTANCE = 0.1
GENUINE_STD = 0.15
# Hundreds of identities include more look-alikes than the logistic tail predicts. The penalty is in nats.
_MAX_LOOKALIKE_PENALTY, _LOOKALIKE_IDENTITY_COUNT = 2.0, 500
_LOGISTIC_SCALE_PER_STD = math.sqrt(3) / math.pi
_TYPICAL_TO_THRESHOLD_DISTANCE = 1.25  # a lower bound: a typical impostor's distance over a fitted threshold's


def compute_log_likelihood_ratios(
    scores: "Floats | float", genuine_mean: "Floats | float", impostor_std: "Floats | float"
) -> Floats:
    """Returns the bounded LLR of genuine against impostor, in nats. The arguments are broadcast."""
    impostor_scale, genuine_scale = _LOGISTIC_SCALE_PER_STD * impostor_std, _LOGISTIC_SCALE_PER_STD * GENUINE_STD
    ratios = scores / impostor_scale + (scores - genuine_mean) / genuine_scale + np.log(impostor_scale / genuine_scale)
    bounded: Floats = np.minimum(np.maximum(ratios, -MAX_LOG_LIKELIHOOD_RATIO), MAX_LOG_LIKELIHOOD_RATIO)
    return bounded


def compute_log_prior_odds(identity_count: int) -> float:
    """Returns the log odds, before any evidence, that a query is a given one of `identity_count` known identities."""
    lookalike_penalty = _MAX_LOOKALIKE_PENALTY * identity_count / (identity_count + _LOOKALIKE_IDENTITY_COUNT)
    return -math.log(identity_count + 2) - lookalike_penalty


def get_prior_impostor_distance(manifest: Manifest) -> float:
    """Returns a low estimate of the cosine distance between different people by day, which makes matching strict."""
    if manifest.threshold:
        distance = (1 - manifest.threshold.similarity) * _TYPICAL_TO_THRESHOLD_DISTANCE
    else:
        distance = 0 if manifest.projection else manifest.stranger_distance or 0
    return min(1, max(MIN_PRIOR_IMPOSTOR_DISTANCE, distance))
