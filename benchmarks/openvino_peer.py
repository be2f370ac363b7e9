"""The OpenVINO baseline, from a BGR frame and boxes to L2-normalized vectors. It runs in the peers' environment.

For each box count it auto-tunes the batch size and the stream count. All candidates use static shapes and the default
precision, which is bf16 where the CPU has it.
"""

import sys
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import cv2
import numpy as np
import openvino
from openvino.preprocess import PrePostProcessor

from edgereid_runtime.system.timing import time_interleaved

Runner = Callable[[Any], Any]


class OpenVinoPeer:
    """Runs an export, or an original model with a float [N, 3, H, W] input. `imagenet` adds ImageNet normalization."""

    def __init__(self, model: str, thread_count: int, imagenet: bool = False) -> None:
        self._core, self._thread_count = openvino.Core(), thread_count
        self._graph = self._core.read_model(model)
        if self._graph.input().get_element_type() != openvino.Type.u8:
            processor = PrePostProcessor(self._graph)
            processor.input().tensor().set_element_type(openvino.Type.u8).set_layout(openvino.Layout("NHWC"))
            processor.input().model().set_layout(openvino.Layout("NCHW"))
            processor.input().preprocess().convert_element_type(openvino.Type.f32)
            if imagenet:
                processor.input().preprocess().mean([123.675, 116.28, 103.53]).scale([58.395, 57.12, 57.375])
            self._graph = processor.build()
        self._shape = [size.get_length() for size in list(self._graph.input().get_partial_shape())[1:]]
        self._get_compiled_model = cache(self._compile_model)
        self._runner_by_box_count: dict[int, Runner] = {}

    def embed_boxes(self, frame: Any, boxes: Any) -> Any:
        height, width, _ = self._shape
        crops = np.empty((len(boxes), *self._shape), np.uint8)
        for crop, (x1, y1, x2, y2) in zip(crops, np.maximum(np.rint(boxes), 0).astype(int), strict=True):
            cv2.resize(cv2.cvtColor(frame[y1:y2, x1:x2], cv2.COLOR_BGR2RGB), (width, height), crop)
        if len(crops) not in self._runner_by_box_count:
            self._runner_by_box_count[len(crops)] = self._select_fastest_runner(crops)
        vectors = self._runner_by_box_count[len(crops)](crops).reshape(len(crops), -1)
        return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)

    def _select_fastest_runner(self, crops: Any) -> Runner:
        """Compares one stream on all threads with one stream per thread, at batch size 1 or an equal share."""
        box_count, thread_count = len(crops), self._thread_count
        configs = {(box_count if box_count % 8 else 8, 1)}  # batch size and stream count
        if box_count > 1:
            configs |= {(1, thread_count), (min(4, box_count // thread_count) or 1, thread_count)}
        runners = {config: self._create_runner(box_count, *config) for config in configs if box_count % config[0] == 0}
        durations = time_interleaved([partial(runner, crops) for runner in runners.values()], 3 if box_count > 8 else 5)
        best = list(runners)[np.min(durations, axis=1).argmin()]
        print(f"OpenVINO runs {box_count} boxes in batches of {best[0]}, on {best[1]} stream(s).", file=sys.stderr)
        return runners[best]

    def _create_runner(self, box_count: int, batch_size: int, stream_count: int) -> Runner:
        requests = [
            self._get_compiled_model(batch_size, stream_count).create_infer_request()
            for _ in range(box_count // batch_size)
        ]

        def infer_crops(crops: Any) -> Any:
            batches = zip(requests, np.split(crops, len(requests)), strict=True)
            if stream_count == 1:
                return np.vstack([request.infer([batch], share_inputs=True)[0] for request, batch in batches])
            for request, batch in batches:
                request.start_async([batch], share_inputs=True)
            for request in requests:
                request.wait()
            return np.vstack([request.get_output_tensor().data for request in requests])

        return infer_crops

    def _compile_model(self, batch_size: int, stream_count: int) -> Any:
        graph = self._graph.clone()
        graph.reshape([batch_size, *self._shape])
        return self._core.compile_model(
            graph, "CPU", {"INFERENCE_NUM_THREADS": self._thread_count, "NUM_STREAMS": stream_count}
        )
