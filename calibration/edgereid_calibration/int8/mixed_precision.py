"""Quantizes within an accuracy budget, by keeping the most sensitive layers in floating point."""

from bisect import bisect_left
from collections.abc import Callable, Collection, Iterable, Sequence
from itertools import accumulate

import numpy as np
import onnx_ir as ir

from edgereid_calibration.int8.placement import count_convolution_macs, find_quantizable_layers
from edgereid_calibration.int8.quantize import quantize_layers
from edgereid_calibration.int8.ranges import Ranges
from edgereid_runtime.arrays import Floats, NamedArrays, compute_row_cosines
from edgereid_runtime.backends.onnx_runtime import open_session
from edgereid_runtime.errors import EdgeReidError
from edgereid_runtime.formats.graph import compute_output_vectors, get_main_output_name
from edgereid_runtime.formats.manifest import AnyManifest, Quantization

# Drift is 1 - mean cosine to FP32. On Market-1501 this much drift costs 1 ± 0.1 points of mAP.
_DRIFT_PER_MAP_POINT = 0.01
_MAP_MARGIN_POINTS = 0.1
_MIN_INT8_MAC_FRACTION = 0.5  # of the quantizable layers' MACs; below it the export would be mostly floating point


def convert_map_drop_to_drift(max_map_drop_points: float) -> float:
    """Returns the drift at which a re-ID model loses at most `max_map_drop_points` of mAP."""
    return _DRIFT_PER_MAP_POINT * max(max_map_drop_points - _MAP_MARGIN_POINTS, max_map_drop_points / 2)


def quantize_within_accuracy_budget(
    model: ir.Model,
    ranges: Ranges,
    manifest: AnyManifest,
    batches: Sequence[NamedArrays],
    max_drift: float,
    progress: Callable[[Collection[str]], Iterable[str]] = iter,
) -> tuple[ir.Model, Quantization]:
    """Returns an INT8 copy of the model, and a record of the layers that stay in floating point.

    The selection uses calibration data only. The parity check verifies the budget on held-out data.

    Args:
        model: The FP32 model.
        ranges: The range of each tensor that `list_calibration_tensors` names.
        manifest: The model's manifest, whose target determines the Q/DQ placement.
        batches: The graph inputs on which drift is measured.
        max_drift: The limit of 1 minus the mean cosine between the INT8 and FP32 output vectors.
        progress: A wrapper, such as a progress bar, for the layer names of the sensitivity analysis.

    Raises:
        EdgeReidError: The model has no convolutions.
    """
    target = manifest.target
    layers = find_quantizable_layers(model.graph, target)
    mac_counts = {name: count_convolution_macs(layer) for name, layer in layers.items()}
    if not any(mac_counts.values()):
        raise EdgeReidError(
            '`precision="int8"` quantizes convolutions, and this model has no convolutions. Use `precision="fp16"`.'
        )
    # Layers that were already quantized in the source keep their weights, which may saturate.
    is_saturation_free = target == "cpu" and not any(
        node.op_type.endswith(("QuantizeLinear", "DequantizeLinear")) for node in model.graph.all_nodes()
    )
    reference = _compute_vectors(model, manifest, batches, is_saturation_free)

    def measure_drift(int8_layers: Collection[str], batch_count: int = len(batches)) -> float:
        """Returns the drift with `int8_layers` quantized, over the first `batch_count` batches."""
        candidate = quantize_layers(model, ranges, target, int8_layers)
        vectors = _compute_vectors(candidate, manifest, batches[:batch_count], is_saturation_free)
        mean_cosine = compute_row_cosines(vectors, reference[: len(vectors)]).mean()
        return float(np.nan_to_num(1 - mean_cosine, nan=2))  # NaN counts as the largest possible drift

    sensitivity: dict[str, float] = {}
    ranked_layers = list(layers)
    float_count = 0
    if measure_drift(ranked_layers) > max_drift:
        ranking_batch_count = max(1, len(batches) // 4)  # enough to rank the layers
        sensitivity = {name: measure_drift([name], ranking_batch_count) for name in progress(layers)}
        ranked_layers.sort(key=lambda name: -sensitivity[name])
        float_count = _find_min_float_layer_count(
            ranked_layers, mac_counts, lambda names: measure_drift(names) <= max_drift
        )
    float_layers, int8_layers = ranked_layers[:float_count], ranked_layers[float_count:]
    int8_fraction = sum(mac_counts[name] for name in int8_layers) / sum(map(count_convolution_macs, model.graph))
    record = Quantization(int8_fraction, float_layers, sensitivity, is_saturation_free)
    return quantize_layers(model, ranges, target, int8_layers), record


def _find_min_float_layer_count(
    ranked_layers: list[str], mac_counts: dict[str, int], is_within_budget: Callable[[list[str]], bool]
) -> int:
    """Bisects for the smallest count at which quantizing only `ranked_layers[count:]` is within the budget.

    If there is none, it returns the largest count that `_MIN_INT8_MAC_FRACTION` allows.
    """
    max_float_macs = sum(mac_counts.values()) * (1 - _MIN_INT8_MAC_FRACTION)
    cumulative_macs = accumulate(mac_counts[name] for name in ranked_layers)
    max_count = sum(macs <= max_float_macs for macs in cumulative_macs)
    min_count = min(1, max_count)  # the caller has already tried 0
    return bisect_left(range(max_count), True, lo=min_count, key=lambda count: is_within_budget(ranked_layers[count:]))


def _compute_vectors(
    model: ir.Model, manifest: AnyManifest, batches: Sequence[NamedArrays], is_saturation_free: bool
) -> Floats:
    session = open_session(ir.to_proto(model).SerializeToString(), is_saturation_free=is_saturation_free)
    name = get_main_output_name(manifest)
    return np.concatenate(
        [compute_output_vectors(manifest, {name: session.run([name], inputs)[0]}) for inputs in batches]
    )
