"""Zeroes the unallocated space in a SQLite file's b-tree pages.

`secure_delete` overwrites a deleted row. But when SQLite rebalances a page, it can leave old copies of live rows in the
page's unallocated space, and those outlive the row. VACUUM removes them only by rewriting the whole file. So each write
takes the numbers of its modified pages from the rollback journal, and scrubs these pages after the commit. SQLite never
reads unallocated space, so an interrupted scrub is harmless. See https://www.sqlite.org/fileformat2.html.
"""

import os
import sqlite3
import struct
from collections.abc import Collection
from pathlib import Path
from typing import BinaryIO, NamedTuple

_PAGE_HEADER_BYTES = {
    2: 12,
    5: 12,
    10: 8,
    13: 8,
}  # by a page's first byte: interior and leaf pages of indexes and tables
_MAX_PAGE_COUNT = 2**25  # other pages start with a page number, whose first byte is below 2 up to this count
_JOURNAL_HEADER = struct.Struct(">8xI4xIII")  # record count, original page count, sector size, page size


class ModifiedPages(NamedTuple):
    """Identifies the pages that a transaction may have modified: `numbers`, and all after `original_count`."""

    numbers: Collection[int]
    original_count: int


ALL_PAGES = ModifiedPages((), 0)


def read_modified_pages(database: sqlite3.Connection) -> ModifiedPages:
    """Returns the pages that the open transaction has modified, or `ALL_PAGES` if it has no journal file."""
    try:
        with Path(f"{_get_database_path(database)}-journal").open("rb", buffering=0) as journal:
            return _parse_journal_modified_pages(journal)
    except (OSError, struct.error):
        return ALL_PAGES


def scrub_pages(database: sqlite3.Connection, inode: int, pages: ModifiedPages) -> bool:
    """Zeroes the unallocated space of `pages`. Returns False if the file was replaced or has an unsupported mode."""
    with database:
        # Closing a file descriptor releases all of this process's POSIX locks on the file. With the exclusive lock, no
        # other connection holds one.
        database.execute("BEGIN EXCLUSIVE")
        modes = [database.execute(f"PRAGMA {name}").fetchone()[0] for name in ("journal_mode", "auto_vacuum")]
        [(page_size,)], [(page_count,)] = database.execute("PRAGMA page_size"), database.execute("PRAGMA page_count")
        path = _get_database_path(database)
        if modes[0] == "wal" or modes[1] or page_count >= _MAX_PAGE_COUNT or path.stat().st_ino != inode:
            return False
        numbers = {*pages.numbers, *range(pages.original_count + 1, page_count + 1)} - {1}  # page 1 holds the schema
        # No fsync: the next commit syncs the file, and after a power failure the first write scrubs every page.
        with path.open("r+b", buffering=0) as file:
            for number in sorted(numbers):
                if number <= page_count:
                    _scrub_page(file, number, page_size)
    return True


def _get_database_path(database: sqlite3.Connection) -> Path:
    """Returns the main file's path, with symbolic links resolved as for its journal."""
    [(path,)] = database.execute("SELECT CAST(file AS BLOB) FROM pragma_database_list WHERE name = 'main'")
    return Path(os.fsdecode(path))


def _parse_journal_modified_pages(journal: BinaryIO) -> ModifiedPages:
    _, original_count, sector_size, page_size = _JOURNAL_HEADER.unpack(_read_bytes(journal, 0, _JOURNAL_HEADER.size))
    journal_size, record_size = journal.seek(0, os.SEEK_END), page_size + 8
    image_offsets: dict[int, int] = {}  # of each page's original content
    offset = 0
    while offset + sector_size < journal_size:  # each cache spill starts a segment, which has its own header
        record_count, *_ = _JOURNAL_HEADER.unpack(_read_bytes(journal, offset, _JOURNAL_HEADER.size))
        start = offset + sector_size
        end = min(start + record_count * record_size, journal_size) if record_count else journal_size
        image_offsets |= {_read_uint32(journal, record): record + 4 for record in range(start, end, record_size)}
        offset = end + -end % sector_size
    # A page that is taken from the freelist is not journaled, but the trunk page that listed it is.
    numbers = set(image_offsets)
    trunk = _read_uint32(journal, image_offsets.pop(1) + 32) if 1 in image_offsets else 0
    while trunk_offset := image_offsets.pop(trunk, 0):
        trunk, leaf_count = struct.unpack(">II", _read_bytes(journal, trunk_offset, 8))
        numbers.update(struct.unpack(f">{leaf_count}I", journal.read(4 * leaf_count)))
    return ModifiedPages(numbers, original_count)


def _scrub_page(file: BinaryIO, number: int, page_size: int) -> None:
    """Zeroes a b-tree page's unallocated space and freeblocks."""
    offset = (number - 1) * page_size
    original = _read_bytes(file, offset, page_size)
    page_type, freeblock, cell_count, content_start = struct.unpack_from(">BHHH", original)
    if page_type not in _PAGE_HEADER_BYTES:
        return
    spans = [(_PAGE_HEADER_BYTES[page_type] + 2 * cell_count, content_start or 65536)]
    while spans[-1][1] <= freeblock <= page_size - 4:  # they form a list, in ascending order
        next_freeblock, size = struct.unpack_from(">HH", original, freeblock)
        spans.append((freeblock + 4, freeblock + max(size, 4)))
        freeblock = next_freeblock
    page = bytearray(original)
    for start, end in spans:
        page[start:end] = bytes(len(page[start:end]))
    if page != original:
        file.seek(offset)
        file.write(page)


def _read_bytes(file: BinaryIO, offset: int, size: int) -> bytes:
    file.seek(offset)
    return file.read(size)


def _read_uint32(file: BinaryIO, offset: int) -> int:
    return int.from_bytes(_read_bytes(file, offset, 4), "big")
