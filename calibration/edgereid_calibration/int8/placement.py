"""Selects the layers to quantize and the edges that get Q/DQ pairs. CPUs and TensorRT fuse different patterns."""

import math
from collections.abc import Collection

import onnx_ir as ir

from edgereid_runtime.formats.manifest import Target

Edge = tuple[ir.Node, int]  # a node, and the index of one of its inputs

_MIN_MATMUL_WEIGHT_COUNT = 2**19  # a smaller matrix saves too little time to justify its quantization error
_MIN_ARITHMETIC_INTENSITY = 48  # MACs per converted value, below which an isolated INT8 layer is no faster


def find_quantizable_layers(graph: ir.Graph, target: Target) -> dict[str, ir.Node]:
    """Returns the layers that may be quantized, by output name.

    These are the convolutions and, for a CPU, large MatMuls, since reading their weights dominates the head's time.

    A depthwise network with channel gates, such as OSNet, returns to floating point for each gate. There only the
    widest convolutions save more than their conversions cost, and the others would cause nearly all the error.
    """
    layers = {}
    for node in graph:
        weights = get_node_input(node, 1).const_value if node.op_type in ("Conv", "MatMul") else None
        if weights is None:
            continue
        if node.op_type == "Conv" or (target == "cpu" and weights.size >= _MIN_MATMUL_WEIGHT_COUNT):
            layers[str(node.outputs[0].name)] = node
    if any(map(_is_depthwise, layers.values())) and any(node.op_type in ("Sigmoid", "HardSigmoid") for node in graph):
        min_intensity = min(_MIN_ARITHMETIC_INTENSITY, max(map(_compute_arithmetic_intensity, layers.values())))
        return {
            name: layer
            for name, layer in layers.items()
            if layer.op_type != "Conv" or _compute_arithmetic_intensity(layer) >= min_intensity
        }
    return layers


def count_convolution_macs(layer: ir.Node) -> int:
    """Returns a convolution's multiply-accumulate operations per frame, or 0 for any other node."""
    return math.prod(_get_weight_shape(layer)) * _count_output_positions(layer) if layer.op_type == "Conv" else 0


def find_qdq_edges(graph: ir.Graph, layers: Collection[ir.Node], target: Target) -> list[Edge]:
    """Returns the distinct edges that need a Q/DQ pair for `target` to run `layers` in INT8."""
    find_extra_edges = _find_cpu_output_edges if target == "cpu" else _find_residual_skip_edges
    return list(dict.fromkeys([(layer, 0) for layer in layers] + find_extra_edges(graph, set(layers))))


def get_node_input(node: ir.Node, index: int) -> ir.Value:
    """Returns `node.inputs[index]`, which must not be None."""
    value = node.inputs[index]
    assert value is not None
    return value


def _get_weight_shape(layer: ir.Node) -> list[int]:
    return [size for size in get_node_input(layer, 1).shape or () if isinstance(size, int)]


def _is_depthwise(layer: ir.Node) -> bool:
    return layer.attributes.get_int("group", 1) > 1 and _get_weight_shape(layer)[1] == 1


def _count_output_positions(convolution: ir.Node) -> int:
    shape = convolution.outputs[0].shape
    return math.prod(size for size in (shape[2:] if shape else ()) if isinstance(size, int))


def _compute_arithmetic_intensity(layer: ir.Node) -> float:
    """Returns a convolution's MACs per input or output value, as if its kernel were 1 x 1."""
    if layer.op_type != "Conv" or _count_output_positions(layer) == 1:
        return 0
    output_channels, input_channels, *_ = _get_weight_shape(layer)
    return output_channels * input_channels / (output_channels + input_channels)


def _find_cpu_output_edges(graph: ir.Graph, layers: set[ir.Node]) -> list[Edge]:
    """Returns the edges that read the outputs of the convolutions in `layers`, and of Adds and MaxPools between them.

    ONNX Runtime uses an integer kernel only for a node whose inputs and output are all quantized.
    """
    quantized: dict[ir.Value, None] = {}
    for node in graph:
        has_quantized_inputs = node.op_type in ("Add", "MaxPool") and all(value in quantized for value in node.inputs)
        if has_quantized_inputs or (node.op_type == "Conv" and node in layers):
            quantized[_get_activation_output(node.outputs[0])] = None
    return [(use.node, use.idx) for value in quantized for use in value.uses()]


def _get_activation_output(value: ir.Value) -> ir.Value:
    """Returns the output of the ReLU or Clip that is the only consumer of `value`, or else `value`.

    Quantizing to a range that starts at zero makes the ReLU redundant.
    """
    consumers = value.consumers()
    return consumers[0].outputs[0] if len(consumers) == 1 and consumers[0].op_type in ("Relu", "Clip") else value


def _find_residual_skip_edges(graph: ir.Graph, layers: set[ir.Node]) -> list[Edge]:
    """Returns the skip input of each residual Add whose main branch ends in one of `layers`.

    TensorRT fuses Conv, Add and ReLU in INT8 if the skip input is quantized and the Conv's output is not.
    """
    depths: dict[ir.Value | None, int] = {}  # the number of convolutions on the longest path to each value
    skip_edges = []
    for node in graph:
        input_depths = [depths.get(value, 0) for value in node.inputs]
        output_depth = max(input_depths, default=0)
        if node.op_type == "Conv":
            output_depth += 1
        depths.update(dict.fromkeys(node.outputs, output_depth))
        if node.op_type == "Add" and min(input_depths) > 0:
            main_index = input_depths.index(max(input_depths))
            if get_node_input(node, main_index).producer() in layers:
                skip_edges.append((node, 1 - main_index))
    return skip_edges
