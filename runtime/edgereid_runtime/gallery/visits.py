"""Defines visits, and builds them from tracklets."""

from collections.abc import Iterable
from operator import attrgetter
from typing import NamedTuple

MAX_VISIT_GAP_S = 5  # a shorter absence is treated as an occlusion or a tracker failure


class Visit(NamedTuple):
    """Describes one stay of a person in the view of one camera. An absence of up to 5 seconds does not end it.

    Attributes:
        person_id: The person's current id.
        name: The person's name, or None if the person is unnamed.
        camera: The camera's name.
        start: The Unix time of the first sighting.
        end: The Unix time of the last stored sighting. It advances while the person is in view.
    """

    person_id: int
    name: str | None
    camera: str
    start: float
    end: float

    @property
    def duration(self) -> float:
        """The seconds from `start` to `end`."""
        return self.end - self.start


class VisitRow(NamedTuple):
    """Holds a row of the table `visits`, or the same columns of `tracklets`. The field names are the column names."""

    person: int
    camera: str
    start_time: float
    end_time: float
    utc_offset: int = 0  # in seconds, of the recording device's time zone
    is_counted: int = 1  # 0 if the archived counts already include it


def merge_intervals(rows: Iterable[VisitRow], max_gap_s: float = MAX_VISIT_GAP_S) -> list[VisitRow]:
    """Merges the rows that overlap or are at most `max_gap_s` apart. Each result has its first row's other fields."""
    merged: list[VisitRow] = []
    for row in sorted(rows, key=attrgetter("start_time")):
        if merged and row.start_time - (last := merged[-1]).end_time <= max_gap_s:
            merged[-1] = last._replace(
                end_time=max(last.end_time, row.end_time), is_counted=max(last.is_counted, row.is_counted)
            )
        else:
            merged.append(row)
    return merged
