"""Defines the settings of a recognizer."""

import numbers
from dataclasses import dataclass

from edgereid_runtime.errors import EdgeReidError


@dataclass(frozen=True, kw_only=True)
class RecognizerConfig:
    """Holds the settings of a `Recognizer`. All times are in seconds, so they hold at any frame rate.

    Attributes:
        min_track_duration: How long a track must last to create an identity. A shorter one can only match a known one.
        min_confidence: The mean detector confidence that a track needs to create an identity, from 0 to 1.
        verification_interval: The longest time between two checks that an unoccluded track still shows the same
            person. Each check embeds one crop.
        track_timeout: How long a track may be missing before it departs.
        clustering_window: How long after its end a track can still be reassigned. `math.inf` suits a recording.
        match_threshold: The log odds above which two tracks are the same person. Raising it by 1 demands odds that
            are 2.7 times higher, which gives fewer false matches and more duplicate ids.

    Raises:
        EdgeReidError: A setting is not a number in its range.
    """

    min_track_duration: float = 0.2
    min_confidence: float = 0.5
    verification_interval: float = 2.5
    track_timeout: float = 5.0
    clustering_window: float = 600.0
    match_threshold: float = 0.0

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            low, high = {"min_confidence": (0, 1), "match_threshold": (-10, 10)}.get(name, (0, float("inf")))
            if not (isinstance(value, numbers.Real) and low <= float(value) <= high):
                raise EdgeReidError(f"`{name}` must be a number from {low} to {high}, got {value!r}.")
