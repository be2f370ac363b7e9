"""Measures activation ranges in constant memory."""

from collections.abc import Collection, Iterable

import numpy as np
import onnx_ir as ir

from edgereid_calibration.int8.range_method import RangeMethod
from edgereid_runtime.arrays import Array, NamedArrays
from edgereid_runtime.backends.onnx_runtime import open_session

Ranges = dict[str, tuple[float, float]]

_CLIPPED_FRACTION = 1e-5  # of a tensor's values, at each end
_BIN_COUNT = 2**16


def measure_activation_ranges(
    model: ir.Model, tensor_names: Collection[str], batches: Iterable[NamedArrays], method: RangeMethod = "minmax"
) -> Ranges:
    """Returns each tensor's (minimum, maximum) over `batches` of graph inputs, independent of their order and size.

    The "percentile" method clips `_CLIPPED_FRACTION` of the values at each end.
    """
    names = list(tensor_names)
    instrumented = model.clone()
    values = ir.convenience.create_value_mapping(instrumented.graph)
    instrumented.graph.outputs.extend(values[name] for name in names if not values[name].is_graph_output())
    session = open_session(ir.to_proto(instrumented).SerializeToString(), optimize=False)

    lows, highs = np.full(len(names), np.inf), np.full(len(names), -np.inf)
    histograms = np.zeros((len(names), _BIN_COUNT if method == "percentile" else 0), np.int64)
    for inputs in batches:
        activations = session.run(names, inputs)
        lows = np.minimum(lows, [activation.min() for activation in activations])
        highs = np.maximum(highs, [activation.max() for activation in activations])
        if method == "percentile":
            for histogram, activation in zip(histograms, activations, strict=True):
                # The upper 16 bits of a float32 index a bin under 1% wide, so no first pass has to find the range.
                histogram += np.bincount(activation.ravel().view(np.uint32) >> 16, minlength=_BIN_COUNT)
    if method == "percentile":
        clipped = np.array([_compute_clipped_range(histogram) for histogram in histograms])
        lows, highs = np.maximum(lows, clipped[:, 0]), np.minimum(highs, clipped[:, 1])
    return {name: (low, high) for name, low, high in zip(names, lows.tolist(), highs.tolist(), strict=True)}


def _compute_clipped_range(histogram: Array) -> Array:
    (bins,) = np.nonzero(histogram)
    outer_edges = (bins.astype(np.uint32) << 16 | 0xFFFF).view(np.float32)
    order = np.argsort(outer_edges)
    cdf = np.cumsum(histogram[bins][order]) / histogram.sum()
    bounds: Array = outer_edges[order][np.searchsorted(cdf, [_CLIPPED_FRACTION, 1 - _CLIPPED_FRACTION])]
    return bounds
