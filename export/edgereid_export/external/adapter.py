"""Rewrites a third-party graph to have an export's input and output, and a dynamic batch size."""

import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from edgereid_export.external.convention import Convention
from edgereid_export.external.dynamic_batch import is_batch_invariant, make_batch_dynamic
from edgereid_export.external.signature import ImageInput
from edgereid_export.onnx.serialization import clean_up_graph
from edgereid_runtime.backends.onnx_runtime import load_onnx_runtime
from edgereid_runtime.errors import EdgeReidError, summarize_error
from edgereid_runtime.formats.graph import EMBEDDING, FRAMES

_LAYOUT_OPERATORS = {"Identity", "Transpose", "Reshape", "Slice", "Gather", "Split", "Concat"}


def adapt_to_edgereid_interface(
    model: ir.Model, image_input: ImageInput, convention: Convention, output_name: str, embedding_width: int
) -> ir.Model:
    """Returns the network as a graph from `frames` to `embedding`. It modifies `model`, which must not be reused.

    Args:
        model: The third-party model, in FP32 and at the export opset.
        image_input: Its input.
        convention: Its pixel normalization and channel order.
        output_name: The output that is the embedding.
        embedding_width: The number of values in the embedding.

    Raises:
        EdgeReidError: The graph cannot be made correct for every batch size.
    """
    graph = model.graph
    graph.outputs[:] = [value for value in graph.outputs if value.name == output_name][:1]
    ir.passes.common.RemoveInitializersFromInputsPass()(model)
    graph.inputs[0].shape = ir.Shape(image_input.shape)
    clear_value_info(graph)
    clean_up_graph(model)
    if image_input.fixed_batch_size:
        make_batch_dynamic(graph, image_input.fixed_batch_size)
    clear_value_info(graph)
    for node in graph:  # the original names may collide with `frames` or `embedding`
        for value in node.outputs:
            value.name = f"original/{value.name}"
    prepend_frame_preprocessing(graph, image_input, convention)
    _append_flatten_and_l2_norm(graph, embedding_width)
    clean_up_graph(model)
    folded, session = fold_constants(model)
    _check_batch_invariance(session, image_input)
    return folded


def clear_value_info(graph: ir.Graph) -> None:
    """Clears the shapes and types of node outputs, which may record another batch size or another type."""
    for node in graph:
        for value in node.outputs:
            value.shape, value.type = None, None


def prepend_frame_preprocessing(graph: ir.Graph, image_input: ImageInput, convention: Convention) -> None:
    """Replaces the graph's input with `frames`, as uint8 RGB [N, H, W, 3], and the preprocessing of `convention`."""
    frames = ir.val(FRAMES, ir.DataType.UINT8, ["N", image_input.height, image_input.width, 3])
    tape = ir.tape.Tape(graph)
    mean, std = np.array([convention.mean, convention.std], np.float32)
    # Tiled to [W, 3], since ONNX Runtime broadcasts a [3] operand ten times as slowly.
    mean, scale = (np.tile(operand, (image_input.width, 1)) for operand in (mean, 1 / std))
    pixels = tape.op("Cast", [frames], {"to": ir.DataType.FLOAT})
    pixels = tape.op("Sub", [pixels, tape.initializer(ir.tensor(mean), "pixel_mean")])
    pixels = tape.op("Mul", [pixels, tape.initializer(ir.tensor(scale), "pixel_scale")])
    if not image_input.channels_last:
        pixels = tape.op("Transpose", [pixels], {"perm": [0, 3, 1, 2]})
    if convention.color == "bgr":
        channel_indices = tape.initializer(ir.tensor(convention.channel_indices), "bgr")
        pixels = tape.op("Gather", [pixels, channel_indices], {"axis": 3 if image_input.channels_last else 1})
    # TensorRT cannot even transpose uint8, so the graph gets floats unless it does arithmetic in uint8.
    if image_input.dtype == "uint8" and not _is_cast_before_arithmetic(graph.inputs[0]):
        pixels = tape.op("Cast", [pixels], {"to": ir.DataType.UINT8})
    graph.inputs[0].replace_all_uses_with(pixels)
    graph.inputs[0] = frames


def _is_cast_before_arithmetic(pixels: ir.Value) -> bool:
    """Returns whether every path from `pixels` reaches a Cast or a Shape through layout operators only."""
    return all(
        node.op_type in ("Cast", "Shape")
        or (node.op_type in _LAYOUT_OPERATORS and all(map(_is_cast_before_arithmetic, node.outputs)))
        for node in pixels.consumers()
    )


def _append_flatten_and_l2_norm(graph: ir.Graph, embedding_width: int) -> None:
    tape = ir.tape.Tape(graph)
    features = tape.op("Reshape", [graph.outputs[0], tape.initializer(ir.tensor([-1, embedding_width]), "row_shape")])
    norms = tape.op("ReduceL2", [features, tape.initializer(ir.tensor([1]), "row_axis")])
    output = ir.val(EMBEDDING, ir.DataType.FLOAT, ["N", embedding_width])
    graph.outputs[0] = tape.op("Div", [features, norms], output=output)


def fold_constants(model: ir.Model) -> tuple[ir.Model, Any]:
    """Returns the model with its constants and batch norms folded, as INT8 needs, and a session that runs it."""
    onnxruntime = load_onnx_runtime()
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    # The basic level emits standard operators only.
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    with tempfile.TemporaryDirectory() as directory:
        options.optimized_model_filepath = str(Path(directory) / "folded.onnx")
        try:
            serialized = ir.to_proto(model).SerializeToString()
            session = onnxruntime.InferenceSession(serialized, options, ["CPUExecutionProvider"])
        except Exception as error:  # ONNX Runtime's errors share no narrower base
            raise EdgeReidError(
                "The graph does not load after conversion to FP32 and a dynamic batch. "
                f"Export it in FP32 and with a dynamic batch. ({summarize_error(error)})"
            ) from error
        folded = ir.from_proto(onnx.load(options.optimized_model_filepath))
    clean_up_graph(folded)
    return folded, session


def _check_batch_invariance(session: Any, image_input: ImageInput) -> None:
    try:
        is_invariant = is_batch_invariant(
            lambda frames: session.run(None, {FRAMES: frames})[0], image_input.height, image_input.width
        )
    except Exception as error:  # ONNX Runtime's errors share no narrower base
        raise EdgeReidError(
            f"The graph has a hard-coded batch size. Export it with a dynamic batch. ({summarize_error(error)})"
        ) from error
    if not is_invariant:
        raise EdgeReidError(
            "The graph mixes the images of a batch, so a crop's embedding would depend on the other crops. "
            "Call `model.eval()`, and export it again with a dynamic batch."
        )
