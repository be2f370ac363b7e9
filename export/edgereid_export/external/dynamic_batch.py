"""Rewrites a graph with a fixed batch size to take any, and tests a graph for batch invariance."""

from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from edgereid_runtime.arrays import Floats, Pixels, l2_normalize
from edgereid_runtime.images.generated import draw_test_images, generate_black_white_noise_frames

_MIN_COSINE = 0.9999


def is_batch_invariant(embed: Callable[[Pixels], Floats], height: int, width: int) -> bool:
    """Returns whether each test image has the same embedding alone as in a batch of very different images."""
    test_images = draw_test_images(height, width)
    frames = np.concatenate([test_images, generate_black_white_noise_frames(height, width)])
    batched = embed(frames)
    unbatched = np.concatenate([embed(image[None]) for image in test_images])
    if batched.shape != (len(frames), unbatched.shape[1]):
        return False
    with np.errstate(all="ignore"):
        unbatched, batched = l2_normalize(unbatched), l2_normalize(batched[: len(test_images)])
    # The parity check reports a row that is never finite. One that is finite only in a batch depends on the others.
    is_non_finite = ~(np.isfinite(unbatched).all(axis=1) | np.isfinite(batched).all(axis=1))
    return bool((is_non_finite | ((unbatched * batched).sum(axis=1) >= _MIN_COSINE)).all())


def make_batch_dynamic(graph: ir.Graph, batch_size: int) -> None:
    """Rewrites a graph that takes only `batch_size` images to take any number, in place.

    The graph must have inferred shapes. The rewrites assume that axis 0 of each tensor is the batch axis, so the
    result must be checked with `is_batch_invariant`.
    """
    tape = ir.tape.Tape(graph)
    activations: set[ir.Value | None] = {graph.inputs[0]}
    for node in list(graph):
        if activations.isdisjoint(node.inputs):
            continue
        activations.update(node.outputs)
        if node.op_type == "Reshape":
            _make_reshape_batch_dynamic(node, batch_size, tape)
        elif batch_size == 1 and (node.op_type.startswith("Reduce") or node.op_type == "Squeeze"):
            _exclude_batch_axis(node, tape)
        elif node.op_type == "Concat" and node.attributes.get_int("axis") != 0:
            for index, value in enumerate(node.inputs):
                if value is not None and value not in activations:
                    node.replace_input_with(index, _expand_constant_to_batch_size(value, node, graph.inputs[0], tape))


def _make_reshape_batch_dynamic(node: ir.Node, batch_size: int, tape: ir.tape.Tape) -> None:
    shape = _get_constant_ints(node.inputs[1]) or []
    if shape and shape[0] > 0 and shape[0] % batch_size == 0:
        shape[0] = 0 if -1 in shape else -1  # 0 copies the input's size
        node.attributes["allowzero"] = ir.AttrInt64("allowzero", 0)
        node.replace_input_with(1, _add_int64_constant(shape, tape))


def _exclude_batch_axis(node: ir.Node, tape: ir.tape.Tape) -> None:
    """Removes axis 0 from the axes of a reduction or a Squeeze, where it is harmless only at batch size 1."""
    source, axes_input = (*node.inputs, None)[:2]
    shape = source.shape if source and source.dtype and source.dtype.is_floating_point() else None
    axes = [] if axes_input is None else _get_constant_ints(axes_input)
    if not shape or shape[0] != 1 or axes is None or node.attributes.get_int("noop_with_empty_axes"):
        return
    if not axes:
        axes = [axis for axis, size in enumerate(shape) if node.op_type != "Squeeze" or size == 1]
    non_batch_axes = [axis for axis in axes if axis % len(shape)]
    if 0 < len(non_batch_axes) < len(axes):
        node.resize_inputs(2)
        node.replace_input_with(1, _add_int64_constant(non_batch_axes, tape))
        if node.op_type != "Squeeze" and len(axes) == len(shape):  # a former scalar must broadcast per image
            node.attributes["keepdims"] = ir.AttrInt64("keepdims", 1)


def _expand_constant_to_batch_size(
    constant: ir.Value, concat: ir.Node, images: ir.Value, tape: ir.tape.Tape
) -> ir.Value:
    """Returns the first row of `constant`, such as a class token, repeated to the batch size of `images`."""
    rank = max(len(value.shape or ()) for value in (*concat.inputs, *concat.outputs) if value)
    batch_size = tape.op("Shape", [images], {"end": 1})
    shape = tape.op("Concat", [batch_size, _add_int64_constant([1] * (rank - 1), tape)], {"axis": 0})
    return tape.op("Expand", [tape.op("Gather", [constant, _add_int64_constant([0], tape)]), shape])


def _get_constant_ints(value: ir.Value | None) -> list[int] | None:
    return None if value is None or value.const_value is None else value.const_value.numpy().ravel().tolist()


def _add_int64_constant(values: list[int], tape: ir.tape.Tape) -> ir.Value:
    return tape.op("Constant", [], {"value": ir.tensor(values, ir.DataType.INT64)})
