"""Scales and rounds a CPU's int8 weights so that they cannot saturate, at about the accuracy of the full range.

x86 without VNNI multiplies two adjacent input channels by their weights, and adds the two products in saturating 16
bits. With uint8 inputs, that is exact if the two weights sum to at most 128 in magnitude.
"""

import numpy as np

from edgereid_runtime.arrays import Floats


def compute_pair_magnitudes(weights: Floats, input_axis: int) -> Floats:
    """Returns each weight's magnitude, or that of its pair's sum if it is larger, in the shape of `weights`.

    A scale that maps their maximum to 127 prevents saturation, since rounding changes a sum by less than 2.
    """
    channel_count = weights.shape[input_axis]
    if channel_count % 2:  # the pairs then span kernel positions, in an order that depends on the library
        return 2 * np.abs(weights)
    pair_sums = np.add.reduceat(weights, range(0, channel_count, 2), input_axis)
    magnitudes: Floats = np.maximum(np.abs(weights), np.abs(pair_sums).repeat(2, input_axis))
    return magnitudes


def round_preserving_sums(weights: Floats, output_axis: int) -> Floats:
    """Rounds each weight up or down, so that each output channel's errors sum to at most 0.5, as in SQuant.

    Inputs mostly have a positive mean, so that sum dominates the output's error (Guo et al., 2022).
    """
    channels = np.moveaxis(weights, output_axis, 0)
    rounded, fractions = np.divmod(channels.reshape(len(channels), -1), 1)
    for row, row_fractions in zip(rounded, fractions, strict=True):
        row[np.argsort(-row_fractions, kind="stable")[: round(float(row_fractions.sum()))]] += 1
    return np.moveaxis(rounded.reshape(channels.shape), 0, output_axis)
