"""Exporting, verifying and building detectors: small graphs of each third-party form, and the real YOLOX-nano."""

import json
import logging
from functools import partial
from pathlib import Path

import cv2
import numpy as np
import onnx
import onnxruntime
import pytest
from support import detectors
from support.detectors import GREEN, RED, draw_cells, write_ultralytics, write_yolox
from support.engines import install_fake_gpu, needs_no_gpu, needs_rtx
from support.videos import write_video

import edgereid
from edgereid import CheckError, Detector, EdgeReidError
from edgereid_export.detection.model import ExternalDetector

PETS_VIDEO = Path("/usr/share/doc/opencv-doc/examples/data/vtest.avi")
FRAME = draw_cells(180, 256, [(128, 64, 64, RED), (0, 64, 64, GREEN)])
EXPECTED_BOXES = [[128, 32, 192, 160]]
export = partial(edgereid.export, engine=False)


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def video():
    """32 frames of 128 x 96, with four red cells each."""
    cells = [[(left, index % 3 * 32, 32, RED) for left in range(0, 128, 32)] for index in range(32)]
    return write_video("door.avi", [draw_cells(96, 128, frame_cells) for frame_cells in cells])


def detect_boxes(path):
    with Detector(path, threads=1) as detector:
        return np.array([detections.boxes for detections in detector.detect_batch([FRAME] * 3, color="rgb")])


def flatten_as_attention_does(builder, features):
    return builder.add_node("Reshape", builder.add_node("Reshape", features, [1, 1, 2, 16]), [1, 2, 4, 4])


def resize_to_constant_size(builder, features):
    return builder.add_node("Resize", features, None, None, [1, 2, 4, 4])


def add_position_table(builder, features):
    return builder.add_node("Add", features, np.full((1, 2, 4, 4), 1e-3))


@pytest.mark.parametrize(
    "write_source",
    [
        write_yolox,
        partial(write_yolox, decodes=True),
        write_ultralytics,
        partial(write_ultralytics, end_to_end=True),
        partial(write_ultralytics, dynamic=True),
        partial(write_ultralytics, transform=flatten_as_attention_does),
        partial(write_ultralytics, transform=resize_to_constant_size),
    ],
    ids=["yolox", "decoded yolox", "dense", "end to end", "dynamic", "attention", "resize"],
)
def test_each_form_exports_person_class_at_frame_aspect_ratio(write_source):
    result = export(write_source(Path("theirs.onnx")), frame_size=(180, 256))
    assert (result.path, result.manifest.height, result.manifest.width) == (Path("detector.onnx"), 96, 128)
    np.testing.assert_allclose(detect_boxes(result.path), [EXPECTED_BOXES] * 3, atol=1e-3)
    session = onnxruntime.InferenceSession(result.path)
    signature = [(value.type, value.shape) for value in session.get_inputs() + session.get_outputs()]
    assert signature == [("tensor(uint8)", ["N", 96, 128, 3]), ("tensor(float)", ["N", 252, 5])]


def test_graph_that_is_fixed_to_its_size_keeps_it_with_notice(caplog):
    with caplog.at_level(logging.INFO, "edgereid"):
        result = export(write_ultralytics(Path("theirs.onnx"), transform=add_position_table), frame_size=(180, 256))
    assert "keeps its own, 128 x 128" in caplog.text
    np.testing.assert_allclose(detect_boxes(result.path), [EXPECTED_BOXES] * 3, atol=1e-3)


@pytest.mark.parametrize(("precision", "target"), [("fp16", "tensorrt"), ("int8", "tensorrt"), ("int8", "cpu")])
def test_reduced_precision_keeps_boxes_and_passes_verify(video, precision, target):
    source = write_yolox(Path("theirs.onnx"))
    result = export(source, precision=precision, target=target, data=video, strict=True)
    manifest = result.manifest
    assert (result.speed_ratio is not None) == (target == "cpu")
    assert (manifest.height, manifest.width, manifest.parity.frames, manifest.parity.boxes) == (96, 128, 16, 64)
    weight_types = {weights.data_type for weights in onnx.load("detector.onnx").graph.initializer}
    assert {"fp16": onnx.TensorProto.FLOAT16, "int8": onnx.TensorProto.INT8}[precision] in weight_types
    np.testing.assert_allclose(detect_boxes("detector.onnx"), [EXPECTED_BOXES] * 3, atol=1)
    assert edgereid.verify("detector.onnx", source, video) == manifest.parity


def test_int8_keeps_sensitive_layers_in_floating_point(video, monkeypatch):
    monkeypatch.setattr("edgereid.deploy.detector_export._MAX_INT8_DRIFT", 0)
    quantization = export(write_yolox(Path("theirs.onnx")), precision="int8", data=video).manifest.quantisation
    assert quantization.float_layers[0] == max(quantization.sensitivity, key=quantization.sensitivity.get)
    assert 0.5 <= quantization.int8_share < 1


def test_fp16_export_of_export_decodes_boxes_in_fp32():
    export(export(write_ultralytics(Path("theirs.onnx"), end_to_end=True)).path, "half.onnx", precision="fp16")
    graph = onnx.shape_inference.infer_shapes(onnx.load("half.onnx")).graph
    dtypes = {value.name: value.type.tensor_type.elem_type for value in graph.value_info}
    for operator, dtype in [("Conv", onnx.TensorProto.FLOAT16), ("Add", onnx.TensorProto.FLOAT)]:
        assert {dtypes[node.output[0]] for node in graph.node if node.op_type == operator} == {dtype}


def test_fp16_overflow_fails_export():
    source = write_ultralytics(Path("theirs.onnx"), transform=lambda builder, x: builder.add_node("Mul", x, 3e4))
    with pytest.raises(CheckError, match="FP16 would overflow"):
        export(source, precision="fp16")


@pytest.mark.parametrize(
    ("scale", "offset", "reason"),
    [(1, [1, 0, 1, 0, 0], "mean IoU"), ([1, 1, 1, 1, 0.9], 0, "score error"), ([1, 1, 1, 1, 0], 0, "IoU .* is 0.0000")],
    ids=["shifted", "lower scores", "no boxes"],
)
def test_export_that_disagrees_with_source_is_not_written(monkeypatch, scale, offset, reason):
    run = ExternalDetector.run
    monkeypatch.setattr(
        ExternalDetector, "run", lambda *call: {"candidates": run(*call)["candidates"] * scale + offset}
    )
    with pytest.raises(CheckError, match=reason):
        export(write_yolox(Path("theirs.onnx")))
    assert not Path("detector.onnx").exists()


def test_commands_print_detector_manifest_and_verdict(cli, video):
    source = write_yolox(Path("theirs.onnx"))
    assert "unproved: generated frames" in cli("export", source, "--target", "cpu", "--frame-size", 90, 160).stdout
    assert "252 person candidates" in cli("info", "detector.onnx").stdout
    info = json.loads(cli("info", "detector.onnx", "--json").stdout)
    assert (info["task"], info["height"], info["parity"]["data"]) == ("detection", 96, "generated")
    assert "64 boxes in 16 real frames" in cli("verify", "detector.onnx", "--against", source, "--data", video).stdout
    swapped_classes = write_yolox(Path("other.onnx"), names={0: "person", 1: "car"})
    assert "Parity failed" in cli("verify", "detector.onnx", "--against", swapped_classes, expect=1).stderr


def test_export_backs_up_other_model_but_replaces_same_detector(stored_model):
    export(stored_model, "detector.onnx")
    for precision in ("fp32", "fp16"):
        export(write_yolox(Path("theirs.onnx")), precision=precision)
    assert sorted(path.name for path in Path().glob("detector*")) == ["detector.1.onnx", "detector.onnx"]


@pytest.mark.parametrize(
    ("write_source", "arguments", "message"),
    [
        (detectors.write_anchor_based_detector, [], "anchor-based YOLOv5"),
        (detectors.write_reid_model, ["--task", "detection"], "one vector per image"),
        (partial(write_ultralytics, task="segment"), [], 'for the task "segment"'),
        (partial(write_ultralytics, names="{0: 'car', 1: 'bus'}"), [], "its classes are car, bus"),
        (partial(write_yolox, names=None), [], "2 classes and no names"),
        (partial(write_ultralytics, dynamic=True, imgsz=""), [], "--size HEIGHT WIDTH"),
        (write_yolox, ["--task", "reid"], "is a detector"),
        (write_yolox, ["--normalize", "unit"], "--normalize applies only to a re-ID model"),
        (write_yolox, ["--for", "deepstream"], "--for applies only to a re-ID model"),
        (write_yolox, ["--int8"], "Pass --data with a video"),
        (write_yolox, ["--frame-size", 0, 640], "--frame-size cannot be"),
        (detectors.write_reid_model, ["--frame-size", 480, 640], "--frame-size applies only to a detector"),
    ],
)
def test_unusable_source_or_option_is_refused_with_reason(cli, write_source, arguments, message):
    assert message in cli("export", write_source(Path("theirs.onnx")), *arguments, expect=2).stderr
    assert [path.name for path in Path().iterdir()] == ["theirs.onnx"]


def test_detector_that_finds_nobody_is_exported_with_warning(cli):
    source = write_ultralytics(Path("theirs.onnx"), transform=lambda builder, x: builder.add_node("Mul", x, 1e-3))
    result = cli("export", source, "--target", "cpu")
    assert "its boxes are unchecked" in result.stderr
    assert "unproved: neither detector finds a person" in result.stdout


def test_video_without_people_is_refused():
    empty_video = write_video("empty.avi", [draw_cells(96, 128, [])] * 8)
    with pytest.raises(EdgeReidError, match="finds no person in 4 frames"):
        export(write_yolox(Path("theirs.onnx")), precision="int8", data=empty_video)


def test_commands_refuse_model_of_other_task(cli, stored_model):
    path = export(write_yolox(Path("theirs.onnx"))).path
    for arguments, message in [
        (["export", stored_model, "--task", "detection"], "sequence.onnx is a re-ID model"),
        (["export", "intel-0287", "--task", "detection"], "intel-0287 is a re-ID model"),
        (["export", stored_model, "--like", path], "detector.onnx is a person detector"),
        (["verify", path, "--against", stored_model], "sequence.onnx is a re-ID model"),
        (["verify", stored_model, "--against", path], "detector.onnx is a person detector"),
        (["bench", "--engine", path], "detector.onnx is a person detector"),
    ]:
        assert message in cli(*arguments, expect=2).stderr


def test_build_rejects_engine_that_is_incorrect_at_one_batch_size(cli, monkeypatch):
    fake_gpu, path = install_fake_gpu(monkeypatch), export(write_yolox(Path("theirs.onnx"))).path
    assert "at all 3 batch sizes" in cli("build", path, "--max-batch", 3).stderr
    assert edgereid.verify("detector.plan", path).mean_iou > 0.9999

    def shift_last_row(inputs, outputs):
        if len(inputs["frames"]) == 3:
            outputs["candidates"][-1, :, :4] += 4

    fake_gpu.corrupt_outputs = shift_last_row
    assert "wrong at batch size 3: its candidates output" in cli("build", path, "--max-batch", 3, expect=1).stderr


def test_build_rejects_int8_engine_that_swaps_frames(cli, video, monkeypatch):
    path = export(write_yolox(Path("theirs.onnx")), precision="int8", data=video).path
    install_fake_gpu(monkeypatch).corrupt_inputs = lambda inputs: {"frames": inputs["frames"][::-1].copy()}
    assert "wrong at batch size 2" in cli("build", path, "--max-batch", 2, expect=1).stderr


@needs_rtx
@needs_no_gpu
@pytest.mark.parametrize("precision", ["fp16", "int8"])
def test_tensorrt_rtx_builds_engine(cli, video, precision):
    source = write_ultralytics(Path("theirs.onnx"), transform=resize_to_constant_size)
    assert edgereid.export(source, precision=precision, data=video).engine.library == "tensorrt_rtx"
    info = json.loads(cli("info", "detector.plan", "--json").stdout)
    assert (info["task"], info["precision"], info["engine"]["max_batch"]) == ("detection", precision, 8)


@pytest.mark.slow
@pytest.mark.skipif(not PETS_VIDEO.exists(), reason="needs Debian's opencv-doc")
def test_real_yolox_nano_finds_annotated_people(get_real_data):
    path = export(get_real_data("models") / "yolox_nano_416x416.onnx", frame_size=(576, 768)).path
    annotations = np.loadtxt(get_real_data("pets") / "tracks.txt", delimiter=",")
    capture = cv2.VideoCapture(str(PETS_VIDEO))
    with Detector(path) as detector:
        assert (detector.manifest.height, detector.manifest.width) == (320, 416)
        for frame_number in (1, 2, 3):
            boxes, _ = detector.detect(capture.read()[1], color="bgr", min_score=0.6)
            expected = annotations[annotations[:, 0] == frame_number, 2:6]
            expected[:, 2:] += expected[:, :2]
            np.testing.assert_allclose(sorted(boxes.tolist()), sorted(expected.tolist()), atol=16)
