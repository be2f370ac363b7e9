"""Writes a gallery's counts and timelines as a self-contained HTML page."""

import calendar
from collections import Counter, defaultdict, deque
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from datetime import date, datetime
from itertools import accumulate
from pathlib import Path

from edgereid.reports.pages import TEMPLATES, write_page
from edgereid.reports.timelines import MAX_PAGE_CROPS, iter_timeline_groups
from edgereid_runtime.gallery.counts import ALL_CAMERAS, DWELL_BIN_STARTS_S, CountKey, DailyVisits
from edgereid_runtime.gallery.gallery import Gallery, lock_repository
from edgereid_runtime.gallery.repository import PersonNotFoundError

GENERATOR = "edgereid gallery report"
_MAX_TIMELINES = 20_000  # the latest day is always complete
_MIN_CHART_HOURS, _MIN_DWELL_BINS = 7, 5
_CAMERA_COLORS = ("#2563c9", "#e8833a", "#1a9c7b", "#c6457f", "#7a5bd0", "#c9a227", "#3fb0d9", "#8a6247", "#6b7686")


@dataclass
class _Totals:
    """Sums the counts of one camera, or of the whole site, over days."""

    people: int = 0
    visits: int = 0
    seconds: int = 0
    hourly_people: Counter[int] = field(default_factory=Counter)
    dwell: Counter[int] = field(default_factory=Counter)
    transitions: Counter[str] = field(default_factory=Counter)

    @property
    def busiest_hour(self) -> int:
        """The earliest hour with the most people."""
        return max(sorted(self.hourly_people), key=self.hourly_people.__getitem__)

    def add_count(self, key: CountKey, count: int) -> None:
        """Adds a count of this camera."""
        if key.metric == "transitions":
            self.transitions[key.next_camera] += count
        elif key.metric in ("hourly_people", "dwell"):
            getattr(self, key.metric)[key.bin] += count
        else:
            setattr(self, key.metric, getattr(self, key.metric) + count)


def write_visit_report(
    path: Path,
    gallery: Gallery,
    since: date | None = None,
    until: date | None = None,
    exclude: Sequence[int | str] = (),
) -> None:
    """Writes the report of the dates `since` to `until`, inclusive, without the people in `exclude` (ids or names)."""
    totals: dict[str, _Totals] = defaultdict(_Totals)
    people_by_date: dict[date, int] = {}
    timeline_days: deque[DailyVisits] = deque()
    timeline_count, has_omitted_timelines = 0, False
    for day in _iter_days(gallery, since, until, exclude):
        counts = day.compute_counts()
        for key, count in counts.items():
            totals[key.camera].add_count(key, count)
            if key.metric == "people" and key.camera == ALL_CAMERAS:
                people_by_date[day.date] = count
        if day.names:
            timeline_days.append(day)
            timeline_count += len(day.names)
        while timeline_count > _MAX_TIMELINES and len(timeline_days) > 1:
            timeline_count -= len(timeline_days.popleft().names)
            has_omitted_timelines = True

    site = totals.pop(ALL_CAMERAS, _Totals())
    cameras = {visit.camera for day in timeline_days for visits in day.visits.values() for visit in visits} | {*totals}
    transitions = [
        ((name, target), n) for name in sorted(totals) for target, n in sorted(totals[name].transitions.items())
    ]
    dates = [*people_by_date, *(day.date for day in timeline_days)]
    first_indices = accumulate((len(day.names) for day in reversed(timeline_days)), initial=0)
    write_page(
        path,
        "visits.html",
        generator=GENERATOR,
        created=f"{datetime.now().astimezone():%Y-%m-%d at %H:%M %z}",
        period=_format_period(since or min(dates, default=None), until or max(dates, default=None)),
        excluded=[person if isinstance(person, str) else f"person {person}" for person in exclude],
        colors={camera: _CAMERA_COLORS[index % len(_CAMERA_COLORS)] for index, camera in enumerate(sorted(cameras))},
        site=site,
        cameras=dict(sorted(totals.items())),
        people_by_date=people_by_date,
        months=[
            (month, calendar.Calendar().monthdatescalendar(month.year, month.month))
            for month in sorted({day.replace(day=1) for day in people_by_date})
        ],
        hours={hour: site.hourly_people[hour] for hour in _pad_range(site.hourly_people, _MIN_CHART_HOURS, 24)},
        dwell=_label_dwell_bins(site.dwell),
        transitions=sorted(transitions, key=lambda transition: -transition[1]),
        timeline_days=[
            (_format_period(day.date, day.date), iter_timeline_groups(gallery, day, first_index, timeline_count))
            for day, first_index in zip(reversed(timeline_days), first_indices, strict=False)
        ],
        crop_limit=MAX_PAGE_CROPS if timeline_count > MAX_PAGE_CROPS and gallery.keep_crops else None,
        has_omitted_timelines=has_omitted_timelines,
    )


def _iter_days(
    gallery: Gallery, since: date | None, until: date | None, exclude: Sequence[int | str]
) -> Iterator[DailyVisits]:
    with lock_repository(gallery) as repository:
        excluded_ids = set()
        for person in exclude:
            if (person_id := repository.find_person_id(person)) is None:
                raise PersonNotFoundError(gallery.label, person)
            excluded_ids.add(person_id)
        yield from repository.iter_daily_visits(since or date.min, until or date.max, excluded_ids)


def _pad_range(indices: Collection[int], min_length: int, limit: int) -> range:
    """Returns a range within `range(limit)` that includes `indices`, and is centered on them if it must be padded."""
    first, last = min(indices, default=0), max(indices, default=0)
    length = max(last - first + 1, min_length)
    start = min(max((first + last + 1 - length) // 2, 0), limit - length)
    return range(start, start + length)


def _label_dwell_bins(counts: Counter[int]) -> dict[str, int]:
    edges = [_format_duration(seconds) for seconds in DWELL_BIN_STARTS_S]
    labels = [f"under {edges[1]}", *map("{} to {}".format, edges[1:], edges[2:]), f"{edges[-1]} or more"]
    indices = _pad_range([DWELL_BIN_STARTS_S.index(start) for start in counts], _MIN_DWELL_BINS, len(labels))
    return {labels[index]: counts[DWELL_BIN_STARTS_S[index]] for index in indices}


def _format_period(first: date | None, last: date | None) -> str:
    if first and last and first != last:
        return f"{first:%B} {first.day}, {first.year} to {last:%B} {last.day}, {last.year}"
    day = first or last
    return f"{day:%A, %B} {day.day}, {day.year}" if day else ""


def _format_duration(seconds: float) -> str:
    """Returns a duration in its two largest units, such as "1 h 5 min"."""
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    parts = ((hours, "h"), (minutes, "min")) if hours else ((minutes, "min"), (seconds, "s"))
    return " ".join(f"{value} {unit}" for value, unit in parts if value) or "0 s"


TEMPLATES.filters["duration"] = _format_duration
TEMPLATES.filters["hour_range"] = lambda hour: f"{hour:02}:00\N{EN DASH}{hour + 1:02}:00"
