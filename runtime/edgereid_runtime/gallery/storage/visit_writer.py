"""Stores tracklets, keeps the table `visits` consistent with them, and archives the counts of deleted people."""

import time
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping
from itertools import groupby
from operator import itemgetter
from typing import TypeAlias

from edgereid_runtime.gallery.counts import DAY_S, CountKey, count_visits, split_by_day_and_person
from edgereid_runtime.gallery.storage.schema import build_insert_or_upsert_sql, format_sql_list
from edgereid_runtime.gallery.storage.store import Sql
from edgereid_runtime.gallery.storage.visit_schema import COUNT_KEY_COLUMNS, TRACKLET_COLUMNS, VISIT_COLUMNS
from edgereid_runtime.gallery.visits import MAX_VISIT_GAP_S, VisitRow, merge_intervals

_MAX_TRACKLET_S = 31 * DAY_S  # bounds the hourly counts of a tracklet during which the date was set
_MAX_ABSOLUTE_TIME = 5e10  # about 1,600 years from 1970, within the range of `datetime`
_ARCHIVE_BATCH_IDS = 200  # a server ends a write transaction that is idle for seconds
_UPSERT_TRACKLET = build_insert_or_upsert_sql("tracklets", TRACKLET_COLUMNS, [*VisitRow._fields, "recording"])
_ADD_COUNT = f"""{build_insert_or_upsert_sql("counts", f"{COUNT_KEY_COLUMNS}, total")}
    ON CONFLICT ({COUNT_KEY_COLUMNS}) DO UPDATE SET total = counts.total + excluded.total"""
_REBUILD_BATCH_RANGES = 64  # a query probes the index for each combination of their identities and cameras
_Ranges: TypeAlias = dict[tuple[int, str], tuple[float, float]]  # a period, by identity id and camera


def put_tracklets(sql: Sql, tracklets: Mapping[int, VisitRow]) -> None:
    """Inserts or replaces tracklets by key. Each belongs to the last registered recording that contains its start."""
    # A tracklet outside this range has no date to be counted under.
    rows = {
        key: row
        for key, row in tracklets.items()
        if abs(row.start_time) < _MAX_ABSOLUTE_TIME and abs(row.end_time) < _MAX_ABSOLUTE_TIME
    }
    if not rows:
        return
    select = f"SELECT id, {VISIT_COLUMNS} FROM tracklets WHERE id IN {format_sql_list(rows)}"
    replaced_rows = {key: VisitRow(*columns) for key, *columns in sql.execute(select)}
    for key, (person, camera, start, end, *_) in rows.items():
        if end < start:  # the date was set back, so the stored end is the last valid one
            end = max(start, replaced_rows[key].end_time) if key in replaced_rows else start
        start = max(start, end - _MAX_TRACKLET_S)
        rows[key] = VisitRow(person, camera, start, end, _get_utc_offset(start))
    recordings = _find_recordings(sql, rows)
    values = []
    for key, row in rows.items():
        recording_id, is_counted = recordings.get(key, (None, 1))
        values.append((key, *row._replace(is_counted=is_counted), recording_id))
    sql.executemany(_UPSERT_TRACKLET, values)
    _rebuild_visits(sql, [*replaced_rows.values(), *rows.values()])


def delete_tracklets(sql: Sql, condition: str) -> None:
    """Deletes the tracklets that match the SQL `condition`, without archiving their counts."""
    if rows := _select_rows(sql, "tracklets", condition):
        sql.execute(f"DELETE FROM tracklets WHERE {condition}")
        _rebuild_visits(sql, rows)


def move_tracklets(sql: Sql, condition: str, camera: str, shift_s: float) -> None:
    """Sets the camera of the tracklets that match the SQL `condition`, and adds `shift_s` to their times."""
    if rows := _select_rows(sql, "tracklets", condition):
        update = "UPDATE tracklets SET camera = ?, start_time = start_time + ?, end_time = end_time + ?, utc_offset = ?"
        sql.execute(
            f"{update} WHERE {condition}", [camera, shift_s, shift_s, _get_utc_offset(rows[0].start_time + shift_s)]
        )
        _rebuild_visits(sql, [*rows, *_select_rows(sql, "tracklets", condition)])


def transfer_visits(sql: Sql, source_id: int, target_id: int) -> None:
    """Moves all visits of one identity to another."""
    if rows := _select_rows(sql, "visits", f"person = {source_id}"):
        sql.execute("UPDATE tracklets SET person = ? WHERE person = ?", [target_id, source_id])
        sql.execute("DELETE FROM visits WHERE person = ?", [source_id])
        _rebuild_visits(sql, [row._replace(person=target_id) for row in rows])


def count_and_delete_visits(sql: Sql, identity_ids: Collection[int]) -> Counter[CountKey]:
    """Deletes the visits and tracklets of these identities, and returns their counts for `add_archived_counts`."""
    ids, counts = list(identity_ids), Counter[CountKey]()
    for index in range(0, len(ids), _ARCHIVE_BATCH_IDS):
        condition = f"person IN {format_sql_list(ids[index : index + _ARCHIVE_BATCH_IDS])}"
        if rows := _select_rows(sql, "visits", condition):
            for day, visits in split_by_day_and_person(rows).items():
                counts.update(count_visits(day, visits.values()))
            recording_ids = f"SELECT recording FROM tracklets WHERE {condition}"
            sql.execute(f"UPDATE recordings SET is_archived = 1 WHERE is_archived = 0 AND id IN ({recording_ids})")
            sql.execute(f"DELETE FROM tracklets WHERE {condition}")
            sql.execute(f"DELETE FROM visits WHERE {condition}")
    return counts


def add_archived_counts(sql: Sql, counts: Counter[CountKey]) -> None:
    """Increments the archived counts, in key order so that concurrent writers cannot deadlock."""
    if counts:
        sql.executemany(_ADD_COUNT, [(*key, count) for key, count in sorted(counts.items())])


def _find_recordings(sql: Sql, rows: Mapping[int, VisitRow]) -> dict[int, tuple[int, int]]:
    """Returns the id and `is_counted` of the recording of each tracklet that has one, by the tracklet's key."""
    cameras, starts = {row.camera for row in rows.values()}, [row.start_time for row in rows.values()]
    recordings = sql.execute(
        f"""SELECT id, is_counted, camera, start_time, end_time FROM recordings
        WHERE camera IN ({", ".join("?" * len(cameras))}) AND end_time >= ? AND start_time <= ? ORDER BY run""",
        [*cameras, min(starts), max(starts)],
    )
    return {
        key: (recording_id, is_counted)
        for recording_id, is_counted, camera, start, end in recordings
        for key, row in rows.items()
        if row.camera == camera and start <= row.start_time <= end
    }


def _rebuild_visits(sql: Sql, changed_rows: Iterable[VisitRow]) -> None:
    """Recomputes the visits that contain or adjoin `changed_rows` from their tracklets."""
    all_ranges = list(_extend_ranges({}, changed_rows).items())
    for index in range(0, len(all_ranges), _REBUILD_BATCH_RANGES):
        ranges = dict(all_ranges[index : index + _REBUILD_BATCH_RANGES])
        # The margin covers rounding errors. An additional visit is rebuilt unchanged.
        old_visits = set(_select_overlapping_rows(sql, "visits", ranges, margin_s=MAX_VISIT_GAP_S + 1))
        tracklets = sorted(_select_overlapping_rows(sql, "tracklets", _extend_ranges(ranges, old_visits)))
        visits = {visit for _, rows in groupby(tracklets, itemgetter(0, 1)) for visit in merge_intervals(rows)}
        _delete_visits(sql, list(old_visits - visits))
        if inserted := visits - old_visits:
            sql.executemany(build_insert_or_upsert_sql("visits", VISIT_COLUMNS), sorted(inserted))


def _delete_visits(sql: Sql, visits: list[VisitRow]) -> None:
    for index in range(0, len(visits), _REBUILD_BATCH_RANGES):
        batch = visits[index : index + _REBUILD_BATCH_RANGES]
        condition = " OR ".join(["(person = ? AND camera = ? AND end_time = ?)"] * len(batch))
        keys = [value for visit in batch for value in (visit.person, visit.camera, visit.end_time)]
        sql.execute(f"DELETE FROM visits WHERE {condition}", keys)


def _extend_ranges(ranges: _Ranges, rows: Iterable[VisitRow]) -> _Ranges:
    """Returns a copy of `ranges` that includes the period of each row."""
    extended = dict(ranges)
    for person, camera, start, end, *_ in rows:
        low, high = extended.get((person, camera), (start, end))
        extended[person, camera] = min(low, start), max(high, end)
    return extended


def _select_overlapping_rows(sql: Sql, table: str, ranges: _Ranges, margin_s: float = 0) -> Iterator[VisitRow]:
    """Yields the rows that overlap the period of their identity and camera, with one query."""
    cameras, (lows, highs) = {camera for _, camera in ranges}, zip(*ranges.values(), strict=True)
    condition = f"""person IN {format_sql_list({person for person, _ in ranges})}
        AND camera IN ({", ".join("?" * len(cameras))}) AND end_time >= ? AND start_time + 0 <= ?"""
    for row in _select_rows(sql, table, condition, *cameras, min(lows) - margin_s, max(highs) + margin_s):
        period = ranges.get((row.person, row.camera))
        if period and row.end_time >= period[0] - margin_s and row.start_time <= period[1] + margin_s:
            yield row


def _get_utc_offset(unix_time: float) -> int:
    return time.localtime(max(unix_time, DAY_S)).tm_gmtoff  # Windows rejects earlier times


def _select_rows(sql: Sql, table: str, condition: str, *values: object) -> list[VisitRow]:
    return list(map(VisitRow._make, sql.execute(f"SELECT {VISIT_COLUMNS} FROM {table} WHERE {condition}", values)))
