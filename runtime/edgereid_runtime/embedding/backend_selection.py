"""Selects the backend of an .onnx file on the CPU: by name, or by auto-tuning between ONNX Runtime and OpenVINO."""

import hashlib
import importlib.util
import logging
import os
import platform
from collections.abc import Iterable, Sized
from contextlib import closing, suppress
from functools import partial
from pathlib import Path
from typing import Literal, get_args

import msgspec
import numpy as np
from platformdirs import user_cache_path

from edgereid_runtime.arrays import NamedArrays, Pixels, compute_row_cosines
from edgereid_runtime.backends.protocol import Backend, is_bf16, parse_gpu_index
from edgereid_runtime.backends.registry import get_model_suffix, open_backend
from edgereid_runtime.embedding.self_test import draw_test_frames, run_self_test
from edgereid_runtime.errors import CheckError, EdgeReidError
from edgereid_runtime.formats.graph import build_graph_inputs, compute_output_vectors
from edgereid_runtime.formats.manifest import AnyManifest, DetectorManifest
from edgereid_runtime.system.extras import require_modules
from edgereid_runtime.system.files import atomic_write
from edgereid_runtime.system.fork import ForkGuard
from edgereid_runtime.system.hardware import count_usable_cores
from edgereid_runtime.system.timing import time_interleaved

BackendName = Literal["onnxruntime", "openvino"]

FP16_MIN_COSINE = 0.999
LONG_JOB_CROPS = 512  # enough to amortize OpenVINO's compilation
_TUNING_BATCH_SIZES = (1, 2, 4)  # typical of live video
_TUNING_ROUNDS = 4
_MAX_LATENCY_RATIO = 0.97  # OpenVINO's latency over ONNX Runtime's
_LOW_LIGHT_DIVISOR = 16

log = logging.getLogger(__name__)


def resolve_backend_name(
    path: Path, device: str | None, backend: BackendName | None
) -> BackendName | Literal["auto"] | None:
    """Validates `backend`, or else EDGEREID_BACKEND, for a model file and a device.

    Returns:
        The requested name, "auto" if auto-tuning is to select the backend, or None if only one is available.
    """
    is_onnx = get_model_suffix(path) == ".onnx"
    is_onnx_on_cpu = is_onnx and parse_gpu_index(device or "cpu") is None
    name = backend or (os.environ.get("EDGEREID_BACKEND") if is_onnx_on_cpu else None)
    if not name:
        return "auto" if is_onnx_on_cpu and importlib.util.find_spec("openvino") else None
    if name not in get_args(BackendName):
        source = "`backend=...`" if backend else "EDGEREID_BACKEND"
        raise EdgeReidError(f'{source} must be "onnxruntime" or "openvino", not {name!r}.')
    if not is_onnx:
        raise EdgeReidError(f'`backend="{name}"` applies only to an .onnx file. Leave it out for {path}.')
    if name == "onnxruntime":
        return "onnxruntime"
    if not is_onnx_on_cpu:
        raise EdgeReidError(f'`backend="openvino"` runs on the CPU. Leave it out to use `device="{device}"`.')
    return "openvino"


def get_reference_backend_name(path: str | os.PathLike[str]) -> BackendName | None:
    """Returns the `backend` argument with which a model file of any type reproduces its export-time arithmetic."""
    return "onnxruntime" if get_model_suffix(Path(path)) == ".onnx" else None


def reaches_long_job_crop_count(sequences: Iterable[object]) -> bool:
    """Returns whether the sequences that have a length total at least `LONG_JOB_CROPS` crops."""
    return sum(len(sequence) for sequence in sequences if isinstance(sequence, Sized)) >= LONG_JOB_CROPS


def open_openvino_in_accurate_precision(path: Path, threads: int | None, allow_bf16: bool = True) -> Backend:
    """Loads a model on OpenVINO: in bf16 if that meets the minimum cosine, in low light too, and otherwise in FP32."""
    require_modules("openvino")
    from edgereid_runtime.backends.openvino import OpenVinoBackend

    backend = OpenVinoBackend(path, threads, allow_bf16)
    if not backend.bf16:
        return backend
    images = draw_test_frames(backend.manifest)
    # The rounding error of bf16 is largest in dim grayscale.
    low_light_images = (images.mean(axis=3, keepdims=True) / _LOW_LIGHT_DIVISOR).astype(np.uint8).repeat(3, axis=3)
    with closing(open_backend(path, "cpu", threads)) as reference:
        if all(_meets_min_cosine(backend, reference, frames) for frames in (low_light_images, images)):
            return backend
    backend.close()
    return OpenVinoBackend(path, threads)


def select_fastest_backend(reference: Backend, path: Path, threads: int | None) -> Backend:
    """Returns the model on OpenVINO if that is accurate and faster. Otherwise, or on an error, returns `reference`.

    The result is cached if the user's cache directory is writable, so later runs skip the timing and select the same
    backend.

    Args:
        reference: The model on ONNX Runtime. The returned backend takes ownership of it.
        path: The file that `reference` was loaded from.
        threads: The number of CPU threads, or None for one per core.
    """
    try:
        cache_path = _get_backend_selection_cache_path(reference.manifest, threads or count_usable_cores())
        cached_label = cache_path.read_bytes() if os.access(cache_path, os.R_OK) else b""
        if cached_label == _format_name_and_arithmetic(reference):
            return reference
        candidate = open_openvino_in_accurate_precision(path, threads, allow_bf16=cached_label != b"OpenVINO")
        _check_candidate_matches_reference(candidate, reference, path)
        is_cached = cached_label == _format_name_and_arithmetic(candidate)
        is_faster = is_cached or _measure_latency_ratio(candidate, reference) < _MAX_LATENCY_RATIO
    except (EdgeReidError, OSError) as error:
        log.debug(f"Selected {reference.name}: {error}")
        return reference
    if not is_cached:
        with suppress(EdgeReidError), atomic_write(cache_path) as temporary_path:
            temporary_path.write_bytes(_format_name_and_arithmetic(candidate if is_faster else reference))
    return _ForkSafeBackend(candidate, reference) if is_faster else reference


class _ForkSafeBackend:
    """Runs `backend`, or `fallback` in a forked child, where OpenVINO's worker threads do not exist."""

    def __init__(self, backend: Backend, fallback: Backend) -> None:
        self.manifest, self.name, self.bf16 = backend.manifest, backend.name, is_bf16(backend)
        self.device, self.max_batch = backend.device, backend.max_batch
        self._backend, self._fallback, self._fork_guard = backend, fallback, ForkGuard()

    def run(self, inputs: NamedArrays) -> NamedArrays:
        """Runs one inference."""
        return (self._fallback if self._fork_guard.is_inherited else self._backend).run(inputs)

    def close(self) -> None:
        """Closes both backends."""
        self._backend.close()
        self._fallback.close()


def _check_candidate_matches_reference(candidate: Backend, reference: Backend, path: Path) -> None:
    """Raises EdgeReidError unless `candidate` holds the same model as `reference` and reproduces its outputs."""
    manifest = reference.manifest
    if candidate.manifest != manifest:
        raise EdgeReidError(f"{path} has changed since it was loaded.")
    run_self_test(candidate)
    if not _meets_min_cosine(candidate, reference, draw_test_frames(manifest)):
        raise CheckError(f"The mean cosine between {candidate.name} and {reference.name} is too low for {path}.")


def _meets_min_cosine(candidate: Backend, reference: Backend, frames: Pixels) -> bool:
    """Returns whether the mean cosine between the two backends' output vectors for `frames` is high enough."""
    manifest = reference.manifest
    # Two correct runs of an INT8 graph round some values differently, which about doubles the cosine distance.
    min_cosine = FP16_MIN_COSINE**2 if manifest.precision == "int8" else FP16_MIN_COSINE
    inputs = _build_single_frame_inputs(manifest, frames)
    cosines = compute_row_cosines(
        *(compute_output_vectors(manifest, backend.run(inputs)) for backend in (candidate, reference))
    )
    return bool(cosines.mean() >= min_cosine)


def _measure_latency_ratio(candidate: Backend, reference: Backend) -> float:
    """Returns the latency of `candidate` over that of `reference`, averaged over typical batch sizes."""
    manifest = reference.manifest
    frames = draw_test_frames(manifest)
    ratios = []
    for batch_size in (1,) if isinstance(manifest, DetectorManifest) else _TUNING_BATCH_SIZES:
        inputs = _build_single_frame_inputs(manifest, frames[:batch_size])
        calls = [partial(backend.run, inputs) for backend in (candidate, reference)]
        candidate_seconds, reference_seconds = time_interleaved(calls, _TUNING_ROUNDS)
        ratios.append(min(candidate_seconds) / min(reference_seconds))  # the minimum is the least affected by load
    return float(np.mean(ratios))


def _build_single_frame_inputs(manifest: AnyManifest, frames: Pixels) -> NamedArrays:
    return build_graph_inputs(manifest, frames, [[row] for row in range(len(frames))])


def _format_name_and_arithmetic(backend: Backend) -> bytes:
    """Returns the backend's name and arithmetic, as the cache stores them."""
    return backend.name.encode() + (b" in bf16" if is_bf16(backend) else b"")


def _get_backend_selection_cache_path(manifest: AnyManifest, threads: int) -> Path:
    """Returns the path of the cached selection for this model, thread count, host and library installation."""
    specs = [importlib.util.find_spec(package) for package in ("onnxruntime", "openvino")]
    install_times = [Path(spec.origin).stat().st_mtime for spec in specs if spec and spec.origin]
    key = msgspec.json.encode([manifest, threads, platform.node(), install_times])
    return user_cache_path("edgereid", appauthor=False) / "faster" / hashlib.sha256(key).hexdigest()[:32]
