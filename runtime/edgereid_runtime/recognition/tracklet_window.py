"""Holds the tracklets that clustering may still reassign, with their identities."""

from collections.abc import Iterable
from itertools import islice

from edgereid_runtime.recognition.tracklet import Tracklet

MAX_ENDED_TRACKLETS = 8192  # clustering them all takes a matrix of 270 MB
_MAX_RECENT_TRACKLETS = 128


class TrackletWindow:
    """Maps active and recently ended tracklets to identity ids, and back.

    Attributes:
        identity_ids: The identity id of each tracklet, or None while it is undecided, in order of first association.
        pinned: The tracklets whose identity a user has confirmed, by a rename or a merge.
        stored_times: The `end_time` of each identified tracklet when it was last stored.
    """

    def __init__(self, duration_s: float) -> None:
        self._duration_s = duration_s
        self.identity_ids: dict[Tracklet, int | None] = {}
        self.pinned: set[Tracklet] = set()
        self.stored_times: dict[Tracklet, float] = {}
        self._members: dict[int, dict[Tracklet, None]] = {}  # ordered sets
        self._active: dict[Tracklet, None] = {}
        self._ended: dict[Tracklet, None] = {}

    def add_tracklet(self, tracklet: Tracklet) -> None:
        """Adds a tracklet as undecided if it is new, and records whether it has ended."""
        self.identity_ids.setdefault(tracklet, None)
        self._active.pop(tracklet, None)
        (self._ended if tracklet.is_ended else self._active)[tracklet] = None

    def set_identity(self, tracklet: Tracklet, identity_id: int | None) -> None:
        """Assigns a tracklet of the window to an identity, or to none."""
        if (previous_id := self.identity_ids[tracklet]) is not None:
            del self._members[previous_id][tracklet]
            if not self._members[previous_id]:
                del self._members[previous_id]
        self.identity_ids[tracklet] = identity_id
        if identity_id is not None:
            self._members.setdefault(identity_id, {})[tracklet] = None

    def is_identified(self, tracklet: Tracklet) -> bool:
        """Returns whether a tracklet has an identity."""
        return self.identity_ids.get(tracklet) is not None

    def list_members(self, identity_id: int, limit: int | None = None) -> list[Tracklet]:
        """Returns up to `limit` tracklets of an identity, starting with the last that was assigned."""
        return list(islice(reversed(self._members.get(identity_id, {})), limit))

    def list_overlapping(self, tracklet: Tracklet) -> list[Tracklet]:
        """Returns the recent tracklets that were in a frame with `tracklet`."""
        recent = (
            other for part in (self._active, self._ended) for other in islice(reversed(part), _MAX_RECENT_TRACKLETS)
        )
        return [
            other
            for other in recent
            if other.camera == tracklet.camera and other is not tracklet and tracklet.overlaps_in_time(other)
        ]

    def remove_tracklets(self, tracklets: Iterable[Tracklet]) -> None:
        """Removes those of `tracklets` that are in the window."""
        for tracklet in tracklets:
            if tracklet in self.identity_ids:
                self.set_identity(tracklet, None)
                del self.identity_ids[tracklet]
                self._active.pop(tracklet, None)
                self._ended.pop(tracklet, None)
                self.pinned.discard(tracklet)
                self.stored_times.pop(tracklet, None)

    def remove_old_tracklets(self, timestamp: float) -> None:
        """Removes the ended tracklets that exceed the window's duration or size."""
        while oldest := next(iter(self._ended), None):
            if len(self._ended) <= MAX_ENDED_TRACKLETS and abs(timestamp - oldest.end_time) <= self._duration_s:
                return
            self.remove_tracklets([oldest])
