"""Builds small ONNX detectors in each third-party form, whose boxes can be computed by hand.

Each one reports a person for every red 32 x 32 cell of its input: a box 32 wide and 64 high around the cell's center.
It reports a car for every green cell.
"""

import tempfile
from pathlib import Path

import numpy as np
import pytest

STRIDES = 8, 16, 32
SIDE = 128
RED, GREEN = (255, 0, 0), (0, 255, 0)
NAMES = {0: "car", 1: "Person"}


def draw_cells(height, width, cells):
    """Returns a gray RGB frame, in which each (left, top, side, color) of `cells` is filled."""
    frame = np.full((height, width, 3), 114, np.uint8)
    for left, top, side, color in cells:
        frame[top : top + side, left : left + side] = color
    return frame


class GraphBuilder:
    def __init__(self, input_shape):
        import onnx_ir as ir

        self.ir, self.images = ir, ir.val("images", ir.DataType.FLOAT, input_shape)
        self.graph = ir.Graph([self.images], [], nodes=[], opset_imports={"": 13}, name="detector")
        self.tape = ir.tape.Tape(self.graph)

    def add_node(self, operator, *inputs, output_count=1, **attributes):
        """Adds a node. An input that is not a tensor becomes a constant: int64 for integers, or else float32."""
        values = [
            value if value is None or isinstance(value, self.ir.Value) else self.add_constant(value) for value in inputs
        ]
        outputs = self.tape.op_multi_out(operator, values, attributes, num_outputs=output_count)
        return outputs if output_count > 1 else outputs[0]

    def add_constant(self, value):
        array = np.asarray(value)
        tensor = self.ir.tensor(array.astype(np.int64 if array.dtype.kind == "i" else np.float32))
        return self.tape.initializer(tensor, f"constant{len(self.graph.initializers)}")

    def add_pointwise_convolution(self, features, weights, bias):
        weights = np.broadcast_to(np.array(weights, float), (len(bias), 2))
        return self.add_node("Conv", features, weights[..., None, None], np.array(bias, float))

    def save(self, path, output, output_shape, metadata):
        output.name, output.type, output.shape = "output", self.images.type, self.ir.Shape(output_shape)
        self.graph.outputs.append(output)
        self.ir.save(self.ir.Model(self.graph, ir_version=8, metadata_props=metadata), path)
        return path


def add_color_features(builder, stride, channel_order, pixel_range):
    """Returns each cell's mean red minus blue, and green minus blue, from 0 to 1."""
    weights = np.array([[1, 0, -1], [0, 1, -1]])[:, channel_order, None, None] * np.ones((stride, stride))
    features = builder.add_node("Conv", builder.images, weights / stride**2 / pixel_range, strides=[stride] * 2)
    return builder.add_node("Relu", features)


def add_class_logits(builder, features, stride, class_count=2):
    """Returns the logits of a car, a person, and classes that never fire. Only stride 32 fires."""
    weights = np.zeros((class_count, 2))
    weights[:2] = [[0, 40], [40, 0]] if stride == 32 else 0
    return builder.add_pointwise_convolution(features, weights, [-5] * class_count)


def list_cells(side=SIDE):
    """Returns the column, row and stride of every cell, as [3, cells]."""
    return np.array([(x, y, s) for s in STRIDES for y in range(side // s) for x in range(side // s)], float).T


def write_yolox(path, decodes=False, names=NAMES):
    builder = GraphBuilder([1, 3, SIDE, SIDE])
    add, levels = builder.add_node, []
    for stride in STRIDES:
        features = add_color_features(builder, stride, [2, 1, 0], 255)
        boxes = builder.add_pointwise_convolution(features, 0, [0.5, 0.5, 0, np.log(2)])
        objectness = add("Sigmoid", builder.add_pointwise_convolution(features, 0, [np.log(9)]))  # 0.9
        classes = add("Sigmoid", add_class_logits(builder, features, stride))
        levels.append(add("Reshape", add("Concat", boxes, objectness, classes, axis=1), [1, 7, -1]))
    table, cells = add("Concat", *levels, axis=2), list_cells()
    if decodes:
        offsets, log_sizes, scores = add("Split", table, [2, 2, 3], axis=1, output_count=3)
        boxes = add("Mul", add("Concat", add("Add", offsets, cells[:2]), add("Exp", log_sizes), axis=1), cells[2])
        table = add("Concat", boxes, scores, axis=1)
    metadata = {"names": str(names)} if names else {}
    return builder.save(path, add("Transpose", table, perm=[0, 2, 1]), [1, cells.shape[1], 7], metadata)


def write_ultralytics(path, end_to_end=False, dynamic=False, transform=None, **metadata):
    """Writes YOLOv8's form, or with `end_to_end` YOLO26's. `transform(builder, features)` changes the last level."""
    builder = GraphBuilder(["batch", 3, "height", "width"] if dynamic else [1, 3, SIDE, SIDE])
    add, box_levels, class_levels = builder.add_node, [], []
    distances = np.array([0.5, 1, 0.5, 1])
    bin_logits = np.where(np.abs(np.arange(4) - distances[:, None]) < 1, 0, -30).ravel()
    for stride in STRIDES:
        features = add_color_features(builder, stride, [0, 1, 2], 1)
        if transform and stride == 32:
            features = transform(builder, features)
        bias = distances if end_to_end else bin_logits
        box_levels.append(add("Reshape", builder.add_pointwise_convolution(features, 0, bias), [0, 0, -1]))
        class_levels.append(add("Reshape", add_class_logits(builder, features, stride), [0, 0, -1]))
    boxes, scores, cells = (
        add("Concat", *box_levels, axis=2),
        add("Sigmoid", add("Concat", *class_levels, axis=2)),
        list_cells(),
    )
    if not end_to_end:
        bins = add("Softmax", add("Transpose", add("Reshape", boxes, [0, 4, 4, -1]), perm=[0, 2, 1, 3]), axis=1)
        boxes = add("Reshape", add("Conv", bins, np.arange(4.0).reshape(1, 4, 1, 1)), [0, 4, -1])
    to_top_left, to_bottom_right = add("Split", boxes, axis=1, output_count=2)
    top_left, bottom_right = add("Sub", cells[:2] + 0.5, to_top_left), add("Add", cells[:2] + 0.5, to_bottom_right)
    if end_to_end:
        corners = add("Mul", add("Concat", top_left, bottom_right, axis=1), cells[2])
        top_scores, indices = add("TopK", add("Reshape", scores, [1, -1]), [40], output_count=2)
        rows, classes = add("Mod", indices, cells.shape[1]), add("Cast", add("Div", indices, cells.shape[1]), to=1)
        top_corners = add("Gather", corners, add("Squeeze", rows, [0]), axis=2)
        table = add("Concat", top_corners, add("Unsqueeze", top_scores, [1]), add("Unsqueeze", classes, [1]), axis=1)
        output, shape = add("Transpose", table, perm=[0, 2, 1]), [1, 40, 6]
    else:
        centers, sizes = add("Div", add("Add", top_left, bottom_right), 2.0), add("Sub", bottom_right, top_left)
        output = add("Concat", add("Mul", add("Concat", centers, sizes, axis=1), cells[2]), scores, axis=1)
        shape = ["batch", 6, "anchors"] if dynamic else [1, 6, cells.shape[1]]
    defaults = {"author": "Ultralytics", "task": "detect", "names": str(NAMES), "imgsz": str([SIDE, SIDE])}
    return builder.save(path, output, shape, defaults | metadata)


def write_anchor_based_detector(path):
    """Writes YOLOv5's form: one convolution per level, for three anchors."""
    builder, levels = GraphBuilder([1, 3, SIDE, SIDE]), []
    for stride in STRIDES:
        logits = add_class_logits(builder, add_color_features(builder, stride, [0, 1, 2], 1), stride, 3 * 7)
        levels.append(builder.add_node("Reshape", logits, [1, -1, 7]))
    return builder.save(path, builder.add_node("Concat", *levels, axis=1), [1, 3 * list_cells().shape[1], 7], {})


def write_reid_model(path):
    builder = GraphBuilder([1, 3, SIDE, SIDE])
    return builder.save(path, builder.add_node("Flatten", add_color_features(builder, 32, [0, 1, 2], 1)), [1, 32], {})


def get_or_export_small_detector(cache_directory):
    """Returns the path of the YOLOX form's export. An environment without onnx uses the one that another wrote."""
    if not (path := cache_directory / "detector.onnx").exists():
        pytest.importorskip("onnx_ir", reason="needs the export extra, or the files of a run that had it")
        from edgereid import export

        with tempfile.TemporaryDirectory() as directory:
            export(write_yolox(Path(directory) / "yolox.onnx"), path, engine=False)
    return path
