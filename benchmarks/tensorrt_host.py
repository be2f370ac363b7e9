"""Measures the host's time in `Embedder.embed_boxes` on a TensorRT engine, against cropping and resizing alone.

Usage: python benchmarks/tensorrt_host.py MODEL [--box-count 32]

MODEL is an exported `.onnx` file, which sets the crop size. The engine and the CUDA driver are test doubles whose
copies and launches return at once, so it needs no GPU, and says nothing about a GPU's time. It needs the test extra.
"""

import argparse
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace

import cv2
import numpy as np
import pytest

from edgereid import Embedder
from edgereid_runtime.arrays import Array
from edgereid_runtime.backends import cuda
from edgereid_runtime.images.preprocessing import Color

sys.path.append(str(Path(__file__).parents[1] / "tests"))
ENGINES = import_module("support.engines")
FRAME_HEIGHT, FRAME_WIDTH = 1080, 1920
BOX_HEIGHT_RANGES = (80, 160), (160, 400), (400, 800)
ROUND_COUNT = 300
PER_CALL_DRIVER_FUNCTIONS = ("cuMemcpyHtoDAsync", "cuGraphLaunch", "cuMemcpyDtoHAsync", "cuStreamSynchronize")


def open_null_engine(model: Path, frame: Array, boxes: Array) -> Embedder:
    """Returns an Embedder on the real TensorRT backend, whose test double does no work after its first call."""
    with pytest.MonkeyPatch.context() as monkeypatch, tempfile.TemporaryDirectory() as directory:
        fake = ENGINES.install_fake_gpu(monkeypatch)
        fake.max_batch = len(boxes)
        driver = SimpleNamespace(**{name: getattr(fake.cuda, name) for name in dir(fake.cuda) if name[0] != "_"})
        monkeypatch.setattr(cuda, "load_driver", lambda: driver)
        embedder = Embedder(ENGINES.write_fake_plan(model, Path(directory), max_batch=len(boxes)))
    embedder.embed_boxes(frame, boxes, color="bgr")  # leaves valid embeddings in the output buffers
    success = (driver.CUresult.CUDA_SUCCESS,)
    vars(driver).update(dict.fromkeys(PER_CALL_DRIVER_FUNCTIONS, lambda *_: success))
    return embedder


def generate_boxes(box_count: int, height_range: tuple[int, int]) -> Array:
    rng = np.random.default_rng(0)
    sizes = rng.uniform(*height_range, (box_count, 1)) * [0.4, 1]
    corners = rng.uniform(0, [FRAME_WIDTH, FRAME_HEIGHT] - sizes)
    return np.hstack([corners, corners + sizes])


def measure_cpu_ms(function: Callable[[], object]) -> float:
    start = time.process_time()
    function()
    return 1000 * (time.process_time() - start)


def compare_with_resizing(embedder: Embedder, frame: Array, boxes: Array, color: Color) -> tuple[float, float]:
    """Returns the median CPU milliseconds of `embed_boxes` and of the baseline, in interleaved rounds."""
    height, width = embedder.manifest.height, embedder.manifest.width
    crops, rounded_boxes = np.empty((len(boxes), height, width, 3), np.uint8), boxes.round().astype(int).tolist()

    def crop_and_resize() -> None:
        for crop, (x1, y1, x2, y2) in zip(crops, rounded_boxes, strict=True):
            cv2.resize(frame[y1:y2, x1:x2], (width, height), crop)

    functions = (lambda: embedder.embed_boxes(frame, boxes, color=color)), crop_and_resize
    rounds = [[measure_cpu_ms(function) for function in functions] for _ in range(ROUND_COUNT)]
    host_ms, baseline_ms = map(statistics.median, zip(*rounds, strict=True))
    return host_ms, baseline_ms


def run_benchmark(model: Path, box_count: int) -> None:
    cv2.setNumThreads(1)
    frame = np.random.default_rng(0).integers(0, 256, (FRAME_HEIGHT, FRAME_WIDTH, 3), np.uint8)
    embedder = open_null_engine(model, frame, generate_boxes(box_count, BOX_HEIGHT_RANGES[0]))
    colors: list[Color] = ["bgr", "rgb"]
    print("box heights | color | host, ms | cropping and resizing, ms | overhead")
    for low, high in BOX_HEIGHT_RANGES:
        for color in colors:
            host_ms, baseline_ms = compare_with_resizing(embedder, frame, generate_boxes(box_count, (low, high)), color)
            print(f"{low} to {high} | {color} | {host_ms:.2f} | {baseline_ms:.2f} | {host_ms / baseline_ms - 1:.0%}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("--box-count", type=int, default=32)
    run_benchmark(**vars(parser.parse_args()))
