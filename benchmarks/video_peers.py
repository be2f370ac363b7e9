"""The peers of video_speed.py, from a video to tracked boxes on one thread. It runs in the peers' environment.

Usage: python video_peers.py OUTPUT.npz VIDEO ultralytics YOLO.onnx
       python video_peers.py OUTPUT.npz VIDEO pipeline YOLOX.onnx REID.onnx FPS DETECTION_RATE

The output has `rows` of frame number, track id, x1, y1, x2, y2, and the pipeline's also has their `vectors`.
"""

import math
import sys
from collections.abc import Iterator
from itertools import count
from typing import Any

import cv2
import numpy as np

YOLOX_STRIDES, YOLOX_PADDING = (8, 16, 32), 114
MIN_SCORE, MAX_IOU = 0.1, 0.45


def compile_openvino_request(path: str, height: int | None = None, width: int | None = None) -> Any:
    """Compiles an export or a float NCHW model for one uint8 NHWC image. On one thread, a batch is no faster."""
    import openvino
    from openvino.preprocess import PrePostProcessor

    core = openvino.Core()
    graph = core.read_model(path)
    if graph.input().get_element_type() == openvino.Type.u8:
        graph.reshape([1, *list(graph.input().get_partial_shape())[1:]])
    else:
        *_, default_height, default_width = graph.input().get_partial_shape()
        graph.reshape([1, 3, height or default_height, width or default_width])
        processor = PrePostProcessor(graph)
        processor.input().tensor().set_element_type(openvino.Type.u8).set_layout(openvino.Layout("NHWC"))
        processor.input().model().set_layout(openvino.Layout("NCHW"))
        graph = processor.build()
    config = {"INFERENCE_NUM_THREADS": 1, "ENABLE_CPU_PINNING": False}  # a pinned thread waits for a busy core
    return core.compile_model(graph, "CPU", config).create_infer_request()


class YoloxDetector:
    """Runs a 416-pixel YOLOX file, reshaped to the frame's aspect ratio as edgereid's export is."""

    def __init__(self, path: str, frame_height: int, frame_width: int) -> None:
        self._scale = 416 / max(frame_height, frame_width)
        self._size = round(frame_width * self._scale), round(frame_height * self._scale)
        width, height = (32 * math.ceil(side / 32) for side in self._size)
        self._request = compile_openvino_request(path, height, width)
        self._image = np.full((1, height, width, 3), YOLOX_PADDING, np.uint8)
        self._anchors = np.array(
            [(x, y, stride) for stride in YOLOX_STRIDES for y, x in np.ndindex(height // stride, width // stride)]
        )

    def detect_people(self, frame: Any) -> tuple[Any, Any]:
        """Returns the boxes as x1, y1, x2, y2, and their scores."""
        self._image[0, : self._size[1], : self._size[0]] = cv2.resize(frame, self._size)
        outputs = self._request.infer([self._image], share_inputs=True, share_outputs=True)[0][0]
        scores = outputs[:, 4] * outputs[:, 5]
        (rows,) = np.nonzero(scores >= MIN_SCORE)
        scales = self._anchors[rows, 2:] / self._scale
        sizes = np.exp(outputs[rows, 2:4]) * scales
        starts = (outputs[rows, :2] + self._anchors[rows, :2]) * scales - sizes / 2
        kept = np.array(cv2.dnn.NMSBoxes(np.hstack([starts, sizes]).tolist(), scores[rows].tolist(), 0, MAX_IOU), int)
        return np.hstack([starts, starts + sizes])[kept].clip(0, frame.shape[1::-1] * 2), scores[rows][kept]


def iter_selected_frames(capture: cv2.VideoCapture, selected_fraction: float) -> Iterator[tuple[int, Any]]:
    """Yields the number and pixels of evenly spaced frames, and does not convert the others to BGR."""
    for index in count():
        if not capture.grab():
            return
        if math.floor(index * selected_fraction + 1e-6) > math.floor((index - 1) * selected_fraction + 1e-6):
            yield index + 1, capture.retrieve()[1]


def run_pipeline(video: str, detector_path: str, model_path: str, fps: str, detection_rate: str) -> dict[str, Any]:
    """Runs OpenCV, YOLOX on OpenVINO, roboflow's ByteTrack, and the re-ID model on OpenVINO on every tracked box."""
    import supervision
    import trackers

    capture = cv2.VideoCapture(video)
    frame_size = (int(capture.get(key)) for key in (cv2.CAP_PROP_FRAME_HEIGHT, cv2.CAP_PROP_FRAME_WIDTH))
    detector, embedder = YoloxDetector(detector_path, *frame_size), compile_openvino_request(model_path)
    _, height, width, _ = embedder.get_input_tensor().shape
    tracker, rows, vectors = trackers.ByteTrackTracker(frame_rate=float(detection_rate)), [], []
    for frame_number, frame in iter_selected_frames(capture, float(detection_rate) / float(fps)):
        boxes, scores = detector.detect_people(frame)
        tracked = tracker.update(supervision.Detections(boxes, confidence=scores))
        for track_id, box in zip(tracked.tracker_id, tracked.xyxy, strict=True):
            x1, y1, x2, y2 = box.round().astype(int)
            if track_id >= 0 and x1 < x2 and y1 < y2:
                crop = cv2.resize(cv2.cvtColor(frame[y1:y2, x1:x2], cv2.COLOR_BGR2RGB), (width, height))
                vector = embedder.infer([crop[None]], share_inputs=True)[0].ravel()
                rows.append([frame_number, track_id, *box])
                vectors.append(vector / np.linalg.norm(vector))
    return {"rows": rows, "vectors": vectors}


def run_ultralytics(video: str, detector_path: str) -> dict[str, Any]:
    """Runs `track` on the person class, with its default tracker and settings."""
    import onnxruntime
    from ultralytics import YOLO

    def open_single_thread_session(path: str, *_: Any, **keywords: Any) -> Any:
        """Replaces the session's options, since Ultralytics has no setting for its thread count."""
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        return session_class(path, **keywords | {"sess_options": options})

    session_class, onnxruntime.InferenceSession = onnxruntime.InferenceSession, open_single_thread_session
    rows = []
    results = YOLO(detector_path, task="detect").track(video, classes=[0], stream=True, verbose=False)
    for frame_number, result in enumerate(results, 1):
        if result.boxes.is_track:
            rows += [[frame_number, track_id, *box] for *box, track_id, _, _ in result.boxes.data.tolist()]
    return {"rows": rows}


if __name__ == "__main__":
    cv2.setNumThreads(1)
    output_path, video_path, peer_name, *arguments = sys.argv[1:]
    np.savez(output_path, **(run_pipeline if peer_name == "pipeline" else run_ultralytics)(video_path, *arguments))
