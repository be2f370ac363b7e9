"""Backs up a file that an output would replace. An old model may be the only one that opens a gallery."""

import itertools
import logging
from pathlib import Path

log = logging.getLogger(__name__)


def find_unused_backup_path(path: Path) -> Path:
    """Returns the first unused path of ckpt.1.pt, ckpt.2.pt and so on, for `path` ckpt.pt."""
    candidates = (path.with_suffix(f".{number}{path.suffix}") for number in itertools.count(1))
    return next(candidate for candidate in candidates if not candidate.exists())


def move_file_to_backup(path: Path) -> None:
    """Renames the file at `path`, if it exists, to its next numbered backup path."""
    if path.exists():
        backup_path = path.rename(find_unused_backup_path(path))
        log.info(f"The existing {path.name} is kept as {backup_path}.")
