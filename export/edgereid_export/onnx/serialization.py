"""Prepares a graph for an ONNX file: the opset and IR version, the size limit, clean-up passes and the manifest."""

import msgspec
import onnx_ir as ir
from onnx_ir.passes import common as passes

from edgereid_runtime.errors import EdgeReidError
from edgereid_runtime.formats.manifest import METADATA_KEY, AnyManifest

# TensorRT 10.3 and ONNX Runtime 1.23 both load these versions.
OPSET = 19
IR_VERSION = 9
_MAX_WEIGHT_BYTES = 2**31 - 2**24  # protobuf's limit, minus a reserve for the graph and the manifest


def check_fits_in_onnx_file(parameter_count: int) -> None:
    """Raises EdgeReidError if `parameter_count` FP32 weights would not fit in one ONNX file."""
    if 4 * parameter_count > _MAX_WEIGHT_BYTES:
        raise EdgeReidError(
            f"The model's {parameter_count:,} parameters exceed the 2 GB limit of an ONNX file. "
            "Use fewer blocks or parts."
        )


def clean_up_graph(model: ir.Model) -> None:
    """Sorts and prunes the graph, infers shapes, and removes the exporter's metadata, which holds local paths."""
    _move_shape_nodes_after_cast(model.graph)
    ir.passes.Sequential(
        passes.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0),
        passes.TopologicalSortPass(),
        passes.RemoveUnusedNodesPass(),
        passes.RemoveUnusedOpsetsPass(),
        passes.ClearMetadataAndDocStringPass(),
        passes.NameFixPass(),
        passes.ShapeInferencePass(),
    )(model)
    model.ir_version = IR_VERSION


def serialize_model_with_manifest(model: ir.Model, manifest: AnyManifest) -> bytes:
    """Writes `manifest` into the model's metadata, in place, and returns the bytes of the ONNX file."""
    model.metadata_props[METADATA_KEY] = msgspec.json.encode(manifest).decode()
    serialized: bytes = ir.to_proto(model).SerializeToString()
    return serialized


def _move_shape_nodes_after_cast(graph: ir.Graph) -> None:
    """Makes each Shape node that reads a uint8 input read the Cast of that input.

    TensorRT 10 allows only Cast to read a uint8 tensor, and exporters read the batch size directly from the input.
    """
    for value in graph.inputs:
        casts = [node for node in value.consumers() if node.op_type == "Cast"]
        for node in value.consumers():
            if value.dtype == ir.DataType.UINT8 and casts and node.op_type == "Shape":
                node.replace_input_with(0, casts[0].outputs[0])
