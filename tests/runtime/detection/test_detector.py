"""The Detector, on a small graph whose boxes are known by construction."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image
from support.detectors import GREEN, RED, draw_cells, get_or_export_small_detector
from support.engines import install_fake_gpu, write_fake_plan

from edgereid import CheckError, Detections, Detector, EdgeReidError, Embedder
from edgereid_runtime.backends.onnx_runtime import OnnxBackend
from edgereid_runtime.detection.postprocessing import apply_nms

FRAME = draw_cells(128, 128, [(64, 32, 32, RED), (0, 64, 32, GREEN)])
EXPECTED_BOXES = [[64, 16, 96, 80]]


@pytest.fixture(scope="module")
def detector_path(cache_directory):
    return get_or_export_small_detector(cache_directory)


@pytest.fixture(scope="module")
def detector(detector_path):
    with Detector(detector_path, threads=1) as loaded:
        yield loaded


@pytest.mark.parametrize(("height", "width", "scale"), [(128, 128, 1), (384, 512, 4), (256, 200, 2), (64, 50, 0.5)])
def test_boxes_are_in_pixels_of_frame_of_any_size(detector, height, width, scale):
    frame = draw_cells(height, width, [(int(64 * scale), int(32 * scale), int(32 * scale), RED)])
    boxes, scores = detector.detect(frame, color="rgb")
    assert (boxes.dtype, scores.dtype) == (np.float32, np.float32)
    np.testing.assert_allclose(boxes, scale * np.array(EXPECTED_BOXES), atol=1e-3)
    np.testing.assert_allclose(scores, [0.9], atol=1e-4)


def test_all_frame_types_give_same_boxes(detector, tmp_path):
    Image.fromarray(FRAME).save(tmp_path / "frame.png")
    for frame, color in [(FRAME[..., ::-1], "bgr"), (Image.fromarray(FRAME), None), (tmp_path / "frame.png", None)]:
        np.testing.assert_allclose(detector.detect(frame, color=color).boxes, EXPECTED_BOXES, atol=1e-3)


def test_boxes_are_clipped_to_frame_and_none_comes_from_padding(detector):
    frame = draw_cells(32, 128, [(0, 0, 32, RED)])
    np.testing.assert_allclose(detector.detect(frame, color="rgb").boxes, [[0, 0, 32, 32]], atol=1e-3)
    boxes, _ = detector.detect(frame, color="rgb", min_score=0)
    assert len(boxes) > 1
    assert (boxes[:, 2:] > boxes[:, :2]).all()
    assert ((boxes >= 0) & (boxes <= [128, 32, 128, 32])).all()


def test_min_score_selects_boxes_in_descending_order(detector):
    frame = draw_cells(128, 128, [(0, 32, 32, (114 + 24, 114, 114)), (64, 32, 32, RED)])
    weak_score = 0.9 / (1 + np.exp(5 - 40 * 24 / 255))
    np.testing.assert_allclose(detector.detect(frame, color="rgb", min_score=0.1).scores, [0.9, weak_score], atol=1e-4)
    assert len(detector.detect(frame, color="rgb").scores) == 1
    boxes, scores = detector.detect(frame, color="rgb", min_score=0.95)
    assert (boxes.shape, scores.shape) == ((0, 4), (0,))


def test_nms_removes_only_boxes_that_overlap_kept_box():
    boxes = np.array([[3, 0, 13, 10], [0, 0, 10, 10], [6, 0, 16, 10]], np.float32)  # IoU 0.54 between neighbors
    kept = apply_nms(Detections(boxes, np.array([0.8, 0.9, 0.7], np.float32)), max_iou=0.45)
    assert kept.boxes.tolist() == boxes[1:].tolist()


def test_batch_keeps_order_across_sizes_and_reused_buffer(detector):
    def iter_frames():
        buffers = {scale: np.empty((128 * scale, 128 * scale, 3), np.uint8) for scale in (1, 2)}
        for index in range(9):
            scale = 1 + index % 2
            buffers[scale][:] = draw_cells(128 * scale, 128 * scale, [(index % 3 * 32 * scale, 0, 32 * scale, RED)])
            yield buffers[scale]

    lefts = [detections.boxes[0, 0] for detections in detector.detect_batch(iter_frames(), color="rgb")]
    np.testing.assert_allclose(lefts, [index % 3 * 32 * (1 + index % 2) for index in range(9)], atol=1e-3)
    assert detector.detect_batch([], color="rgb") == []


@pytest.mark.parametrize("backend", ["onnxruntime", "openvino", "engine"])
def test_every_backend_gives_each_thread_its_own_boxes(detector_path, backend, tmp_path, monkeypatch):
    if backend == "engine":  # on the GPU test double
        install_fake_gpu(monkeypatch)
        detector_path, backend = write_fake_plan(detector_path, tmp_path), None
    elif backend == "openvino":
        pytest.importorskip("openvino")
    frames = [draw_cells(128, 128, [(index % 4 * 32, 32, 32, RED)]) for index in range(20)]
    with Detector(detector_path, backend=backend, threads=2) as detector, ThreadPoolExecutor(4) as pool:
        batches = pool.map(lambda start: detector.detect_batch(frames[start : start + 5], color="rgb"), range(0, 20, 5))
        boxes = [detections.boxes for batch in batches for detections in batch]
    expected = [[[index % 4 * 32, 16, index % 4 * 32 + 32, 80]] for index in range(20)]
    np.testing.assert_allclose(boxes, expected, atol=1e-3)


def test_second_call_selects_faster_backend(detector_path, monkeypatch, tmp_path):
    pytest.importorskip("openvino")
    monkeypatch.delenv("EDGEREID_BACKEND")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr("edgereid_runtime.embedding.backend_selection._MAX_LATENCY_RATIO", float("inf"))
    with Detector(detector_path, threads=1) as detector:
        for name in ("ONNX Runtime", "OpenVINO"):
            np.testing.assert_allclose(detector.detect(FRAME, color="rgb").boxes, EXPECTED_BOXES, atol=1e-3)
            assert detector.backend.name == name


class FakeFaultyBackend(OnnxBackend):
    """A test double that applies `corrupt` to the candidates."""

    def __init__(self, path, corrupt):
        super().__init__(path, threads=1)
        self._corrupt = corrupt

    def run(self, inputs):
        return {"candidates": self._corrupt(super().run(inputs)["candidates"])}


@pytest.mark.parametrize(
    "corrupt",
    [lambda rows: rows[..., [1, 0, 3, 2, 4]], lambda rows: rows * [1, 1, 1, 1, 0], lambda rows: rows[::-1]],
    ids=["transposed boxes", "zero scores", "swapped frames"],
)
def test_self_test_rejects_incorrect_outputs(detector_path, corrupt):
    with pytest.raises(CheckError, match="self-test failed"):
        Detector(FakeFaultyBackend(detector_path, corrupt))


def test_non_finite_output_raises_instead_of_finding_nobody(detector_path):
    detector = Detector(FakeFaultyBackend(detector_path, lambda rows: rows * np.nan), self_test=False)
    with pytest.raises(CheckError, match="non-finite"):
        detector.detect(FRAME, color="rgb")


def test_model_of_other_task_is_refused_by_name(detector_path, stored_model, tmp_path):
    with pytest.raises(EdgeReidError, match=r"sequence\.onnx is a re-ID model.*export yolox-nano"):
        Detector(stored_model)
    with pytest.raises(EdgeReidError, match=r"detector\.onnx is a person detector.*export intel-0287"):
        Embedder(detector_path)
    with pytest.raises(EdgeReidError, match=r"is a PyTorch checkpoint.*format=onnx"):
        Detector(shutil.copy(stored_model, tmp_path / "yolov8n.pt"))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda detector: detector.detect(FRAME), 'needs color="rgb"'),
        (lambda detector: detector.detect(FRAME / 255, color="rgb"), "must be uint8"),
        (lambda detector: detector.detect(FRAME, color="rgb", min_score=30), "from 0 to 1, not 30"),
        (lambda detector: detector.detect_batch(FRAME, color="rgb"), "For one frame, call `detect`"),
        (lambda detector: detector.close() or detector.detect(FRAME, color="rgb"), "This Detector is closed"),
    ],
)
def test_invalid_call_is_refused(detector_path, call, message):
    with pytest.raises(EdgeReidError, match=message):
        call(Detector(detector_path, threads=1))
