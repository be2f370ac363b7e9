"""Numbered schema migrations on SQLite and PostgreSQL, using test-only versions 4 and 5."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import pytest
from support.galleries import simulate_full_disk
from support.released import generate_sequences

from edgereid import EdgeReidError, Embedder, Gallery
from edgereid_runtime.gallery.storage.factory import open_store
from edgereid_runtime.gallery.storage.migrations import MIGRATIONS, SchemaMigration

RELEASED = Path(__file__).parents[2] / "released"
NEXT_VERSION = MIGRATIONS[-1].version + 1


def add_extra_columns_and_notes(sql, dialect):
    """Adds a column to each table that is read or written as whole rows, and one note per person."""
    for table in ("gallery", "people", "views", "crops", "aliases", "cameras", "boots", "changes", "links"):
        sql.execute(dialect.substitute_column_types(f"ALTER TABLE {table} ADD COLUMN extra {{integer}}"))
    sql.execute("INSERT INTO notes (person, text) SELECT id, name FROM people")


def add_notes_then_raise_sql_error(sql, dialect):
    add_extra_columns_and_notes(sql, dialect)
    sql.execute("DELETE FROM views")
    sql.execute("SELECT missing_function()")


ADD_NOTES = SchemaMigration(
    NEXT_VERSION,
    tables={"notes": "person {integer} PRIMARY KEY, text TEXT, attachment {bytes}"},
    transform=add_extra_columns_and_notes,
    indexes=["CREATE INDEX notes_by_text ON notes (text)"],
)
APPEND_SUFFIX = SchemaMigration(
    NEXT_VERSION + 1, transform=lambda sql, _: sql.execute("UPDATE notes SET text = text || '!'")
)


@pytest.fixture
def set_test_migrations():
    """Simulates a later release, whose list ends with the given migrations."""
    released_count = len(MIGRATIONS)

    def set_migrations(*migrations):
        MIGRATIONS[released_count:] = migrations

    yield set_migrations
    set_migrations()


@pytest.fixture
def unmigrated_location(location, embedder, vectors):
    with Gallery(location, embedder) as gallery:
        gallery.add("ann", vectors[:2])
    return location


def read_notes(location):
    with closing(open_store(location, None)) as store, store.transaction() as sql:
        return [text for (text,) in sql.execute("SELECT text FROM notes ORDER BY person")]


def test_pending_migrations_run_once_and_in_order(unmigrated_location, open_gallery, vectors, set_test_migrations):
    set_test_migrations(ADD_NOTES, APPEND_SUFFIX)
    for name in ("bea", "cat"):
        open_gallery(unmigrated_location).add(name, vectors[2])
    assert open_gallery(unmigrated_location).search(vectors[0])[0][0].name == "ann"
    assert read_notes(unmigrated_location) == ["ann!"]
    set_test_migrations(ADD_NOTES)
    with pytest.raises(EdgeReidError, match=f"version {NEXT_VERSION + 1}.*Upgrade edgereid"):
        Gallery(unmigrated_location)


def test_applied_migration_is_skipped_by_next_release(unmigrated_location, open_gallery, vectors, set_test_migrations):
    for migrations in ([ADD_NOTES], [ADD_NOTES, APPEND_SUFFIX]):
        set_test_migrations(*migrations)
        open_gallery(unmigrated_location).add("bea", vectors[2])
    assert read_notes(unmigrated_location) == ["ann!"]


def test_new_gallery_is_created_at_current_version(location, open_gallery, vectors, set_test_migrations):
    set_test_migrations(ADD_NOTES)
    open_gallery(location).add("ann", vectors[0])
    assert read_notes(location) == []
    set_test_migrations()
    with pytest.raises(EdgeReidError, match="Upgrade edgereid"):
        Gallery(location)


def test_failed_migration_rolls_back_and_can_be_retried(
    unmigrated_location, open_gallery, vectors, set_test_migrations
):
    gallery = open_gallery(unmigrated_location)
    set_test_migrations(ADD_NOTES._replace(transform=add_notes_then_raise_sql_error))
    for operation in (lambda: gallery.add("bea", vectors[2]), gallery.names):
        with pytest.raises(EdgeReidError, match="missing_function"):
            operation()
    set_test_migrations()
    assert open_gallery(unmigrated_location).names() == {"ann": 2}
    set_test_migrations(ADD_NOTES)
    gallery.add("bea", vectors[2])
    assert (gallery.names(), read_notes(unmigrated_location)) == ({"ann": 2, "bea": 1}, ["ann"])


def test_concurrent_connections_apply_each_migration_once(unmigrated_location, embedder, vectors, set_test_migrations):
    barrier = threading.Barrier(4, timeout=60)

    def add_notes_slowly(sql, dialect):
        add_extra_columns_and_notes(sql, dialect)
        time.sleep(0.1)  # so that the other openers arrive during the migration

    def open_and_add(index):
        barrier.wait()
        with Gallery(unmigrated_location, embedder) as gallery:
            gallery.add(str(index), vectors[index])

    set_test_migrations(ADD_NOTES._replace(transform=add_notes_slowly), APPEND_SUFFIX)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(open_and_add, range(4)))
    with Gallery(unmigrated_location) as gallery:
        assert gallery.names() == {"0": 1, "1": 1, "2": 1, "3": 1, "ann": 2}
    assert read_notes(unmigrated_location) == ["ann!"]


def test_already_open_gallery_raises_after_later_release_migrates_schema(
    unmigrated_location, open_gallery, vectors, set_test_migrations
):
    gallery = open_gallery(unmigrated_location)
    set_test_migrations(ADD_NOTES)
    open_gallery(unmigrated_location).add("bea", vectors[2])
    set_test_migrations()
    with pytest.raises(EdgeReidError, match="Upgrade edgereid"):
        gallery.remove("ann")


@pytest.mark.filterwarnings("ignore:The gallery has outgrown")
@pytest.mark.parametrize("migrations", [[], [ADD_NOTES]], ids=["this release", "later release"])
@pytest.mark.parametrize("commit", ["423d8b4", "a9a8330", "a44a20e"], ids=["version 1", "version 2", "version 3"])
def test_old_file_is_readable_without_writes_and_migrated_by_first_write(
    path, stored_model, set_test_migrations, commit, migrations
):
    pytest.importorskip("resource")
    original = (RELEASED / commit / "people.db").read_bytes()
    path.write_bytes(original)
    set_test_migrations(*migrations)
    embedder = Embedder(stored_model)
    query = embedder.embed(generate_sequences()[:1], color="rgb")
    with simulate_full_disk(), Gallery(path, embedder) as gallery:
        names = gallery.names()
        assert {match.name for match in gallery.search(query, k=9, threshold=-1)[0]} == set(names) != set()
    assert path.read_bytes() == original
    with Gallery(path, embedder) as gallery:
        gallery.add("newcomer", query)
        assert gallery.names() == {**names, "newcomer": 1}
    assert int.from_bytes(path.read_bytes()[60:64], "big") == NEXT_VERSION - 1 + len(
        migrations
    )  # SQLite's user_version


def test_reader_of_outdated_file_sees_migration_by_another_connection(path, open_gallery, vectors, set_test_migrations):
    open_gallery(path).add("ann", vectors[0])
    set_test_migrations(ADD_NOTES)
    original, reader = path.read_bytes(), open_gallery(path)
    assert (reader.names(), read_notes(path), path.read_bytes()) == ({"ann": 1}, ["ann"], original)
    open_gallery(path).add("bea", vectors[1])
    assert [matches[0].name for matches in reader.search(vectors[:2])] == ["ann", "bea"]


def test_partly_restored_gallery_is_not_migrated(server, url, open_gallery, set_test_migrations):
    open_gallery(url).close()
    server.execute("DROP INDEX edgereid.aliases_by_person", server.database)
    set_test_migrations(ADD_NOTES)
    with pytest.raises(EdgeReidError, match="partly restored"):
        open_gallery(url)
    assert server.execute("SELECT version FROM edgereid.format", server.database) == [(NEXT_VERSION - 1,)]


def test_migration_may_exceed_query_timeout(url, open_gallery, set_test_migrations, monkeypatch):
    open_gallery(url).close()
    monkeypatch.setattr("edgereid_runtime.gallery.storage.postgres._QUERY_TIMEOUT_S", 0.5)
    set_test_migrations(
        SchemaMigration(NEXT_VERSION, transform=lambda sql, _: sql.execute("SELECT pg_sleep(0.7)::text"))
    )
    assert open_gallery(url).names() == {}
