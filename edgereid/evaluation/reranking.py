"""Implements k-reciprocal re-ranking (Zhong et al., CVPR 2017), in memory that is linear in the item count.

Each item is encoded as a sparse weight vector over its neighbors, and encodings are compared by Jaccard distance.
Published scores come from the authors' code, so its three deviations from the paper are reproduced: an item is its own
first neighbor, its squared distances are divided by their maximum, and the two-thirds overlap test is strict.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from edgereid.progress import track_progress
from edgereid_runtime.arrays import Array, Floats, iter_similarity_rows

_K1 = 20  # the neighborhood size for reciprocal neighbors
_K2 = 6  # the number of neighbors whose encodings are averaged (local query expansion)
_LAMBDA = 0.3  # the weight of the original distance in the final distance
_MIN_DISTANCE_SCALE = 1e-6  # avoids division by zero if all vectors are equal

RERANKING_DESCRIPTION = f"re-ranked (k-reciprocal, k1={_K1}, k2={_K2}, lambda={_LAMBDA})"


class _SparseVector(NamedTuple):
    """Holds the nonzero entries of a vector."""

    indices: Array
    weights: Floats


def iter_reranked_similarity_rows(queries: Floats, gallery: Floats) -> Iterator[Floats]:
    """Yields each query's re-ranked similarities [G] to a gallery [G, E] of unit vectors.

    A similarity is one minus the paper's final distance. Neighbors come from the deduplicated pool of the queries and
    the gallery, so a query that is also in the gallery is not its own second neighbor.
    """
    # This also sorts the pool. Items are ordered by identity, so breaking ties by input order would leak the labels.
    pool, inverse_indices = np.unique(np.concatenate([queries, gallery]), axis=0, return_inverse=True)
    query_indices, gallery_indices = np.split(inverse_indices.ravel(), [len(queries)])
    neighbors, max_distances = _find_nearest_neighbors(pool)
    initial_encodings = [
        _compute_gaussian_neighbor_weights(pool, index, members, max_distances[index])
        for index, members in enumerate(_iter_expanded_reciprocal_sets(neighbors))
    ]
    encodings = [_average_sparse_vectors([initial_encodings[index] for index in row[:_K2]]) for row in neighbors]
    inverted_index = _transpose_matrix(encodings)
    for query, cosines in zip(query_indices, iter_similarity_rows(pool[query_indices], pool), strict=True):
        jaccard_distances = _compute_jaccard_distances(encodings[query], inverted_index)
        distances = (1 - _LAMBDA) * jaccard_distances + _LAMBDA * (1 - cosines) / max_distances[query]
        yield 1 - distances[gallery_indices]


def _find_nearest_neighbors(pool: Floats) -> tuple[Array, Floats]:
    """Returns each item's sorted nearest neighbors, itself first, and its maximum cosine distance to any item.

    For unit vectors, cosine distance is half the squared distance, and that factor cancels in the normalization.
    """
    count = min(_K1 + 1, len(pool))
    neighbors, max_distances = np.empty((len(pool), count), int), np.empty(len(pool))
    for index, cosines in enumerate(track_progress(iter_similarity_rows(pool, pool), "Re-ranking", len(pool))):
        max_distances[index] = max(1 - float(cosines.min()), _MIN_DISTANCE_SCALE)
        cosines[index] = np.inf  # rounding could rank a near-duplicate first
        top_indices = np.argpartition(cosines, -count)[-count:]
        neighbors[index] = top_indices[np.argsort(-cosines[top_indices])]
    return neighbors, max_distances


def _iter_expanded_reciprocal_sets(neighbors: Array) -> Iterator[Array]:
    """Yields each item's k1-reciprocal set, united with its members' k1/2-reciprocal sets that overlap it by > 2/3."""
    half_k_sets = list(_iter_reciprocal_neighbor_sets(neighbors[:, : _K1 // 2 + 1]))
    for members in _iter_reciprocal_neighbor_sets(neighbors):
        candidates = (half_k_sets[member] for member in members)
        accepted = (candidate for candidate in candidates if 3 * len(candidate & members) > 2 * len(candidate))
        yield np.array(sorted(members.union(*accepted)))


def _iter_reciprocal_neighbor_sets(neighbors: Array) -> Iterator[set[int]]:
    """Yields, for each item, the neighbors that also have that item as a neighbor."""
    for index, row in enumerate(neighbors):
        yield set(row[(neighbors[row] == index).any(axis=1)].tolist())


def _compute_gaussian_neighbor_weights(pool: Floats, index: int, members: Array, max_distance: float) -> _SparseVector:
    """Returns Gaussian-kernel weights of `members` by their distance from item `index`, normalized to sum to 1."""
    weights = np.exp(-(1 - pool[members] @ pool[index]) / max_distance)
    return _SparseVector(members, weights / weights.sum())


def _average_sparse_vectors(vectors: list[_SparseVector]) -> _SparseVector:
    entries = _concatenate_entries(vectors)
    indices, inverse_indices = np.unique(entries.indices, return_inverse=True)
    return _SparseVector(indices, np.bincount(inverse_indices, entries.weights) / len(vectors))


def _transpose_matrix(rows: list[_SparseVector]) -> list[_SparseVector]:
    """Returns the columns of a square sparse matrix, given its rows."""
    column_indices, weights = _concatenate_entries(rows)
    row_indices = np.repeat(np.arange(len(rows)), [len(row.indices) for row in rows])
    column_ends = np.cumsum(np.bincount(column_indices, minlength=len(rows)))
    entries_by_column = np.split(np.argsort(column_indices), column_ends[:-1])
    return [_SparseVector(row_indices[entries], weights[entries]) for entries in entries_by_column]


def _compute_jaccard_distances(encoding: _SparseVector, inverted_index: list[_SparseVector]) -> Floats:
    """Returns the Jaccard distance from `encoding` to each item's encoding, given the transposed encodings."""
    minimums = _concatenate_entries(
        [
            _SparseVector(inverted_index[index].indices, np.minimum(inverted_index[index].weights, weight))
            for index, weight in zip(encoding.indices, encoding.weights, strict=True)
        ]
    )
    intersection = np.bincount(minimums.indices, minimums.weights, minlength=len(inverted_index))
    # Each encoding sums to 1, so the union (the sum of element-wise maximums) is 2 minus the intersection.
    distances: Floats = 1 - intersection / (2 - intersection)
    return distances


def _concatenate_entries(vectors: list[_SparseVector]) -> _SparseVector:
    """Returns the entries of all vectors. An index may occur more than once."""
    indices, weights = zip(*vectors, strict=True)
    return _SparseVector(np.concatenate(indices), np.concatenate(weights))
