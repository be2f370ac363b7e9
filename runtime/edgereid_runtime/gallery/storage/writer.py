"""Modifies a gallery's tables, and appends each modification to the change log."""

import json
import secrets
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager

from edgereid_runtime.gallery.counts import CountKey
from edgereid_runtime.gallery.storage.clock import (
    BOOT_COLUMNS,
    compute_expiry_cutoffs,
    has_date_advanced_after_reboot,
    should_persist_boot,
)
from edgereid_runtime.gallery.storage.reader import Reader
from edgereid_runtime.gallery.storage.schema import (
    CROP_COLUMNS,
    ENROLLED_KEY_OFFSET,
    IDENTITY_COLUMNS,
    TEMPLATE_COLUMNS,
    IdentityRow,
    Template,
    TemplateRow,
    build_insert_or_upsert_sql,
    format_sql_list,
)
from edgereid_runtime.gallery.storage.store import Sql, Store
from edgereid_runtime.gallery.storage.visit_writer import add_archived_counts, count_and_delete_visits, transfer_visits

CHANGE_COLUMNS = "number, token, link, person, view_id"
# A reader that is further behind reloads everything. A busy server logs about 1,000 changes a second.
_MAX_CHANGE_LOG_ROWS, _MAX_SERVER_CHANGE_LOG_ROWS = 10_000, 300_000
_UPSERT_IDENTITY = build_insert_or_upsert_sql("people", IDENTITY_COLUMNS, IdentityRow._fields[1:])
_UPSERT_TEMPLATE = build_insert_or_upsert_sql(
    "views", TEMPLATE_COLUMNS, ("vector", "camera", "light", "weight", "companions")
)
_INSERT_CHANGE = build_insert_or_upsert_sql("changes", CHANGE_COLUMNS)


class Writer:
    """Modifies a gallery within one exclusive transaction, so change numbers follow commit order.

    Attributes:
        client_id: The sync client that authored the following changes and need not receive them, or None.
        keeps_crops: Whether the gallery stores crops.
        next_identity_id: The lowest id that is neither assigned nor reserved.
        next_template_id: The lowest template id that was never used.
    """

    def __init__(self, store: Store, sql: Sql) -> None:
        reader = self._reader = Reader(store, sql)
        self.sql, self.clock, self.keeps_crops = sql, reader.clock, reader.keeps_crops
        self.next_identity_id, self.next_template_id = reader.next_identity_id, reader.next_template_id
        self.client_id: int | None = None
        self._max_change_log_rows = _MAX_SERVER_CHANGE_LOG_ROWS if store.is_remote else _MAX_CHANGE_LOG_ROWS
        self._archived_counts: Counter[CountKey] = Counter()
        self._changes: dict[tuple[int | None, int | None, int | None], None] = {}  # an ordered set
        self._identity_cache: dict[int, IdentityRow] = {}  # saves round trips to a server

    def find_identity(self, id_or_name: int | str) -> IdentityRow | None:
        """Returns the identity with this name or id, following merges."""
        select = f"SELECT {IDENTITY_COLUMNS} FROM people"
        if isinstance(id_or_name, str):
            rows = self.sql.execute(f"{select} WHERE name = ?", [id_or_name])
        elif id_or_name in self._identity_cache:
            return self._identity_cache[id_or_name]
        else:
            current_id = "coalesce((SELECT person FROM aliases WHERE id = ?), ?)"
            rows = self.sql.execute(f"{select} WHERE id = {current_id}", [int(id_or_name)] * 2)
        for row in map(IdentityRow._make, rows):
            self._identity_cache[row.id] = row
            return row
        return None

    def compute_expiry(self, ttl: float | None) -> tuple[int | None, float | None]:
        """Returns the `boot` and `expires` values of a row that expires in `ttl` seconds, or never for None."""
        return (None, None) if ttl is None else (self.clock.now.number, self.clock.now.time + float(ttl))

    def save_identities(self, *rows: IdentityRow) -> None:
        """Inserts or updates identities."""
        self.sql.executemany(_UPSERT_IDENTITY, rows)
        for row in rows:
            self._identity_cache[row.id] = row
            self.next_identity_id = max(self.next_identity_id, row.id + 1)
            self._log_change(row.id)

    def save_templates(self, rows: Iterable[TemplateRow]) -> None:
        """Inserts or updates templates, without logging. An existing one keeps its identity, key and expiry."""
        self.sql.executemany(_UPSERT_TEMPLATE, rows)

    def enroll_vectors(
        self, name: str, vectors: Sequence[bytes], crops: Sequence[Sequence[bytes]], ttl: float | None
    ) -> None:
        """Adds templates to the identity `name`, creating it if needed. `crops` is empty, or has JPEGs per vector."""
        row = self.find_identity(name) or IdentityRow(self.next_identity_id, name, enrolled=1)
        boot, expires = self.compute_expiry(ttl)
        # Re-embedding can give an identity its own expiry. That is cleared once an enrolled template outlives it.
        if row.expires is not None and (expires is None or expires >= row.expires):
            row = row._replace(enrolled=1, boot=None, expires=None)
        self.save_identities(row)
        template_ids = range(self.next_template_id, self.next_template_id + len(vectors))
        self.next_template_id = template_ids.stop
        self.save_templates(
            TemplateRow(template_id, row.id, ENROLLED_KEY_OFFSET + template_id, vector, boot=boot, expires=expires)
            for template_id, vector in zip(template_ids, vectors, strict=True)
        )
        for template_id, jpegs in zip(template_ids, crops, strict=False):
            self._replace_crops(template_id, jpegs)
        self._log_change(row.id, template_ids)

    def put_templates(self, updates: Collection[tuple[int, Template, Sequence[bytes]]]) -> None:
        """Adds or replaces each (identity id, template, crops) by its key. Without crops, the stored ones are kept."""
        identity_ids, keys = {update[0] for update in updates}, {update[1].key for update in updates}
        condition = f"person IN {format_sql_list(identity_ids)} AND key + 0 IN {format_sql_list(keys)}"
        existing = self.sql.execute(f"SELECT person, key, id FROM views WHERE {condition}")
        existing_ids, rows = {(identity_id, key): template_id for identity_id, key, template_id in existing}, []
        for identity_id, (key, vector, camera, lighting, weight, cannot_link_ids), crops in updates:
            if (template_id := existing_ids.get((identity_id, key))) is None:
                template_id, self.next_template_id = self.next_template_id, self.next_template_id + 1
            cannot_link_text = " ".join(str(int(other_id)) for other_id in cannot_link_ids)
            rows.append(
                TemplateRow(
                    template_id, identity_id, int(key), vector, camera, lighting, float(weight), cannot_link_text
                )
            )
            self._replace_crops(template_id, crops)
            self._log_change(identity_id, [template_id])
        self.save_templates(rows)

    def delete_templates(self, condition: str) -> list[int]:
        """Deletes the templates that match the SQL `condition`, and their crops. Returns each one's identity id."""
        owner_ids = dict(self.sql.execute(f"SELECT id, person FROM views WHERE {condition}"))
        if owner_ids:
            self.sql.execute(f"DELETE FROM views WHERE id IN {format_sql_list(owner_ids)}")
            self.sql.execute(f"DELETE FROM crops WHERE view_id IN {format_sql_list(owner_ids)}")
        for template_id, identity_id in owner_ids.items():
            self._log_change(identity_id, [template_id])
        return list(owner_ids.values())

    def delete_identities(self, identity_ids: Collection[int]) -> int:
        """Deletes identities with their aliases, templates, crops and visits. Returns the number of templates."""
        if not identity_ids:
            return 0
        self.archive_visits(identity_ids)
        id_list = format_sql_list(identity_ids)
        self.sql.execute(f"DELETE FROM people WHERE id IN {id_list}")
        self.sql.execute(f"DELETE FROM aliases WHERE person IN {id_list}")
        for identity_id in identity_ids:
            self._identity_cache.pop(identity_id, None)
            self._log_change(identity_id)
        return len(self.delete_templates(f"person IN {id_list}"))

    def archive_visits(self, identity_ids: Collection[int]) -> None:
        """Deletes the visits of these identities, and adds them to the archived counts."""
        self._archived_counts.update(count_and_delete_visits(self.sql, identity_ids))

    def rename(self, row: IdentityRow, name: str) -> None:
        """Sets an identity's name, which must be unused. Naming an unnamed identity clears its expiry."""
        if row.name is None:
            row = row._replace(lifetime=None, boot=None, expires=None)
        self.save_identities(row._replace(name=name))
        self._log_all_templates_as_changed(row.id)

    def merge(self, source: IdentityRow, target: IdentityRow) -> None:
        """Merges the identity `source` into `target`, which keeps its own name if it has one."""
        merged = target.extend_seen_range([source.first_seen, source.last_seen], json.loads(source.cameras))
        named_rows = [row for row in (target, source) if row.name is not None]
        last_to_expire = max(named_rows or (target, source), key=lambda row: (row.expires is None, row.expires or 0))
        if named_rows:
            enrolled = min(row.enrolled for row in named_rows if row.expires == last_to_expire.expires)
            merged = merged._replace(name=named_rows[0].name, enrolled=enrolled)
        self.delete_templates(f"person = {source.id} AND key IN (SELECT key FROM views WHERE person = {target.id})")
        self.sql.execute("UPDATE views SET person = ? WHERE person = ?", [target.id, source.id])
        self.sql.execute("UPDATE aliases SET person = ? WHERE person = ?", [target.id, source.id])
        transfer_visits(self.sql, source.id, target.id)
        self.delete_identities([source.id])
        self.sql.execute(build_insert_or_upsert_sql("aliases", "id, person"), [source.id, target.id])
        ttl = max(source.lifetime, target.lifetime) if source.lifetime and target.lifetime else last_to_expire.lifetime
        self.save_identities(merged._replace(lifetime=ttl, boot=last_to_expire.boot, expires=last_to_expire.expires))
        self._log_all_templates_as_changed(target.id)

    def invalidate_identity(self, identity_id: int) -> None:
        """Makes every reader reload an identity, including the client that is writing."""
        self._changes[None, int(identity_id), None] = None

    def purge_expired(self, delay_s: float = 0) -> None:
        """Persists the clock and deletes expired rows, including those hidden by a date that this boot confirms.

        It deletes nothing until the first row has been expired for `delay_s` seconds.
        """
        boots, now = self.clock.persisted_boots, self.clock.now
        if not self._reader.needs_purge_after(delay_s) and not should_persist_boot(now, boots[-1]):
            return
        self.sql.execute("DELETE FROM boots WHERE number = ?", [now.number])
        self.sql.execute(build_insert_or_upsert_sql("boots", BOOT_COLUMNS), now)
        expired = f"expires <= {now.time!r}"
        if has_date_advanced_after_reboot(now, boots[-1]):
            for boot, cutoff in compute_expiry_cutoffs(boots).items():
                expired += f" OR (boot = {boot} AND expires <= {cutoff!r})"
        if owner_ids := set(self.delete_templates(expired)):
            enrolled = "SELECT 1 FROM views WHERE person = people.id AND camera IS NULL"
            expired += f" OR (id IN {format_sql_list(owner_ids)} AND enrolled = 1 AND NOT EXISTS ({enrolled}))"
        rows = self.sql.execute(f"SELECT id FROM people WHERE {expired}")
        self.delete_identities([identity_id for (identity_id,) in rows])
        if now.number != boots[-1].number:
            referenced = " UNION ".join(
                f"SELECT boot FROM {table} WHERE expires IS NOT NULL" for table in ("people", "views")
            )
            self.sql.execute(f"DELETE FROM boots WHERE number < ? AND number NOT IN ({referenced})", [now.number])

    def flush(self) -> None:
        """Writes what this writer has buffered. It is the last step of a transaction."""
        add_archived_counts(self.sql, self._archived_counts)
        self._flush_counters_and_change_log()

    def _flush_counters_and_change_log(self) -> None:
        """Writes the counters and the pending change log rows, and trims the log."""
        last_number, max_rows = self._reader.revision.change_number or 0, self._max_change_log_rows
        counters = [int(self.keeps_crops), self.next_identity_id, self.next_template_id]
        self.sql.execute("UPDATE gallery SET keeps_crops = ?, next_person = ?, next_view = ?", counters)
        token, changes = secrets.randbits(63), list(self._changes) or [(None, None, None)]
        rows = [(number, token, *change) for number, change in enumerate(changes, last_number + 1)]
        self.sql.executemany(_INSERT_CHANGE, rows[-max_rows:])
        trimmed_range = [last_number - max_rows, rows[-1][0] - max_rows]
        self.sql.execute("DELETE FROM changes WHERE number > ? AND number <= ?", trimmed_range)

    def _replace_crops(self, template_id: int, jpegs: Sequence[bytes]) -> None:
        if jpegs and self.keeps_crops:
            self.sql.execute("DELETE FROM crops WHERE view_id = ?", [template_id])
            rows = [(template_id, number, jpeg) for number, jpeg in enumerate(jpegs)]
            self.sql.executemany(build_insert_or_upsert_sql("crops", CROP_COLUMNS), rows)

    def _log_change(self, identity_id: int, template_ids: Collection[int | None] = (None,)) -> None:
        self._changes.update(dict.fromkeys((self.client_id, identity_id, template_id) for template_id in template_ids))

    def _log_all_templates_as_changed(self, identity_id: int) -> None:
        rows = self.sql.execute("SELECT id FROM views WHERE person = ?", [identity_id])
        self._log_change(identity_id, [template_id for (template_id,) in rows])


@contextmanager
def write_transaction(store: Store, purges_first: bool = True) -> Iterator[Writer]:
    """Yields a writer whose changes are committed atomically and durably when the block ends.

    With `purges_first=False`, the block must call `purge_expired` itself.
    """
    with store.transaction(write=True) as sql, open_writer(store, sql, purges_first) as writer:
        yield writer


@contextmanager
def open_writer(store: Store, sql: Sql, purges_first: bool = True) -> Iterator[Writer]:
    """Yields a writer like `write_transaction`, within the open transaction `sql`."""
    writer = Writer(store, sql)
    if purges_first:
        writer.purge_expired()
    yield writer
    writer.flush()
