"""Opens or creates the store for a path or a URL."""

import os
import re
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias

from edgereid_runtime.errors import EdgeReidError
from edgereid_runtime.gallery.storage.sqlite import MemoryStore, SqliteStore
from edgereid_runtime.gallery.storage.store import Store
from edgereid_runtime.gallery.storage.writer import Writer, open_writer, write_transaction
from edgereid_runtime.system.extras import translate_import_errors
from edgereid_runtime.system.files import atomic_write

if TYPE_CHECKING:
    from edgereid_runtime.gallery.storage.postgres import PostgresStore

Location: TypeAlias = str | os.PathLike[str] | Store | None
# A malformed DSN must not become a file name, which messages quote. `Path` collapses a URL's // to one slash.
DSN_PATTERN = re.compile(
    r"""^\W*[a-z][\w+:-]+:/ | :// | ^\s*postgres(ql)?([:;]|//)  # a scheme
    | \bpassword\s*= | ^\s*(host|hostaddr|port|dbname|user|service|sslmode)\s*=  # libpq's keywords
    | ^(?!\.{0,2}/[^/]|\.{0,2}\\|[a-z]:[\\/]) ([^/]*:.*@ | .*:[^/]*@)  # USER:PASSWORD@, unless it starts as a path does
    """,
    re.IGNORECASE | re.VERBOSE,
)


def open_store(location: Location, space: str | None) -> Store:
    """Returns the store at `location`. If `space` is given, a missing gallery is created."""
    if location is None:
        if space is None:
            raise EdgeReidError("A `path` of None creates a gallery in memory, which requires an `embedder`.")
        return MemoryStore(space)
    if not isinstance(location, str | os.PathLike):
        if not isinstance(location, Store):
            raise EdgeReidError(f"A gallery's `path` must be a file path or a URL, got a {type(location).__name__}.")
        return location
    store = _build_store(location, space)
    try:
        if space:
            store.create_if_missing(space)
    except BaseException:
        store.close()
        raise
    return store


@contextmanager
def create_gallery(location: str | os.PathLike[str], space: str) -> Iterator[Writer]:
    """Yields the writer of a new gallery, which exists only if the block succeeds. It never replaces another."""
    with closing(_build_store(location, space)) as store:
        exists_error = EdgeReidError(f"{store.label} already exists, or holds a gallery. Choose another destination.")
        if isinstance(store, SqliteStore):

            def check_path_unused() -> None:
                """Raises if a file exists at `location`."""
                if os.path.lexists(location):
                    raise exists_error

            check_path_unused()
            with (
                atomic_write(Path(location), private=True, before_replace=check_path_unused) as temporary_path,
                closing(SqliteStore(temporary_path, space, is_temporary=True)) as temporary_store,
            ):
                temporary_store.create_if_missing(space)
                with write_transaction(temporary_store) as writer:
                    yield writer
        else:
            with store.begin_gallery_creation(space) as sql:
                if sql is None:
                    raise exists_error
                with open_writer(store, sql) as writer:
                    yield writer


def _build_store(location: str | os.PathLike[str], space: str | None) -> "SqliteStore | PostgresStore":
    text = os.fspath(location)
    if text.startswith(("postgresql://", "postgres://")):
        with translate_import_errors():
            from edgereid_runtime.gallery.storage.dsn import PostgresDsn
            from edgereid_runtime.gallery.storage.postgres import PostgresStore
        return PostgresStore(PostgresDsn(text), space)
    if DSN_PATTERN.search(text):  # the value is not quoted, because it may contain a password
        raise EdgeReidError(
            "The gallery's location looks like a connection string, but is not a str that starts with postgresql://. "
            "Write it in that form or, for a file, give the absolute path."
        )
    return SqliteStore(Path(text), space)
