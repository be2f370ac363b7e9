"""The parity check of `export` and `verify`: correct models pass, and corrupted ones are rejected."""

import json
import sys
from dataclasses import replace

import msgspec
import numpy as np
import onnx_ir as ir
import pytest
from PIL import Image

from edgereid import CheckError, EdgeReidError, Embedder, Gallery
from edgereid.data.dataset import Tracklet
from edgereid.deploy.export import export_source
from edgereid.deploy.options import ExportOptions
from edgereid.deploy.sources import open_source
from edgereid.evaluation.evaluation_set import EvaluationSet
from edgereid_calibration.projection import decode_projection_matrix
from edgereid_export.onnx.serialization import serialize_model_with_manifest
from edgereid_runtime.arrays import compute_row_cosines, l2_normalize
from edgereid_runtime.formats.onnx_structure import read_manifest


@pytest.fixture(scope="module")
def small_unlabeled_split(split):
    """The split with 6 test identities instead of 20, and without labels."""
    return replace(split, evaluation_set=EvaluationSet(split.evaluation_set.items[:18], {}), labeled_tracklets=[])


@pytest.fixture(scope="module")
def untrained_export_path(stored_model, tmp_path_factory):
    """The stored model, whose weights are random, without its match threshold."""
    path = tmp_path_factory.mktemp("untrained") / "untrained.onnx"
    manifest = msgspec.structs.replace(read_manifest(stored_model), threshold=None)
    path.write_bytes(serialize_model_with_manifest(ir.load(stored_model), manifest))
    return path


def modify_initializer(value, transform):
    array = value.const_value.numpy()
    value.const_value = ir.tensor(
        np.ascontiguousarray(transform(array), array.dtype).reshape(array.shape), name=value.name
    )


def find_nodes(model, operator):
    return [node for node in model.graph if node.op_type == operator]


def shuffle_weights_of_one_conv(model):
    modify_initializer(find_nodes(model, "Conv")[6].inputs[1], np.random.default_rng(0).permutation)


def swap_color_channels(model):
    modify_initializer(find_nodes(model, "Conv")[0].inputs[1], lambda weights: weights[:, ::-1])


def make_output_constant(model):
    modify_initializer(find_nodes(model, "BatchNormalization")[0].inputs[1], np.zeros_like)


def make_output_nearly_constant(model):
    modify_initializer(find_nodes(model, "BatchNormalization")[0].inputs[2], lambda shift: shift + 10)


def make_output_nan(model):
    modify_initializer(find_nodes(model, "BatchNormalization")[0].inputs[1], lambda scale: scale * np.nan)


def insert_infrared_darkening_nodes(model):
    """Halves the brightness of monochrome frames, and leaves all other frames unchanged."""
    pixels, tape = find_nodes(model, "Sub")[0].inputs[0], ir.tape.Tape(model.graph)

    def add_constant(name, value):
        return tape.initializer(ir.tensor(np.array(value)), name)

    chroma = tape.op("MatMul", [pixels, add_constant("red_minus_blue", np.float32([[1], [0], [-1]]))])
    is_monochrome = tape.op(
        "Less", [tape.op("ReduceL1", [chroma, add_constant("pixel_axes", [1, 2])]), add_constant("one", np.float32(1))]
    )
    gain = tape.op("Where", [is_monochrome, add_constant("dim", np.float32(0.5)), add_constant("same", np.float32(1))])
    find_nodes(model, "Sub")[0].replace_input_with(0, tape.op("Mul", [pixels, gain]))
    model.graph.sort()


def rescale_weights_to_overflow_fp16(model):
    """Scales one layer up and the next down. Outputs are unchanged in FP32, and in FP16 as a CPU simulates it."""
    first, second = find_nodes(model, "Conv")[1:3]
    for value, factor in ((first.inputs[1], 2.0**14), (first.inputs[2], 2.0**14), (second.inputs[1], 2.0**-14)):
        modify_initializer(value, lambda array, factor=factor: array.astype(np.float32) * factor)


@pytest.mark.parametrize(
    ("corrupt", "precision", "message"),
    [
        (shuffle_weights_of_one_conv, "fp32", "mean cosine|barely differ"),
        (swap_color_channels, "fp32", "mean cosine"),
        (make_output_constant, "fp32", "barely differ"),
        (make_output_nan, "fp32", "non-finite"),
        (insert_infrared_darkening_nodes, "fp32", "on infrared"),
        (swap_color_channels, "int8", "mean cosine"),
        (insert_infrared_darkening_nodes, "int8", "on infrared"),
        (make_output_nearly_constant, "int8", "barely differ"),
        (rescale_weights_to_overflow_fp16, "fp16", "FP16 would overflow: tensor backbone.stages.0.1.conv1 "),
    ],
)
def test_corrupted_model_is_rejected_and_existing_files_are_unchanged(
    get_source, small_unlabeled_split, tmp_path, corrupt, precision, message
):
    source = replace(get_source(), graph=get_source().graph.clone())  # shares the cache of reference vectors
    corrupt(source.graph)
    existing_files = {tmp_path / name: name for name in ("model.onnx", "model.plan")}
    for path, text in existing_files.items():
        path.write_text(text)
    options = ExportOptions(precision, "cpu", calibration_crops=32)
    with pytest.raises(CheckError, match=message):
        export_source(source, tmp_path / "model.onnx", options, small_unlabeled_split)
    assert {path: path.read_text() for path in tmp_path.iterdir()} == existing_files


def enlarge_quantization_scales(model):
    for node in find_nodes(model, "QuantizeLinear"):
        modify_initializer(node.inputs[1], lambda scale: 30 * scale)


@pytest.mark.parametrize(
    ("precision_and_target", "corrupt", "message"),
    [
        (("int8", "tensorrt"), enlarge_quantization_scales, "Parity failed"),
        (("fp16", "tensorrt"), rescale_weights_to_overflow_fp16, "overflow"),
    ],
)
def test_verify_fails_corrupted_file(
    cli, get_export, dataset_directory, tmp_path, precision_and_target, corrupt, message
):
    model = ir.load(get_export(*precision_and_target))
    corrupt(model)
    ir.save(model, path := tmp_path / "model.onnx")
    data = dataset_directory / "test" / "person64"
    result = cli("verify", path, "--against", get_export(), "--data", data, "--no-self-test", expect=1)
    assert message in result.stderr


@pytest.mark.parametrize("model", ["hcstnet", "cet"])
def test_exports_match_pytorch_in_every_precision(get_export, model):
    assert read_manifest(get_export(model=model)).parity.lowest_cosine >= 0.99999
    assert read_manifest(get_export("fp16", "tensorrt", model)).parity.lowest_cosine >= 0.999
    for target in ("cpu", "tensorrt"):
        assert read_manifest(get_export("int8", target, model)).parity.mean_cosine >= 0.99


def test_graph_has_documented_interface_and_no_local_paths(get_export):
    model = ir.load(get_export("fp16", "tensorrt"))
    values = [*model.graph.inputs, *model.graph.outputs]
    assert {value.name: (value.dtype.name, *value.shape[1:]) for value in values} == {
        "frames": ("UINT8", 48, 32, 3),
        "past": ("FLOAT", 1024),
        "windows": ("INT32", 8),
        "embedding": ("FLOAT", 1024),
        "tokens": ("FLOAT", 1024),
    }
    assert all(value.shape.is_dynamic(0) for value in values)
    assert (model.ir_version, model.opset_imports) == (9, {"": 19})
    assert b"site-packages" not in get_export("fp16", "tensorrt").read_bytes()
    single_image_graph = ir.load(get_export(model="cet")).graph
    assert [value.name for value in (*single_image_graph.inputs, *single_image_graph.outputs)] == [
        "frames",
        "embedding",
    ]


def test_untrained_model_gets_unproved_parity_verdict_and_no_threshold(
    cli, untrained_export_path, dataset_directory, tmp_path
):
    result = cli(
        "export", untrained_export_path, "--data", dataset_directory, "--target", "cpu", "-o", tmp_path / "a.onnx"
    )
    assert "unproved: nothing shows that the model identifies people" in result.stdout
    assert "No match threshold was fitted" in result.stderr
    assert Embedder(tmp_path / "a.onnx").manifest.threshold is None


def test_int8_requires_data_and_accepts_unlabeled_directory(cli, untrained_export_path, crops, tmp_path):
    arguments = "export", untrained_export_path, "--int8", "--target", "cpu", "-o", tmp_path / "model.onnx", "--json"
    assert "--int8 is calibrated on real crops. Pass --data" in cli(*arguments, expect=2).stderr
    for index, crop in enumerate(crops[:100]):
        Image.fromarray(crop).save(tmp_path / f"crop {index}.png")
    result = json.loads(cli(*arguments, "--data", tmp_path).stdout)
    assert (result["parity"]["data"], result["parity"]["sequences"]) == ("unlabelled", 21 + 10)
    assert result["threshold"] is None
    assert result["speed_ratio"] > 0


@pytest.mark.parametrize(("speed_ratio", "is_slower"), [(0.9, True), (1.1, False)])
def test_summary_reports_precision_slower_than_fp32(cli, stored_model, tmp_path, monkeypatch, speed_ratio, is_slower):
    monkeypatch.setattr("edgereid.deploy.export.measure_speed_ratio", lambda *_: speed_ratio)
    summary = cli("export", stored_model, "--fp16", "--target", "cpu", "-o", tmp_path / "model.onnx").stdout
    assert ("slower" in summary) == is_slower


def test_calibration_and_projection_read_no_test_identity(stored_model, split, tmp_path, monkeypatch):
    labels_read, read_crop = set(), Tracklet.read_crop
    monkeypatch.setattr(
        Tracklet, "read_crop", lambda self, index: labels_read.add(self.person) or read_crop(self, index)
    )
    monkeypatch.setattr("edgereid.deploy.export.compare_models", lambda *_: sys.exit())  # calibration precedes it
    options = ExportOptions("int8", "cpu", dim=8, calibration_crops=16)
    with pytest.raises(SystemExit):
        export_source(open_source(stored_model), tmp_path / "model.onnx", options, split)
    assert labels_read
    assert labels_read.isdisjoint(item.person for item in split.evaluation_set.items)


def test_dim_option_creates_new_embedding_space_and_like_option_reuses_it(
    cli, get_source, split, get_export, embedder, dataset_directory, crops, tmp_path, monkeypatch
):
    monkeypatch.setattr("edgereid.deploy.match_threshold._RELIT_CLIP_COUNT", 15)  # for speed
    projected_path, like_path = tmp_path / "projected.onnx", tmp_path / "like.onnx"
    # In 40 dimensions, this model yields a usable threshold only on visible-light tracklets of training identities.
    split = replace(split, labeled_tracklets=[item for item in split.calibration[:60] if not item.infrared])
    manifest = export_source(get_source(), projected_path, ExportOptions(target="cpu", dim=40, max_drop=20), split)
    assert manifest.embedding_width == 40
    assert manifest.space != embedder.manifest.space
    projected, matrix = Embedder(projected_path), decode_projection_matrix(manifest.projection, 1024)
    expected = l2_normalize(embedder.embed([crops[:8]], color="rgb") @ matrix)
    assert compute_row_cosines(projected.embed([crops[:8]], color="rgb"), expected) > 0.99999

    arguments = "--against", get_export(), "--data", dataset_directory, "--json", "--max-drop", 20
    parity = json.loads(cli("verify", projected_path, *arguments).stdout)
    assert parity["lowest_cosine"] > 0.99999
    full_width_map = embedder.manifest.parity.accuracy["all"].map.model
    assert parity["accuracy"]["all"]["map"]["reference"] == pytest.approx(full_width_map)

    Gallery(tmp_path / "people.db", projected).add("known", expected)
    export_source(get_source(), like_path, ExportOptions("fp16", like=projected_path))
    reexported = Embedder(like_path)
    vectors = reexported.embed([crops[:8]], color="rgb")
    assert Gallery(tmp_path / "people.db", reexported).search(vectors)[0][0].name == "known"


def test_projection_with_excessive_map_drop_is_rejected(stored_model, split, tmp_path):
    with pytest.raises(CheckError, match=r"mAP \(all\) drops"):
        export_source(open_source(stored_model), tmp_path / "model.onnx", ExportOptions(dim=2), split)


@pytest.mark.parametrize(
    ("dim", "message"),
    [(16, "`dim=16` needs 64 training samples"), (24, "`dim=24` must be less than the model's embedding width, 24")],
)
def test_dim_too_large_for_data_or_model_is_rejected(stored_model, split, tmp_path, dim, message):
    split = replace(split, calibration=split.calibration[:6])
    with pytest.raises(EdgeReidError, match=message):
        export_source(open_source(stored_model), tmp_path / "model.onnx", ExportOptions(dim=dim), split)


def test_like_option_rejects_export_of_different_weights(stored_model, get_export, tmp_path):
    with pytest.raises(EdgeReidError, match="other weights"):
        export_source(open_source(stored_model), tmp_path / "model.onnx", ExportOptions(like=get_export()))
