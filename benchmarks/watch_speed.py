"""Measures the CPU time and lag of `edgereid watch` on RTSP streams, with its decoder processes.

Usage: python benchmarks/watch_speed.py {idle,cameras} MODEL DETECTOR VIDEO [--seconds 60] [--fps 5]

VIDEO is an H.264 file without B-frames, which is streamed in a loop without re-encoding. `idle` needs an empty, still
scene, and compares `watch` with OpenCV alone. `cameras` compares one camera with eight, which start at even intervals;
set --seconds to a multiple of the video's duration. Both sides run at the same time. It needs mediamtx, ffmpeg and the
test extra, and starts the server on loopback.
"""

import argparse
import os
import re
import runpy
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

import numpy as np
import psutil

from edgereid_runtime.system.termination import unwind_on_termination
from edgereid_runtime.video.streams import DECODER_ENVIRONMENT

SUPPORT = runpy.run_path(str(Path(__file__).parents[1] / "tests" / "support" / "stream_servers.py"))
CAMERA_COUNT = 8
WARM_UP_S = 15  # for the backend selection and the first identities
STATUS_PATTERN = re.compile(r"(\d+) dropped, lag ([\d.]+) s \(max ([\d.]+) s\)")
DECODING_SCRIPT = """
import sys, cv2
cv2.setNumThreads(1)
capture = cv2.VideoCapture(sys.argv[1], cv2.CAP_FFMPEG)
while getattr(capture, sys.argv[2])():
    pass
"""


class WatchBenchmark:
    """Starts the processes of a measurement, which end with `stack`."""

    def __init__(self, stack: ExitStack, model: Path, detector: Path, video: Path, fps: float) -> None:
        self._stack, self._video = stack, video
        self._directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        self._server = stack.enter_context(closing(SUPPORT["RtspServer"](self._directory)))
        self._settings = [f"model = '{model.absolute()}'", f"detector = '{detector.absolute()}'", f"fps = {fps}"]

    def publish_stream(self, name: str) -> str:
        """Returns the URL of a new stream."""
        self._server.publish_video(name, self._video)
        return str(self._server.get_url(name))

    def start_watch(self, urls: list[str]) -> Any:
        """Returns a `WatchProcess` once it is processing frames."""
        lines = [*self._settings, f"gallery = '{len(urls)}.db'", "threads = 1", "log_interval = 1"]
        lines += [f"cameras.camera{index}.url = '{url}'" for index, url in enumerate(urls)]
        (config_path := self._directory / f"{len(urls)}.toml").write_text("\n".join(lines))
        watch = self._stack.enter_context(closing(SUPPORT["WatchProcess"](config_path)))
        for index in range(len(urls)):
            watch.wait_for_log(f"Camera camera{index}: connected")
        return watch

    def start_decoding(self, url: str, method: str) -> int:
        """Returns the id of a process that calls a method of OpenCV's `VideoCapture` for every frame."""
        command = [sys.executable, "-c", DECODING_SCRIPT, url, method]
        process = subprocess.Popen(command, stdout=subprocess.DEVNULL, env=os.environ | DECODER_ENVIRONMENT)
        self._stack.callback(SUPPORT["kill_process"], process)
        return process.pid


def measure_cpu_usage(process_ids: Mapping[str, int], seconds: float) -> dict[str, float]:
    """Prints and returns the fraction of a core that each process and its children use over the next `seconds`."""

    def get_cpu_seconds(process_id: int) -> tuple[float, float]:
        parent = psutil.Process(process_id)
        if parent.status() == psutil.STATUS_ZOMBIE:
            sys.exit(f"Process {process_id} lost its stream or failed. Run again with less load on the machine.")
        times = parent.cpu_times()
        return sum(times[:2]), sum(times[2:4]) + sum(sum(child.cpu_times()[:2]) for child in parent.children())

    start = [get_cpu_seconds(process_id) for process_id in process_ids.values()]
    time.sleep(seconds)
    usage = np.subtract([get_cpu_seconds(process_id) for process_id in process_ids.values()], start) / seconds
    for name, (own, children) in zip(process_ids, usage, strict=True):
        print(f"{name}: {own + children:.2%} of a core, of which {children:.2%} in child processes")
    print(f"Load average: {psutil.getloadavg()[0]:.1f}")
    return dict(zip(process_ids, usage.sum(axis=1), strict=True))


def print_lag(name: str, log: str) -> None:
    """Summarizes status lines. Each gives one camera's worst lag in a second, so their p99 bounds that of frames."""
    dropped_counts, lags, max_lags = np.array(STATUS_PATTERN.findall(log), float).T
    print(
        f"{name}: mean lag {lags.mean():.2f} s, p99 {np.percentile(max_lags, 99):.2f} s, max {max_lags.max():.2f} s, "
        f"{dropped_counts.sum():.0f} dropped, {log.count('disconnected.')} disconnections"
    )


def compare_idle_with_decoding(benchmark: WatchBenchmark, seconds: float) -> None:
    url = benchmark.publish_stream("door")
    process_ids = {method: benchmark.start_decoding(url, method) for method in ("read", "grab")}
    watch = benchmark.start_watch([url])
    time.sleep(WARM_UP_S)
    log_offset = len(watch.read_log())
    usage = measure_cpu_usage(process_ids | {"watch": watch.process.pid}, seconds)
    print_lag("watch", watch.read_log()[log_offset:])
    print(f"Over decoding to BGR (read): {usage['watch'] / usage['read'] - 1:+.0%}")
    print(f"Over decoding without color conversion (grab): {usage['watch'] / usage['grab'] - 1:+.0%}")


def compare_camera_counts(benchmark: WatchBenchmark, seconds: float) -> None:
    urls = []
    for index in range(CAMERA_COUNT):
        urls.append(benchmark.publish_stream(f"camera{index}"))
        time.sleep(seconds / CAMERA_COUNT)
    watches = {"one camera": benchmark.start_watch(urls[:1]), "eight cameras": benchmark.start_watch(urls)}
    time.sleep(WARM_UP_S)
    log_offsets = {name: len(watch.read_log()) for name, watch in watches.items()}
    usage = measure_cpu_usage({name: watch.process.pid for name, watch in watches.items()}, seconds)
    for name, watch in watches.items():
        print_lag(name, watch.read_log()[log_offsets[name] :])
    print(f"Eight cameras use {usage['eight cameras'] / usage['one camera']:.1f} times the CPU time of one")


if __name__ == "__main__":
    comparisons = {"idle": compare_idle_with_decoding, "cameras": compare_camera_counts}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("comparison", choices=comparisons)
    for argument_name in ("model", "detector", "video"):
        parser.add_argument(argument_name, type=Path)
    parser.add_argument("--seconds", type=float, default=60)
    parser.add_argument("--fps", type=float, default=5)
    arguments = parser.parse_args()
    with unwind_on_termination(), ExitStack() as exit_stack:
        files = arguments.model, arguments.detector, arguments.video
        comparisons[arguments.comparison](WatchBenchmark(exit_stack, *files, arguments.fps), arguments.seconds)
