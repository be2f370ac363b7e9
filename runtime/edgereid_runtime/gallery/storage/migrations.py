"""Defines the numbered schema migrations, which SQLite and PostgreSQL share.

To add a schema version, append an entry to `MIGRATIONS`. Never edit a released entry. New galleries are built by the
same entries, so a new and a migrated gallery have the same schema.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from edgereid_runtime.gallery.storage import visit_schema
from edgereid_runtime.gallery.storage.clock import BOOT_COLUMNS, Boot
from edgereid_runtime.gallery.storage.schema import INDEXES, TABLES, build_insert_or_upsert_sql
from edgereid_runtime.gallery.storage.store import Sql


class Dialect(NamedTuple):
    """Holds the SQL that differs between databases."""

    integer: str  # the type of a 64-bit integer
    bytes: str
    set_version: str  # the statement that stores `{version}`

    def substitute_column_types(self, text: str) -> str:
        """Returns `text` with this database's types in place of `{integer}` and `{bytes}`."""
        return text.format(integer=self.integer, bytes=self.bytes)


class SchemaMigration(NamedTuple):
    """Upgrades a gallery from `version - 1` to `version`. The parts run in the order of the fields.

    Attributes:
        version: The resulting schema version.
        tables: The column definitions of each new table, by name. PostgreSQL transactions lock the tables listed here.
        transform: Alters existing tables and converts their rows.
        indexes: CREATE INDEX statements. PostgreSQL treats a gallery that lacks one as partly restored.
    """

    version: int
    tables: Mapping[str, str] = {}
    transform: Callable[[Sql, Dialect], object] | None = None
    indexes: Sequence[str] = ()

    def apply(self, sql: Sql, dialect: Dialect) -> None:
        """Runs the migration and stores its version, in the open write transaction."""
        for table, columns in self.tables.items():
            sql.execute(f"CREATE TABLE {table} ({dialect.substitute_column_types(columns)})")
        if self.transform:
            self.transform(sql, dialect)
        for index in self.indexes:
            sql.execute(index)
        sql.execute(dialect.set_version.format(version=self.version))


# Versions 1 and 2 exist only as SQLite files, which sqlite_legacy.py imports into the baseline.
BASELINE = SchemaMigration(3, tables=TABLES, indexes=INDEXES)
MIGRATIONS = [BASELINE, SchemaMigration(4, tables=visit_schema.TABLES, indexes=visit_schema.INDEXES)]


def get_current_schema_version() -> int:
    """Returns the schema version that this release writes."""
    return MIGRATIONS[-1].version


def apply_migrations(sql: Sql, dialect: Dialect, stored_version: int) -> None:
    """Applies each migration after `stored_version`, which must have been read in the same write transaction."""
    for migration in MIGRATIONS:
        if migration.version > stored_version:
            migration.apply(sql, dialect)


def create_schema(sql: Sql, dialect: Dialect, space: str) -> None:
    """Creates an empty gallery of the current version for the embedding space `space`."""
    BASELINE.apply(sql, dialect)
    sql.execute("INSERT INTO gallery (space, keeps_crops, next_person, next_view) VALUES (?, 0, 1, 1)", [space])
    sql.execute(build_insert_or_upsert_sql("boots", BOOT_COLUMNS), Boot.from_date(0))
    apply_migrations(sql, dialect, BASELINE.version)
