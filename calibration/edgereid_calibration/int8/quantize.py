"""Inserts Q/DQ pairs and int8 weights into a graph."""

from collections.abc import Collection

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from edgereid_calibration.int8.placement import find_qdq_edges, find_quantizable_layers, get_node_input
from edgereid_calibration.int8.ranges import Ranges
from edgereid_calibration.int8.weight_rounding import compute_pair_magnitudes, round_preserving_sums
from edgereid_runtime.arrays import Array, Floats
from edgereid_runtime.errors import CheckError
from edgereid_runtime.formats.manifest import Target

_MIN_SCALE = 1e-6


def list_calibration_tensors(model: ir.Model, target: Target) -> list[str]:
    """Returns the names of the tensors whose ranges `quantize_layers` may need, for any subset of the layers."""
    layers = find_quantizable_layers(model.graph, target).values()
    edges = find_qdq_edges(model.graph, layers, target)
    return list(dict.fromkeys(str(get_node_input(*edge).name) for edge in edges))


def quantize_layers(model: ir.Model, ranges: Ranges, target: Target, layer_names: Collection[str]) -> ir.Model:
    """Returns a copy of an FP32 model with `layer_names` in INT8, in the Q/DQ form that `target` fuses."""
    model = model.clone()
    graph = model.graph
    layers = [node for name, node in find_quantizable_layers(graph, target).items() if name in layer_names]
    # A MaxPool runs on integers only if its output has its input's scale.
    pool_inputs = {
        str(node.outputs[0].name): str(get_node_input(node, 0).name) for node in graph if node.op_type == "MaxPool"
    }
    ranges = ranges | {output: ranges[source] for output, source in pool_inputs.items() if source in ranges}
    inserter = _QdqInserter(graph, ranges, target)
    activations = {edge: get_node_input(*edge) for edge in find_qdq_edges(graph, layers, target)}
    for (node, index), activation in activations.items():
        node.replace_input_with(index, inserter.quantize_activation(activation))
    for layer in layers:
        inserter.quantize_weights(layer, input_scale=inserter.scales[activations[layer, 0]])
    graph.sort()
    RemoveUnusedNodesPass()(model)
    return model


class _QdqInserter:
    """Adds Q/DQ nodes to a graph.

    TensorRT needs symmetric int8 activations and float biases. A CPU is fastest on uint8 activations and int32 biases.
    """

    def __init__(self, graph: ir.Graph, ranges: Ranges, target: Target) -> None:
        self._tape, self._ranges, self._is_for_cpu = ir.tape.Tape(graph), ranges, target == "cpu"
        self._dequantized: dict[ir.Value, ir.Value] = {}
        self.scales: dict[ir.Value, Floats] = {}

    def quantize_activation(self, value: ir.Value) -> ir.Value:
        """Returns the output of the Q/DQ pair for `value`, which all its consumers share, and records its scale."""
        if value not in self._dequantized:
            name = str(value.name)
            scale, zero_point = self._compute_scale_and_zero_point(value)
            parameters = [self._add_constant(scale, f"{name}_scale"), self._add_constant(zero_point, f"{name}_zero")]
            quantized = ir.val(f"{name}_q", ir.DataType.from_numpy(zero_point.dtype), value.shape)
            self._tape.op("QuantizeLinear", [value, *parameters], output=quantized)
            output = ir.val(f"{name}_dq", ir.DataType.FLOAT, value.shape)
            self._dequantized[value] = self._tape.op("DequantizeLinear", [quantized, *parameters], output=output)
            self.scales[value] = scale
        return self._dequantized[value]

    def quantize_weights(self, layer: ir.Node, input_scale: Floats) -> None:
        """Replaces a layer's weights with int8 ones and, for a CPU, its bias with an int32 one."""
        name, weights = layer.outputs[0].name, _get_constant_array(get_node_input(layer, 1))
        # Scales are per output channel. A batched MatMul gets a per-tensor scale, as ONNX Runtime's kernel needs.
        if layer.op_type == "Conv":
            output_axis, input_axis = 0, 1
        else:
            output_axis, input_axis = weights.ndim - 1, weights.ndim - 2
        channel_axis = output_axis if layer.op_type == "Conv" or weights.ndim == 2 else None
        reduced_axes = tuple(axis for axis in range(weights.ndim) if axis != channel_axis)
        magnitudes = compute_pair_magnitudes(weights, input_axis) if self._is_for_cpu else np.abs(weights)
        scale = magnitudes.max(reduced_axes) / 127
        has_bias = len(layer.inputs) > 2 and layer.inputs[2] is not None
        bias = _get_constant_array(layer.inputs[2]) if self._is_for_cpu and has_bias else None
        if bias is not None:  # a dead channel's scale is so small that its bias would overflow int32
            scale = np.maximum(scale, np.abs(bias) / input_scale / 2**30)
        scale = _clamp_to_min_scale(scale)
        scaled = weights / np.expand_dims(scale, reduced_axes)
        rounded = round_preserving_sums(scaled, output_axis) if self._is_for_cpu else np.rint(scaled)
        quantized = rounded.clip(-127, 127).astype(np.int8)
        layer.replace_input_with(1, self._add_quantized_constant(quantized, scale, channel_axis, f"{name}_weight"))
        if bias is not None:
            quantized = np.rint(bias / (input_scale * scale)).astype(np.int32)
            layer.replace_input_with(2, self._add_quantized_constant(quantized, input_scale * scale, 0, f"{name}_bias"))

    def _compute_scale_and_zero_point(self, value: ir.Value) -> tuple[Floats, Array]:
        low, high = self._ranges[str(value.name)]
        if not np.isfinite([low, high]).all():
            raise CheckError(
                f"Tensor {value.name} is not finite on the calibration data: its range is [{low:g}, {high:g}]. "
                "The weights are damaged, so export from another checkpoint."
            )
        low, high = min(low, 0), max(high, 0)
        if not self._is_for_cpu:
            return _clamp_to_min_scale(max(-low, high) / 127), np.array(0, np.int8)
        scale = _clamp_to_min_scale((high - low) / 255)
        return scale, np.array(np.rint(-low / scale), np.uint8)

    def _add_quantized_constant(self, quantized: Array, scale: Floats, axis: int | None, name: str) -> ir.Value:
        """Stores an integer tensor with its scale, and returns the output of its DequantizeLinear node."""
        arrays = {"q": quantized, "scale": scale, "zero": np.zeros_like(scale, quantized.dtype)}
        inputs = [self._add_constant(array, f"{name}_{suffix}") for suffix, array in arrays.items()]
        output = ir.val(f"{name}_dq", ir.DataType.FLOAT, quantized.shape)
        return self._tape.op("DequantizeLinear", inputs, {} if axis is None else {"axis": axis}, output=output)

    def _add_constant(self, array: Array, name: str) -> ir.Value:
        return self._tape.initializer(ir.tensor(np.asarray(array)), name)


def _clamp_to_min_scale(scale: "Floats | float") -> Floats:
    """Returns `scale` as float32 and at least `_MIN_SCALE`, since a dead channel's would be zero."""
    return np.asarray(np.maximum(scale, _MIN_SCALE), np.float32)


def _get_constant_array(value: ir.Value | None) -> Array:
    assert value is not None
    assert value.const_value is not None
    return value.const_value.numpy()
