"""Implements an exact, in-memory vector index."""

from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING, Generic, TypeVar

import numpy as np

from edgereid_runtime.arrays import Array, Floats
from edgereid_runtime.matching.dot_product import ParallelDotProduct

if TYPE_CHECKING:
    from numpy.typing import ArrayLike, DTypeLike

Key = TypeVar("Key", bound=Hashable)


class VectorIndex(Generic[Key]):
    """Holds one row per key, with a column `vector` and the given scalar `columns`.

    Rows are unordered and over-allocated, so adding or removing one is O(1).

    Attributes:
        keys: The key of each row.
    """

    def __init__(self, width: int, threads: int | None, **columns: "DTypeLike") -> None:
        self._dot_product = ParallelDotProduct(threads)
        self._columns: dict[str, Array] = {name: np.empty(0, dtype) for name, dtype in columns.items()}
        self._columns["vector"] = np.empty((0, width), np.float32)
        self._rows: dict[Key, int] = {}
        self.keys: list[Key] = []

    def __len__(self) -> int:
        return len(self.keys)

    def get_column(self, name: str) -> Array:
        """Returns a view of a column, which is valid until the index changes."""
        return self._columns[name][: len(self)]

    def reserve(self, additional_row_count: int) -> None:
        """Allocates rows in advance, so that a bulk load copies the columns only once."""
        if (row_count := len(self) + additional_row_count) > len(self._columns["vector"]):
            capacity = row_count * 5 // 4 + 16
            for name, column in self._columns.items():
                resized = np.zeros((capacity, *column.shape[1:]), column.dtype)
                resized[: len(self)] = column[: len(self)]
                self._columns[name] = resized

    def add(self, keys: Sequence[Key], **columns: "ArrayLike") -> None:
        """Appends a row for each of `keys`, which must be new, with its value in each of `columns`."""
        self.reserve(len(keys))
        rows = range(len(self), len(self) + len(keys))
        for name, values in columns.items():
            self._columns[name][rows.start : rows.stop] = values
        self.keys += keys
        self._rows.update(zip(keys, rows, strict=True))

    def remove(self, key: Key) -> None:
        """Moves the last row into that of `key`, and zeroes the freed row. An unknown key is ignored."""
        if (row := self._rows.pop(key, None)) is None:
            return
        last_row, last_key = len(self) - 1, self.keys.pop()
        if row < last_row:
            self.keys[row], self._rows[last_key] = last_key, row
        for column in self._columns.values():
            column[row] = column[last_row]
            column[last_row] = 0

    def clear(self) -> None:
        """Removes all rows, and frees their memory."""
        self.keys, self._rows = [], {}
        self._columns = {name: column[:0].copy() for name, column in self._columns.items()}

    def compute_dot_products(self, queries: Floats) -> Floats:
        """Returns [Q, N] for `queries` [Q, E] and all N rows. Call it inside `limit_blas_threads`."""
        return self._dot_product(queries, self.get_column("vector"))

    def close(self) -> None:
        """Stops the search threads, and removes all rows."""
        self._dot_product.close()
        self.clear()
