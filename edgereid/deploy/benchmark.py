"""Measures the latency and throughput of a model through the public `Embedder` and `Recognizer` calls."""

import re
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from itertools import cycle, islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from edgereid.data.synthetic_frames import CROWD_CROP_SIZE, generate_crowd_frames
from edgereid.deploy.video_input import VideoInput, write_crowd_video
from edgereid.results import Benchmark, Percentiles
from edgereid_runtime.arrays import NamedArrays
from edgereid_runtime.backends.protocol import Backend, is_bf16, is_fp16_simulated_on_cpu
from edgereid_runtime.detection.detector import Detector
from edgereid_runtime.embedding.embedder import Embedder
from edgereid_runtime.formats.graph import FRAMES
from edgereid_runtime.images.generated import draw_test_images
from edgereid_runtime.recognition.recognizer import Recognizer
from edgereid_runtime.system.hardware import read_jetson_power_mode
from edgereid_runtime.system.timing import Stopwatch

SCENE_SIZE = 1080, 1920  # the height and width of the synthetic crowd's frames
_WARM_UP_CALL_COUNT = 3
_MIN_CALL_COUNT = 10


class CallDurations(NamedTuple):
    """The seconds of each call: in total, and inside the backend."""

    total: list[float]
    inference: list[float]


def benchmark_embedder(
    path: Path, sequence_count: int, frame_count: int | None, vary: bool, seconds: float, **embedder_options: Any
) -> Benchmark:
    """Loads the model at `path`, and times `Embedder.embed` as `edgereid.benchmark` describes."""
    # The largest batch comes first, so that the warm-up does not include the other sizes.
    smaller_sizes = np.random.default_rng(0).permutation(range(1, sequence_count)).tolist()
    batch_sizes = [sequence_count, *smaller_sizes] if vary else [sequence_count]
    embedder, load_seconds = _load_warm_embedder_with_timing(path, embedder_options)
    with embedder:
        frame_count = frame_count or embedder.manifest.window
        durations = time_embed_calls(embedder, batch_sizes, frame_count, seconds)
    embedded_count = sum(islice(cycle(batch_sizes), len(durations.total)))
    return Benchmark(
        **_build_common_benchmark_fields(path, embedder, load_seconds, durations),
        sequences=sequence_count,
        varies=vary,
        frames=frame_count,
        sequences_per_second=embedded_count / sum(durations.total),
        frames_per_second=embedded_count * frame_count / sum(durations.total),
    )


def benchmark_recognizer(
    path: Path,
    track_count: int,
    fps: float,
    track_seconds: float,
    seconds: float,
    detector: Path | None = None,
    video: Path | None = None,
    **model_options: Any,
) -> Benchmark:
    """Times `Camera.update` on a synthetic crowd for at least `seconds`, with the gallery in a temporary file.

    With `detector`, each frame first passes through a `VideoInput`, which decodes `video` or a clip of the crowd.
    The warm-up and the measurement cover whole periods of `track_seconds`, so that new tracks have their true share
    of the updates.
    """
    track_length = max(1, round(track_seconds * fps))
    frames = enumerate(generate_crowd_frames(track_count, track_length))
    embedder, load_seconds = _load_warm_embedder_with_timing(path, model_options)
    backend = _TimedBackend(embedder.backend)
    timed_embedder = Embedder(backend, threads=embedder.threads, self_test=False)
    with embedder, tempfile.TemporaryDirectory() as directory, ExitStack() as stack:
        video_input = None
        if detector:
            loaded_detector = stack.enter_context(Detector(detector, **model_options))
            loaded_detector.warm_up()
            clip = video or write_crowd_video(Path(directory, "crowd.mp4"), track_count)
            video_input = stack.enter_context(closing(VideoInput(loaded_detector, clip)))
        camera = stack.enter_context(Recognizer(timed_embedder, Path(directory, "people.db"))).camera("generated")

        def time_period(durations: CallDurations) -> None:
            for frame_index, (frame, boxes, track_ids) in islice(frames, track_length):
                with backend.record_call_durations(durations):
                    if not video_input or video_input.process_frame(frame, boxes, frame_index / fps):
                        camera.update(frame, boxes, track_ids, color="bgr", time=frame_index / fps)

        time_period(CallDurations([], []))
        if video_input:
            video_input.reset_stopwatches()
        durations, backend.frame_count, deadline = CallDurations([], []), 0, time.monotonic() + seconds
        while len(durations.total) < _MIN_CALL_COUNT or time.monotonic() < deadline:
            time_period(durations)
    updates_per_second = len(durations.total) / sum(durations.total)
    return Benchmark(
        **_build_common_benchmark_fields(path, embedder, load_seconds, durations),
        sequences=track_count,
        varies=False,
        frames=1,
        sequences_per_second=track_count * updates_per_second,
        frames_per_second=backend.frame_count / sum(durations.total),
        fps=fps,
        stay=track_length / fps,
        cameras=updates_per_second / fps,
        video=str(video) if video else None,
        decoding_fraction=video_input.decoding.seconds / sum(durations.total) if video_input else None,
        detection_fraction=video_input.detection.seconds / sum(durations.total) if video_input else None,
    )


def time_embed_calls(embedder: Embedder, batch_sizes: Sequence[int], frame_count: int, seconds: float) -> CallDurations:
    """Times warm calls of `embed` for at least `seconds`, cycling through `batch_sizes` sequences of `frame_count`."""
    crops = draw_test_images(*CROWD_CROP_SIZE)
    batch = [
        [crops[(start + offset) % len(crops)] for offset in range(frame_count)] for start in range(max(batch_sizes))
    ]
    backend = _TimedBackend(embedder.backend)
    timed_embedder = Embedder(backend, self_test=False)
    for _ in range(_WARM_UP_CALL_COUNT):
        timed_embedder.embed(batch[: batch_sizes[0]], color="bgr")
    durations, deadline = CallDurations([], []), time.monotonic() + seconds
    while len(durations.total) < _MIN_CALL_COUNT or time.monotonic() < deadline:
        with backend.record_call_durations(durations):
            timed_embedder.embed(batch[: batch_sizes[len(durations.total) % len(batch_sizes)]], color="bgr")
    return durations


def measure_speed_ratio(model: Embedder, baseline: Embedder) -> float:
    """Returns the median latency of `baseline` divided by that of `model`, on calls of eight frames."""
    window = model.manifest.window
    model_seconds, baseline_seconds = (
        np.median(time_embed_calls(embedder, [max(1, 8 // window)], window, 0).total) for embedder in (model, baseline)
    )
    return float(baseline_seconds / model_seconds)


def _load_warm_embedder_with_timing(path: Path, options: dict[str, Any]) -> tuple[Embedder, float]:
    """Returns a warmed-up embedder, and its load time in seconds."""
    with Stopwatch() as stopwatch:
        embedder = Embedder(path, **options)
        embedder.warm_up()
    return embedder, stopwatch.seconds


def _build_common_benchmark_fields(
    path: Path, embedder: Embedder, load_seconds: float, durations: CallDurations
) -> dict[str, Any]:
    backend = embedder.backend
    return {
        "model": str(path),
        "backend": backend.name,
        "device": backend.device,
        "power_mode": None if backend.device == "cpu" else read_jetson_power_mode(),
        "precision": backend.manifest.precision,
        "arithmetic": _describe_compute_precision(backend),
        "simulated": is_fp16_simulated_on_cpu(backend),
        "calls": len(durations.total),
        "latency_ms": _compute_percentiles_ms(durations.total),
        "preprocessing_ms": _compute_percentiles_ms(np.subtract(durations.total, durations.inference).tolist()),
        "inference_ms": _compute_percentiles_ms(durations.inference),
        "load_seconds": load_seconds,
        "peak_memory_mb": get_peak_memory_mb(),
    }


def _describe_compute_precision(backend: Backend) -> str:
    manifest = backend.manifest
    is_fp16 = manifest.computes_in_fp16 and not is_fp16_simulated_on_cpu(backend)
    float_type = "bf16" if is_bf16(backend) else "fp16" if is_fp16 else "fp32"
    return f"int8 and {float_type}" if manifest.precision == "int8" else float_type


class _TimedBackend:
    """Wraps a backend to measure its inference time and count the frames that it encodes."""

    def __init__(self, backend: Backend) -> None:
        self._backend, self._inference, self.frame_count = backend, Stopwatch(), 0
        self.manifest, self.name = backend.manifest, backend.name
        self.device, self.max_batch = backend.device, backend.max_batch

    def run(self, inputs: NamedArrays) -> NamedArrays:
        self.frame_count += len(inputs[FRAMES])
        with self._inference:
            return self._backend.run(inputs)

    @contextmanager
    def record_call_durations(self, durations: CallDurations) -> Iterator[None]:
        """Appends the block's total and inference time to `durations`."""
        self._inference = Stopwatch()
        with Stopwatch() as total:
            yield
        durations.total.append(total.seconds)
        durations.inference.append(self._inference.seconds)

    def close(self) -> None:
        """Does nothing: the owner of the wrapped backend closes it."""


def _compute_percentiles_ms(seconds: list[float]) -> Percentiles:
    return Percentiles(*(1000 * np.percentile(seconds, [50, 95, 99])).tolist())


def get_peak_memory_mb(pid: int | None = None) -> float | None:
    """Returns the peak resident memory of this process (or of `pid`, on Linux), or None if the platform has none."""
    if sys.platform == "linux":  # getrusage would include the parent process's peak
        return int(re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid or 'self'}/status").read_text())[0]) * 1024 / 1e6
    elif sys.platform == "darwin" and pid is None:  # noqa: RET505 - mypy follows platforms only through elif
        import resource

        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    else:
        return None
