"""Finds the last convolutions of a YOLO graph, and decodes their person class into candidate boxes.

The exporters' own decoding differs by version and option, and is fixed to one input size, so it is replaced.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
import onnx_ir as ir

from edgereid_runtime.arrays import Floats
from edgereid_runtime.errors import EdgeReidError
from edgereid_runtime.formats.graph import BATCH_AXES, CANDIDATES, FRAMES

Family = Literal["YOLOX", "Ultralytics"]
Size = tuple[int, int]  # height, width


@dataclass(frozen=True)
class Head:
    """Describes the head of a detector.

    Attributes:
        family: The layout of the head.
        levels: For each stride, the output names of its last convolutions: boxes, objectness for YOLOX, and classes.
        class_count: The number of classes.
        decodes_sizes: Whether the graph itself applies YOLOX's exponential to the box sizes.
    """

    family: Family
    levels: dict[int, list[str]]
    class_count: int
    decodes_sizes: bool

    def compute_anchors(self, input_size: Size) -> Floats:
        """Returns the column, the row and the stride of each cell of each level, as [3, candidates]."""
        anchors = []
        for stride in self.levels:
            rows, columns = np.indices((input_size[0] // stride, input_size[1] // stride)).reshape(2, -1)
            anchors.append([columns, rows, np.full_like(rows, stride)])
        return np.concatenate(anchors, axis=1).astype(np.float32)


def find_head(graph: ir.Graph, input_size: Size) -> Head:
    """Returns the head of a graph with static shapes. Raises EdgeReidError unless it is a supported one."""
    levels: dict[int, list[ir.Value]] = {}
    visited: set[ir.Node] = set()
    pending = [graph.outputs[0]]
    while pending:  # depth first, which visits the convolutions in the order of their concatenation
        value = pending.pop()
        if (node := value.producer()) is None or node in visited:
            continue
        visited.add(node)
        if node.op_type == "Conv" and (stride := get_stride(value, input_size)):
            levels.setdefault(stride, []).append(value)
        else:
            pending += [source for source in reversed(node.inputs) if source]
    layouts = {tuple(_get_channel_count(value) for value in values) for values in levels.values()}
    channels = next(iter(layouts)) if len(layouts) == 1 else ()
    family: Family
    if len(channels) == 3 and channels[:2] == (4, 1):
        family = "YOLOX"
    elif len(channels) == 2 and channels[0] % 4 == 0:
        family = "Ultralytics"
    elif len(channels) == 1 and len(levels) > 1:
        raise EdgeReidError(
            f"its head has one convolution of {channels[0]} channels per level, like the anchor-based YOLOv5 and v7"
        )
    else:
        raise EdgeReidError("its output does not come from separate box and class convolutions on a feature pyramid")
    names = {stride: [str(value.name) for value in values] for stride, values in levels.items()}
    return Head(family, names, channels[-1], decodes_sizes=any(node.op_type == "Exp" for node in visited))


def get_stride(value: ir.Value, input_size: Size) -> int | None:
    """Returns the stride of a feature map [N, C, H, W] of an image of `input_size`, or None for another tensor."""
    height, width = value.shape[2:] if value.shape and len(value.shape) == 4 else (None, None)
    if not (isinstance(height, int) and isinstance(width, int) and height):
        return None
    stride = input_size[0] // height
    return stride if (height * stride, width * stride) == input_size else None


def cut_graph_at_head(graph: ir.Graph, head: Head, person_index: int) -> None:
    """Makes the head's convolutions the graph's outputs, level by level, and removes all classes but one."""
    values = ir.convenience.create_value_mapping(graph)
    graph.outputs[:] = [values[name] for names in head.levels.values() for name in names]
    tape = ir.tape.Tape(graph)
    for *_, class_logits_name in head.levels.values():
        convolution = values[class_logits_name].producer()
        assert convolution is not None
        for index, weights in enumerate(convolution.inputs[1:], 1):
            if weights is None or weights.const_value is None:
                raise EdgeReidError("its head is quantized or has computed weights")
            person_weights = ir.tensor(weights.const_value.numpy()[[person_index]])
            convolution.replace_input_with(index, tape.initializer(person_weights, f"{class_logits_name}/{index}"))


def append_box_decoder(graph: ir.Graph, head: Head, input_size: Size) -> None:
    """Replaces the outputs of `cut_graph_at_head` with `candidates`. The graph must have inferred shapes."""
    tape = ir.tape.Tape(graph)

    def add_constant(values: object, dtype: type = np.float32) -> ir.Value:
        return tape.op("Constant", [], {"value": ir.tensor(np.array(values, dtype))})

    def concatenate_levels(feature_maps: Sequence[ir.Value]) -> ir.Value:
        shape = add_constant([0, 0, -1], np.int64)
        return tape.op("Concat", [tape.op("Reshape", [level, shape]) for level in feature_maps], {"axis": 2})

    def split_in_half(values: ir.Value) -> Sequence[ir.Value]:
        return tape.op_multi_out("Split", [values, add_constant([2, 2], np.int64)], {"axis": 1}, num_outputs=2)

    anchors = head.compute_anchors(input_size)
    branch_count = len(graph.outputs) // len(head.levels)
    boxes, *logits = (concatenate_levels(list(graph.outputs)[index::branch_count]) for index in range(branch_count))
    scores = tape.op("Sigmoid", [logits[0]])
    if head.family == "YOLOX":
        scores = tape.op("Mul", [scores, tape.op("Sigmoid", [logits[1]])])
        offsets, log_sizes = split_in_half(boxes)
        centers = tape.op("Add", [offsets, add_constant(anchors[None, :2])])
        to_top_left = to_bottom_right = tape.op("Mul", [tape.op("Exp", [log_sizes]), add_constant(0.5)])
    else:
        if (bin_count := _get_channel_count(graph.outputs[0]) // 4) > 1:  # each distance is a distribution over bins
            bins = tape.op("Reshape", [boxes, add_constant([0, 4, bin_count, -1], np.int64)])
            bin_values = add_constant(np.arange(bin_count).reshape(1, 1, -1, 1))
            weighted_bins = tape.op("Mul", [tape.op("Softmax", [bins], {"axis": 2}), bin_values])
            boxes = tape.op("ReduceSum", [weighted_bins, add_constant([2], np.int64)], {"keepdims": 0})
        centers = add_constant(anchors[None, :2] + 0.5)
        to_top_left, to_bottom_right = split_in_half(boxes)
    corners = [tape.op("Sub", [centers, to_top_left]), tape.op("Add", [centers, to_bottom_right])]
    pixel_corners = tape.op("Mul", [tape.op("Concat", corners, {"axis": 1}), add_constant(anchors[None, 2:])])
    output = ir.val(CANDIDATES, ir.DataType.FLOAT, [BATCH_AXES[FRAMES], anchors.shape[1], 5])
    columns = tape.op("Concat", [pixel_corners, scores], {"axis": 1})
    graph.outputs[:] = [tape.op("Transpose", [columns], {"perm": [0, 2, 1]}, output=output)]


def _get_channel_count(feature_map: ir.Value) -> int:
    channel_count = feature_map.shape[1] if feature_map.shape else None
    assert isinstance(channel_count, int)
    return channel_count
