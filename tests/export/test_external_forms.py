"""Tests the export of hand-written ONNX graphs against onnx's reference evaluator, run on one image at a time."""

import hashlib
import json
from dataclasses import replace

import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator
from support.engines import needs_rtx

from edgereid import EdgeReidError, Embedder, export
from edgereid.deploy.convention_check import check_input_convention
from edgereid.deploy.sources import open_source
from edgereid.evaluation.split import read_calibration_evaluation_split
from edgereid_runtime.arrays import compute_row_cosines

RNG = np.random.default_rng(0)
WEIGHTS = {
    "kernel": RNG.normal(size=(8, 3, 8, 8)) / 2000,
    "bias": RNG.normal(size=8) / 10,
    "matrix": RNG.normal(size=(64, 12)),
}
# Blocks of color, at very different brightness, so that any leak between images shows.
FRAMES = np.kron(RNG.random((9, 4, 2, 3)) * RNG.uniform(20, 255, (9, 1, 1, 1)), np.ones((8, 8, 1))).astype(np.uint8)
INTEL_FILE_NAME = "person-reidentification-retail-0267.onnx"

CONV = "map = Conv<strides=[8, 8], kernel_shape=[8, 8]>(x, kernel, bias)\n"
HEAD = "flat = Flatten(map)\n activated = Tanh(flat)\n y = MatMul(activated, matrix)\n"
DYNAMIC_INPUT = "float[N, 3, 32, 16] x"
BATCH_1_INPUT = "float[1, 3, 32, 16] x"


def save_onnx_from_text(path, inputs, body, outputs="float[N, 12] y", opset=13, weights=np.float32):
    model = onnx.parser.parse_model(
        f'<ir_version: 8, opset_import: ["": {opset}]> external ({inputs}) => ({outputs}) {{ {body} }}'
    )
    for name, array in WEIGHTS.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(array.astype(weights), name))
    onnx.save(model, path)
    return path


@pytest.fixture
def write_onnx_from_text(tmp_path):
    return lambda *arguments, **options: save_onnx_from_text(tmp_path / "external.onnx", *arguments, **options)


def embed_with_onnx_reference_evaluator(path, output="y", frames=FRAMES):
    model = onnx.load(path)
    (image,) = model.graph.input
    tensor = image.type.tensor_type
    images = frames.astype(onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type))
    if tensor.shape.dim[1].dim_value == 3:
        images = images.transpose(0, 3, 1, 2)
    evaluator = ReferenceEvaluator(model)
    return np.stack([evaluator.run([output], {image.name: row[None]})[0].ravel() for row in images]).astype(float)


def export_model(path, name="exported.onnx", **options):
    return export(path, path.with_name(name), **{"normalize": "none", "engine": False} | options)


def assert_embeddings_match(path, expected, min_cosine=0.9999):
    with Embedder(path) as embedder:
        for batch_size in (1, 2, 9):
            vectors = embedder.embed([[frame] for frame in FRAMES[:batch_size]], color="rgb")
            assert compute_row_cosines(vectors, expected[:batch_size]).min() > min_cosine


def collect_tensor_dtypes(path):
    graph = onnx.shape_inference.infer_shapes(onnx.load(path)).graph
    return {tensor.data_type for tensor in graph.initializer} | {
        value.type.tensor_type.elem_type for value in graph.value_info
    }


NHWC_TO_NCHW = "x = Transpose<perm=[0, 3, 1, 2]>(pixels)\n"
CENTERED_HEAD = "map = Sub(raw, mean)\n" + HEAD
RAW_CONV = CONV.replace("map", "raw")
GRAPHS = {
    "channels last": ("float[N, 32, 16, 3] pixels", NHWC_TO_NCHW + CONV + HEAD),
    "uint8": ("uint8[N, 3, 32, 16] bytes", "x = Cast<to=1>(bytes)\n" + CONV + HEAD),
    "uint8, moved before its cast": (
        "uint8[1, 32, 16, 3] pixels",
        "bytes = Transpose<perm=[0, 3, 1, 2]>(pixels)\n x = Cast<to=1>(bytes)\n" + CONV + HEAD,
    ),
    "a mean over the batch axis": (
        BATCH_1_INPUT,
        RAW_CONV + "mean = ReduceMean<axes=[0, 1, 2]>(raw)\n" + CENTERED_HEAD,
    ),
    "a mean over the batch axis, counted from the end": (
        BATCH_1_INPUT,
        RAW_CONV + "mean = ReduceMean<axes=[-4, -3]>(raw)\n" + CENTERED_HEAD,
    ),
    "a mean of everything": (BATCH_1_INPUT, RAW_CONV + "mean = ReduceMean<keepdims=0>(raw)\n" + CENTERED_HEAD),
    "a mean of everything, in a graph that claims any batch": (
        DYNAMIC_INPUT,
        RAW_CONV + "mean = ReduceMean(raw)\n" + CENTERED_HEAD,
    ),
    "one row, in a graph that claims any batch": (
        DYNAMIC_INPUT,
        CONV + "row = Constant<value=int64[2] {1, -1}>()\n flat = Reshape(map, row)\n y = MatMul(flat, matrix)",
    ),
    "a squeeze of every axis": (
        BATCH_1_INPUT,
        CONV + "pooled = GlobalAveragePool(map)\n y = Squeeze(pooled)",
        "float[8] y",
    ),
}


@pytest.mark.parametrize("graph_name", GRAPHS)
@pytest.mark.parametrize("color", ["rgb", "bgr"])
def test_adapted_graph_matches_reference_at_every_batch_size(write_onnx_from_text, graph_name, color):
    path = write_onnx_from_text(*GRAPHS[graph_name])
    expected = embed_with_onnx_reference_evaluator(path, frames=FRAMES if color == "rgb" else FRAMES[..., ::-1])
    assert_embeddings_match(export_model(path, color=color).path, expected)


@needs_rtx
@pytest.mark.slow
@pytest.mark.parametrize(
    "graph_name", ["uint8, moved before its cast", "a mean of everything", "a squeeze of every axis"]
)
def test_tensorrt_builds_adapted_graphs(write_onnx_from_text, graph_name):
    assert export_model(write_onnx_from_text(*GRAPHS[graph_name]), precision="fp16", engine=True).engine.path.is_file()


def test_uint8_arithmetic_exports_for_cpu_and_is_refused_for_tensorrt(write_onnx_from_text):
    body = "top = Constant<value=uint8 {128}>()\n low = Min(bytes, top)\n x = Cast<to=1>(low)\n" + CONV + HEAD
    path = write_onnx_from_text("uint8[N, 3, 32, 16] bytes", body)
    assert_embeddings_match(export_model(path, target="cpu").path, embed_with_onnx_reference_evaluator(path))
    with pytest.raises(EdgeReidError, match="takes uint8 that was not first cast"):
        export_model(path)


@pytest.mark.parametrize("opset", [6, 7, 9, 10, 21])
def test_old_and_new_opsets_are_converted(write_onnx_from_text, tmp_path, opset):
    expected = embed_with_onnx_reference_evaluator(
        save_onnx_from_text(tmp_path / "current.onnx", BATCH_1_INPUT, CONV + HEAD)
    )
    assert_embeddings_match(export_model(write_onnx_from_text(BATCH_1_INPUT, CONV + HEAD, opset=opset)).path, expected)


@pytest.mark.parametrize(("opset", "axes"), [(9, (2, 3)), (13, None), (18, (2, 3))])
def test_variance_norm_maps_constant_group_to_zero(write_onnx_from_text, tmp_path, opset, axes):
    relu = RAW_CONV + "map = Relu(raw)\n"
    maps = embed_with_onnx_reference_evaluator(
        save_onnx_from_text(tmp_path / "maps.onnx", BATCH_1_INPUT, relu, "float[1, 8, 4, 2] map"), "map"
    ).reshape(-1, 8, 8)
    assert not maps.std(axis=2).all()
    expected = (maps - maps.mean(axis=2, keepdims=True)) / (maps.std(axis=2, keepdims=True) + 1e-9)
    norm = f"normal = MeanVarianceNormalization{f'<axes={list(axes)}>' if axes else ''}(map)\n"
    path = write_onnx_from_text(
        BATCH_1_INPUT, relu + norm + "one = Constant<value=float {1}>()\n y = Add(normal, one)", "float[] y", opset
    )
    assert_embeddings_match(output_path := export_model(path).path, expected.reshape(9, -1) + 1)
    flat = [[np.full((32, 16, 3), level, np.uint8)] for level in range(0, 256, 15)]
    np.testing.assert_allclose(Embedder(output_path).embed(flat, color="rgb"), 1 / 8, atol=1e-4)


FP16_GRAPHS = {
    "throughout": ("float16[N, 3, 32, 16] x", CONV + HEAD, "float16[N, 12] y"),
    "inside": (
        "float[1, 3, 32, 16] full",
        "x = Cast<to=10>(full)\n" + CONV + HEAD.replace("y =", "half =") + "y = Cast<to=1>(half)",
    ),
}


@pytest.mark.parametrize("graph_name", FP16_GRAPHS)
@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_fp16_source_is_converted_to_requested_precision(write_onnx_from_text, graph_name, precision):
    path = write_onnx_from_text(*FP16_GRAPHS[graph_name], weights=np.float16)
    result = export_model(path, precision=precision)
    assert result.manifest.precision == precision
    assert (onnx.TensorProto.FLOAT16 in collect_tensor_dtypes(result.path)) == (precision == "fp16")
    assert_embeddings_match(result.path, embed_with_onnx_reference_evaluator(path))


def test_fp16_source_at_old_opset_is_converted(write_onnx_from_text):
    padded = RAW_CONV + "map = Pad<pads=[0, 0, 0, 0, 0, 0, 0, 0]>(raw)\n" + HEAD  # as PyTorch wrote before every pool
    expected = embed_with_onnx_reference_evaluator(write_onnx_from_text(*FP16_GRAPHS["throughout"], weights=np.float16))
    path = write_onnx_from_text("float16[1, 3, 32, 16] x", padded, "float16[1, 12] y", opset=9, weights=np.float16)
    assert_embeddings_match(export_model(path).path, expected)


def write_multi_output_model(write_onnx_from_text, vector, other):
    body = CONV + HEAD + f"{vector} = Neg(flat)\n {other} = Neg(y)"
    return write_onnx_from_text(
        DYNAMIC_INPUT, body, f"float[N, 12] {other}, float[N, 8, 4, 2] map, float[N, 64] {vector}"
    )


def test_unambiguous_embedding_output_is_selected(write_onnx_from_text):
    path = write_multi_output_model(write_onnx_from_text, "features", "logits")
    assert_embeddings_match(export_model(path).path, embed_with_onnx_reference_evaluator(path, "features"))


@pytest.mark.parametrize(
    "names", [("global_feat", "bn_feat"), ("features", "output"), ("output", "logits"), ("cls_embedding", "features")]
)
def test_ambiguous_output_requires_embedding_option_and_each_choice_has_own_space(
    cli, write_onnx_from_text, tmp_path, names
):
    path, output_path = write_multi_output_model(write_onnx_from_text, *names), tmp_path / "exported.onnx"
    arguments = "export", path, "--normalize", "none", "--target", "cpu", "-o", output_path
    error_message = cli(*arguments, expect=2).stderr
    assert all(word in error_message for word in (*names, "--embedding NAME"))
    assert "--embedding other is not an output" in cli(*arguments, "--embedding", "other", expect=2).stderr
    spaces = set()
    for name in names:
        spaces.add(json.loads(cli(*arguments, "--embedding", name, "--json").stdout)["space"])
        assert_embeddings_match(output_path, embed_with_onnx_reference_evaluator(path, name))
    assert len(spaces) == 2


def test_embedding_space_is_hash_of_file_and_input_convention(write_onnx_from_text):
    path = write_onnx_from_text(DYNAMIC_INPUT, CONV + HEAD)
    assert export_model(path).manifest.space == hashlib.sha256(path.read_bytes() + b"none rgb 32x16").hexdigest()[:16]


@pytest.mark.parametrize(
    ("inputs", "body", "reason"),
    [
        (f"{DYNAMIC_INPUT}, int64[N] cam_label", CONV + HEAD, "cam_label .* no camera id"),
        ("float[N, 4, 3, 32, 16] clip", "x = ReduceMean<axes=[1], keepdims=0>(clip)\n" + CONV + HEAD, "single color"),
        ("double[N, 3, 32, 16] wide", "x = Cast<to=1>(wide)\n" + CONV + HEAD, "float32, float16 or uint8"),
        (
            "float[4, 3, 32, 16] x",
            RAW_CONV + "mean = ReduceMean<axes=[0, 2]>(raw)\n" + CENTERED_HEAD,
            "mixes the images",
        ),
        (BATCH_1_INPUT, RAW_CONV + "mean = Softmax<axis=0>(raw)\n" + CENTERED_HEAD, "mixes the images"),
        (BATCH_1_INPUT, CONV + "flat = Flatten<axis=0>(map)\n y = MatMul(flat, matrix)", "hard-coded batch size"),
    ],
)
def test_unsupported_graph_is_refused_with_specific_reason(write_onnx_from_text, tmp_path, inputs, body, reason):
    with pytest.raises(EdgeReidError, match=reason):
        export_model(write_onnx_from_text(inputs, body))
    assert not (tmp_path / "exported.onnx").exists()


@pytest.mark.parametrize("inputs", [DYNAMIC_INPUT, BATCH_1_INPUT])
@pytest.mark.parametrize(
    ("opset", "node"),
    [(15, "map, m, v = BatchNormalization<training_mode=1>"), (13, "map, m, v, sm, sv = BatchNormalization")],
)
def test_batch_norm_in_training_mode_is_refused(write_onnx_from_text, tmp_path, inputs, opset, node):
    statistics = {"scale": 1, "shift": 0.1, "mean": 0.2, "variance": 2}
    body = "".join(f"{name} = Constant<value=float[8] {{{f'{x},' * 7}{x}}}>()\n" for name, x in statistics.items())
    body += CONV.replace("map =", "raw =") + f"{node}(raw, scale, shift, mean, variance)\n" + HEAD
    with pytest.raises(EdgeReidError, match=r"BatchNormalization in training mode.*eval\(\)"):
        export_model(write_onnx_from_text(inputs, body, opset=opset))
    assert not (tmp_path / "exported.onnx").exists()


@pytest.mark.parametrize(
    "neck",
    [
        "y, m, v = BatchNormalization<training_mode=1>(features, ones, zeros, zeros, ones)",
        "batch_mean = ReduceMean<axes=[0]>(features)\n y = Sub(features, batch_mean)",
    ],
    ids=["batch norm", "mean subtraction"],
)
def test_batch_dependent_model_is_rejected_even_if_single_image_output_is_zero(write_onnx_from_text, neck):
    body = "".join(
        f"{name} = Constant<value=float[12] {{{f'{x},' * 11}{x}}}>()\n" for name, x in (("zeros", 0), ("ones", 1))
    )
    with pytest.raises(EdgeReidError, match=r"depend on.*eval\(\)"):
        export_model(
            write_onnx_from_text(DYNAMIC_INPUT, body + CONV + HEAD.replace("y =", "features =") + neck, opset=15)
        )


@pytest.mark.parametrize("node", ['ATen<operator="mish">', 'org.pytorch.aten.ATen<operator="mish">', "aten.mish"])
def test_aten_operator_error_suggests_operator_export_type(write_onnx_from_text, node):
    with pytest.raises(EdgeReidError, match=r"ATen operator 'mish'.*operator_export_type"):
        export_model(write_onnx_from_text(DYNAMIC_INPUT, CONV + HEAD.replace("Tanh", node)))


def test_prequantized_layers_are_reported(cli, write_onnx_from_text, tmp_path):
    rounding = "step = Constant<value=float {2}>()\n q = QuantizeLinear(full, step)\n x = DequantizeLinear(q, step)\n"
    path, output_path = (
        write_onnx_from_text("float[N, 3, 32, 16] full", rounding + CONV + HEAD),
        tmp_path / "exported.onnx",
    )
    assert (
        "has layers in INT8" in cli("export", path, "--normalize", "none", "--target", "cpu", "-o", output_path).stderr
    )


def test_normalization_is_refused_for_uint8_input(write_onnx_from_text):
    with pytest.raises(EdgeReidError, match="takes uint8 pixels"):
        export_model(write_onnx_from_text(*GRAPHS["uint8"]), normalize="imagenet")


@pytest.mark.slow
@pytest.mark.parametrize("source_precision", ["fp32", "fp16"])
def test_reexport_keeps_embedding_space_at_every_precision_and_rejects_int8_source(
    write_onnx_from_text, dataset_directory, source_precision
):
    path = write_onnx_from_text(DYNAMIC_INPUT, CONV + HEAD)
    earlier = export_model(path, precision=source_precision)
    for precision, min_cosine in (("fp32", 0.9999), ("fp16", 0.999), ("int8", 0.98)):
        reexported = export_model(
            earlier.path, "reexported.onnx", normalize=None, precision=precision, data=dataset_directory, max_drop=10
        )
        assert (reexported.manifest.space, reexported.manifest.precision) == (earlier.manifest.space, precision)
        assert (onnx.TensorProto.FLOAT16 in collect_tensor_dtypes(reexported.path)) == (precision != "fp32")
        assert_embeddings_match(reexported.path, embed_with_onnx_reference_evaluator(path), min_cosine)
    with pytest.raises(EdgeReidError, match="irreversibly quantized"):
        export_model(reexported.path, normalize=None)


@pytest.mark.slow
def test_reexport_keeps_projection_and_refuses_second_projection(write_onnx_from_text, dataset_directory):
    options = {"normalize": None, "data": dataset_directory, "max_drop": 50}
    projected = export_model(
        export_model(write_onnx_from_text(DYNAMIC_INPUT, CONV + HEAD)).path, "projected.onnx", dim=8, **options
    )
    reexported = export_model(projected.path, "reexported.onnx", precision="fp16", **options)
    assert reexported.manifest.space == projected.manifest.space
    assert_embeddings_match(reexported.path, Embedder(projected.path).embed([[frame] for frame in FRAMES], color="rgb"))
    with pytest.raises(EdgeReidError, match="an export with a projection"):
        export_model(projected.path, "reexported.onnx", dim=4, **options)


@pytest.mark.slow
def test_catalog_model_is_recognized_by_hash(cli, get_real_data, tmp_path):
    (path := tmp_path / "renamed.onnx").write_bytes((get_real_data("models") / INTEL_FILE_NAME).read_bytes())
    arguments = "export", path, "--fp16", "--target", "cpu", "-o", tmp_path / "exported.onnx"
    assert "external, intel-0287" in cli(*arguments).stdout
    assert "which expects --normalize none and not" in cli(*arguments, "--normalize", "unit", expect=2).stderr


@pytest.mark.slow
def test_catalog_convention_passes_check_on_real_data(get_real_data):
    model = open_source(get_real_data("models") / INTEL_FILE_NAME).reference.backend
    evaluation_set = read_calibration_evaluation_split(get_real_data("ward")).evaluation_set
    middle_frames = [tracklet.get_clip(len(tracklet) // 2, 1) for tracklet in evaluation_set.items]
    assert check_input_convention(model, replace(evaluation_set, items=middle_frames)) == ""


def test_reexport_keeps_unchecked_convention_notice(write_onnx_from_text, tmp_path):
    first = export_model(write_onnx_from_text(DYNAMIC_INPUT, CONV + HEAD)).path
    reexported = export(first, tmp_path / "reexported.onnx", target="cpu")
    assert "convention is unchecked" in reexported.manifest.parity.reason
