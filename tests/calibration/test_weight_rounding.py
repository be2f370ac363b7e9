"""A CPU's int8 weights: their range, their rounding, and the kernels that an export then runs on."""

import importlib.util

import msgspec
import numpy as np
import onnx_ir as ir
import pytest

from edgereid_calibration.int8.mixed_precision import quantize_within_accuracy_budget
from edgereid_calibration.int8.quantize import list_calibration_tensors, quantize_layers
from edgereid_calibration.int8.ranges import measure_activation_ranges
from edgereid_calibration.int8.weight_rounding import compute_pair_magnitudes, round_preserving_sums
from edgereid_export.onnx.serialization import serialize_model_with_manifest
from edgereid_runtime.backends import onnx_runtime
from edgereid_runtime.backends.onnx_runtime import OnnxBackend, open_session
from edgereid_runtime.backends.openvino_library import load_openvino
from edgereid_runtime.formats.manifest import Manifest

NEEDS_OPENVINO = pytest.mark.skipif(not importlib.util.find_spec("openvino"), reason="needs the openvino extra")
MANIFEST = Manifest(model="", parameters=0, height=16, width=16, window=1, token_width=8, embedding_width=8, space="")


def build_layer(operator, weights, input_shape, attributes=None):
    source = ir.val("x", ir.DataType.FLOAT, input_shape)
    constant = ir.val("w", ir.DataType.FLOAT, weights.shape, const_value=ir.tensor(weights))
    layer = ir.node(operator, [source, constant], attributes, outputs=[ir.val("y", ir.DataType.FLOAT)])
    flatten = ir.node("Flatten", layer.outputs, outputs=[ir.val("embedding", ir.DataType.FLOAT, [None, None])])
    graph = ir.Graph(
        [source], flatten.outputs, nodes=[layer, flatten], initializers=[constant], opset_imports={"": 19}, name="layer"
    )
    return ir.Model(graph, ir_version=9)


def measure_ranges(model, inputs):
    return measure_activation_ranges(model, list_calibration_tensors(model, "cpu"), [inputs])


@pytest.mark.parametrize("input_channel_count", [3, 4, 64])
def test_rounding_preserves_channel_sums_and_keeps_pair_sums_within_128(input_channel_count):
    weights = np.random.default_rng(0).standard_normal((200, input_channel_count, 3, 3), np.float32)
    weights *= 127 / compute_pair_magnitudes(weights, 1).max((1, 2, 3), keepdims=True)
    rounded = round_preserving_sums(weights, 0)
    assert (rounded == rounded.round()).all()
    assert np.abs(rounded - weights).max() < 1
    assert np.abs((rounded - weights).sum((1, 2, 3))).max() <= 0.501
    assert np.abs(rounded.transpose(0, 2, 3, 1).reshape(-1, 2).sum(axis=1)).max() <= 128


@pytest.mark.parametrize("library", ["onnxruntime", pytest.param("openvino", marks=NEEDS_OPENVINO)])
@pytest.mark.parametrize(
    ("operator", "weight_shape", "input_shape", "group_count"),
    [
        ("Conv", (16, 3, 7, 7), (1, 3, 9, 9), 1),
        ("Conv", (16, 2, 3, 3), (1, 2, 9, 9), 1),
        ("Conv", (16, 6, 3, 3), (1, 12, 9, 9), 2),
        ("Conv", (16, 1, 3, 3), (1, 16, 9, 9), 16),
        ("Conv", (64, 64, 3, 3), (1, 64, 9, 9), 1),
        ("Conv", (64, 64, 1, 1), (1, 64, 9, 9), 1),
        ("MatMul", (512, 1024), (4, 512), None),
        ("MatMul", (2, 512, 512), (2, 4, 512), None),
    ],
)
def test_fast_kernels_are_exact_on_extreme_weights(library, operator, weight_shape, input_shape, group_count):
    """Only the two weights of a pair cancel, so any other pairing saturates on x86 without VNNI."""
    input_axis, rng = 1 if operator == "Conv" else len(weight_shape) - 2, np.random.default_rng(0)
    channels = np.moveaxis(weights := rng.choice(np.float32([-1, 1]), weight_shape), input_axis, 0)
    channels[1::2] = -channels[:-1:2]
    for layer_weights in (weights, np.ones_like(weights)):
        model = build_layer(operator, layer_weights, input_shape, group_count and {"group": group_count})
        inputs = {"x": rng.integers(200, 256, input_shape).astype(np.float32)}
        quantized = ir.to_proto(quantize_layers(model, measure_ranges(model, inputs), "cpu", ["y"])).SerializeToString()
        (expected,) = open_session(quantized, threads=1, optimize=False).run(None, inputs)  # in floating point
        if library == "onnxruntime":
            (actual,) = open_session(quantized, threads=1, is_saturation_free=True).run(None, inputs)
        else:
            core = load_openvino().Core()
            actual = core.compile_model(core.read_model(quantized), "CPU", {"INFERENCE_PRECISION_HINT": "f32"})(inputs)[
                0
            ]
        np.testing.assert_allclose(actual, expected, atol=0.01 * np.abs(expected).max())


def test_only_cpu_form_of_floating_point_source_is_saturation_free():
    model, inputs = (
        build_layer("Conv", np.ones((8, 2, 1, 1), np.float32), (1, 2, 1, 1)),
        {"x": np.ones((1, 2, 1, 1), np.float32)},
    )
    ranges = measure_ranges(model, inputs)
    partly_quantized = model.clone()
    tape, layer = ir.tape.Tape(partly_quantized.graph), partly_quantized.graph[0]
    scale = tape.initializer(ir.tensor(np.float32(1)), "scale")
    dequantized = tape.op("DequantizeLinear", [tape.op("QuantizeLinear", [layer.inputs[0], scale]), scale])
    layer.replace_input_with(0, dequantized)
    partly_quantized.graph.sort()
    ranges[dequantized.name] = ranges["x"]
    for source, target, expected in [
        (model, "cpu", True),
        (model, "tensorrt", False),
        (partly_quantized, "cpu", False),
    ]:
        manifest = msgspec.structs.replace(MANIFEST, target=target)
        assert quantize_within_accuracy_budget(source, ranges, manifest, [inputs], 1)[1].is_saturation_free == expected


@pytest.mark.parametrize("is_saturation_free", [False, True])
def test_exact_kernels_run_unless_manifest_rules_out_saturation(
    stored_model, is_saturation_free, monkeypatch, tmp_path
):
    path = stored_model.with_name("projected-int8.onnx")
    manifest = OnnxBackend(path).manifest
    if is_saturation_free:
        quantization = msgspec.structs.replace(manifest.quantisation, is_saturation_free=True)
        content = serialize_model_with_manifest(
            ir.load(path), msgspec.structs.replace(manifest, quantisation=quantization)
        )
        (path := tmp_path / "model.onnx").write_bytes(content)
    entries = {}
    monkeypatch.setattr(onnx_runtime, "has_int8_saturation", lambda: True)
    monkeypatch.setattr(
        onnx_runtime.load_onnx_runtime().SessionOptions, "add_session_config_entry", entries.__setitem__
    )
    for model in (path, path.read_bytes()):
        entries.clear()
        OnnxBackend(model)
        assert ("session.x64quantprecision" in entries) != is_saturation_free
