"""Defines the array type aliases and cosine similarity functions that all packages share."""

from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

import numpy as np

# Quoted, because numpy 1.21 cannot subscript its array type at run time.
Pixels: TypeAlias = "np.ndarray[Any, np.dtype[np.uint8]]"
Floats: TypeAlias = "np.ndarray[Any, np.dtype[np.floating[Any]]]"
Array: TypeAlias = "np.ndarray[Any, np.dtype[Any]]"
NamedArrays: TypeAlias = "dict[str, Array]"

_BLOCK_BYTES = 128 * 2**20


def l2_normalize(vectors: Floats) -> Floats:
    """Returns a copy with unit L2 norm along the last axis. A zero vector becomes NaN."""
    normalized: Floats = vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)
    return normalized


def compute_row_cosines(first: Floats, second: Floats) -> Floats:
    """Returns the cosine between each row of `first` and the same row of `second`, as [N] for two [N, E] arrays.

    It accumulates in float64, since parity checks depend on the sixth decimal.
    """

    def compute_row_dots(left: Floats, right: Floats) -> Any:
        """Accumulates each row's dot product in float64, without float64 copies of the inputs."""
        return np.einsum("...i,...i", left, right, dtype=np.float64)

    cosines: Floats = compute_row_dots(first, second) / np.sqrt(
        compute_row_dots(first, first) * compute_row_dots(second, second)
    )
    return cosines


def iter_similarity_rows(
    queries: Floats, gallery: Floats, dot_products: Callable[[Floats, Floats], Floats] = np.inner
) -> Iterator[Floats]:
    """Yields the cosines [G] of each query with a whole gallery [G, E] of unit vectors.

    Queries are processed in blocks, so that the full similarity matrix is never allocated.
    """
    block_size = max(1, _BLOCK_BYTES // (4 * max(1, len(gallery))))
    for start in range(0, len(queries), block_size):
        yield from dot_products(queries[start : start + block_size], gallery)
