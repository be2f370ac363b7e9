"""Changes the inputs and outputs of an export's graph, in place."""

import numpy as np
import onnx_ir as ir

from edgereid_export.onnx.serialization import clean_up_graph
from edgereid_runtime.arrays import Floats
from edgereid_runtime.formats.graph import BATCH_AXES, EMBEDDING, FRAMES, PADDING
from edgereid_runtime.formats.manifest import Manifest


def append_projection(model: ir.Model, matrix: Floats) -> None:
    """Multiplies the embedding by `matrix` [full width, projected width], and L2-normalizes the result."""
    graph = model.graph
    full_embedding = graph.outputs[0]
    assert full_embedding.shape is not None
    full_embedding.name = "full_embedding"
    tape = ir.tape.Tape(graph)
    projected = tape.op("MatMul", [full_embedding, tape.initializer(ir.tensor(matrix), "projection")])
    norms = tape.op("ReduceL2", [projected, tape.initializer(ir.tensor([1]), "projection_axis")])
    output = ir.val(EMBEDDING, ir.DataType.FLOAT, ir.Shape([full_embedding.shape[0], matrix.shape[1]]))
    graph.outputs[0] = tape.op("Div", [projected, norms], output=output)
    clean_up_graph(model)


def convert_to_single_frame(model: ir.Model, manifest: Manifest) -> None:
    """Makes a sequence model take only `frames`, and embed each frame as a window of length 1."""
    graph = model.graph
    frames, past, windows = graph.inputs
    tape = ir.tape.Tape(graph)

    def add_constant(name: str, value: object, dtype: type = np.int64) -> ir.Value:
        return tape.initializer(ir.tensor(np.array(value, dtype)), f"single_frames/{name}")

    zero, one = add_constant("zero", 0), add_constant("one", 1)
    frame_count = tape.op("Gather", [tape.op("Shape", [frames]), zero])
    frame_indices = tape.op("Unsqueeze", [tape.op("Range", [zero, frame_count, one]), add_constant("axis", [1])])
    is_first = add_constant("is_first", np.arange(manifest.window) == 0, np.bool_)
    padded_windows = tape.op("Where", [is_first, frame_indices, add_constant("padding", PADDING)])
    windows.replace_all_uses_with(tape.op("Cast", [padded_windows], {"to": ir.DataType.INT32}))
    past.replace_all_uses_with(add_constant("past", np.zeros((1, manifest.token_width)), np.float32))
    graph.inputs[:], graph.outputs[:] = [frames], [graph.outputs[0]]
    graph.outputs[0].shape = ir.Shape([BATCH_AXES[FRAMES], manifest.embedding_width])
    clean_up_graph(model)


def convert_to_float_input(model: ir.Model, manifest: Manifest) -> None:
    """Makes a single-image model take `frames` as float32 RGB [N, 3, H, W] in [0, 1], as DeepStream feeds it."""
    graph = model.graph
    frames = ir.val(FRAMES, ir.DataType.FLOAT, [BATCH_AXES[FRAMES], 3, manifest.height, manifest.width])
    tape = ir.tape.Tape(graph)
    pixels = tape.op("Mul", [frames, tape.initializer(ir.tensor(np.array(255, np.float32)), "pixel_range")])
    graph.inputs[0].replace_all_uses_with(tape.op("Transpose", [pixels], {"perm": [0, 2, 3, 1]}))
    graph.inputs[0] = frames
    clean_up_graph(model)
