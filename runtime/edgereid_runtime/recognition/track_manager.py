"""Maintains one camera's tracks, and splits them into tracklets."""

from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from edgereid_runtime.images.boxes import FrameCrops
from edgereid_runtime.images.motion import BoxMotion
from edgereid_runtime.matching.score_model import ScoreModel
from edgereid_runtime.recognition.config import RecognizerConfig
from edgereid_runtime.recognition.crop_encoder import CropFeatures
from edgereid_runtime.recognition.crop_quality import compute_crop_weight, estimate_visibility, find_overlaps
from edgereid_runtime.recognition.crop_scheduler import (
    MIN_RELATIVE_VISIBILITY,
    CropRequest,
    compute_crop_interval_s,
    request_crop,
)
from edgereid_runtime.recognition.track import Track, TrackState
from edgereid_runtime.recognition.tracklet import Tracklet
from edgereid_runtime.recognition.verification import compute_match_log_ratio, has_appearance_changed

_DEFAULT_FRAME_INTERVAL_S = 1 / 30  # without timestamps, a recording may be processed faster than real time
_MIN_STALL_S, _STALL_FRAME_INTERVALS = 30, 10  # a camera that sends no frame for both has stalled
# Of a track without a crossing, jump or gap. They are low, since a false split is undone and a missed one is not.
_CONTINUITY_LOG_ODDS = 2.0
_MAX_UNVERIFIED_GAP_S = 0.6
_MAX_OCCLUSION_S = 5  # a track that diverges for longer may create an identity
_CROSSING_IOU, _DUPLICATE_IOU = 0.2, 0.7
_MIN_DISPLACEMENT, _MIN_OCCLUDED_DISPLACEMENT = 0.15, 0.5  # in box sizes; an occluder shifts a static object's box
_MAX_CONFIDENCE_BOXES = 100
_CONFIRMATION_WEIGHT, _MAX_CONFIRMATION_DELAY_S = 1.6, 3  # two good crops, or poor ones over that time
_ASSOCIATION_CROP_COUNTS, _ASSOCIATION_CROP_PERIOD = (1, 3, 5, 7, 9, 12, 16, 22), 32  # for an identified tracklet
_TIME_TOLERANCE_S = 1e-3


class TrackedFrame(NamedTuple):
    """Holds one camera's validated input: the boxes, and a track id or None and a confidence for each."""

    crops: FrameCrops
    track_ids: Sequence[Hashable]
    scores: Sequence[float]


class UpdateTime(NamedTuple):
    """Holds an update's index among all cameras, its timestamp, and the `StreamClock`'s time, or None for wall time."""

    update_index: int
    timestamp: float
    stream_time: float | None


@dataclass
class TrackChanges:
    """Lists what later stages must process.

    Attributes:
        updated: The tracklets that have gained enough evidence to be associated again, or have ended.
        discarded: The tracklets that were only an occlusion.
        ended_tracks: The tracks that have ended.
    """

    updated: list[Tracklet] = field(default_factory=list)
    discarded: list[Tracklet] = field(default_factory=list)
    ended_tracks: list[Track] = field(default_factory=list)


class TrackManager:
    """Holds one camera's tracks. An update calls `update_tracks`, then `add_crop` for each request that is served.

    Attributes:
        tracks: The tracks that have not ended, by id.
    """

    def __init__(
        self,
        camera: str,
        config: RecognizerConfig,
        model: ScoreModel,
        is_identified: Callable[[Tracklet], bool],
        create_key: Callable[[], int],
    ) -> None:
        self._camera, self._config, self._model = camera, config, model
        self._is_identified, self._create_key = is_identified, create_key
        self.tracks: dict[Hashable, Track] = {}
        self._changes = TrackChanges()
        self._time: UpdateTime | None = None
        self._now_s = self._frame_interval_s = 0.0
        self._frame_count = self._crop_count = 0

    def pop_changes(self) -> TrackChanges:
        """Returns the changes since the last call."""
        changes, self._changes = self._changes, TrackChanges()
        return changes

    def request_association(self, tracklets: Collection[Tracklet]) -> None:
        """Adds `tracklets` to the next changes."""
        self._changes.updated += tracklets

    def get_idle_time_s(self, timestamp: float) -> float:
        """Returns the time between the camera's last frame and `timestamp`."""
        return timestamp - self._time.timestamp if self._time else 0

    def has_stalled(self, timestamp: float) -> bool:
        """Returns whether the camera has sent no frame for much longer than its frame interval."""
        return self.get_idle_time_s(timestamp) > max(_MIN_STALL_S, _STALL_FRAME_INTERVALS * self._frame_interval_s)

    def has_time_jump(self, timestamp: float) -> bool:
        """Returns whether a frame at `timestamp` follows a stall, or a backward jump of the clock."""
        return self.has_stalled(timestamp) or self.get_idle_time_s(timestamp) < -_MIN_STALL_S

    def update_tracks(self, frame: TrackedFrame, time: UpdateTime) -> list[CropRequest]:
        """Matches boxes to tracks by id, ends the tracks that have timed out, and returns the crops that are due."""
        interval_s = self.get_idle_time_s(time.timestamp)
        is_reliable = time.stream_time is not None and interval_s > 0
        self._frame_interval_s = interval_s if is_reliable else max(interval_s, _DEFAULT_FRAME_INTERVAL_S)
        self._time, self._now_s, self._frame_count = time, self._now_s + self._frame_interval_s, self._frame_count + 1
        for track in self.tracks.values():
            track.row = None
        crops, overlaps, requests = frame.crops, find_overlaps(frame.crops), []
        visible = {row: self._update_track(frame, row, time) for row in crops.valid if frame.track_ids[row] is not None}
        for row, track in visible.items():
            tracked = [overlap for overlap in overlaps.get(row, ()) if overlap.other_row in visible]
            if not track.tracklet.crop_count and any(
                overlap.iou > _DUPLICATE_IOU
                and (visible[overlap.other_row].tracklet.crop_count or overlap.other_row < row)
                for overlap in tracked
            ):
                continue  # probably a second box of the same person
            displacement = abs(track.motion.center - track.first_motion.center) / track.motion.size
            track.has_changed |= displacement > (_MIN_OCCLUDED_DISPLACEMENT if tracked else _MIN_DISPLACEMENT)
            if track.state is TrackState.TRACKED and any(overlap.iou > _CROSSING_IOU for overlap in tracked):
                track.state = TrackState.OCCLUDED
            elif track.state is TrackState.OCCLUDED and not any(overlap.iou > _CROSSING_IOU for overlap in tracked):
                track.next_crop_s = min(track.next_crop_s, self._now_s)
            if track.state is not TrackState.UNVERIFIED:
                self._extend_tracklet(track, frame.crops.boxes[row], follows_gap=False)
            if self._now_s >= track.next_crop_s:
                visibility = estimate_visibility(crops, row, overlaps.get(row, []))
                if request := request_crop(track, visibility, self._now_s, self._is_identified(track.tracklet)):
                    requests.append(request)
            if not track.tracklet.is_confirmed and self._try_confirm_tracklet(track):
                self._changes.updated.append(track.tracklet)
        self.end_tracks(lambda track: self._now_s - track.last_seen_s > self._config.track_timeout)
        return requests

    def add_crop(
        self, request: CropRequest, crops: FrameCrops, features: CropFeatures, is_identifiable: bool, keeps_crops: bool
    ) -> None:
        """Verifies a track with a crop, and adds the crop to the tracklet that it shows.

        A crop that is not identifiable only withholds or restores the track's identity.
        """
        track, visibility = request.track, request.visibility
        if track.state is TrackState.ENDED or track.row is None:  # another thread ended it during inference
            return
        state, box, suspended = track.state, crops.boxes[track.row], track.suspended_tracklet
        is_occluded = visibility < MIN_RELATIVE_VISIBILITY * track.best_visibility
        log_prior_odds = _CONTINUITY_LOG_ODDS * (state is TrackState.TRACKED)
        if suspended and compute_match_log_ratio(self._model, suspended, features) > 0:
            self._changes.discarded.append(track.tracklet)
            track.tracklet, track.suspended_tracklet, state = suspended, None, TrackState.UNVERIFIED
        elif track.tracklet.crop_count < 2 and not (suspended or self._is_identified(track.tracklet)):
            pass  # one crop, often truncated by the frame's edge, is too weak a reference
        elif compute_match_log_ratio(self._model, track.tracklet, features) + log_prior_odds <= 0:
            if is_occluded and state is not TrackState.UNVERIFIED:  # that may explain it, so a later crop decides
                track.state, track.next_crop_s = TrackState.OCCLUDED, self._now_s
                return
            if not is_identifiable:
                track.state, track.next_crop_s = TrackState.UNVERIFIED, self._now_s + _MAX_UNVERIFIED_GAP_S
                return
            self._split_track(track, box)
            is_identifiable = len(features.tokens) == 1  # a longer window includes the previous person
        assert self._time is not None
        track.state, track.verified_update_index, tracklet = TrackState.TRACKED, self._time.update_index, track.tracklet
        self._extend_tracklet(track, box, follows_gap=state is TrackState.UNVERIFIED)
        if is_identifiable:
            track.best_visibility = max(track.best_visibility, visibility)
            if not (track.has_changed or is_occluded):
                track.has_changed = has_appearance_changed(self._model, tracklet, features)
            weight = compute_crop_weight(visibility, len(crops.get_crop(track.row)), track.confidence)
            tracklet.add_crop(features, weight, self._create_key, keeps_crops)
            count = tracklet.appearances[features.lighting].crop_count
            is_new_evidence = count in _ASSOCIATION_CROP_COUNTS or count % _ASSOCIATION_CROP_PERIOD == 0
            may_be_occluder = (
                track.suspended_tracklet and tracklet.crop_count == 1 and state is not TrackState.UNVERIFIED
            )
            needs_association = (is_new_evidence or not self._is_identified(tracklet)) and not may_be_occluder
            if self._try_confirm_tracklet(track) or needs_association:
                self._changes.updated.append(tracklet)
        self._crop_count += 1
        crop_count = tracklet.appearances[features.lighting].crop_count if is_identifiable else tracklet.crop_count
        interval_s = compute_crop_interval_s(crop_count, self._config.verification_interval, self._crop_count)
        track.next_crop_s = self._now_s + interval_s

    def end_tracks(self, predicate: Callable[[Track], bool] = lambda _: True) -> None:
        """Ends the tracks that satisfy `predicate`, which by default are all."""
        for track in [track for track in self.tracks.values() if predicate(track)]:
            del self.tracks[track.id]
            track.state = TrackState.ENDED
            self._end_suspended_tracklet(track)
            self._end_tracklet(track.tracklet)
            self._changes.ended_tracks.append(track)

    def discard_tracks(self, predicate: Callable[[Track], bool], erased: Collection[Tracklet]) -> None:
        """Ends the tracks that satisfy `predicate` or have an `erased` tracklet, and discards their tracklets."""
        discarded: list[Tracklet] = []
        for track in self.tracks.values():
            if predicate(track) or track.tracklet in erased or track.suspended_tracklet in erased:
                discarded += filter(None, (track.tracklet, track.suspended_tracklet))
        self.end_tracks(lambda track: track.tracklet in discarded)
        self._changes.discarded += [*discarded, *(tracklet for tracklet in self._changes.updated if tracklet in erased)]

    def _update_track(self, frame: TrackedFrame, row: int, time: UpdateTime) -> Track:
        track_id, box, now_s = frame.track_ids[row], frame.crops.boxes[row], self._now_s
        track = self.tracks.get(track_id)
        motion = BoxMotion.from_box(box, self._frame_count, track.motion if track else None)
        if not track:
            tracklet = Tracklet(self._camera, track_id, time.timestamp, time.timestamp, time.stream_time, box)
            confirmation_s = now_s + self._config.min_track_duration
            track = Track(track_id, tracklet, motion, motion, now_s, confirmation_s, now_s, frame.scores[row])
            self.tracks[track_id] = track
        elif track.tracklet.crop_count:
            has_gap = motion.update > track.motion.update + 1 and now_s - track.last_seen_s > _MAX_UNVERIFIED_GAP_S
            if has_gap or not track.motion.is_within_gate(motion):
                track.state, track.next_crop_s = TrackState.UNVERIFIED, now_s
        if track.suspended_tracklet and self._is_identified(track.tracklet):
            self._end_suspended_tracklet(track)
        track.row, track.motion, track.last_seen_s = row, motion, now_s
        track.box_count += 1
        track.confidence += (frame.scores[row] - track.confidence) / min(track.box_count, _MAX_CONFIDENCE_BOXES)
        return track

    def _extend_tracklet(self, track: Track, box: list[float], follows_gap: bool) -> None:
        assert self._time is not None
        tracklet = track.tracklet
        tracklet.end_time, tracklet.stream_time, tracklet.box = self._time.timestamp, self._time.stream_time, box
        tracklet.extend_interval(self._time.update_index, follows_gap)

    def _try_confirm_tracklet(self, track: Track) -> bool:
        """Confirms the track's tracklet if it qualifies, and returns whether that is new."""
        tracklet = track.tracklet
        if tracklet.is_confirmed or not track.has_changed:
            return False
        weight = sum(appearance.weight for appearance in tracklet.appearances.values())
        is_overdue = tracklet.crop_count >= 2 and self._now_s >= track.confirmation_s + _MAX_CONFIRMATION_DELAY_S
        if weight < _CONFIRMATION_WEIGHT and not is_overdue:
            return False
        has_min_duration = self._now_s + _TIME_TOLERANCE_S >= track.confirmation_s
        tracklet.is_confirmed = has_min_duration and track.confidence >= self._config.min_confidence
        return tracklet.is_confirmed

    def _split_track(self, track: Track, box: list[float]) -> None:
        """Starts a new tracklet. The first one that the track diverged from stays suspended."""
        assert self._time is not None
        previous, (_, timestamp, stream_time) = track.tracklet, self._time
        if track.suspended_tracklet or not self._is_identified(previous):
            self._end_tracklet(previous)
        else:
            track.suspended_tracklet = previous
        # The person may have changed at any time since the last crop, so later frames are no cannot-link evidence.
        last_index = track.verified_update_index
        previous.intervals = [
            (first, min(last, last_index)) for first, last in previous.intervals if first <= last_index
        ]
        may_be_occluded = track.suspended_tracklet and track.state is not TrackState.UNVERIFIED
        track.confirmation_s = self._now_s + (_MAX_OCCLUSION_S if may_be_occluded else self._config.min_track_duration)
        track.tracklet = Tracklet(self._camera, track.id, timestamp, timestamp, stream_time, box)

    def _end_suspended_tracklet(self, track: Track) -> None:
        if track.suspended_tracklet:
            self._end_tracklet(track.suspended_tracklet)
            track.suspended_tracklet = None

    def _end_tracklet(self, tracklet: Tracklet) -> None:
        tracklet.is_ended, tracklet.tokens, tracklet.last_vector = True, [], None
        self._changes.updated.append(tracklet)
