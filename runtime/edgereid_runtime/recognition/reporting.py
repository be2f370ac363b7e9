"""Converts assignments to the results and events of tracks."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Literal

from edgereid_runtime.recognition.assignment import Assignment, Merge
from edgereid_runtime.recognition.events import Event, Person
from edgereid_runtime.recognition.identity_cache import Identity, IdentityCache
from edgereid_runtime.recognition.track import Track
from edgereid_runtime.recognition.tracklet import Tracklet


@dataclass(slots=True)
class _Report:
    """Holds the last id that an event gave a track, the tracklet that had it, and the id that the track created."""

    identity_id: int
    tracklet: Tracklet
    created_id: int | None


class Reporter:
    """Remembers what has been reported for each active track."""

    def __init__(self, cache: IdentityCache) -> None:
        self._cache = cache
        self._reports: dict[tuple[str, Hashable], _Report] = {}

    def get_reported_id(self, tracklet: Tracklet) -> int | None:
        """Returns the last id that an event gave the tracklet's track."""
        report = self._reports.get((tracklet.camera, tracklet.track_id))
        return report.identity_id if report else None

    def build_person(self, tracklet: Tracklet, identity: Identity) -> Person:
        """Returns the result for a tracklet of an active track."""
        report = self._reports.get((tracklet.camera, tracklet.track_id))
        return Person(identity.id, identity.name, returning=not report or report.created_id != identity.id)

    def report_merge(self, merge: Merge, timestamp: float) -> Event:
        """Returns the event of a merge."""
        person = Person(merge.target.id, merge.target.name, returning=True)
        return Event("merge", timestamp, None, None, person, merge.source_id)

    def report_assignment(self, assignment: Assignment, is_current: bool) -> Event | None:
        """Returns the event of an assignment, if any. `is_current` is whether its tracklet is its track's latest."""
        tracklet, identity, previous_id, is_new = assignment
        if not is_current:
            person = Person(identity.id, identity.name, returning=not is_new) if identity else None
            return _build_event("reassignment", tracklet, person, previous_id)
        report = self._reports.get(track_key := (tracklet.camera, tracklet.track_id))
        if not identity or (report and self._cache.get(report.identity_id) is identity):
            return None
        created_id = identity.id if is_new else report.created_id if report else None
        self._reports[track_key] = _Report(identity.id, tracklet, created_id)
        person = self.build_person(tracklet, identity)
        if not report:
            return _build_event("arrival" if is_new else "return", tracklet, person)
        return _build_event("correction", tracklet, person, report.identity_id, report.tracklet is not tracklet)

    def report_departure(self, track: Track, identity: Identity | None) -> Event:
        """Returns the event of a track's end, and forgets the track."""
        tracklet = track.tracklet
        person = self.build_person(tracklet, identity) if identity else None
        report = self._reports.pop((tracklet.camera, track.id), None)
        if identity or not report or not (previous := self._cache.get(report.identity_id)):
            return _build_event("departure", tracklet, person)
        return _build_event("departure", tracklet, None, previous.id, report.tracklet is not tracklet)


def _build_event(
    kind: Literal["arrival", "return", "correction", "departure", "reassignment"],
    tracklet: Tracklet,
    person: Person | None,
    previous_id: int | None = None,
    swapped: bool = False,
) -> Event:
    track = tracklet.camera, tracklet.track_id
    return Event(
        kind, tracklet.end_time, *track, person, previous_id, swapped, tracklet.start_time, tuple(tracklet.box)
    )
