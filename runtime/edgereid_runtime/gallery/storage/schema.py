"""Defines the tables of schema version 3 and their row types. Later versions are entries in `migrations.MIGRATIONS`.

The stored names are fixed: `people` holds identities, `views` templates, and `links` the sessions of sync clients.
"""

import json
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from edgereid_runtime.errors import EdgeReidError
from edgereid_runtime.gallery.storage.store import Sql

ENROLLED_KEY_OFFSET = 2**62  # the key of an enrolled template is its id plus this
# `expires` is in gallery time, and is compared with the expiry cutoff of `boot` (see clock.py).
_EXPIRY_COLUMNS = "boot {integer}, expires DOUBLE PRECISION"
TABLES = {
    "gallery": "space TEXT NOT NULL, keeps_crops {integer}, next_person {integer}, next_view {integer}",
    # An `enrolled` identity has no expiry of its own: it expires with its last enrolled template.
    "people": f"""id {{integer}} PRIMARY KEY, name TEXT UNIQUE, enrolled {{integer}}, first_seen DOUBLE PRECISION,
        last_seen DOUBLE PRECISION, cameras TEXT, lifetime DOUBLE PRECISION, {_EXPIRY_COLUMNS}""",
    "views": f"""id {{integer}} PRIMARY KEY, person {{integer}}, key {{integer}}, camera TEXT, light TEXT,
        weight DOUBLE PRECISION, companions TEXT, {_EXPIRY_COLUMNS}, vector {{bytes}}""",
    "crops": "view_id {integer}, number {integer}, jpeg {bytes}, PRIMARY KEY (view_id, number)",
    "aliases": "id {integer} PRIMARY KEY, person {integer}",
    "cameras": "name TEXT PRIMARY KEY, state {bytes}",
    "boots": """number {integer} PRIMARY KEY, name TEXT, machine TEXT, started DOUBLE PRECISION,
        time DOUBLE PRECISION, date DOUBLE PRECISION, best_date DOUBLE PRECISION""",
    # The change log. The random token distinguishes it from the diverged log of a restored backup.
    "changes": "number {integer} PRIMARY KEY, token {integer}, link {integer}, person {integer}, view_id {integer}",
    # For each sync session, the last committed batch and the end of its last reserved id block.
    "links": "id {integer} PRIMARY KEY, batch {integer}, reserved {integer}",
}
INDEXES = (
    "CREATE UNIQUE INDEX views_by_person ON views (person, key)",
    "CREATE INDEX views_by_deadline ON views (expires) WHERE expires IS NOT NULL",
    "CREATE INDEX people_by_deadline ON people (expires) WHERE expires IS NOT NULL",
    "CREATE INDEX aliases_by_person ON aliases (person)",
)


class IdentityRow(NamedTuple):
    """Holds a row of the table `people`. The field names are its column names."""

    id: int
    name: str | None = None
    enrolled: int = 0
    first_seen: float | None = None
    last_seen: float | None = None
    cameras: str = "[]"  # a sorted JSON list
    lifetime: float | None = None  # the TTL in seconds
    boot: int | None = None
    expires: float | None = None

    def extend_seen_range(self, times: Sequence[float | None], cameras: Collection[str]) -> "IdentityRow":
        """Returns a copy whose `first_seen` to `last_seen` includes `times`, and whose cameras include `cameras`."""
        seen = [float(time) for time in (self.first_seen, self.last_seen, *times) if time is not None]
        all_cameras = json.dumps(sorted({*json.loads(self.cameras), *cameras}))
        return self._replace(first_seen=min(seen, default=None), last_seen=max(seen, default=None), cameras=all_cameras)


class TemplateRow(NamedTuple):
    """Holds a row of the table `views`, by column name. The defaults describe an enrolled template without expiry."""

    id: int
    person: int
    key: int
    vector: bytes
    camera: str | None = None
    light: str = ""
    weight: float = 1.0
    companions: str = ""  # space-separated cannot-link identity ids
    boot: int | None = None
    expires: float | None = None


IDENTITY_COLUMNS, TEMPLATE_COLUMNS = ", ".join(IdentityRow._fields), ", ".join(TemplateRow._fields)
CROP_COLUMNS = "view_id, number, jpeg"


class Template(NamedTuple):
    """Holds one stored embedding of an identity, and its origin.

    Attributes:
        key: A number below 2**63 that is unique among the identity's templates, and is preserved by a merge.
        vector: The unit-length embedding, as little-endian float32 bytes.
        camera: The camera that captured it, or None for an enrolled template.
        light: That camera's lighting class at the time.
        weight: The equivalent number of good-quality crops.
        companions: Cannot-link constraints: the ids of some identities that were in the same frame.
    """

    key: int
    vector: bytes
    camera: str | None = None
    light: str = ""
    weight: float = 1
    companions: tuple[int, ...] = ()


class StoredIdentity(NamedTuple):
    """Holds all stored data of one identity except its crops. The times are None until a camera sees it."""

    id: int
    name: str | None
    first_seen: float | None
    last_seen: float | None
    cameras: tuple[str, ...]
    views: tuple[Template, ...]
    merged_ids: tuple[int, ...]  # the ids that were merged into this one
    lifetime: float | None = None  # the TTL in seconds, or None if it is named or never expires
    remaining_ttl: float | None = None  # in gallery time, at the time of the read


def read_embedding_space(sql: Sql) -> str:
    """Returns the gallery's embedding space."""
    [(space,)] = sql.execute("SELECT space FROM gallery")
    return str(space)


def check_embedding_spaces_match(stored_space: str, model_space: str | None, label: str) -> None:
    """Raises EdgeReidError if `model_space` is given and differs from `stored_space`."""
    if model_space not in (None, stored_space):
        raise EdgeReidError(
            f"{label} has embedding space {stored_space}, but the model has {model_space}. Use an export of the same "
            "checkpoint (with `like=...`, if it had `dim=...`), migrate the gallery, or create a new one."
        )


def build_insert_or_upsert_sql(table: str, columns: str, update_columns: Iterable[str] = ()) -> str:
    """Returns an INSERT of the comma-separated `columns`. If the `id` exists, it updates `update_columns` instead."""
    statement = f"INSERT INTO {table} ({columns}) VALUES ({', '.join('?' for _ in columns.split(','))})"
    updates = ", ".join(f"{column} = excluded.{column}" for column in update_columns)
    return f"{statement} ON CONFLICT (id) DO UPDATE SET {updates}" if updates else statement


def format_sql_list(ids: Iterable[int]) -> str:
    """Returns `ids` as the operand of SQL's IN. An empty list becomes (-1), which matches no id."""
    return f"({', '.join(str(int(id_)) for id_ in ids) or -1})"
