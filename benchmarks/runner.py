"""Runs each workload in its own process, and times the workloads of a comparison in interleaved rounds."""

import os
import statistics
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import psutil
from prepare import BENCHMARKS_DIRECTORY, ensure_model

from edgereid_runtime.arrays import compute_row_cosines
from edgereid_runtime.system.timing import Stopwatch

_PEER_WORKLOAD_PREFIXES = ("openvino", "boxmot", "faiss")
_ROUND_COUNT = 5
_MIN_ROUND_S = 0.25  # for each workload


class BenchmarkProcess:
    """A process of workloads.py. `workload` is a workload's name and its arguments, separated by spaces."""

    def __init__(self, workload: str, peer_python: Path, stack: ExitStack) -> None:
        self.vectors_path = Path(f"{workload.replace(' ', '-')}.npy")
        python, environment = sys.executable, dict(os.environ)
        if workload.startswith(_PEER_WORKLOAD_PREFIXES):  # edgereid is not installed there, but timing.py is needed
            python, environment["PYTHONPATH"] = str(peer_python), str(BENCHMARKS_DIRECTORY.parent / "runtime")
        command = [python, str(BENCHMARKS_DIRECTORY / "workloads.py"), str(self.vectors_path), *workload.split()]
        for argument in workload.split():
            ensure_model(argument)
        with Stopwatch() as startup:
            process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment)
            self._process = stack.enter_context(process)
            self._read_line()
        self.pid, self.startup_seconds = process.pid, startup.seconds

    def time_call(self) -> float:
        """Returns the seconds of one call, as measured inside the process."""
        assert self._process.stdin
        self._process.stdin.write(b"\n")
        self._process.stdin.flush()
        return float(self._read_line())

    def time_calls_for_one_round(self) -> list[float]:
        time.sleep(0.15)  # until the previous workload's threads stop spinning
        durations: list[float] = []
        while sum(durations) < _MIN_ROUND_S:
            durations.append(self.time_call())
        return durations

    def measure_idle_cpu_ms(self) -> float:
        """Returns the CPU time that the process uses in the 0.5 s after a call."""
        self.time_call()
        process = psutil.Process(self.pid)
        initial_cpu_seconds = sum(process.cpu_times()[:2])
        time.sleep(0.5)
        return float(1000 * (sum(process.cpu_times()[:2]) - initial_cpu_seconds))

    def _read_line(self) -> bytes:
        assert self._process.stdout
        return self._process.stdout.readline() or sys.exit(f"{self._process.args!s} exited early.")


def report_workload_comparison(title: str, workloads: dict[str, str], peer_python: Path) -> None:
    """Prints a table row for each workload, with its time relative to the first and its cosine to the last."""
    with ExitStack() as stack:
        processes = [BenchmarkProcess(workload, peer_python, stack) for workload in workloads.values()]
        rounds = [[process.time_calls_for_one_round() for process in processes] for _ in range(_ROUND_COUNT)]
        idle_cpu_times = [process.measure_idle_cpu_ms() for process in processes]
    medians = [statistics.median(np.concatenate(durations)) for durations in zip(*rounds, strict=True)]
    for name, process, median, idle_cpu_ms in zip(workloads, processes, medians, idle_cpu_times, strict=True):
        cosine = ""
        if process.vectors_path.exists():
            cosine = (
                f"{compute_row_cosines(np.load(process.vectors_path), np.load(processes[-1].vectors_path)).mean():.4f}"
            )
        cells = title, name, f"{1000 * median:.2f}", f"{median / medians[0]:.2f}", cosine, f"{idle_cpu_ms:.0f}"
        print(f"| {' | '.join(cells)} |", flush=True)
        title = ""
