"""Builds the published architectures with TensorRT-RTX, whose log gives each layer's precision."""

import logging
import re

import pytest
from msgspec.structs import replace
from support.engines import needs_rtx
from support.models import create_untrained_backend, trace_backend_to_export_source

from edgereid_calibration.int8.placement import find_quantizable_layers
from edgereid_calibration.int8.quantize import list_calibration_tensors, quantize_layers
from edgereid_calibration.int8.ranges import measure_activation_ranges
from edgereid_export.onnx.precision import convert_to_fp16
from edgereid_export.onnx.serialization import serialize_model_with_manifest
from edgereid_export.tensorrt.engine import build_engine
from edgereid_export.tensorrt.graph_checks import check_tensorrt_compatibility
from edgereid_runtime.embedding.batching import build_clip_inputs

pytestmark = [needs_rtx, pytest.mark.slow]


@pytest.fixture(scope="module", params=["hcstnet", "cet"])
def full_size_traced_source(request):
    return trace_backend_to_export_source(create_untrained_backend(request.param))


@pytest.mark.parametrize("precision", ["fp32", "fp16", "int8"])
def test_engine_convolutions_use_requested_precision(full_size_traced_source, precision, crops, tmp_path, caplog):
    graph, manifest = (
        full_size_traced_source.graph.clone(),
        replace(full_size_traced_source.reference.manifest, precision=precision, target="tensorrt"),
    )
    if precision == "int8":
        ranges = measure_activation_ranges(
            graph, list_calibration_tensors(graph, "tensorrt"), [build_clip_inputs(manifest, crops[:1])]
        )
        graph = quantize_layers(graph, ranges, "tensorrt", find_quantizable_layers(graph.graph, "tensorrt"))
        producers = [
            [value.producer().op_type for value in node.inputs if value.producer()]
            for node in graph.graph
            if node.op_type == "Add"
        ]
        assert [sorted(operators) for operators in producers].count(["Conv", "DequantizeLinear"]) == 16
    if precision != "fp32":
        convert_to_fp16(graph)
    check_tensorrt_compatibility(graph)
    weighted = [node for node in graph.graph if node.op_type == "MatMul" and node.inputs[1].const_value is not None]
    assert {node.outputs[0].dtype.name for node in weighted} == {"FLOAT" if precision == "fp32" else "FLOAT16"}
    for node in graph.graph:
        is_attention = node.op_type == "MatMul" and any(
            value.producer() and value.producer().op_type == "Softmax" for value in node.inputs
        )
        if is_attention or node.op_type in ("Softmax", "LayerNormalization", "BatchNormalization", "ReduceL2"):
            assert node.outputs[0].dtype.name == "FLOAT"

    (path := tmp_path / "model.onnx").write_bytes(serialize_model_with_manifest(graph, manifest))
    logger = logging.getLogger("edgereid.tensorrt")
    logger.addHandler(caplog.handler)
    with caplog.at_level(logging.DEBUG, logger.name):
        build_engine(path, tmp_path / "model.plan")
    logger.removeHandler(caplog.handler)
    path.unlink()
    layers = next(message for message in caplog.messages if message.startswith("Layers:"))
    # The builder turns some 1 x 1 convolutions into matrix products.
    convolutions = [line for line in layers.splitlines() if re.search("LayerType: correlation|gemm_from_conv", line)]
    input_types = [re.search(r"Inputs:.*?Datatype: (\w+)", line)[1] for line in convolutions]
    assert input_types == [{"fp32": "Float", "fp16": "Half", "int8": "Int8"}[precision]] * 53
