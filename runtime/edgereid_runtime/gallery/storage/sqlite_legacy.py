"""Reads and upgrades SQLite files of versions 1 and 2, which hold one table of named vectors and no identities."""

import secrets
import sqlite3

from edgereid_runtime.gallery.storage.clock import BOOT_COLUMNS, Boot
from edgereid_runtime.gallery.storage.migrations import BASELINE, Dialect
from edgereid_runtime.gallery.storage.schema import ENROLLED_KEY_OFFSET, TEMPLATE_COLUMNS, build_insert_or_upsert_sql

_BATCH_ROWS = 1024
_SELECT_TEMPLATES = f"""SELECT entries.id, people.id, {ENROLLED_KEY_OFFSET} + entries.id, vector, NULL, '', 1.0, '',
    (SELECT max(number) FROM boots WHERE number <= entries.id AND entries.expires IS NOT NULL), entries.expires
    FROM entries JOIN people USING (name)"""


def create_compatibility_views(database: sqlite3.Connection, dialect: Dialect, version: int, mtime: float) -> None:
    """Presents a legacy file as version 3 through temporary tables and a view, without modifying it or copying vectors.

    `mtime` is the file's modification time.
    """
    boots = _read_boots(database, version, mtime)
    for table, columns in BASELINE.tables.items():
        if table != "views":
            database.execute(f"CREATE TEMP TABLE {table} ({dialect.substitute_column_types(columns)})")
    _fill_metadata_tables(database, boots)
    database.execute(f"CREATE TEMP VIEW views ({TEMPLATE_COLUMNS}) AS {_SELECT_TEMPLATES}")


def upgrade_legacy_file(database: sqlite3.Connection, dialect: Dialect, version: int, mtime: float) -> None:
    """Rewrites a legacy file as version 3, within the open transaction. `mtime` is the file's modification time."""
    boots = _read_boots(database, version, mtime)
    for kind, name in [("TRIGGER", "added"), ("TRIGGER", "removed"), ("TABLE", "changes"), ("TABLE", "boots")]:
        database.execute(f"DROP {kind} IF EXISTS {name}")
    BASELINE.apply(database, dialect)
    _fill_metadata_tables(database, boots)
    # In batches, so that new rows reuse the freed pages and the file does not double in size.
    ids = [entry_id for (entry_id,) in database.execute("SELECT id FROM entries ORDER BY id")]
    for last_id in [*ids[::_BATCH_ROWS], *ids[-1:]]:
        database.execute(f"INSERT INTO views ({TEMPLATE_COLUMNS}) {_SELECT_TEMPLATES} WHERE entries.id <= ?", [last_id])
        database.execute("DELETE FROM entries WHERE id <= ?", [last_id])
    database.execute("DROP TABLE entries")
    database.execute("DROP TABLE space")


def _read_boots(database: sqlite3.Connection, version: int, mtime: float) -> list[Boot]:
    """Returns the persisted boots, each numbered by the id of its first entry."""
    if version == 1:  # its expiry times are dates, so gallery time starts at the date of its last write
        return [Boot.from_date(mtime)]
    rows = database.execute("SELECT first_entry, name, machine, started, time, date, best_date FROM main.boots")
    return [Boot(*row) for row in rows]


def _fill_metadata_tables(database: sqlite3.Connection, boots: list[Boot]) -> None:
    """Fills every table except `views`. Each name becomes an identity, numbered in insertion order."""
    database.executemany(build_insert_or_upsert_sql("boots", BOOT_COLUMNS), boots)
    database.execute(
        "INSERT INTO people (name, enrolled, cameras) SELECT name, 1, '[]' FROM entries GROUP BY name ORDER BY min(id)"
    )
    database.execute(
        """INSERT INTO gallery (space, keeps_crops, next_person, next_view)
        SELECT name, 0, (SELECT count(*) + 1 FROM people), (SELECT coalesce(max(id), 0) + 1 FROM entries) FROM space"""
    )
    database.execute("INSERT INTO changes (token) VALUES (?)", [secrets.randbits(63)])
