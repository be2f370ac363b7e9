"""Converts graphs between FP32, from which every export starts, and mixed FP16."""

import numpy as np
import onnx_ir as ir

from edgereid_export.onnx.serialization import clean_up_graph
from edgereid_runtime.errors import CheckError

FLOAT16, FLOAT32 = ir.DataType.FLOAT16, ir.DataType.FLOAT
# Half of FP16's maximum, since a camera's frames may give larger activations than the test frames.
_MAX_FP16_MAGNITUDE = float(np.finfo(np.float16).max) / 2

_WEIGHTED_OPERATORS = {"Conv", "MatMul", "Gemm"}
# These run in FP16 if their inputs do. Any other operator, such as a norm, a softmax or a sum, stays in FP32.
_FP16_SAFE_OPERATORS = {
    *("Add", "Sub", "Mul", "Relu", "LeakyRelu", "PRelu", "Clip", "Sigmoid", "HardSigmoid", "HardSwish", "MaxPool"),
    *("Reshape", "Flatten", "Transpose", "Squeeze", "Unsqueeze", "Concat", "Split", "Slice", "Gather", "Shape"),
    "Resize",
}
_INT8_OPERATORS = {"DequantizeLinear", "QLinearConv", "QLinearMatMul", "ConvInteger", "MatMulInteger"}


def has_fp16_tensors(model: ir.Model) -> bool:
    """Returns whether any input, weight, constant or cast of the model is FP16."""
    values = [value for graph in model.graphs() for value in (*graph.inputs, *graph.initializers.values())]
    return any(value.dtype == FLOAT16 for value in values) or any(
        map(_is_fp16_constant_or_cast, model.graph.all_nodes())
    )


def has_int8_layers(model: ir.Model) -> bool:
    """Returns whether any layer of the model is quantized, which `convert_to_fp32` cannot undo."""
    return any(node.op_type in _INT8_OPERATORS for node in model.graph.all_nodes())


def list_fp16_activations(model: ir.Model) -> list[str]:
    """Returns the names of the FP16 activations of a converted graph."""
    names = []
    for node in model.graph:
        reads_activation = any(value and value.const_value is None for value in node.inputs)
        if reads_activation:
            names += [str(value.name) for value in node.outputs if value.dtype == FLOAT16]
    return names


def check_fp16_range(max_magnitudes: dict[str, float]) -> None:
    """Raises CheckError if any tensor's maximum magnitude is NaN or above half of FP16's maximum.

    A CPU computes FP16 graphs in FP32, so an overflow would otherwise first appear on the user's GPU.
    """
    for name, magnitude in max_magnitudes.items():
        if not magnitude <= _MAX_FP16_MAGNITUDE:
            raise CheckError(
                f"FP16 would overflow: tensor {name} reaches {magnitude:.3g}, and the limit is "
                f"{_MAX_FP16_MAGNITUDE:.0f}. Export in FP32, or retrain with weight decay."
            )


def convert_to_fp16(model: ir.Model, keep_decoder_in_fp32: bool = False) -> None:
    """Converts the FP16-safe nodes in place, and inserts casts. Graph inputs and outputs keep their types.

    `keep_decoder_in_fp32` excludes the nodes after the last convolutions. A detector computes its coordinates there,
    which FP16 would round to half a pixel.

    Raises:
        CheckError: A weight is too large for FP16.
    """
    graph = model.graph
    fp16_nodes = _select_fp16_nodes(graph)
    if keep_decoder_in_fp32:
        fp16_nodes &= _find_convolutions_and_ancestors(graph)
    cast_values: dict[tuple[ir.Value, ir.DataType], ir.Value] = {}
    for node in list(graph):
        target_dtype = FLOAT16 if node in fp16_nodes else FLOAT32
        for index, value in enumerate(node.inputs[:1] if node.op_type == "Resize" else node.inputs):  # scales are FP32
            if value is not None and value.dtype in (FLOAT16, FLOAT32) and value.dtype != target_dtype:
                if (value, target_dtype) not in cast_values:
                    cast_values[value, target_dtype] = _cast_value(value, target_dtype, node)
                node.replace_input_with(index, cast_values[value, target_dtype])
        for output in node.outputs:
            if node in fp16_nodes and output.dtype == FLOAT32:
                output.type = ir.TensorType(FLOAT16)
    for index, output in enumerate(graph.outputs):
        if output.dtype == FLOAT16:
            name, output.name = output.name, f"{output.name}_half"
            cast = ir.node("Cast", [output], {"to": FLOAT32}, outputs=[ir.val(name, FLOAT32, output.shape)])
            graph.append(cast)
            graph.outputs[index] = cast.outputs[0]
    clean_up_graph(model)


def convert_to_fp32(model: ir.Model) -> None:
    """Converts every FP16 tensor in place, including inputs and outputs. Weights keep their values."""
    for graph in model.graphs():
        activations = [output for node in graph for output in node.outputs]
        for value in (*graph.inputs, *graph.initializers.values(), *activations):
            if value.dtype == FLOAT16:
                value.type = ir.TensorType(FLOAT32)
                if value.const_value is not None:
                    value.const_value = _cast_to_fp32(value.const_value)
        for node in filter(_is_fp16_constant_or_cast, graph):
            if node.op_type == "Cast":
                node.attributes["to"] = ir.AttrInt64("to", FLOAT32)
            else:
                node.attributes["value"] = ir.AttrTensor("value", _cast_to_fp32(node.attributes["value"].as_tensor()))
    clean_up_graph(model)
    _remove_redundant_casts(model)


def _select_fp16_nodes(graph: ir.Graph) -> set[ir.Node]:
    fp16_nodes: set[ir.Node] = set()
    for node in graph:
        activations = [value for value in node.inputs if value and value.dtype == FLOAT32 and value.const_value is None]
        # A product of two computed tensors is attention, whose small weights would underflow in FP16, or an INT8
        # layer. The latter keeps FP32 scales, as ONNX Runtime 1.23 does not round when it quantizes FP16.
        has_weights = node.op_type in _WEIGHTED_OPERATORS and len(activations) == 1
        has_only_fp16_inputs = activations and all(value.producer() in fp16_nodes for value in activations)
        if has_weights or (node.op_type in _FP16_SAFE_OPERATORS and has_only_fp16_inputs):
            fp16_nodes.add(node)
    return fp16_nodes


def _find_convolutions_and_ancestors(graph: ir.Graph) -> set[ir.Node]:
    nodes: set[ir.Node] = set()
    for node in reversed(graph):
        if node.op_type == "Conv" or not nodes.isdisjoint(node.successors()):
            nodes.add(node)
    return nodes


def _cast_value(value: ir.Value, dtype: ir.DataType, consumer: ir.Node) -> ir.Value:
    """Returns `value` as `dtype`: a converted initializer for a constant, or else a Cast before `consumer`."""
    assert consumer.graph is not None
    result = ir.val(f"{value.name}_{dtype.short_name()}", dtype, value.shape)
    if value.const_value is None:
        consumer.prepend(ir.node("Cast", [value], {"to": dtype}, outputs=[result]))
    else:
        array = value.const_value.numpy()
        check_fp16_range({str(value.name): float(np.abs(array).max(initial=0))})
        result.const_value = ir.tensor(array.astype(dtype.numpy()))
        consumer.graph.register_initializer(result)
    return result


def _remove_redundant_casts(model: ir.Model) -> None:
    """Removes each cast of a tensor to its own type, which would break the FP16 and INT8 patterns around it."""
    for node in model.graph:
        source = node.inputs[0] if node.op_type == "Cast" else None
        if source is not None and source.dtype == node.attributes.get_int("to"):
            node.op_type = "Identity"
            node.attributes.clear()
    ir.passes.common.IdentityEliminationPass()(model)


def _is_fp16_constant_or_cast(node: ir.Node) -> bool:
    """Returns whether `node` is an FP16 constant or a cast to FP16."""
    if node.op_type in ("Constant", "ConstantOfShape") and "value" in node.attributes:
        return node.attributes["value"].as_tensor().dtype == FLOAT16
    return node.op_type == "Cast" and node.attributes.get_int("to") == FLOAT16


def _cast_to_fp32(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
    return ir.tensor(tensor.numpy().astype(np.float32), name=tensor.name)
