"""Logs each camera's state, frame rate and lag at a fixed interval."""

import logging
import time
from collections import Counter, defaultdict
from collections.abc import Mapping

from edgereid.service.camera_worker import CameraWorker
from edgereid.service.frame_buffer import FrameBatch

log = logging.getLogger("edgereid.watch")


class StatisticsLogger:
    """Accumulates processed batches, and logs one line per camera every `interval` seconds."""

    def __init__(self, workers: Mapping[str, CameraWorker], interval: float) -> None:
        self._workers, self._interval = workers, interval
        self._start_time = time.monotonic()
        self._lags = defaultdict[str, list[float]](list)
        self._dropped_counts = Counter[str]()

    def record_batch(self, batch: FrameBatch) -> None:
        """Records a batch that has just been processed, and logs if the interval has elapsed."""
        now = time.monotonic()
        self._dropped_counts += batch.dropped_counts
        for name, frame in batch.frames.items():
            self._lags[name].append(now - frame.time)
        if now - self._start_time < self._interval:
            return
        for name, worker in self._workers.items():
            lags = self._lags.pop(name, [])
            message = f"Camera {name}: {worker.state}, {len(lags) / (now - self._start_time):.1f} fps"
            if lags:
                message += f", {self._dropped_counts[name]} dropped"
                message += f", lag {sum(lags) / len(lags):.2f} s (max {max(lags):.2f} s)"
            log.info(f"{message}.")
        self._start_time = now
        self._dropped_counts.clear()
