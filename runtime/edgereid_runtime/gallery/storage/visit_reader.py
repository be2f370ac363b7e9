"""Queries visits by person, camera and period, and the visits and archived counts of a day.

A read transaction on a file blocks a recognizer's commits, so a period is read in pages, each in its own transaction.
In a condition, `+ 0` prevents the use of an index on that column.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager
from typing import Any, TypeAlias

from edgereid_runtime.gallery.counts import DAY_S, HOUR_S, CountKey, DailyVisits, split_by_day_and_person
from edgereid_runtime.gallery.storage.reader import Reader
from edgereid_runtime.gallery.storage.schema import format_sql_list
from edgereid_runtime.gallery.storage.store import Sql
from edgereid_runtime.gallery.storage.visit_schema import COUNT_KEY_COLUMNS, IS_LONG_VISIT, LONG_VISIT_S, VISIT_COLUMNS
from edgereid_runtime.gallery.visits import Visit, VisitRow

BeginRead: TypeAlias = Callable[[], AbstractContextManager[Reader]]
_Query: TypeAlias = tuple[str, list[Any]]  # a SELECT that ends with its WHERE clause, and its values
_PAGE_ROWS = 2500
_MAX_UTC_OFFSET_S = 15 * HOUR_S
_IS_LONG_AND_EARLIER = f"{IS_LONG_VISIT} AND end_time >= ? AND start_time + 0 < ?"
_SELECT_NEXT_CURSOR = """SELECT start_time FROM visits WHERE start_time > ? AND start_time < ?
    ORDER BY start_time LIMIT 1 OFFSET ?"""


def list_person_visits(reader: Reader, identity_id: int, camera: str | None, since: float, until: float) -> list[Visit]:
    """Returns the visits of one identity that overlap the period from `since` to `until`."""
    select, values = _build_visit_query(reader, camera)
    select += " AND person = ? AND end_time + 0 >= ? AND start_time + 0 < ?"
    return list(map(Visit._make, reader.sql.execute(select, [*values, identity_id, since, until])))


def list_period_visits(begin_read: BeginRead, camera: str | None, since: float, until: float) -> list[Visit]:
    """Returns everyone's visits that overlap the period from `since` to `until`."""
    rows = _iter_period_rows(begin_read, lambda reader: _build_visit_query(reader, camera), since, until)
    return list(map(Visit._make, rows))


def find_first_day(sql: Sql, min_day: int) -> int | None:
    """Returns a lower bound on the first day from `min_day` on with a visit or a count, or None if there is none."""
    time = float(min_day * DAY_S - _MAX_UTC_OFFSET_S)
    [(archived_day, *start_times)] = sql.execute(
        f"""SELECT (SELECT min(day) FROM counts WHERE day >= ?),
        (SELECT min(start_time) FROM visits WHERE start_time >= ?),
        (SELECT start_time FROM visits WHERE {_IS_LONG_AND_EARLIER} LIMIT 1)""",
        [min_day, time - LONG_VISIT_S, time, time],
    )
    days = [int((start - _MAX_UTC_OFFSET_S) // DAY_S) for start in start_times if start is not None]
    days += [] if archived_day is None else [archived_day]
    return max(min(days), min_day) if days else None


def load_day(begin_read: BeginRead, day: int, excluded_ids: Collection[int]) -> DailyVisits:
    """Returns the visits and the archived counts of a local day, without the identities in `excluded_ids`."""
    start, end = float(day * DAY_S), float((day + 1) * DAY_S)
    select = f"SELECT {VISIT_COLUMNS} FROM visits WHERE end_time + utc_offset >= ? AND start_time + utc_offset < ?"
    period = start - _MAX_UTC_OFFSET_S, end + _MAX_UTC_OFFSET_S
    rows = _iter_period_rows(begin_read, lambda _: (select, [start, end]), *period)
    visits_by_read_id = split_by_day_and_person(map(VisitRow._make, rows))[day]
    id_list = format_sql_list(visits_by_read_id)
    # These queries share one snapshot. So a person who was deleted between two pages is counted once, as archived.
    with begin_read() as reader:
        aliases = dict(reader.sql.execute(f"SELECT id, person FROM aliases WHERE id IN {id_list}"))
        people = list(
            reader.sql.execute(
                f"""SELECT id, name, {reader.clock.build_unexpired_identity_condition()} FROM people
                WHERE id IN {format_sql_list([*visits_by_read_id, *aliases.values()]) if aliases else id_list}"""
            )
        )
        count_rows = list(reader.sql.execute(f"SELECT {COUNT_KEY_COLUMNS}, total FROM counts WHERE day = ?", [day]))
    included_ids = {identity_id for identity_id, *_ in people} - set(excluded_ids)
    visits: dict[int, list[VisitRow]] = defaultdict(list)
    for read_id, person_visits in visits_by_read_id.items():
        if (identity_id := aliases.get(read_id, read_id)) in included_ids:
            visits[identity_id] += person_visits
    names = {identity_id: name for identity_id, name, is_unexpired in people if is_unexpired and identity_id in visits}
    return DailyVisits(day, dict(visits), names, Counter({CountKey(*key): total for *key, total in count_rows}))


def _iter_period_rows(
    begin_read: BeginRead, build_query: Callable[[Reader], _Query], since: float, until: float
) -> Iterator[Any]:
    """Yields a query's rows for the visits that overlap the period. The cursor between pages is a start time."""
    first_cursor = cursor = since - LONG_VISIT_S - 1
    while cursor < until:
        with begin_read() as reader:
            sql, (select, values), rows = reader.sql, build_query(reader), list[Any]()
            if cursor == first_cursor > -math.inf:
                rows += sql.execute(f"{select} AND {_IS_LONG_AND_EARLIER}", [*values, since, cursor])
            [(next_cursor,)] = list(sql.execute(_SELECT_NEXT_CURSOR, [cursor, until, _PAGE_ROWS])) or [(until,)]
            select += " AND start_time >= ? AND start_time < ? AND end_time + 0 >= ?"
            rows += sql.execute(select, [*values, cursor, next_cursor, since])
        yield from rows
        cursor = next_cursor


def _build_visit_query(reader: Reader, camera: str | None) -> _Query:
    # CROSS JOIN fixes SQLite's join order.
    select = f"""SELECT person, name, camera, start_time, end_time FROM visits CROSS JOIN people
        WHERE people.id = person AND {reader.clock.build_unexpired_identity_condition()}"""
    return (select, []) if camera is None else (f"{select} AND camera = ?", [camera])
