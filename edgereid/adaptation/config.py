"""Defines the hyperparameters of adaptation."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class AdaptationConfig:
    """Holds the hyperparameters. Only `seed` and `step_count` are options of `adapt`.

    Attributes:
        seed: The seed of the held-out set and the batches.
        step_count: The number of training steps.
        round_count: The number of equal parts of the run, each of which starts with a clustering.
        batch_size: The number of crops in a step.
        triplet_count: How many of those are in each of the visible, infrared and grayscale blocks, if the
            footage has infrared.
        crop_padding: The maximum random translation, in pixels.
        temperature: The divisor of the cosines in the proxy loss.
        momentum: The weight of a proxy when an embedding updates it.
        ranking_weight: The weight of the tri-directional loss.
        relative_rate: Each backbone tensor's peak learning rate, as a fraction of its RMS.
    """

    seed: int = 0
    step_count: int = 160
    round_count: int = 2
    batch_size: int = 24
    triplet_count: int = 2
    crop_padding: int = 8
    temperature: float = 0.1
    momentum: float = 0.5
    ranking_weight: float = 0.1
    relative_rate: float = 0.0015
