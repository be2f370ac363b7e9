"""Writes files atomically, and reads text files in the encodings that editors produce."""

import codecs
import os
import re
import secrets
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from edgereid_runtime.errors import EdgeReidError
from edgereid_runtime.system.termination import unwind_on_termination


def read_text(path: Path) -> str:
    """Reads UTF-8, with or without a byte-order mark, or UTF-16 with one, and any line ending."""
    is_utf16 = path.read_bytes().startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    return path.read_text("utf-16" if is_utf16 else "utf-8-sig", errors="replace")


@contextmanager
def atomic_write(
    path: Path, private: bool = False, before_replace: Callable[[], object] = lambda: None
) -> Iterator[Path]:
    """Yields a temporary path in the same directory, which replaces `path` only if the block raises no exception.

    Args:
        path: The destination. Missing parent directories are created.
        private: Whether only the owner may read the file, as required for embeddings and images of people.
        before_replace: Is called after the data is flushed and just before the rename, to update a companion file.
    """
    if path.is_dir():
        raise EdgeReidError(f"Cannot write {path}: it is a directory.")
    temporary_path = path.with_name(f".{path.stem}.draft-{os.getpid()}-{secrets.token_hex(4)}{path.suffix}")
    with unwind_on_termination():
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            _remove_stale_temporary_files(path)
            temporary_path.touch(0o600 if private else 0o666)
            yield temporary_path
            with temporary_path.open("rb+") as file:
                os.fsync(file.fileno())
            before_replace()
            temporary_path.replace(path)
            _sync_directory(path.parent)
        except OSError as error:
            raise EdgeReidError(f"Cannot write {path}: {error.strerror or error}.") from error
        finally:
            with suppress(OSError):
                temporary_path.unlink()


def _sync_directory(directory: Path) -> None:
    """Flushes a directory to disk, so that a rename in it survives a power failure.

    Errors are ignored, since Windows and some network file systems do not support it.
    """
    with suppress(OSError):
        descriptor = os.open(directory, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _remove_stale_temporary_files(path: Path) -> None:
    """Removes the temporary files of killed processes, which would retain disk space and personal data."""
    import psutil

    pattern = re.compile(rf"\.{re.escape(path.stem)}\.draft-(\d+)-[0-9a-f]{{8}}{re.escape(path.suffix)}")
    for file in path.parent.glob(".*.draft-*"):
        match = pattern.fullmatch(file.name)
        if match and not psutil.pid_exists(int(match[1])):
            with suppress(OSError):  # owned by another user, or removed concurrently
                file.unlink()
