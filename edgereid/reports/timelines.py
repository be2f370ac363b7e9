"""Lays out the people of one day as timelines, with one lane per camera."""

import io
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import chain, repeat
from typing import NamedTuple

from PIL import Image

from edgereid_runtime.gallery.counts import DAY_S, DailyVisits, compute_seconds_in_view
from edgereid_runtime.gallery.gallery import Gallery
from edgereid_runtime.gallery.visits import VisitRow

_MIN_GROUP_PEOPLE, _MAX_GROUP_COUNT = 25, 50  # a browser lays out only the open groups
MAX_PAGE_CROPS = 2000  # each takes a millisecond to shrink, and adds 2 kB
_MAX_CROPS_PER_PERSON = 3
_THUMBNAIL_SIZE_PX = (48, 96)  # a stored crop can be 16 times as large
_MAX_COMMON_AXIS_S = 900  # on a longer axis, typical visits would be a few pixels wide


class Timeline(NamedTuple):
    """Describes one person's day.

    Attributes:
        person_id: The person's id.
        name: The person's name, if any.
        period: The times of the first and the last sighting, as text.
        seconds: The time in view.
        jpegs: Thumbnails of stored crops.
        axis_labels: The times at both ends of the lanes.
        lanes: By camera, each visit's left edge and width in percent, and its times as text.
    """

    person_id: int
    name: str | None
    period: str
    seconds: float
    jpegs: list[bytes]
    axis_labels: tuple[str, str]
    lanes: dict[str, list[tuple[float, float, str]]]


def iter_timeline_groups(
    gallery: Gallery, day: DailyVisits, first_index: int, page_timeline_count: int
) -> Iterator[tuple[str, list[Timeline]]]:
    """Yields titled groups of the named people, and then of the others, in order of arrival.

    A short recording has one time axis for everyone. Otherwise, each axis spans that person's own visits.
    `first_index` is the number of timelines that precede this day's on the page, of which only the first have crops.
    """
    midnight = day.day * DAY_S
    visits = {  # in seconds since local midnight
        person_id: [
            VisitRow(person_id, camera, start + utc_offset - midnight, end + utc_offset - midnight)
            for _, camera, start, end, utc_offset, _ in day.visits[person_id]
        ]
        for person_id in day.names
    }
    spans = {person_id: _get_span(rows) for person_id, rows in visits.items()}
    day_span = _get_span([visit for rows in visits.values() for visit in rows])
    common_axis = day_span if day_span[1] - day_span[0] <= _MAX_COMMON_AXIS_S else None
    group_size = max(_MIN_GROUP_PEOPLE, math.ceil(len(visits) / _MAX_GROUP_COUNT))
    crop_limit = min(max(MAX_PAGE_CROPS // page_timeline_count, 1), _MAX_CROPS_PER_PERSON)
    for is_named in (True, False):
        ids = [person_id for person_id, name in day.names.items() if (name is not None) == is_named]
        ids.sort(key=lambda person_id: (spans[person_id], person_id))
        for index in range(0, len(ids), group_size):
            group_ids = ids[index : index + group_size]
            arrivals = _format_time_range(spans[group_ids[0]][0], spans[group_ids[-1]][0], shows_seconds=False)
            crops = gallery.load_crops(group_ids[: max(MAX_PAGE_CROPS - first_index, 0)], crop_limit)
            first_index += len(group_ids)
            timelines = [
                _build_timeline(visits[person_id], day.names[person_id], jpegs, common_axis or spans[person_id])
                for person_id, jpegs in zip(group_ids, chain(crops, repeat([])), strict=False)
            ]
            yield "Named" if is_named else f"Arrived {arrivals}", timelines


def _build_timeline(
    visits: Sequence[VisitRow], name: str | None, jpegs: list[bytes], axis: tuple[float, float]
) -> Timeline:
    scale, lanes = 100 / max(axis[1] - axis[0], 1e-3), defaultdict(list)
    for _, camera, start, end, *_ in sorted(visits):
        left, width = round((start - axis[0]) * scale, 1), round((end - start) * scale, 1)
        lanes[camera].append((left, width, _format_time_range(start, end)))
    return Timeline(
        visits[0].person,
        name,
        _format_time_range(*_get_span(visits), shows_seconds=False),
        compute_seconds_in_view(visits),
        [_shrink_jpeg(jpeg) for jpeg in jpegs],
        (_format_time(axis[0]), _format_time(axis[1])),
        lanes,
    )


def _get_span(visits: Sequence[VisitRow]) -> tuple[float, float]:
    return min(visit.start_time for visit in visits), max(visit.end_time for visit in visits)


def _shrink_jpeg(jpeg: bytes) -> bytes:
    with Image.open(io.BytesIO(jpeg), formats=["JPEG"]) as image:
        if image.height <= _THUMBNAIL_SIZE_PX[1]:
            return jpeg
        image.thumbnail(_THUMBNAIL_SIZE_PX, Image.Resampling.BILINEAR, reducing_gap=1)
        image.save(buffer := io.BytesIO(), "JPEG", quality=80)
    return buffer.getvalue()


def _format_time_range(start: float, end: float, shows_seconds: bool = True) -> str:
    first, last = _format_time(start, shows_seconds), _format_time(end, shows_seconds)
    return first if first == last else f"{first}\N{EN DASH}{last}"


def _format_time(seconds_since_midnight: float, shows_seconds: bool = True) -> str:
    minutes, seconds = divmod(int(seconds_since_midnight), 60)
    text = f"{minutes // 60:02}:{minutes % 60:02}"
    return f"{text}:{seconds:02}" if shows_seconds else text
