"""Defines the state of one track of the caller's tracker."""

from collections.abc import Hashable
from dataclasses import dataclass
from enum import Enum, auto

from edgereid_runtime.arrays import Floats
from edgereid_runtime.images.motion import BoxMotion
from edgereid_runtime.recognition.tracklet import Tracklet


class TrackState(Enum):
    """Says whether a track's current box belongs to its tracklet."""

    TRACKED = auto()
    OCCLUDED = auto()  # as by another box, so it is verified at the next unoccluded crop
    UNVERIFIED = auto()  # it jumped or had a gap, so its identity is withheld until a crop verifies it
    ENDED = auto()


@dataclass(slots=True, eq=False)
class Track:
    """Holds a track. Only its `TrackManager` modifies it, and `*_s` values are on that camera's monotonic clock.

    Attributes:
        tracklet: The tracklet to which its boxes belong.
        suspended_tracklet: The tracklet from whose appearance the track has diverged. It resumes if the appearance
            returns, as after an occlusion, and ends once `tracklet` has an identity.
        first_motion: Its first box.
        confirmation_s: The earliest time at which `tracklet` may be confirmed.
        next_crop_s: When its next crop is due.
        verified_update_index: The update of the last crop that matched `tracklet`.
        best_visibility: The highest visibility of its crops.
        confidence: The mean of the detector's confidence.
        has_changed: Whether its box has moved or its appearance has changed, unlike a poster's.
        row: Its valid box's row in the latest frame, or None.
    """

    id: Hashable
    tracklet: Tracklet
    motion: BoxMotion
    first_motion: BoxMotion
    last_seen_s: float
    confirmation_s: float
    next_crop_s: float
    confidence: float
    state: TrackState = TrackState.TRACKED
    suspended_tracklet: Tracklet | None = None
    verified_update_index: int = 0
    box_count: int = 0
    best_visibility: float = 0
    has_changed: bool = False
    row: int | None = None

    def get_past_tokens(self, window_length: int) -> list[Floats]:
        """Returns the earlier frames to embed with the next crop. A crop that verifies the track is embedded alone."""
        is_window_incomplete = self.tracklet.crop_count < window_length and not self.suspended_tracklet
        return self.tracklet.tokens if is_window_incomplete and self.state is TrackState.TRACKED else []
