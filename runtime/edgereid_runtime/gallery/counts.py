"""Aggregates visits into counts that contain no id, no name and no time finer than an hour.

Every count is a sum over people of a function of one person's visits on one day. So the counts of deleted people can be
archived and added to those of the current people, and a merge or a correction needs no bookkeeping. Days and hours are
those of the recording device's time zone, so that the result does not depend on which process archives a person.
"""

import datetime
from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from operator import attrgetter
from typing import Literal, NamedTuple

from edgereid_runtime.gallery.visits import VisitRow, merge_intervals

Metric = Literal["people", "hourly_people", "visits", "seconds", "dwell", "transitions"]
HOUR_S, DAY_S = 3600, 86400
EPOCH_DATE = datetime.date(1970, 1, 1)
DWELL_BIN_STARTS_S = (0, 5, 10, 20, 30, 60, 120, 300, 600, 1200, 1800, 3600, 7200)
ALL_CAMERAS = ""  # not a valid camera name
MAX_TRANSITION_GAP_S = 600  # after a longer absence, a person has left and returned


class CountKey(NamedTuple):
    """Identifies a row of the table `counts`. The field names are its column names.

    Attributes:
        day: The local date, in days since 1970-01-01.
        metric: "people" counts distinct people, and "hourly_people" those in the hour `bin`. "visits" counts visits.
            "seconds" sums the time in view, and "dwell" counts the people whose time in view is in the bin that starts
            at `bin` seconds. "transitions" counts moves from `camera` to `next_camera`.
        camera: A camera's name, or `ALL_CAMERAS`, for which simultaneous sightings count once.
        next_camera: The destination of a transition.
        bin: An hour of the day, or one of `DWELL_BIN_STARTS_S`.
    """

    day: int
    metric: Metric
    camera: str = ALL_CAMERAS
    next_camera: str = ""
    bin: int = 0


class DailyVisits(NamedTuple):
    """Holds the visits and counts of one local day.

    Attributes:
        day: The date, in days since 1970-01-01.
        visits: The parts of the visits that lie within the day, by person id.
        names: The name, or None, of each person in `visits` who has not expired.
        archived_counts: The counts of the deleted people.
    """

    day: int
    visits: dict[int, list[VisitRow]]
    names: dict[int, str | None]
    archived_counts: Counter[CountKey]

    @property
    def date(self) -> datetime.date:
        """The local date."""
        return EPOCH_DATE + datetime.timedelta(days=self.day)

    def compute_counts(self) -> Counter[CountKey]:
        """Returns the counts of the current and the deleted people."""
        counts = count_visits(self.day, self.visits.values())
        counts.update(self.archived_counts)
        return counts


def split_by_day_and_person(visits: Iterable[VisitRow]) -> dict[int, dict[int, list[VisitRow]]]:
    """Groups visits by local day, and then by person id. A visit that spans midnight is split."""
    groups: dict[int, dict[int, list[VisitRow]]] = defaultdict(lambda: defaultdict(list))
    for visit in visits:
        days = _get_period_range(visit, DAY_S)
        for day in days:
            part = visit
            if len(days) > 1:
                midnight = day * DAY_S - visit.utc_offset
                start, end = max(visit.start_time, midnight), min(visit.end_time, midnight + DAY_S)
                part = visit._replace(start_time=start, end_time=end)
            groups[day][visit.person].append(part)
    return groups


def count_visits(day: int, visits_by_person: Iterable[Sequence[VisitRow]]) -> Counter[CountKey]:
    """Returns the counts of one day, from each person's visits within it."""
    counts: dict[tuple[Metric, str, str, int], int] = defaultdict(int)  # plain tuples are faster to create
    for all_visits in visits_by_person:
        visits_by_camera = defaultdict(list)
        for visit in all_visits:
            if visit.is_counted:
                visits_by_camera[visit.camera].append(visit)
                visits_by_camera[ALL_CAMERAS].append(visit)
        for camera, visits in visits_by_camera.items():
            seconds = compute_seconds_in_view(visits)
            counts["people", camera, "", 0] += 1
            counts["visits", camera, "", 0] += len(visits)
            counts["seconds", camera, "", 0] += round(seconds)
            counts["dwell", camera, "", DWELL_BIN_STARTS_S[bisect_right(DWELL_BIN_STARTS_S, seconds) - 1]] += 1
            for hour in {hour for visit in visits for hour in _get_period_range(visit, HOUR_S)}:
                counts["hourly_people", camera, "", hour % 24] += 1
        for camera, next_camera in _find_transitions(visits_by_camera[ALL_CAMERAS]):
            counts["transitions", camera, next_camera, 0] += 1
    return Counter({CountKey(day, *key): count for key, count in counts.items()})


def compute_seconds_in_view(visits: Iterable[VisitRow]) -> float:
    """Returns the length of the union of one person's visits."""
    return sum(interval.end_time - interval.start_time for interval in merge_intervals(visits, max_gap_s=0))


def _find_transitions(visits: Sequence[VisitRow]) -> Iterator[tuple[str, str]]:
    """Yields one person's moves between cameras. Each visit is the origin of at most one, and the destination of one.

    Cameras with a common field of view produce concurrent visits. Neither those, nor a return to that field of view,
    are a move.
    """
    last_visits: dict[str, VisitRow] = {}
    used_origins = set()
    for visit in sorted(visits, key=attrgetter("start_time", "camera")):
        if earlier_visits := [earlier for earlier in last_visits.values() if _is_sequential(earlier, visit)]:
            origin = max(earlier_visits, key=attrgetter("end_time", "camera"))
            same_camera = last_visits.get(visit.camera)
            is_return = same_camera is not None and (same_camera is origin or not _is_sequential(same_camera, origin))
            is_recent = visit.start_time - origin.end_time <= MAX_TRANSITION_GAP_S
            if is_recent and not is_return and origin not in used_origins:
                yield origin.camera, visit.camera
            used_origins.add(origin)
        last_visits[visit.camera] = visit


def _is_sequential(first: VisitRow, second: VisitRow) -> bool:
    """Returns whether `second` follows `first` with an overlap of less than half of the shorter visit."""
    shorter_duration = min(first.end_time - first.start_time, second.end_time - second.start_time)
    return first.end_time - second.start_time < shorter_duration / 2


def _get_period_range(visit: VisitRow, period_s: int) -> range:
    """Returns the indices of the local hours or days that `visit` overlaps. Its end is exclusive."""
    first = int((visit.start_time + visit.utc_offset) // period_s)
    return range(first, max(first + 1, -int(-(visit.end_time + visit.utc_offset) // period_s)))
