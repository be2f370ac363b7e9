"""Fits a detector's input to an aspect ratio, so that no time is spent on padding."""

import math

import onnx_ir as ir

from edgereid_export.detection.head import Size, get_stride
from edgereid_runtime.detection.preprocessing import compute_fitted_size


def compute_input_size(frame_size: Size, original_size: Size, stride: int) -> Size:
    """Returns the smallest multiple of `stride` that holds a frame at the scale that `original_size` gives it."""
    height, width = (stride * math.ceil(side / stride) for side in compute_fitted_size(frame_size, original_size))
    return height, width


def rewrite_spatial_constants(graph: ir.Graph, original_size: Size, input_size: Size) -> None:
    """Rewrites the constants of Resize and Reshape nodes that hold a feature map's size, as attention blocks have.

    The graph must have the shapes of `original_size`. Other uses of the size are not found, so check the result.
    """
    tape = ir.tape.Tape(graph)
    strides = {stride for node in graph if (stride := get_stride(node.outputs[0], original_size))}
    cell_counts = {math.prod(original_size) // stride**2: math.prod(input_size) // stride**2 for stride in strides}
    for node in list(graph):
        source, output = (*node.inputs, None)[0], node.outputs[0]
        if not (source and source.shape and output.shape and output.shape.is_static()):
            continue
        shape = list(output.shape.numpy())
        if node.op_type == "Resize":  # scales apply to any size and any batch
            scales = [after / before for before, after in zip(source.shape.numpy(), shape, strict=True)]
            node.resize_inputs(3)
            node.replace_input_with(2, tape.op("Constant", [], {"value": ir.tensor(scales, ir.DataType.FLOAT)}))
        elif node.op_type == "Reshape" and shape:
            if stride := get_stride(output, original_size):
                shape[2:] = (side // stride for side in input_size)
            else:
                shape[-1] = cell_counts.get(shape[-1], shape[-1])
            node.replace_input_with(1, tape.op("Constant", [], {"value": ir.tensor(shape, ir.DataType.INT64)}))
