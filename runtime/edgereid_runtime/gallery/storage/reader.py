"""Queries a gallery's tables, excluding expired rows."""

import json
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from functools import lru_cache
from itertools import chain
from typing import Any, NamedTuple, TypeAlias

from edgereid_runtime.gallery.storage.expiry import ExpiryClock
from edgereid_runtime.gallery.storage.schema import StoredIdentity, Template, format_sql_list
from edgereid_runtime.gallery.storage.store import Sql, Store

_SELECT_STATE = """SELECT keeps_crops, next_person, next_view, (SELECT max(number) FROM changes),
    (SELECT token FROM changes ORDER BY number DESC LIMIT 1),
    (SELECT min(expires) FROM people WHERE expires IS NOT NULL),
    (SELECT min(expires) FROM views WHERE expires IS NOT NULL) FROM gallery"""
_PAGE_ROWS = 2048
TemplatesById: TypeAlias = dict[int, dict[int, Template]]  # by identity id, and then by template id


class PersonRecord(NamedTuple):
    """Describes one person in a gallery.

    Attributes:
        id: The person's id, which is never reused.
        name: The name, or None if the person is unnamed.
        first_seen: The Unix time of the first camera sighting, or None if there is none.
        last_seen: The Unix time of the last camera sighting, or None if there is none.
        cameras: The sorted names of the cameras that have seen the person.
        vectors: The number of stored vectors.
    """

    id: int
    name: str | None
    first_seen: float | None
    last_seen: float | None
    cameras: tuple[str, ...]
    vectors: int


class Revision(NamedTuple):
    """Identifies a gallery's state by the number and random token of its last change, and by the clock."""

    change_number: int | None
    token: int | None
    clock: ExpiryClock


class Changes(NamedTuple):
    """Lists what was created, updated or deleted since a revision.

    Attributes:
        log: The rows of the change log, each as the sync client or None, the identity id, and a template id or None.
        expired_ids: The identities that have expired or reappeared, or whose enrolled templates have.
    """

    log: list[tuple[int | None, int, int | None]]
    expired_ids: set[int]


class Reader:
    """Queries a gallery within one transaction.

    Attributes:
        revision: The state that it sees, for a later `get_changes_since`.
        keeps_crops: Whether the gallery stores crops.
        next_identity_id: The lowest id that is neither assigned nor reserved.
        next_template_id: The lowest template id that was never used.
        earliest_template_expiry: The lowest `expires` of the templates that have their own TTL, or None.
        needs_purge: Whether a write would delete expired rows, or persist the clock for their expiry.
    """

    def __init__(self, store: Store, sql: Sql) -> None:
        self.sql, self.clock = sql, ExpiryClock(store, sql)
        [state] = sql.execute(_SELECT_STATE)
        keeps_crops, self.next_identity_id, self.next_template_id, change_number, token, *expiries = state
        self.keeps_crops, self.revision = bool(keeps_crops), Revision(change_number, token, self.clock)
        self._earliest_expiry = min((expires for expires in expiries if expires is not None), default=None)
        self.earliest_template_expiry: float | None = expiries[1]
        self.needs_purge = self.needs_purge_after(0)

    def needs_purge_after(self, delay_s: float) -> bool:
        """Returns `needs_purge` as if every row expired `delay_s` seconds later."""
        return self._earliest_expiry is not None and self.clock.needs_purge(self._earliest_expiry + delay_s)

    def get_changes_since(self, previous: Revision | None) -> Changes | None:
        """Returns the changes since `previous`, or None if the caller must reload everything."""
        if previous is None or previous.change_number is None:
            return Changes([], set()) if previous and self.revision.change_number is None else None
        log = []
        if previous[:2] != self.revision[:2]:
            select = """SELECT link, person, view_id FROM changes
                WHERE number >= ? AND EXISTS (SELECT 1 FROM changes WHERE number = ? AND token = ?) ORDER BY number"""
            log = list(self.sql.execute(select, [previous.change_number, *previous[:2]]))
            if not log:  # it was trimmed, or has diverged
                return None
        expired_ids = set()
        if condition := self._build_expiry_changed_condition(previous):
            select = f"SELECT person FROM views WHERE {condition} UNION SELECT id FROM people WHERE {condition}"
            expired_ids = {identity_id for (identity_id,) in self.sql.execute(select)}
        return Changes([row for row in log[1:] if row[1] is not None], expired_ids)

    def get_changed_template_ids_since(self, previous: Revision | None) -> set[int] | None:
        """Returns the ids of the templates changed since `previous`, or None if the caller must reload everything."""
        if previous is None or (changes := self.get_changes_since(previous)) is None:
            return None
        template_ids = {template_id for *_, template_id in changes.log if template_id is not None}
        if changes.expired_ids:
            select = f"""SELECT id FROM views WHERE person IN {format_sql_list(changes.expired_ids)}
                AND (camera IS NOT NULL OR {self._build_expiry_changed_condition(previous)})"""
            template_ids.update(template_id for (template_id,) in self.sql.execute(select))
        return template_ids

    def get_template_iterator_and_bound(
        self, ids: Collection[int] | None, named_only: bool
    ) -> tuple[Iterator[tuple[int, int, str | None, bytes]], int]:
        """Returns (template id, identity id, name, vector) for these templates, and a bound on their count.

        `ids=None` selects all templates. `named_only` omits those of unnamed identities.
        """
        is_selected = "name IS NOT NULL" if named_only else "TRUE"
        if ids is None:
            [(max_count,)] = self.sql.execute(
                f"SELECT count(*) FROM people JOIN views ON person = people.id WHERE {is_selected}"
            )
        elif not (max_count := len(ids)):
            return iter(()), 0
        # CROSS JOIN fixes SQLite's join order, so that it need not sort the vectors.
        select = f"""SELECT views.id, person, name, vector FROM views CROSS JOIN people
            WHERE people.id = person AND {is_selected} AND {self.clock.build_unexpired_template_condition()}"""
        return self._iter_template_rows(select, "views.id", ids), max_count

    def list_people(self) -> list[PersonRecord]:
        """Returns a record of each identity, ordered by id."""
        rows = self.sql.execute(
            f"""SELECT id, name, first_seen, last_seen, cameras, ({self._build_template_count_query()}) FROM people
            WHERE {self.clock.build_unexpired_identity_condition()} ORDER BY id"""
        )
        return [
            PersonRecord(identity_id, name, first_seen, last_seen, _parse_cameras(cameras), template_count)
            for identity_id, name, first_seen, last_seen, cameras, template_count in rows
        ]

    def count_templates_by_name(self) -> dict[str, int]:
        """Returns the template count of each named identity, sorted by name."""
        rows = self.sql.execute(
            f"""SELECT name, ({self._build_template_count_query()}) FROM people
            WHERE name IS NOT NULL AND {self.clock.build_unexpired_identity_condition()}"""
        )
        return dict(sorted(rows))

    def resolve_id(self, identity_id: int) -> int | None:
        """Returns the current id after any merges, or None if the identity is deleted or expired."""
        current_id = self.resolve_merged_ids([identity_id])[identity_id]
        select = f"SELECT 1 FROM people WHERE id = ? AND {self.clock.build_unexpired_identity_condition()}"
        return current_id if list(self.sql.execute(select, [current_id])) else None

    def find_id(self, id_or_name: int | str) -> int | None:
        """Returns the current id of the unexpired identity with this id or name, or None."""
        if isinstance(id_or_name, int):
            return self.resolve_id(id_or_name)
        select = f"SELECT id FROM people WHERE name = ? AND {self.clock.build_unexpired_identity_condition()}"
        return next((identity_id for (identity_id,) in self.sql.execute(select, [id_or_name])), None)

    def resolve_merged_ids(self, ids: Collection[int]) -> dict[int, int]:
        """Maps each id to the id that it was merged into, or else to itself."""
        aliases = dict(self.sql.execute(f"SELECT id, person FROM aliases WHERE id IN {format_sql_list(ids)}"))
        return {identity_id: aliases.get(identity_id, identity_id) for identity_id in ids}

    def load_templates(self, identity_ids: Collection[int] | None, template_ids: Collection[int] = ()) -> TemplatesById:
        """Returns all templates of `identity_ids`, which is everyone for None, and the templates `template_ids`."""
        templates: TemplatesById = defaultdict(dict)
        select = f"""SELECT id, person, key, vector, camera, light, weight, companions FROM views
            WHERE {self.clock.build_unexpired_condition("views")}"""
        rows = self._iter_template_rows(select, "person", identity_ids)
        for row in chain(rows, self._iter_template_rows(select, "id", template_ids)):
            template_id, identity_id, key, vector, camera, lighting, weight, cannot_link_text = row
            cannot_link_ids = tuple(map(int, cannot_link_text.split()))
            templates[identity_id][template_id] = Template(key, vector, camera, lighting, weight, cannot_link_ids)
        return templates

    def load_identities(
        self, ids: Collection[int] | None, load_templates: Callable[[set[int]], TemplatesById] | None = None
    ) -> list[StoredIdentity]:
        """Returns these identities, or all for `ids=None`, with their templates and merged ids, ordered by id.

        `load_templates` can replace the query for the templates. It receives the ids that exist.
        """
        select = f"""SELECT id, name, first_seen, last_seen, cameras, lifetime, boot, expires FROM people
            WHERE {self.clock.build_unexpired_identity_condition()} AND {_build_in_clause("id", ids)} ORDER BY id"""
        rows = list(self.sql.execute(select))
        templates = load_templates({row[0] for row in rows}) if load_templates else self.load_templates(ids)
        merged_ids = defaultdict(list)
        select = f"SELECT id, person FROM aliases WHERE {_build_in_clause('person', ids)} ORDER BY id + 0"
        for merged_id, identity_id in self.sql.execute(select):
            merged_ids[identity_id].append(merged_id)
        return [
            StoredIdentity(
                identity_id,
                name,
                first_seen,
                last_seen,
                _parse_cameras(cameras),
                tuple(templates[identity_id].values()),
                tuple(merged_ids.get(identity_id, ())),
                ttl,
                self.clock.get_remaining_ttl(boot, expires),
            )
            for identity_id, name, first_seen, last_seen, cameras, ttl, boot, expires in rows
        ]

    def load_camera_statistics(self) -> dict[str, bytes]:
        """Returns the serialized statistics of each camera, by name."""
        return dict(self.sql.execute("SELECT name, state FROM cameras"))

    def load_crops(self, identity_id: int, limit: int) -> list[bytes]:
        """Returns up to `limit` JPEGs of an identity, from as many different templates as possible."""
        rows = self.sql.execute(
            f"""SELECT jpeg FROM views JOIN crops ON view_id = views.id JOIN people ON people.id = person
            WHERE person = ? AND {self.clock.build_unexpired_template_condition()} ORDER BY number, views.id LIMIT ?""",
            [identity_id, limit],
        )
        return [jpeg for (jpeg,) in rows]

    def _build_template_count_query(self) -> str:
        return (
            f"SELECT count(*) FROM views WHERE person = people.id AND {self.clock.build_unexpired_condition('views')}"
        )

    def _iter_template_rows(self, select: str, column: str, ids: Collection[int] | None) -> Iterator[Any]:
        """Yields the rows of `select`, whose first column is the template id. With `ids=None` it paginates."""
        if ids is not None:
            if ids:
                yield from self.sql.execute(f"{select} AND {_build_in_clause(column, ids)} ORDER BY views.id + 0")
            return
        last_id = 0
        while rows := list(self.sql.execute(f"{select} AND views.id > {last_id} ORDER BY views.id LIMIT {_PAGE_ROWS}")):
            yield from rows
            last_id = rows[-1][0]

    def _build_expiry_changed_condition(self, previous: Revision) -> str | None:
        """Returns the SQL condition that a row expired or reappeared since `previous`, or None if no row can have."""
        cutoffs = [*self.clock.expiry_cutoffs.values(), *previous.clock.expiry_cutoffs.values()]
        if self._earliest_expiry is None or self._earliest_expiry > max(cutoffs):
            return None
        return self.clock.build_expiry_changed_condition(previous.clock)


@contextmanager
def read_transaction(store: Store) -> Iterator[Reader]:
    """Yields a reader on a consistent snapshot of the gallery."""
    with store.transaction() as sql:
        yield Reader(store, sql)


@lru_cache(maxsize=4096)
def _parse_cameras(cameras: str) -> tuple[str, ...]:
    return tuple(json.loads(cameras))


def _build_in_clause(column: str, ids: Collection[int] | None) -> str:
    return "TRUE" if ids is None else f"{column} IN {format_sql_list(ids)}"
