"""Decides which boxes to embed: at doubling intervals for a new tracklet, and after a crossing, jump or gap."""

from typing import NamedTuple

from edgereid_runtime.recognition.track import Track, TrackState

MIN_CROP_INTERVAL_S = 0.09  # crops that are closer in time add little evidence
MIN_RELATIVE_VISIBILITY = 0.7  # relative to the track's best
_MAX_DEFERRAL_S, _MAX_VERIFICATION_DEFERRAL_S = 1.0, 5.0
_MAX_INTERVAL_JITTER = 0.25
_INVERSE_GOLDEN_RATIO = 0.618034


class CropRequest(NamedTuple):
    """Asks for a track's current box to be embedded. Under a budget, a lower `priority` is served first."""

    priority: tuple[bool, float]
    track: Track
    visibility: float


def request_crop(track: Track, visibility: float, now_s: float, is_identified: bool) -> CropRequest | None:
    """Returns a request for a crop that is due, or None to wait for a clearer one, which gets less selective."""
    overdue_s = now_s - track.next_crop_s
    deferral_s = _MAX_VERIFICATION_DEFERRAL_S if is_identified else _MAX_DEFERRAL_S
    best_visibility = track.best_visibility if is_identified else 1
    is_unoccluded = visibility >= MIN_RELATIVE_VISIBILITY * best_visibility * (1 - overdue_s / deferral_s)
    is_withheld = track.state is TrackState.UNVERIFIED
    if is_unoccluded or is_withheld:
        return CropRequest((is_identified and not is_withheld, -overdue_s), track, visibility)
    return None


def compute_crop_interval_s(crop_count: int, max_interval_s: float, sequence_number: int) -> float:
    """Returns the delay until a tracklet's next crop. A low-discrepancy jitter spreads a crowd over the updates."""
    jitter = 1 - _MAX_INTERVAL_JITTER * (sequence_number * _INVERSE_GOLDEN_RATIO % 1)
    return jitter * min(max_interval_s, MIN_CROP_INTERVAL_S * 2.0 ** min(20, max(0, crop_count - 2)))
