"""DeepStream exports, parsed and preprocessed as its source and documentation specify. DeepStream is not run."""

import configparser
import shutil
from pathlib import Path

import cv2
import numpy as np
import onnx_ir as ir
import pytest
import yaml
from msgspec.structs import replace
from support.engines import install_fake_gpu, needs_rtx

import edgereid
from edgereid import CheckError, EdgeReidError, Embedder
from edgereid.deploy import export as export_module
from edgereid_export.deepstream import render_deepstream_configs
from edgereid_runtime.arrays import compute_row_cosines
from edgereid_runtime.backends.onnx_runtime import load_onnx_runtime
from edgereid_runtime.formats.onnx_structure import read_manifest

ULTRALYTICS_EXPORT = Path(__file__).parents[2] / "released" / "a44a20e" / "ultralytics.onnx"


@pytest.fixture(autouse=True)
def empty_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def unlabeled_crops_directory(crops, tmp_path_factory):
    directory = tmp_path_factory.mktemp("crops")
    for index, crop in enumerate(crops):
        cv2.imwrite(str(directory / f"{index:03}.png"), crop[..., ::-1])
    return directory


def read_yaml(path):
    return yaml.safe_load(Path(path).read_text("utf-8"))


def read_nvinfer_properties(path):
    parser = configparser.ConfigParser(interpolation=None, delimiters="=", comment_prefixes="#")
    parser.read(path, "utf-8")
    return parser["property"]


def run_onnx_runtime(path, nchw_images):
    """Runs a file with one input and one output on ONNX Runtime's default settings, without its manifest."""
    session = load_onnx_runtime().InferenceSession(path, providers=["CPUExecutionProvider"])
    (source,), (_,) = session.get_inputs(), session.get_outputs()
    assert source.type == "tensor(float)"
    assert source.shape[1:] == list(nchw_images.shape[1:])
    return session.run(None, {source.name: nchw_images.astype(np.float32)})[0]


def embed_with_deepstream_preprocessing(path, crops, dims, is_bgr, offsets, scale):
    _, height, width = dims
    pixels = np.stack([cv2.resize(crop[..., ::-1] if is_bgr else crop, (width, height)) for crop in crops])
    return run_onnx_runtime(path, (scale * (pixels - np.array(offsets))).transpose(0, 3, 1, 2))


def embed_stills(embedder, crops):
    return embedder.embed([[crop] for crop in crops], color="rgb")


def read_file_contents_by_name(directory="."):
    return {path.name: path.read_bytes() for path in Path(directory).iterdir() if path.is_file()}


@needs_rtx
@pytest.mark.parametrize(("precision", "min_cosine"), [("fp32", 0.99999), ("fp16", 0.999), ("int8", 0.98)])
def test_deepstream_preprocessing_reproduces_embeddings(
    get_export, stored_model, crops, unlabeled_crops_directory, precision, min_cosine
):
    source = get_export() if precision == "fp16" else stored_model  # engine builds are slow, so only one is full-size
    result = edgereid.export(
        source,
        pipeline="deepstream",
        precision=precision,
        data=unlabeled_crops_directory,
        calibration_crops=32,
        max_drop=10,
    )
    expected = embed_stills(Embedder(source), crops[:20])

    tracker = read_yaml("deepstream.tracker.yml")["ReID"]
    assert (tracker["inputOrder"], tracker["keepAspc"], tracker["networkMode"]) == (0, 0, 0)
    preprocessing = (tracker[key] for key in ("inferDims", "colorFormat", "offsets", "netScaleFactor"))
    vectors = embed_with_deepstream_preprocessing(tracker["onnxFile"], crops[:20], *preprocessing)
    assert vectors.shape == (20, tracker["reidFeatureSize"])
    assert compute_row_cosines(vectors, expected).mean() > min_cosine

    nvinfer_config = read_nvinfer_properties("deepstream.nvinfer.txt")
    keys = "maintain-aspect-ratio", "scaling-filter", "network-mode", "strongly-typed"
    assert [nvinfer_config.getint(key) for key in keys] == [0, 1, 0, 1]
    nvinfer_vectors = embed_with_deepstream_preprocessing(
        nvinfer_config["onnx-file"],
        crops[:20],
        map(int, nvinfer_config["infer-dims"].split(";")),
        nvinfer_config.getint("model-color-format"),
        [float(offset) for offset in nvinfer_config["offsets"].split(";")],
        nvinfer_config.getfloat("net-scale-factor"),
    )
    np.testing.assert_array_equal(nvinfer_vectors, vectors)

    assert result.engine.path == Path(tracker["modelEngineFile"]) == Path(nvinfer_config["model-engine-file"])
    assert result.engine.max_batch == tracker["batchSize"] == nvinfer_config.getint("batch-size")


@pytest.mark.parametrize(("width", "history_size"), [(16, 100), (256, 100), (512, 50), (8192, 3), (25600, 1)])
def test_tracker_feature_gallery_fits_in_memory_of_nvidias_model(width, history_size):
    manifest = replace(read_manifest(ULTRALYTICS_EXPORT), pipeline="deepstream", embedding_width=width)
    tracker = yaml.safe_load(render_deepstream_configs(Path("a.onnx"), manifest)[Path("a.tracker.yml")])["ReID"]
    # As ReIDFeatureGallery::initialize allocates it, for NVIDIA's 150 targets per stream.
    assert tracker["reidHistorySize"] * 150 * tracker["reidFeatureSize"] * 4 <= 15_360_000
    assert tracker["reidHistorySize"] == history_size


def test_tracker_history_size_stays_positive_for_widest_embedding():
    manifest = replace(read_manifest(ULTRALYTICS_EXPORT), pipeline="deepstream", embedding_width=2**20)
    assert "reidHistorySize: 1\n" in render_deepstream_configs(Path("a.onnx"), manifest)[Path("a.tracker.yml")]


def test_removed_ultralytics_target_gives_migration_hint_and_old_export_still_loads(cli):
    message = cli("export", "missing.onnx", "--for", "ultralytics", expect=2).stderr
    assert "--for ultralytics was removed" in message
    assert "Recognizer" in message
    with pytest.raises(EdgeReidError, match=r"removed.*recognize_ultralytics\.py"):
        edgereid.export("missing.onnx", pipeline="ultralytics")
    assert "ultralytics" not in cli("export", "--help").stdout
    assert Embedder(ULTRALYTICS_EXPORT).manifest.pipeline == "ultralytics"


def test_cli_and_embedder_accept_deepstream_export(cli, stored_model, crops, monkeypatch):
    embedder = Embedder(stored_model)
    install_fake_gpu(monkeypatch)
    assert "To measure the mAP change, pass --data" in cli("export", stored_model, "--for", "deepstream").stderr
    assert "deepstream: float RGB" in cli("info", "deepstream.onnx").stdout
    for file in ("deepstream.onnx", "deepstream.plan"):
        assert (
            compute_row_cosines(embed_stills(Embedder(file), crops[:5]), embed_stills(embedder, crops[:5])).min()
            > 0.99999
        )
    assert edgereid.verify("deepstream.plan", stored_model).lowest_cosine > 0.99999
    # The sequence model's threshold was fitted on whole windows.
    assert embedder.manifest.threshold
    assert read_manifest(Path("deepstream.onnx")).threshold is None
    assert "Export from the original model" in cli("export", "deepstream.onnx", expect=2).stderr


def test_reported_sequence_and_single_frame_map_match_evaluate(stored_model, dataset_directory, no_threshold_fit):
    result = edgereid.export(stored_model, pipeline="deepstream", data=dataset_directory, engine=False)
    cost = result.single_frame_cost.map
    sequence_map, single_frame_map = (
        edgereid.evaluate(path, dataset_directory).map for path in (stored_model, result.path)
    )
    assert sequence_map != single_frame_map
    tolerance = min(0.01, abs(sequence_map - single_frame_map) / 3)  # small enough to distinguish the two scores
    assert (cost.reference, cost.model) == pytest.approx((sequence_map, single_frame_map), abs=tolerance)


def test_like_option_keeps_projection_in_deepstream_export(stored_model, unlabeled_crops_directory, crops):
    projected = edgereid.export(stored_model, dim=16, data=unlabeled_crops_directory, max_drop=20, target="cpu")
    result = edgereid.export(stored_model, pipeline="deepstream", like=projected.path, engine=False)
    assert result.manifest.space == projected.manifest.space
    assert read_yaml("deepstream.tracker.yml")["ReID"]["reidFeatureSize"] == 16
    assert (
        compute_row_cosines(*(embed_stills(Embedder(export.path), crops[:5]) for export in (projected, result))).min()
        > 0.99999
    )


def test_parity_check_covers_converted_graph_and_failure_writes_nothing(stored_model, monkeypatch):
    convert_to_float_input = export_module.convert_to_float_input

    def convert_with_incorrect_scale(graph, manifest):
        convert_to_float_input(graph, manifest)
        graph.graph.initializers["pixel_range"].const_value = ir.tensor(np.array(128, np.float32))

    monkeypatch.setattr(export_module, "convert_to_float_input", convert_with_incorrect_scale)
    with pytest.raises(CheckError, match="mean cosine"):
        edgereid.export(stored_model, pipeline="deepstream")
    assert not read_file_contents_by_name()


def test_existing_model_and_edited_config_are_backed_up(stored_model):
    def export_model(**arguments):
        return edgereid.export(stored_model, "model.onnx", pipeline="deepstream", engine=False, **arguments)

    shutil.copy(stored_model, "model.onnx")
    Path("model.nvinfer.txt").write_text("edited")
    Path("model.tracker.yml").mkdir()
    before = read_file_contents_by_name()
    with pytest.raises(EdgeReidError, match="is a directory"):
        export_model()
    assert read_file_contents_by_name() == before

    Path("model.tracker.yml").rmdir()
    export_model()
    first = read_file_contents_by_name()
    assert (first["model.1.onnx"], first["model.nvinfer.1.txt"]) == (before["model.onnx"], b"edited")
    export_model()
    Path("model.nvinfer.txt").write_text("edited again")
    export_model(overwrite=True)
    assert read_file_contents_by_name().keys() == first.keys()
    assert read_file_contents_by_name()["model.nvinfer.txt"] == first["model.nvinfer.txt"]


@pytest.mark.parametrize("stem", ['a: "b" #c', " [x]; y=%z", "*true", "Tür 門 🚪", "back\\n", "v1.2"])
def test_special_characters_in_file_name_are_escaped_in_configs(stored_model, stem):
    model = Path(f"{stem}.onnx")
    for path, text in render_deepstream_configs(
        model, replace(read_manifest(stored_model), pipeline="deepstream")
    ).items():
        path.write_text(text, "utf-8")
    tracker = read_yaml(f"{stem}.tracker.yml")["ReID"]
    assert (Path(tracker["onnxFile"]), Path(tracker["modelEngineFile"])) == (model, Path(f"{stem}.plan"))
    assert read_nvinfer_properties(f"{stem}.nvinfer.txt")["onnx-file"] == f"./{model}".replace("\\", "\\\\")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--for", "deepstream", "-o", "a\nnetwork-mode=1.onnx"], "not plain text"),
        (["--for", "deepstream", "-o", "a\u2028b.onnx"], "not plain text"),
        (["--for", "deepstream", "--target", "cpu"], "--for deepstream runs on TensorRT. Omit --target cpu"),
        (["--for", "boxmot"], "--for cannot be 'boxmot'"),
    ],
)
def test_invalid_arguments_are_rejected_before_model_is_read(cli, arguments, message):
    assert message in cli("export", "missing.onnx", *arguments, expect=2).stderr
