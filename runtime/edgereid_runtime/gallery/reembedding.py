"""Copies a gallery to another store, and optionally to a new model by re-embedding its crops."""

import math
import os
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack, closing
from typing import NamedTuple

from edgereid_runtime.embedding.embedder import Embedder
from edgereid_runtime.errors import EdgeReidError
from edgereid_runtime.gallery.crops import decode_crop
from edgereid_runtime.gallery.storage.factory import create_gallery, open_store
from edgereid_runtime.gallery.storage.reader import PersonRecord, Reader, read_transaction
from edgereid_runtime.gallery.storage.schema import (
    CROP_COLUMNS,
    IDENTITY_COLUMNS,
    TEMPLATE_COLUMNS,
    IdentityRow,
    TemplateRow,
    build_insert_or_upsert_sql,
    format_sql_list,
    read_embedding_space,
)
from edgereid_runtime.gallery.storage.visit_schema import (
    COUNT_KEY_COLUMNS,
    RECORDING_COLUMNS,
    TRACKLET_COLUMNS,
    VISIT_COLUMNS,
)
from edgereid_runtime.gallery.storage.writer import Writer

_BATCH_TEMPLATES = 128
_BATCH_PEOPLE = 1000  # keeps a query for their visits within a server's timeout
_MAX_LISTED_NAMES = 10


class Migration(NamedTuple):
    """Reports what `migrate_gallery` copied.

    Attributes:
        people: The number of people in the new gallery.
        vectors: The number of vectors in the new gallery.
        lost_vectors: The number of vectors that were dropped because they had no crops to re-embed.
        unrecognisable: The source's records of the people who kept their id, name and times but no vector.
    """

    people: int
    vectors: int
    lost_vectors: int
    unrecognisable: list[PersonRecord]


class _TemplateMetadata(NamedTuple):
    id: int
    identity_id: int
    is_enrolled: bool
    remaining_ttl: float | None


def migrate_gallery(
    source: str | os.PathLike[str],
    destination: str | os.PathLike[str],
    model: Embedder | str | os.PathLike[str] | None = None,
    *,
    allow_loss: bool = False,
    on_progress: Callable[[str, int, int], object] | None = None,
) -> Migration:
    """Copies a gallery atomically to a new location, and re-embeds it if a new model is given.

    Ids, names, times, cameras, visits, counts, merges, expiry times and crops are preserved, and the source is not
    modified. A new model computes its vectors from the stored crops, and the camera statistics are reset. Stop the
    recognizers first, because their concurrent writes are not copied.

    Args:
        source: The gallery's file or `postgresql://` URL.
        destination: A file that does not exist, or the URL of a database without a gallery.
        model: The new model, as an `Embedder` or a path. By default the vectors are copied unchanged.
        allow_loss: Whether to proceed if some people have no crops. They keep their ids, names and times, but are not
            recognized until they are added or merged again.
        on_progress: A callback that receives the phase, the number of copied vectors and their total.

    Returns:
        The counts of what was copied and dropped.

    Raises:
        EdgeReidError: A gallery or the model cannot be used, the destination exists, or a person has no crops for the
            new model and `allow_loss` is not set.
    """
    with ExitStack() as stack:
        reader = stack.enter_context(read_transaction(stack.enter_context(closing(open_store(source, None)))))
        embedder = stack.enter_context(Embedder(model)) if isinstance(model, str | os.PathLike) else model
        space = read_embedding_space(reader.sql)
        if embedder and embedder.manifest.space == space:
            embedder = None
        templates, people = _list_unexpired_templates(reader), reader.list_people()
        ids_with_crops = {template_id for (template_id,) in reader.sql.execute("SELECT DISTINCT view_id FROM crops")}
        kept = [template for template in templates if embedder is None or template.id in ids_with_crops]
        kept_identity_ids = {template.identity_id for template in kept}
        lost_people = [person for person in people if person.vectors and person.id not in kept_identity_ids]
        if lost_people and not allow_loss:
            raise EdgeReidError(
                f"Re-embedding requires crops, and {len(lost_people)} of the gallery's {len(people)} people have none: "
                f"{format_people_summary(lost_people)}. Nothing was written. With `allow_loss=True` they keep their "
                "ids, names and times, but are not recognized until they are added again."
            )
        with create_gallery(destination, embedder.manifest.space if embedder else space) as writer:
            _copy_identities(reader, writer, templates, kept)
            _copy_visits_and_counts(reader, writer)
            if embedder is None:
                writer.sql.executemany(
                    build_insert_or_upsert_sql("cameras", "name, state"), reader.load_camera_statistics().items()
                )
            if embedder and len(kept) > _BATCH_TEMPLATES:  # auto-tuning pays off only for a long job
                embedder.warm_up()
            for start in range(0, len(kept), _BATCH_TEMPLATES):
                _copy_templates(reader, writer, kept[start : start + _BATCH_TEMPLATES], embedder)
                if on_progress:
                    on_progress("Migrating", min(start + _BATCH_TEMPLATES, len(kept)), len(kept))
    return Migration(len(people), len(kept), len(templates) - len(kept), lost_people)


def format_people_summary(people: list[PersonRecord]) -> str:
    """Returns the first 10 names among `people`, and the counts of the other named and of the unnamed people."""
    names = [person.name for person in people if person.name]
    parts = names[:_MAX_LISTED_NAMES]
    if len(names) > _MAX_LISTED_NAMES:
        parts.append(f"{len(names) - _MAX_LISTED_NAMES} more with a name")
    if len(people) > len(names):
        parts.append(f"{len(people) - len(names)} without a name")
    return ", ".join(parts)


def _list_unexpired_templates(reader: Reader) -> list[_TemplateMetadata]:
    rows = reader.sql.execute(
        f"""SELECT views.id, person, camera, views.boot, views.expires FROM views JOIN people ON people.id = person
        WHERE {reader.clock.build_unexpired_template_condition()} ORDER BY views.id"""
    )
    return [
        _TemplateMetadata(template_id, identity_id, camera is None, reader.clock.get_remaining_ttl(boot, expires))
        for template_id, identity_id, camera, boot, expires in rows
    ]


def _copy_identities(
    reader: Reader, writer: Writer, templates: list[_TemplateMetadata], kept_templates: list[_TemplateMetadata]
) -> None:
    """Copies the counters, identities and aliases. Expiry times are converted to the destination's gallery time."""
    writer.keeps_crops = reader.keeps_crops
    writer.next_identity_id, writer.next_template_id = reader.next_identity_id, reader.next_template_id
    max_ttls, kept_max_ttls = _compute_max_enrolled_ttls(templates), _compute_max_enrolled_ttls(kept_templates)
    from_unexpired, rows = f"FROM people WHERE {reader.clock.build_unexpired_identity_condition()}", []
    for row in map(IdentityRow._make, reader.sql.execute(f"SELECT {IDENTITY_COLUMNS} {from_unexpired}")):
        ttl, is_enrolled = reader.clock.get_remaining_ttl(row.boot, row.expires), row.enrolled
        if is_enrolled and (max_ttl := max_ttls[row.id]) != kept_max_ttls.get(row.id):
            # The template that determined the identity's expiry is dropped, so the identity inherits its TTL.
            ttl, is_enrolled = None if max_ttl == math.inf else max_ttl, 0
        boot, expires = writer.compute_expiry(ttl)
        rows.append(row._replace(enrolled=is_enrolled, boot=boot, expires=expires))
    writer.sql.executemany(build_insert_or_upsert_sql("people", IDENTITY_COLUMNS), rows)
    aliases = reader.sql.execute(f"SELECT id, person FROM aliases WHERE person IN (SELECT id {from_unexpired})")
    writer.sql.executemany(build_insert_or_upsert_sql("aliases", "id, person"), aliases)


def _copy_visits_and_counts(reader: Reader, writer: Writer) -> None:
    """Copies the visit tables, and archives the visits of the identities that have expired and were not copied."""
    ids = [identity_id for (identity_id,) in reader.sql.execute("SELECT id FROM people ORDER BY id")]
    batches = [ids[start : start + _BATCH_PEOPLE] for start in range(0, len(ids), _BATCH_PEOPLE)]
    person_conditions = [f"person BETWEEN {batch[0]} AND {batch[-1]}" for batch in batches]
    for table, columns, conditions in [
        ("tracklets", TRACKLET_COLUMNS, person_conditions),
        ("visits", VISIT_COLUMNS, person_conditions),
        ("counts", f"{COUNT_KEY_COLUMNS}, total", ["TRUE"]),
        ("recordings", RECORDING_COLUMNS, ["TRUE"]),
    ]:
        for condition in conditions:
            rows = reader.sql.execute(f"SELECT {columns} FROM {table} WHERE {condition}")
            writer.sql.executemany(build_insert_or_upsert_sql(table, columns), rows)
    expired = reader.sql.execute(f"SELECT id FROM people WHERE NOT {reader.clock.build_unexpired_identity_condition()}")
    writer.archive_visits([identity_id for (identity_id,) in expired])


def _compute_max_enrolled_ttls(templates: list[_TemplateMetadata]) -> dict[int, float]:
    """Returns, by identity id, the longest remaining TTL of its enrolled templates, which may be infinite."""
    max_ttls: dict[int, float] = {}
    for template in templates:
        if template.is_enrolled:
            ttl = math.inf if template.remaining_ttl is None else template.remaining_ttl
            max_ttls[template.identity_id] = max(ttl, max_ttls.get(template.identity_id, ttl))
    return max_ttls


def _copy_templates(
    reader: Reader, writer: Writer, templates: list[_TemplateMetadata], embedder: Embedder | None
) -> None:
    """Copies templates and their crops. With an `embedder`, the vectors are recomputed from the crops."""
    ids = format_sql_list(template.id for template in templates)
    select_crops = f"SELECT {CROP_COLUMNS} FROM crops WHERE view_id IN {ids} ORDER BY view_id, number"
    select_templates = f"SELECT {TEMPLATE_COLUMNS} FROM views WHERE id IN {ids} ORDER BY id"
    crop_rows = list(reader.sql.execute(select_crops))
    rows = [TemplateRow(*row) for row in reader.sql.execute(select_templates)]
    vectors = [row.vector for row in rows]
    if embedder:
        jpegs = defaultdict(list)
        for template_id, _, jpeg in crop_rows:
            jpegs[template_id].append(jpeg)
        embeddings = embedder.embed((map(decode_crop, jpegs[template.id]) for template in templates), color="rgb")
        vectors = [embedding.astype("<f4").tobytes() for embedding in embeddings]
    expiries = (writer.compute_expiry(template.remaining_ttl) for template in templates)
    writer.save_templates(
        row._replace(vector=vector, boot=boot, expires=expires)
        for row, vector, (boot, expires) in zip(rows, vectors, expiries, strict=True)
    )
    writer.sql.executemany(build_insert_or_upsert_sql("crops", CROP_COLUMNS), crop_rows)
