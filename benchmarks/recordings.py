"""Measures the overhead of `edgereid recognize` over decoding and inference, on a video and on ten times its length.

Usage: python benchmarks/recordings.py MODEL VIDEO TRACKS [ROUNDS]

All times are CPU time, with one inference thread on ONNX Runtime.
"""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import cv2
import numpy as np
import psutil

from edgereid import Embedder, api
from edgereid.recordings.track_file import read_track_file
from edgereid_runtime.arrays import NamedArrays
from edgereid_runtime.backends.onnx_runtime import OnnxBackend
from edgereid_runtime.formats.graph import FRAMES


class ProcessUsage(NamedTuple):
    cpu_seconds: float
    peak_memory_mb: float


def measure_process(command: Sequence[object]) -> ProcessUsage:
    """Runs a command, and returns the CPU time of all its threads and its peak resident memory."""
    peak_bytes, start = 0, os.times()
    process = psutil.Popen(list(map(str, command)), stdout=subprocess.DEVNULL)
    while process.poll() is None:
        with suppress(psutil.NoSuchProcess):
            peak_bytes = max(peak_bytes, process.memory_info().rss)
        time.sleep(0.05)
    assert process.returncode == 0, command
    end = os.times()
    cpu_seconds = end.children_user + end.children_system - start.children_user - start.children_system
    return ProcessUsage(cpu_seconds, peak_bytes / 1e6)


def measure_cpu_seconds(call: Callable[[], object]) -> float:
    start = time.process_time()
    call()
    return time.process_time() - start


def decode_and_discard_frames(video: Path) -> None:
    capture = cv2.VideoCapture(str(video))
    while capture.read()[0]:
        pass


def record_model_inputs(model: Path, video: Path, tracks: Path, directory: Path) -> list[NamedArrays]:
    """Returns the inputs of each model call that `recognize` makes."""
    calls, original_run = [], OnnxBackend.run

    def record_and_run(backend: OnnxBackend, inputs: NamedArrays) -> NamedArrays:
        calls.append({name: array.copy() for name, array in inputs.items()})
        return original_run(backend, inputs)

    with mock.patch.object(OnnxBackend, "run", record_and_run):
        api.recognize(
            model, [(video, tracks)], directory / "people.csv", backend="onnxruntime", threads=1, self_test=False
        )
    return calls


def replay_inference_calls(embedder: Embedder, calls: list[NamedArrays]) -> None:
    for inputs in calls:
        embedder.backend.run(inputs)


def measure_recognize_command(model: Path, video: Path, tracks: Path, directory: Path) -> ProcessUsage:
    options = ["-o", directory / "people.csv", "--overwrite", "--backend=onnxruntime", "--threads=1"]
    return measure_process([sys.executable, "-m", "edgereid", "recognize", model, video, tracks, *options])


def write_repeated_recording(video: Path, tracks: Path, repeat_count: int, directory: Path) -> tuple[Path, Path]:
    """Writes the video and its track file `repeat_count` times in a row, with new track ids in each repetition."""
    boxes, output_path = read_track_file(tracks), directory / f"{repeat_count}.mp4"
    capture = cv2.VideoCapture(str(video))
    size = int(capture.get(cv2.CAP_PROP_FRAME_WIDTH)), int(capture.get(cv2.CAP_PROP_FRAME_HEIGHT))
    writer = cv2.VideoWriter(str(output_path), cv2.VideoWriter.fourcc(*"mp4v"), capture.get(cv2.CAP_PROP_FPS), size)
    rows, frame_count, box_sizes = [], 0, boxes.corners[:, 2:] - boxes.corners[:, :2]
    for repetition in range(repeat_count):
        track_ids = boxes.tracks + repetition * (boxes.tracks.max() + 1)
        rows.append(np.column_stack([boxes.frames + frame_count + 1, track_ids, boxes.corners[:, :2], box_sizes]))
        capture = cv2.VideoCapture(str(video))
        while (result := capture.read())[0]:
            writer.write(result[1])
            frame_count += 1
    writer.release()
    np.savetxt(output_path.with_suffix(".txt"), np.vstack(rows), "%.8g", ",")
    return output_path, output_path.with_suffix(".txt")


def report_recognize_command_overhead(model: Path, video: Path, tracks: Path, round_count: int) -> None:
    print("| Video | Crops | Decoding (s) | Inference (s) | Whole command (s) | Overhead | Peak memory (MB) |")
    print("|---" * 7 + "|")
    with tempfile.TemporaryDirectory() as name, Embedder(model, backend="onnxruntime", threads=1) as embedder:
        directory = Path(name)
        # Cache bytecode, as an installed package does.
        os.environ.update(PYTHONDONTWRITEBYTECODE="", PYTHONPYCACHEPREFIX=str(directory / "bytecode"))
        (one_box := directory / "one.txt").write_text("1,1,0,0,32,64")
        _, *fixed_costs = (
            measure_recognize_command(model, video, one_box, directory).cpu_seconds for _ in range(1 + round_count)
        )
        for title, repeat_count in ("Original", 1), ("Repeated ten times", 10):
            recording = (
                write_repeated_recording(video, tracks, repeat_count, directory)
                if repeat_count > 1
                else (video, tracks)
            )
            calls = record_model_inputs(model, *recording, directory)
            rounds = [
                (
                    measure_cpu_seconds(partial(decode_and_discard_frames, recording[0])),
                    measure_cpu_seconds(partial(replay_inference_calls, embedder, calls)),
                    *measure_recognize_command(model, *recording, directory),
                )
                for _ in range(round_count)
            ]
            decoding, inference, total, memory_mb = np.median(rounds, axis=0)
            times, overhead = f"{decoding:.2f} | {inference:.2f} | {total:.2f}", total / (decoding + inference) - 1
            crop_count = sum(len(inputs[FRAMES]) for inputs in calls)
            print(f"| {title} | {crop_count:,} | {times} | {overhead:+.0%} | {memory_mb:.0f} |", flush=True)
    print(f"\nStartup and shutdown take {np.median(fixed_costs):.2f} s: the time for one box.")


if __name__ == "__main__":
    report_recognize_command_overhead(
        Path(sys.argv[1]), Path(sys.argv[2]), Path(sys.argv[3]), int(sys.argv[4]) if sys.argv[4:] else 5
    )
