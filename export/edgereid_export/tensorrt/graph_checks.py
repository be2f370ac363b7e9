"""Finds nodes that TensorRT would reject, or would silently run in floating point, at export time."""

from collections.abc import Iterator

import numpy as np
import onnx
import onnx_ir as ir

from edgereid_runtime.arrays import Array
from edgereid_runtime.errors import CheckError

_MAX_OPSET = 20  # of TensorRT 10.3
_FLOAT_TYPES = {ir.DataType.FLOAT, ir.DataType.FLOAT16, ir.DataType.DOUBLE}
_QDQ_OPERATORS = ("QuantizeLinear", "DequantizeLinear")
# Standard operators that TensorRT 10.3 lacks, and that a quantizer or an exporter may emit.
_UNSUPPORTED_OPERATORS = {
    *("ConvInteger", "MatMulInteger", "QLinearConv", "QLinearMatMul", "DynamicQuantizeLinear"),
    *("Compress", "Det", "DFT", "MaxUnpool", "MaxRoiPool", "Multinomial", "Unique", "SplitToSequence"),
    *("SequenceAt", "SequenceConstruct", "SequenceEmpty", "SequenceInsert", "ConcatFromSequence"),
    *("SequenceLength", "SequenceErase", "SequenceMap", "Optional", "OptionalGetElement", "OptionalHasElement"),
    *("BitwiseAnd", "BitwiseOr", "BitwiseXor", "BitwiseNot", "BitShift"),
    *("AffineGrid", "Col2Im", "CenterCropPad", "Bernoulli", "STFT"),
}


def check_tensorrt_compatibility(model: ir.Model) -> None:
    """Raises CheckError, naming the first violation, if `find_tensorrt_violations` finds any."""
    if violations := list(find_tensorrt_violations(model)):
        suffix = f" (and {len(violations) - 1} more)" if len(violations) > 1 else ""
        raise CheckError(f'TensorRT does not support this graph: {violations[0]}{suffix}. `target="cpu"` may work.')


def find_tensorrt_violations(model: ir.Model) -> Iterator[str]:
    """Yields a description of each part of the graph that TensorRT 10.3 would reject, or would not run in INT8."""
    if (opset := model.opset_imports[""]) > _MAX_OPSET:
        yield f"opset {opset} is newer than {_MAX_OPSET}"
    for node in model.graph:
        violations = list(_find_operator_violations(node))
        if node.op_type in _QDQ_OPERATORS:
            violations += _find_qdq_violations(node)
        for violation in violations:
            yield f"{node.op_type} {node.name} {violation}"


def _find_operator_violations(node: ir.Node) -> Iterator[str]:
    inputs = [value for value in node.inputs if value is not None]
    if node.domain or node.op_type in _UNSUPPORTED_OPERATORS or not onnx.defs.has(node.op_type):
        yield "is not an operator that TensorRT supports"
    if node.op_type != "Resize" and len({value.dtype for value in inputs} & _FLOAT_TYPES) > 1:  # scales are FP32
        yield "mixes float types"
    if node.op_type not in ("Cast", *_QDQ_OPERATORS) and any(value.dtype == ir.DataType.UINT8 for value in inputs):
        yield "takes uint8 that was not first cast to float"
    if node.op_type == "Reshape":
        shape, target = inputs[0].shape, _get_constant_array(inputs[1])
        has_dynamic_input = shape is not None and shape.is_dynamic()
        has_fixed_target = target is not None and (target > 0).all()
        if has_dynamic_input and has_fixed_target:
            yield "has a hard-coded batch size"


def _find_qdq_violations(node: ir.Node) -> Iterator[str]:
    source, scale, zero_point = (*node.inputs, None)[:3]
    scales, zero_points, weights = (
        _get_constant_array(scale),
        _get_constant_array(zero_point),
        _get_constant_array(source),
    )
    if zero_points is None:
        yield "has no zero point"
    elif zero_points.dtype != np.int8:
        yield f"is {zero_points.dtype}, where only int8 works and biases stay in float"
    elif zero_points.any():
        yield "has a zero point other than 0"
    if scales is None or not (np.isfinite(scales) & (scales > 0)).all():
        yield "has a scale that is not a positive constant"
    elif weights is None and scales.size > 1:
        yield "scales an activation per channel"
    elif weights is not None and scales.size > 1 and node.attributes.get_int("axis", 1) != 0:
        yield "scales weights along another axis than their output channels"


def _get_constant_array(value: ir.Value | None) -> "Array | None":
    return None if value is None or value.const_value is None else value.const_value.numpy()
