"""Lists directories and image files in natural order, skipping hidden and operating system metadata files."""

import logging
import os
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from edgereid_runtime.embedding.embedder import check_sequence_length
from edgereid_runtime.errors import EdgeReidError

log = logging.getLogger(__name__)

_IMAGE_SUFFIXES = (".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".webp", ".tif", ".tiff")
_UNSUPPORTED_IMAGE_SUFFIXES = {
    *(".heic", ".heif", ".avif", ".gif", ".ppm", ".pgm", ".pnm", ".pbm", ".jp2", ".jxl", ".jpe", ".tga", ".exr"),
    *(".dng", ".cr2", ".nef", ".arw", ".raw"),
}
CONTACT_SHEET_PREFIX = "contact-sheet-"  # of the overview images that `recognize` writes next to saved crops
_IGNORED_PREFIXES = (".", "__MACOSX", "@eaDir", CONTACT_SHEET_PREFIX)


def list_directories(parent: Path) -> list[Path]:
    """Returns the immediate subdirectories of `parent` in natural order ("2" before "10")."""
    return _sort_naturally(parent, [entry.name for entry in _list_non_ignored_entries(parent) if entry.is_dir()])


def list_images(parent: Path) -> list[Path]:
    """Returns the files directly in `parent` that have a supported image suffix, in natural order."""
    entries = _list_non_ignored_entries(parent)
    names = [entry.name for entry in entries if entry.name.lower().endswith(_IMAGE_SUFFIXES) and not entry.is_dir()]
    return _sort_naturally(parent, names)


def walk_images(parent: Path) -> Iterator[Path]:
    """Yields the image files under `parent` recursively, a directory's own images before its subdirectories'."""
    yield from list_images(parent)
    for directory in list_directories(parent):
        yield from walk_images(directory)


def log_unsupported_images(root: Path) -> None:
    """Logs the number of image files under `root` whose format is not supported, if there are any."""

    def walk_suffixes(parent: Path) -> Iterator[str]:
        for entry in _list_non_ignored_entries(parent):
            if entry.is_dir():
                yield from walk_suffixes(Path(entry))
            else:
                last_dot = entry.name.rfind(".")
                yield entry.name[last_dot:].lower()

    if counts := Counter(suffix for suffix in walk_suffixes(root) if suffix in _UNSUPPORTED_IMAGE_SUFFIXES):
        formats = ", ".join(f"{count} {suffix}" for suffix, count in counts.most_common())
        log.info(
            f"Skipped {counts.total()} images in {root} with unsupported formats ({formats}). "
            "Convert them to JPEG or PNG."
        )


def find_frame_files_by_sequence(path: Path, stills: bool) -> dict[Path, list[Path]]:
    """Returns the frame files of each sequence at `path`, keyed by the sequence's file or directory.

    A file is a one-frame sequence. In a tree, each directory of images is a sequence, or each image if `stills` is set.
    """
    if not path.is_dir():
        return {path: [path]}
    log_unsupported_images(path)
    sequences: dict[Path, list[Path]] = {}
    for image in walk_images(path):
        sequences.setdefault(image if stills else image.parent, []).append(image)
    if not sequences:
        raise EdgeReidError(f"There are no JPEG, PNG, BMP, WebP or TIFF images in {path}.")
    for sequence_path, frames in sequences.items():
        check_sequence_length(len(frames), sequence_path)
    return sequences


def _list_non_ignored_entries(parent: Path) -> list[os.DirEntry[str]]:
    return [entry for entry in os.scandir(parent) if not entry.name.startswith(_IGNORED_PREFIXES)]


def _sort_naturally(parent: Path, names: list[str]) -> list[Path]:
    def get_sort_key(name: str) -> tuple[str, str]:
        return re.sub(r"[0-9]+", lambda digits: digits[0].zfill(20), name), name

    return [parent / name for name in sorted(names, key=get_sort_key)]
