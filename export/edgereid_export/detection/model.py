"""Runs a third-party detector unmodified, and adapts it for export. It needs no torch."""

import ast
import hashlib
import math
import textwrap
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from edgereid_export.detection.head import Size, append_box_decoder, cut_graph_at_head, find_head
from edgereid_export.detection.input_size import rewrite_spatial_constants
from edgereid_export.external.adapter import clear_value_info, fold_constants, prepend_frame_preprocessing
from edgereid_export.external.convention import Convention
from edgereid_export.external.dynamic_batch import make_batch_dynamic
from edgereid_export.external.loading import convert_to_fp32_at_export_opset, load_onnx, make_runnable
from edgereid_export.external.signature import format_tensor_signatures, get_static_dims, parse_image_input
from edgereid_export.onnx.precision import has_fp16_tensors, has_int8_layers
from edgereid_export.onnx.serialization import clean_up_graph
from edgereid_runtime.arrays import Floats, NamedArrays
from edgereid_runtime.backends.onnx_runtime import open_session
from edgereid_runtime.errors import EdgeReidError
from edgereid_runtime.formats.graph import CANDIDATES, FRAMES
from edgereid_runtime.formats.manifest import MAX_DETECTOR_SIDE, DetectorManifest

_CONVENTIONS = {"YOLOX": Convention.from_preset("none", "bgr"), "Ultralytics": Convention.from_preset("unit")}
_NMS_IOUS = {"YOLOX": 0.45, "Ultralytics": 0.7}  # the defaults of the authors' own inference code
_PERSON_CLASS_NAMES = ("person", "people", "pedestrian", "human")
_COCO_CLASS_COUNT = 80
_MIN_INPUT_MULTIPLE = 32


class ExternalDetector:
    """Runs the original graph of a YOLOX or Ultralytics detector, as the reference backend of the parity check.

    Args:
        path: The ONNX file.
        size: Its height and width, if they are dynamic in the graph and absent from its metadata.
        title: The model's name in the manifest. The default is the file name.

    Attributes:
        input_multiple: The number of pixels of which the input's height and width must be a multiple.
    """

    name, device, max_batch = "the original graph", "cpu", 1

    def __init__(self, path: Path, size: Size | None = None, title: str | None = None) -> None:
        original = load_onnx(path)
        self._path, self._metadata = path, {entry.key: entry.value for entry in original.metadata_props}
        proto = make_runnable(original, path)
        self._session = open_session(proto.SerializeToString())
        self._output_name = self._session.get_outputs()[0].name
        self._reject_other_tasks()
        self._input = parse_image_input(self._session, path, size or self._get_metadata_size(), MAX_DETECTOR_SIDE)
        self._input = replace(self._input, fixed_batch_size=self._input.fixed_batch_size or 1)
        self._size = self._input.height, self._input.width
        if self._input.dtype == "uint8" or self._input.channels_last:
            raise self._create_error(f"it takes {format_tensor_signatures(self._session.get_inputs())}")
        if any(side % _MIN_INPUT_MULTIPLE for side in self._size):
            raise self._create_error(f"its input size, {self._size}, is not a multiple of {_MIN_INPUT_MULTIPLE}")
        model = convert_to_fp32_at_export_opset(proto, path)
        if has_int8_layers(model):
            raise EdgeReidError(f"{path} has layers in INT8. Pass the FP32 or FP16 file, which export can quantize.")
        ir.passes.common.RemoveInitializersFromInputsPass()(model)
        model.graph.inputs[0].shape = ir.Shape(self._input.shape)
        clear_value_info(model.graph)
        clean_up_graph(model)
        self._trunk, _ = fold_constants(model)
        try:
            self._head = find_head(self._trunk.graph, self._size)
        except EdgeReidError as error:
            raise self._create_error(str(error)) from error
        self._person_index = self._find_person_index()
        self.input_multiple = max(_MIN_INPUT_MULTIPLE, *self._head.levels)
        self.manifest = DetectorManifest(
            model=f"{self._head.family}, {title or path.name}",
            parameters=sum(math.prod(weights.dims) for weights in original.graph.initializer),
            source_hash=hashlib.sha256(original.SerializeToString()).hexdigest()[:16],
            height=self._input.height,
            width=self._input.width,
            candidates=self.count_candidates(self._size),
            nms_iou=_NMS_IOUS[self._head.family],
            precision="fp16" if has_fp16_tensors(ir.from_proto(proto)) else "fp32",
        )
        self.run({FRAMES: np.zeros((1, *self._size, 3), np.uint8)})  # refuses an unknown output form

    def count_candidates(self, input_size: Size) -> int:
        """Returns the number of candidates per frame of the adapted graph for `input_size`."""
        return int(self._head.compute_anchors(input_size).shape[1])

    def run(self, inputs: NamedArrays) -> NamedArrays:
        """Returns the person candidates of the original graph, decoded as its authors do."""
        images = _CONVENTIONS[self._head.family].preprocess_frames(inputs[FRAMES])
        outputs = self._input.run_session(self._session, self._output_name, images, self._path)
        return {CANDIDATES: self._decode_outputs(outputs)}

    def close(self) -> None:
        """Releases the ONNX Runtime session."""
        self._session = None

    def build_adapted_graph(self, input_size: Size) -> ir.Model:
        """Returns the network as a graph from `frames` of `input_size` to `candidates`, with a dynamic batch."""
        model = self._trunk.clone()
        graph = model.graph
        cut_graph_at_head(graph, self._head, self._person_index)
        ir.passes.common.RemoveUnusedNodesPass()(model)
        rewrite_spatial_constants(graph, self._size, input_size)
        ir.passes.common.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(model)
        make_batch_dynamic(graph, self._input.fixed_batch_size or 1)
        for node in graph:  # the original names may collide with `frames` or `candidates`
            for value in node.outputs:
                value.name = f"original/{value.name}"
        append_box_decoder(graph, self._head, input_size)
        output_type, output_shape = graph.outputs[0].type, graph.outputs[0].shape
        clear_value_info(graph)
        graph.outputs[0].type, graph.outputs[0].shape = output_type, output_shape
        image_input = replace(self._input, height=input_size[0], width=input_size[1])
        prepend_frame_preprocessing(graph, image_input, _CONVENTIONS[self._head.family])
        model.metadata_props.clear()
        model.metadata_props.update(
            {key: self._metadata[key] for key in ("author", "license") if key in self._metadata}
        )
        clean_up_graph(model)
        return model

    def _decode_outputs(self, outputs: Floats) -> Floats:
        """Converts the graph's own output to candidates [N, C, 5]."""
        class_count, anchors = self._head.class_count, self._head.compute_anchors(self._size).T
        if self._head.family == "YOLOX" and outputs.shape[1:] == (len(anchors), 5 + class_count):
            centers: Floats = outputs[..., :2]
            sizes: Floats = outputs[..., 2:4]
            if not self._head.decodes_sizes:
                centers = np.multiply(centers + anchors[:, :2], anchors[:, 2:])
                sizes = np.multiply(np.exp(sizes), anchors[:, 2:])
            scores: Floats = outputs[..., 4] * outputs[..., 5 + self._person_index]
        elif self._head.family == "Ultralytics" and outputs.shape[1:] == (4 + class_count, len(anchors)):
            outputs = outputs.transpose(0, 2, 1)
            centers, sizes, scores = outputs[..., :2], outputs[..., 2:4], outputs[..., 4 + self._person_index]
        elif self._head.family == "Ultralytics" and outputs.shape[2:] == (6,):
            # Corners, score and class: the top boxes of an end-to-end model, or all boxes of an export for DeepStream.
            return np.dstack([outputs[..., :4], outputs[..., 4] * (outputs[..., 5] == self._person_index)])
        else:
            raise self._create_error(f"its output has the shape {list(outputs.shape)}, for {class_count} classes")
        return np.dstack([centers - sizes / 2, centers + sizes / 2, scores])

    def _reject_other_tasks(self) -> None:
        outputs = self._session.get_outputs()
        if (task := self._metadata.get("task", "detect")) != "detect":
            raise EdgeReidError(
                f'{self._path} is an Ultralytics model for the task "{task}". Pass a model for the task "detect".'
            )
        if len(dims := get_static_dims(outputs[0])) > 1 and sum(dim != 1 for dim in dims[1:]) == 1:
            raise EdgeReidError(
                f"{self._path} outputs one vector per image ({format_tensor_signatures(outputs)}), as a re-ID model "
                "does, and no boxes. Pass a YOLOX or Ultralytics detector, or the name yolox-nano."
            )

    def _get_metadata_size(self) -> Size | None:
        """Returns Ultralytics' `imgsz`, if the graph's own size is dynamic."""
        is_dynamic = any(None in get_static_dims(value)[2:] for value in self._session.get_inputs())
        match self._parse_metadata_literal("imgsz"):
            case [int(height), int(width)] if is_dynamic:
                return height, width
        return None

    def _find_person_index(self) -> int:
        names, class_count = self._parse_metadata_literal("names"), self._head.class_count
        if isinstance(names, dict) and list(names) == list(range(class_count)):
            for person_name in _PERSON_CLASS_NAMES:
                if indices := [index for index, name in names.items() if str(name).lower() == person_name]:
                    return int(indices[0])
            class_list = textwrap.shorten(", ".join(map(str, names.values())), 120)
            raise EdgeReidError(
                f"{self._path} has no class named person: its classes are {class_list}. "
                "Pass a detector that was trained on people."
            )
        if class_count not in (1, _COCO_CLASS_COUNT):
            raise EdgeReidError(
                f"{self._path} has {class_count} classes and no names for them, so the person class is unknown. Add "
                "the metadata key `names` to the file, with a value such as {0: 'car', 1: 'person'}."
            )
        return 0

    def _parse_metadata_literal(self, key: str) -> Any:
        """Returns a metadata value, which Ultralytics stores as a Python literal, or None."""
        try:
            return ast.literal_eval(self._metadata.get(key, "None"))
        except (SyntaxError, TypeError, ValueError):
            return None

    def _create_error(self, reason: str) -> EdgeReidError:
        return EdgeReidError(
            f"{self._path} is not a supported detector: {reason}. Pass an ONNX file as YOLOX exports it, or as "
            "Ultralytics exports YOLOv8 and later."
        )
