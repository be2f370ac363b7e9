"""Recognizes a third-party detector by the shapes of its input and output."""

from pathlib import Path

import numpy as np

from edgereid_export.external.loading import load_onnx
from edgereid_export.external.signature import get_static_dims, parse_image_input
from edgereid_runtime.backends.onnx_runtime import open_session
from edgereid_runtime.errors import EdgeReidError
from edgereid_runtime.formats.manifest import MAX_DETECTOR_SIDE

_STRIDES = (8, 16, 32)
_ANCHORS_PER_CELL = (1, 3)  # the second is YOLOv5's, which is then refused as a detector and not as a re-ID model
_MIN_COLUMN_COUNT = 5  # a box and a score
_PROBE_SIZE = 320, 320


def has_detector_signature(path: Path) -> bool:
    """Returns whether an ONNX file outputs a table of boxes for each image, as YOLO detectors do."""
    proto = load_onnx(path, load_external_data=False)
    if not proto.graph.output or len(proto.graph.output[0].type.tensor_type.shape.dim) != 3:
        return False
    if any((entry.key, entry.value) == ("author", "Ultralytics") for entry in proto.metadata_props):
        return True
    try:  # the output's size is often declared as dynamic, so it is measured
        session = open_session(load_onnx(path).SerializeToString())
        is_dynamic = any(None in get_static_dims(value)[2:] for value in session.get_inputs())
        image_input = parse_image_input(session, path, _PROBE_SIZE if is_dynamic else None, MAX_DETECTOR_SIDE)
        images = np.zeros((1, 3, image_input.height, image_input.width), np.float32)
        table = image_input.run_session(session, proto.graph.output[0].name, images, path)[0]
    except EdgeReidError:
        return False  # the export reports the cause
    cell_count = sum((image_input.height // stride) * (image_input.width // stride) for stride in _STRIDES)
    has_row_per_anchor = any(cell_count * count in table.shape for count in _ANCHORS_PER_CELL)
    return has_row_per_anchor and min(table.shape) >= _MIN_COLUMN_COUNT
