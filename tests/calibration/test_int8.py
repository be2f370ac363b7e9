from collections import Counter

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime
import pytest

from edgereid import CheckError, Embedder
from edgereid.data.sampling import sample_stratified_clips
from edgereid.deploy.export import export_source
from edgereid.deploy.options import ExportOptions
from edgereid.deploy.sources import ExportSource
from edgereid_calibration.int8.placement import find_quantizable_layers
from edgereid_calibration.int8.quantize import list_calibration_tensors
from edgereid_calibration.int8.ranges import measure_activation_ranges
from edgereid_export.onnx.serialization import serialize_model_with_manifest
from edgereid_runtime.backends.onnx_runtime import OnnxBackend
from edgereid_runtime.embedding.batching import build_clip_inputs
from edgereid_runtime.formats.onnx_structure import read_manifest

OUTLIER_LAYERS = ["backbone.stages.0.2.conv2", "backbone.stages.1.0.conv1", "backbone.stages.1.0.downsample.0"]


@pytest.mark.parametrize("method", ["minmax", "percentile"])
def test_activation_ranges_are_independent_of_batch_size_and_order(get_source, crops, method):
    graph, manifest = get_source().graph, get_source().reference.manifest
    tensors = list_calibration_tensors(graph, "tensorrt")
    expected = measure_activation_ranges(
        graph, tensors, [build_clip_inputs(manifest, [crop]) for crop in crops[:16]], method
    )
    reversed_batches = [build_clip_inputs(manifest, crops[start : start + 8][::-1]) for start in (8, 0)]
    np.testing.assert_allclose(
        list(measure_activation_ranges(graph, tensors, reversed_batches, method).values()),
        list(expected.values()),
        rtol=1e-5,
    )


def test_activation_ranges_match_numpy_min_max_and_percentiles():
    source = ir.val("x", ir.DataType.FLOAT, [None])
    node = ir.node("Neg", [source], outputs=[ir.val("y", ir.DataType.FLOAT, [None])])
    model = ir.Model(
        ir.Graph([source], node.outputs, nodes=[node], opset_imports={"": 19}, name="negate"), ir_version=9
    )
    values = np.random.default_rng(0).standard_t(3, (4, 500_000)).astype(np.float32) + 5
    batches = [{"x": -row} for row in values]
    assert measure_activation_ranges(model, ["y"], batches)["y"] == (values.min(), values.max())
    assert measure_activation_ranges(model, ["y"], batches, "percentile")["y"] == pytest.approx(
        np.percentile(values, [0.001, 99.999]), rel=0.04
    )


def test_cpu_int8_export_runs_on_integer_kernels(get_export, tmp_path):
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = str(tmp_path / "run.onnx"), 3
    onnxruntime.InferenceSession(get_export("int8"), options)
    operators = Counter(node.op_type for node in onnx.load(tmp_path / "run.onnx").graph.node)
    assert read_manifest(get_export("int8")).quantisation.float_layers == []
    assert (operators["QLinearConv"], operators["QLinearAdd"], operators["Conv"], operators["Relu"]) == (20, 8, 0, 0)
    assert operators["QuantizeLinear"] == 1


def test_calibration_sample_is_seeded_and_balanced_over_cameras_and_identities(split):
    clips = list(sample_stratified_clips(split.calibration, 128, clip_length=1, seed=3))
    assert (
        clips
        == list(sample_stratified_clips(split.calibration, 128, 1, seed=3))
        != list(sample_stratified_clips(split.calibration, 128, 1, seed=4))
    )
    assert Counter(clip.camera for clip in clips) == {"night": 64, "day1": 32, "day2": 32}
    assert len({clip.person for clip in clips}) == 64
    assert not {clip.person for clip in clips} & {item.person for item in split.evaluation_set.items}


@pytest.fixture(scope="module")
def source_with_outlier_channel(get_source):
    """A model with a huge bias in one channel of stage 0. Stage 1 ignores that channel, so only INT8 is affected."""
    graph, manifest = get_source().graph.clone(), get_source().reference.manifest
    producer, *consumers = (find_quantizable_layers(graph.graph, "tensorrt")[name] for name in OUTLIER_LAYERS)
    for value, index, fill_value in [
        (producer.inputs[2], 0, 2000),
        *((consumer.inputs[1], np.s_[:, 0], 0) for consumer in consumers),
    ]:
        array = value.const_value.numpy().copy()
        array[index] = fill_value
        value.const_value = ir.tensor(array, name=value.name)
    return ExportSource(Embedder(OnnxBackend(serialize_model_with_manifest(graph, manifest))), graph)


@pytest.mark.usefixtures("no_threshold_fit")
@pytest.mark.parametrize("target", ["cpu", "tensorrt"])
def test_outlier_channel_fails_full_int8_and_passes_with_mixed_precision(
    source_with_outlier_channel, split, tmp_path, target, monkeypatch
):
    path, options = tmp_path / "model.onnx", ExportOptions("int8", target, max_drop=2, calibration_crops=32)
    with monkeypatch.context() as patch:
        patch.setattr("edgereid_calibration.int8.mixed_precision._DRIFT_PER_MAP_POINT", np.inf)
        with pytest.raises(CheckError, match="Parity failed"):
            export_source(source_with_outlier_channel, path, options, split)
    quantization = export_source(source_with_outlier_channel, path, options, split).quantisation
    assert set() < set(quantization.float_layers) <= set(OUTLIER_LAYERS)
    assert 0.8 <= quantization.int8_share < 1
