"""Implements average-linkage agglomerative clustering under cannot-link constraints."""

import numpy as np

from edgereid_runtime.arrays import Array, Floats


def cluster_by_average_linkage(score_sums: Floats, weights: Floats) -> Array:
    """Merges clusters while the weighted mean score of their pairs is positive.

    The nearest-neighbor chain algorithm gives the same result as merging the best pair first, in O(N^2) time.

    Args:
        score_sums: The weighted sum of the pair scores of each two nodes, symmetric [N, N]. A cannot-link pair has
            -inf. The array is overwritten.
        weights: A vector for each node, [N, L]. The weight of a pair is the dot product of theirs.

    Returns:
        The label of each node, which is the index of one node in its cluster.
    """
    labels, weights = np.arange(len(weights)), weights.copy()
    mask = np.zeros(len(labels), score_sums.dtype)  # -inf for a cluster that is merged or final
    np.fill_diagonal(score_sums, -np.inf)
    for start in range(len(labels)):
        chain = [start]
        while chain and not mask[start]:
            means = score_sums[(node := chain[-1])] / (weights @ weights[node]) + mask
            if not means[nearest := int(means.argmax())] > 0:  # a mean cannot exceed its parts, so the cluster is final
                mask[chain.pop()] = -np.inf
            elif len(chain) == 1 or (nearest not in chain and means[nearest] > means[chain[-2]]):
                chain.append(nearest)
            else:
                target, source = chain[-2:]
                score_sums[target] += score_sums[source]
                score_sums[:, target] = score_sums[target]
                weights[target] += weights[source]
                labels[labels == source], mask[source] = target, -np.inf
                chain = chain[:-2] or [start]
    return labels
