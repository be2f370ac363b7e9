"""Rewrites an FP32 graph into an equivalent one that runs faster."""

import numpy as np
import onnx_ir as ir

from edgereid_export.onnx.channel_gates import merge_channel_gates
from edgereid_export.onnx.serialization import clean_up_graph
from edgereid_runtime.arrays import Array

_NEGLIGIBLE_WEIGHT_RATIO = 1e-11  # of a tensor's largest weight; float32 resolves 1e-7


def optimize_graph(model: ir.Model) -> None:
    """Applies the peephole rewrites and merges channel gates, in place. The graph must be sorted and have shapes."""
    for node in list(model.graph):
        for rewrite in (
            _zero_negligible_weights,
            _replace_mean_with_global_pool,
            _fold_affine_into_instance_norm,
            _remove_identity_arithmetic,
            _move_max_pool_before_relu,
        ):
            rewrite(node)
    clean_up_graph(model)
    merge_channel_gates(model.graph)
    clean_up_graph(model)


def _zero_negligible_weights(node: ir.Node) -> None:
    """Zeroes the weights that weight decay leaves in dead channels.

    Their products are subnormal numbers, on which Intel CPUs are very slow, even if the weights themselves are not.
    """
    for value in node.inputs[1:] if node.op_type in ("Conv", "Gemm", "InstanceNormalization") else ():
        if value and value.const_value is not None and value.dtype == ir.DataType.FLOAT:
            weights = value.const_value.numpy()
            magnitudes = np.abs(weights)
            is_negligible = (weights != 0) & (magnitudes < _NEGLIGIBLE_WEIGHT_RATIO * magnitudes.max(initial=0))
            if is_negligible.any():
                value.const_value = ir.tensor(np.where(is_negligible, np.float32(0), weights), name=value.name)


def _replace_mean_with_global_pool(node: ir.Node) -> None:
    """Replaces a spatial mean with GlobalAveragePool, which ONNX Runtime runs without a layout conversion."""
    if node.op_type != "ReduceMean" or len(node.inputs) != 2 or not node.attributes.get_int("keepdims", 1):
        return
    source, axes = node.inputs[0], _get_constant_array(node.inputs[1])
    is_feature_map = source is not None and source.dtype == ir.DataType.FLOAT and len(source.shape or ()) == 4
    if is_feature_map and axes is not None and sorted(axes % 4) == [2, 3]:
        _replace_with_unary_operator(node, "GlobalAveragePool")


def _fold_affine_into_instance_norm(node: ir.Node) -> None:
    """Folds a per-channel scale or shift into the preceding instance norm, which saves one pass over the tensor."""
    if node.op_type not in ("Mul", "Add") or (operand := _get_constant_array(node.inputs[1])) is None:
        return
    norm = _get_exclusive_producer(node)
    if not norm or norm.op_type != "InstanceNormalization":
        return
    scale, shift, shape = (
        _get_constant_array(norm.inputs[1]),
        _get_constant_array(norm.inputs[2]),
        norm.outputs[0].shape,
    )
    if scale is None or shift is None or shape is None:
        return
    per_channel_shape = (len(scale), *[1] * (len(shape) - 2))
    if operand.shape not in (per_channel_shape, (1, *per_channel_shape)):
        return
    operand = operand.ravel()
    folded = (scale * operand, shift * operand) if node.op_type == "Mul" else (scale, shift + operand)
    for index, array in enumerate(folded, 1):
        norm.prepend(constant := ir.node("Constant", [], {"value": ir.tensor(array)}))
        norm.replace_input_with(index, constant.outputs[0])
    _bypass_node(node)


def _remove_identity_arithmetic(node: ir.Node) -> None:
    """Removes `x + 0` and `x * 1`, which arise for a model that takes unnormalized pixels."""
    identity_element = {"Add": 0, "Sub": 0, "Mul": 1, "Div": 1}.get(node.op_type)
    if (
        identity_element is None
        or (operand := _get_constant_array(node.inputs[1])) is None
        or not np.all(operand == identity_element)
    ):
        return
    source = node.inputs[0]
    if source and source.shape is not None and source.shape == node.outputs[0].shape:
        _bypass_node(node)


def _move_max_pool_before_relu(node: ir.Node) -> None:
    """Swaps a ReLU that cannot be fused into a convolution with the next MaxPool, so that it reads fewer values."""
    relu = _get_exclusive_producer(node) if node.op_type == "MaxPool" and len(node.outputs) == 1 else None
    norm = _get_exclusive_producer(relu) if relu and relu.op_type == "Relu" else None
    if relu and norm and norm.op_type == "InstanceNormalization":
        relu.op_type = "MaxPool"
        relu.attributes.update(node.attributes)
        relu.outputs[0].shape = node.outputs[0].shape
        _replace_with_unary_operator(node, "Relu")


def _replace_with_unary_operator(node: ir.Node, operator: str) -> None:
    """Changes `node` into `operator`, with only its first input and no attributes."""
    node.op_type = operator
    node.attributes.clear()
    node.resize_inputs(1)


def _bypass_node(node: ir.Node) -> None:
    """Connects the consumers of `node` to its first input, and removes it unless it produces a graph output."""
    _replace_with_unary_operator(node, "Identity")
    if node.graph and (source := node.inputs[0]) and not node.outputs[0].is_graph_output():
        node.outputs[0].replace_all_uses_with(source)
        node.graph.remove(node, safe=True)


def _get_exclusive_producer(node: ir.Node) -> ir.Node | None:
    """Returns the producer of the first input of `node`, if that value has no other use."""
    value = node.inputs[0]
    return value.producer() if value and len(value.uses()) == 1 and not value.is_graph_output() else None


def _get_constant_array(value: ir.Value | None) -> "Array | None":
    tensor = ir.convenience.get_const_tensor(value) if value else None
    return None if tensor is None else tensor.numpy()
