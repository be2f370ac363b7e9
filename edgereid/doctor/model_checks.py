"""Builds, verifies and benchmarks a user's model, each step in a subprocess. It leaves no files."""

import tempfile
from collections.abc import Iterator
from pathlib import Path

from edgereid.doctor.isolation import ProbeResult, run_in_subprocess

_BUILD_TIMEOUT_S = 3600  # a full-size INT8 engine on a small board
_STEP_TIMEOUT_S = 900
_MAX_CROP_COUNT = 8


def run_model_checks(
    model: Path, runs_on_cpu: bool, runs_on_cuda: bool, runs_engines: bool
) -> Iterator[tuple[str, ProbeResult]]:
    """Yields the name and the result of each step that this machine supports."""
    manifest_result = run_in_subprocess(_probe_manifest, model)
    yield "read", manifest_result
    if "error" in manifest_result:
        return
    if model.suffix.lower() == ".plan":
        yield from _run_engine_checks(model)
        return
    is_onnx = model.suffix.lower() == ".onnx"
    if runs_on_cpu or not is_onnx:
        yield "time on the CPU", run_in_subprocess(_measure_latency, model, "cpu", timeout=_STEP_TIMEOUT_S)
    if is_onnx and runs_on_cuda:
        yield "time on the GPU", run_in_subprocess(_measure_latency, model, "cuda", timeout=_STEP_TIMEOUT_S)
    if is_onnx and runs_engines and (manifest_result["precision"], manifest_result["target"]) != ("int8", "cpu"):
        with tempfile.TemporaryDirectory() as directory:
            engine = Path(directory) / "model.plan"
            build_result = run_in_subprocess(_probe_engine_build, model, engine, timeout=_BUILD_TIMEOUT_S)
            yield "build", build_result
            if "error" not in build_result:
                yield from _run_engine_checks(engine)


def _run_engine_checks(engine: Path) -> Iterator[tuple[str, ProbeResult]]:
    check_result = run_in_subprocess(_probe_engine_batch_sizes, engine, timeout=_STEP_TIMEOUT_S)
    yield "check the engine", check_result
    if "error" not in check_result:
        yield "time the engine", run_in_subprocess(_measure_latency, engine, "cuda", timeout=_STEP_TIMEOUT_S)


def _probe_manifest(model: Path) -> ProbeResult:
    from edgereid.deploy.model_metadata import read_model_metadata

    manifest, _ = read_model_metadata(model)
    return {name: getattr(manifest, name) for name in ("model", "height", "width", "window", "precision", "target")}


def _probe_engine_build(model: Path, engine: Path) -> ProbeResult:
    from edgereid_export.tensorrt.engine import build_engine
    from edgereid_runtime.formats.plan import write_plan
    from edgereid_runtime.system.timing import Stopwatch

    with Stopwatch() as stopwatch:
        plan = build_engine(model, engine)
        write_plan(plan)
    library = f"{plan.record.library} {plan.record.library_version}"
    return {"library": library, "seconds": round(stopwatch.seconds, 1)}


def _probe_engine_batch_sizes(engine: Path) -> ProbeResult:
    from edgereid.deploy.batch_check import check_outputs_at_batch_sizes
    from edgereid_runtime.backends.tensorrt.backend import list_padded_batch_sizes
    from edgereid_runtime.embedding.embedder import Embedder

    with Embedder(engine, self_test=False) as embedder:
        sizes = list_padded_batch_sizes(embedder.backend.max_batch)
        return {"batch_sizes": sizes, "lowest_cosine": round(check_outputs_at_batch_sizes(embedder.backend, sizes), 6)}


def _measure_latency(model: Path, device: str) -> ProbeResult:
    """Benchmarks calls with one frame for each of a varying number of tracks, as an application makes them."""
    from edgereid.api.deployment import benchmark

    result = benchmark(model, sequences=_MAX_CROP_COUNT, frames=1, vary=True, seconds=2, device=device)
    latency = {f"{name}_ms": round(getattr(result.latency_ms, name), 2) for name in ("p50", "p95", "p99")}
    execution = {"backend": result.backend, "arithmetic": result.arithmetic}
    return {**execution, "crops": f"1 to {_MAX_CROP_COUNT}", **latency, "simulated": result.simulated}
