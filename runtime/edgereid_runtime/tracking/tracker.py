"""Associates detections with tracks in the manner of ByteTrack (Zhang et al., 2022), stepped by timestamps.

The association cost is the Kalman filter's negative log-likelihood instead of IoU. At 2 detections per second, a
walking person's consecutive boxes do not overlap, whereas the likelihood widens with the elapsed time.
"""

import itertools
import math
from dataclasses import dataclass
from typing import NamedTuple

import lap
import numpy as np

from edgereid_runtime.arrays import Array, Floats
from edgereid_runtime.tracking.kalman_filter import BoxKalmanFilter

# ByteTrack's thresholds: the lowest score that continues a track, that is matched first, and that starts a track.
MIN_SCORE, _HIGH_SCORE, _NEW_TRACK_SCORE = 0.1, 0.5, 0.6
_MAX_HIGH_SCORE_COST, _MAX_LOW_SCORE_COST = 0.0, -3.0
_LOST_TRACK_TIMEOUT_S = 1.5  # after a longer occlusion, appearance identifies a person better than motion does


class TrackedBoxes(NamedTuple):
    """Holds the N tracked boxes of one frame, in ascending order of track id.

    Attributes:
        boxes: The boxes as x1, y1, x2, y2, [N, 4].
        scores: The detector's confidences, [N].
        track_ids: The track ids, from 1, [N].
        is_confirmed: False for the first box of a tentative track, which may be a false detection, [N].
    """

    boxes: Floats
    scores: Floats
    track_ids: Array
    is_confirmed: Array

    def select_confirmed(self) -> "TrackedBoxes":
        """Returns the boxes of confirmed tracks."""
        return TrackedBoxes(*(column[self.is_confirmed] for column in self))


@dataclass(eq=False)
class _Track:
    id: int
    filter: BoxKalmanFilter
    box: Floats  # as last detected
    score: float
    is_confirmed: bool
    seconds_since_match: float = 0.0


class Tracker:
    """Tracks the people of one camera. A track is confirmed by a second detection in the next update."""

    def __init__(self) -> None:
        self._tracks: list[_Track] = []
        self._visible_tracks: list[_Track] = []  # those with a box in the last update
        self._track_ids = itertools.count(1)
        self._time = -math.inf

    @property
    def has_tracks(self) -> bool:
        """Indicates whether any track exists, including tentative and lost ones."""
        return bool(self._tracks)

    def update(self, boxes: Floats, scores: Floats, time: float) -> TrackedBoxes:
        """Associates the detections at `time`, in seconds, and returns those that belong to a track.

        `boxes` [N, 4] are x1, y1, x2, y2 with a positive area, and `scores` [N] are from 0 to 1.
        """
        elapsed, self._time = abs(time - self._time), time  # a clock that is set back counts as a pause
        if not (self._tracks or (scores >= _NEW_TRACK_SCORE).any()):  # fast path for an empty scene
            self._visible_tracks = []
            return self.predict_boxes(time)
        for track in self._tracks:
            track.filter.predict(elapsed)
            track.seconds_since_match += elapsed
        matches = self._associate_detections(boxes, scores)
        for track, row in matches.items():
            track.filter.update(boxes[row])
            track.box, track.score, track.is_confirmed, track.seconds_since_match = boxes[row], scores[row], True, 0.0
        # No second detection can confirm a track if updates are this rare, as in a time-lapse video.
        is_confirmed = elapsed > _LOST_TRACK_TIMEOUT_S
        new_tracks = [
            _Track(next(self._track_ids), BoxKalmanFilter(boxes[row]), boxes[row], scores[row], is_confirmed)
            for row in np.setdiff1d(np.flatnonzero(scores >= _NEW_TRACK_SCORE), list(matches.values()))
        ]
        self._visible_tracks = [track for track in self._tracks if track in matches] + new_tracks
        self._tracks = [
            track for track in self._tracks if track.is_confirmed and track.seconds_since_match < _LOST_TRACK_TIMEOUT_S
        ] + new_tracks
        return self.predict_boxes(time)

    def predict_boxes(self, time: float) -> TrackedBoxes:
        """Returns the boxes of the last update, moved to `time` at their tracks' velocities."""
        tracks = self._visible_tracks
        boxes = [track.box + track.filter.compute_displacement(time - self._time) for track in tracks]
        return TrackedBoxes(
            np.array(boxes, np.float32).reshape(-1, 4),
            np.array([track.score for track in tracks], np.float32),
            np.array([track.id for track in tracks], np.int64),
            np.array([track.is_confirmed for track in tracks], bool),
        )

    def _associate_detections(self, boxes: Floats, scores: Floats) -> dict[_Track, int]:
        """Returns the row of each matched track's detection."""
        is_high = scores >= _HIGH_SCORE
        stages = [
            (True, is_high, _MAX_HIGH_SCORE_COST),
            (True, ~is_high & (scores >= MIN_SCORE), _MAX_LOW_SCORE_COST),  # mostly occluded people
            (False, is_high, _MAX_HIGH_SCORE_COST),
        ]
        matches: dict[_Track, int] = {}
        for is_confirmed, is_candidate, max_cost in stages:
            tracks = [track for track in self._tracks if track.is_confirmed == is_confirmed and track not in matches]
            rows = np.setdiff1d(np.flatnonzero(is_candidate), list(matches.values()))
            if tracks and len(rows):
                costs = np.array([track.filter.compute_costs(boxes[rows]) for track in tracks])
                matches |= {tracks[index]: int(rows[column]) for index, column in _solve_assignment(costs, max_cost)}
        return matches


def _solve_assignment(costs: Floats, max_cost: float) -> list[tuple[int, int]]:
    """Returns the (row, column) pairs of the cheapest matching in which no pair costs more than `max_cost`."""
    offset = min(float(costs.min()), max_cost) - 1  # lapjv needs positive costs
    _, columns, _ = lap.lapjv(costs - offset, extend_cost=True, cost_limit=max_cost - offset)
    return [(row, column) for row, column in enumerate(columns.tolist()) if column >= 0]
