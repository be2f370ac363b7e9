"""Builds a TensorRT engine from an exported ONNX file. The graph's types set the engine's precision."""

import hashlib
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from pathlib import Path
from typing import Any

from edgereid_runtime.backends.cuda import Gpu, NoGpuError
from edgereid_runtime.backends.protocol import get_default_batch_size
from edgereid_runtime.backends.tensorrt.library import (
    TURING_COMPUTE_CAPABILITY,
    TensorRt,
    list_installed_libraries,
    load_tensorrt,
)
from edgereid_runtime.errors import EdgeReidError
from edgereid_runtime.formats.graph import get_input_shapes
from edgereid_runtime.formats.manifest import AnyManifest, DetectorManifest
from edgereid_runtime.formats.onnx_structure import read_manifest
from edgereid_runtime.formats.plan import MAX_BATCH, WORKSPACE_MIB, Plan, PlanRecord
from edgereid_runtime.system.extras import GPU_INSTALL_HINT
from edgereid_runtime.system.files import atomic_write

_OPTIMAL_BATCH_SIZE = 8  # one clip, or one new frame for each of eight tracks

ProgressCallback = Callable[[str, int, int], None]  # phase name, completed steps, total steps


class NoBuilderError(EdgeReidError):
    """Reports that no TensorRT on this machine can build an engine."""


def build_engine(
    source: Path,
    path: Path,
    *,
    max_batch: int | None = None,
    gpu_index: int = 0,
    workspace_mib: int = WORKSPACE_MIB,
    on_progress: ProgressCallback = lambda *_: None,
) -> Plan:
    """Builds and returns the plan for `path`. It writes only the timing cache beside `path`, not the plan.

    Args:
        source: The exported ONNX file.
        path: The plan's destination.
        max_batch: The maximum number of frames per call, from one window to `MAX_BATCH`. The default suits a GPU.
        gpu_index: The GPU to build for.
        workspace_mib: The scratch memory that TensorRT may use, in MiB.
        on_progress: A callback that takes a phase's name, its completed steps and its total steps.

    Raises:
        NoBuilderError: No TensorRT is installed, or it lacks a GPU that it can build for.
        EdgeReidError: The file is not an export that TensorRT can build, or `max_batch` is out of range.
    """
    manifest = read_manifest(source)
    if (manifest.precision, manifest.target) == ("int8", "cpu"):
        raise EdgeReidError(
            f"{source} is an INT8 export for CPUs, which TensorRT cannot use. Export it again with "
            '`precision="int8"` `data="DIR"` `target="tensorrt"`.'
        )
    max_batch = max_batch or get_default_batch_size(manifest, on_gpu=True)
    if not manifest.window <= max_batch <= MAX_BATCH:
        raise EdgeReidError(
            f"`max_batch={max_batch}` is out of range. Pass {manifest.window} (one window) to {MAX_BATCH} frames."
        )
    tensorrt, gpu = _select_builder(gpu_index)
    with gpu.make_current() if gpu else nullcontext():
        api = tensorrt.api
        builder = api.Builder(tensorrt.logger)
        network = builder.create_network(1 << int(api.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
        parser = api.OnnxParser(network, tensorrt.logger)  # holds the weights until the build ends
        if not parser.parse_from_file(str(source)):
            errors = [str(parser.get_error(index)) for index in range(parser.num_errors)]
            reasons = "; ".join(" ".join(error.split()) for error in errors)
            raise EdgeReidError(f"TensorRT cannot parse {source}: {reasons or tensorrt.pop_errors()}")

        config = _create_builder_config(builder, api, workspace_mib)
        if tensorrt.name == "tensorrt_rtx":  # a CUDA graph cannot capture allocations at run time
            config.set_flag(api.BuilderFlag.REQUIRE_USER_ALLOCATION)
        if config.add_optimization_profile(_create_optimization_profile(builder, manifest, max_batch)) < 0:
            raise EdgeReidError(f"TensorRT refused the profile for `max_batch={max_batch}`: {tensorrt.pop_errors()}")
        timing_path = path.with_suffix(".timing")
        # TensorRT-RTX does not time tactics during a build.
        timing_cache = _attach_timing_cache(config, timing_path) if tensorrt.name == "tensorrt" else None

        tensorrt.pop_errors()
        with _create_progress_monitor(api, on_progress) as config.progress_monitor:
            serialized = builder.build_serialized_network(network, config)
        if serialized is None:
            raise EdgeReidError(f"TensorRT cannot build {source}: {tensorrt.pop_errors()}")
        if timing_cache is not None:
            with atomic_write(timing_path) as temporary_path:
                temporary_path.write_bytes(bytes(config.get_timing_cache().serialize()))
        engine = bytes(serialized)

    record = PlanRecord(
        sha256=hashlib.sha256(engine).hexdigest(),
        library=tensorrt.name,
        library_version=tensorrt.version,
        gpu=gpu.name if gpu else None,
        compute_capability=gpu.compute_capability if gpu else None,
        max_batch=max_batch,
        manifest=manifest,
    )
    return Plan(path, engine, record)


def _select_builder(gpu_index: int) -> tuple[TensorRt, Gpu | None]:
    """Returns the library to build with, and the GPU if there is one.

    TensorRT needs the GPU that it builds for. TensorRT-RTX needs none.
    """
    if not (libraries := list_installed_libraries()):
        raise NoBuilderError(
            f'No TensorRT is installed. Run {GPU_INSTALL_HINT}; for an RTX card, pip install "edgereid[rtx]" will do. '
            "On a Jetson, make the environment with --system-site-packages."
        )
    try:
        gpu = Gpu(gpu_index)
    except NoGpuError as error:
        if "tensorrt_rtx" not in libraries or gpu_index:
            raise NoBuilderError(str(error)) from error
        return load_tensorrt("tensorrt_rtx"), None
    if libraries == ["tensorrt_rtx"] and gpu.compute_capability == TURING_COMPUTE_CAPABILITY:
        raise NoBuilderError(f"TensorRT-RTX has no FP32 matrix product for {gpu.name}. Run {GPU_INSTALL_HINT}.")
    return load_tensorrt(libraries[0]), gpu


def _create_builder_config(builder: Any, api: Any, workspace_mib: int) -> Any:
    config = builder.create_builder_config()
    config.set_memory_pool_limit(api.MemoryPoolType.WORKSPACE, workspace_mib * 2**20)
    config.profiling_verbosity = api.ProfilingVerbosity.DETAILED  # lets trtexec show each layer's precision
    config.clear_flag(api.BuilderFlag.TF32)  # layers that stay in FP32 need its full precision
    return config


def _create_optimization_profile(builder: Any, manifest: AnyManifest, max_batch: int) -> Any:
    optimal_size = 1 if isinstance(manifest, DetectorManifest) else max(_OPTIMAL_BATCH_SIZE, manifest.window)
    optimal_shapes = get_input_shapes(manifest, min(max_batch, optimal_size))
    profile = builder.create_optimization_profile()
    for name, max_shape in get_input_shapes(manifest, max_batch).items():
        profile.set_shape(name, (1, *max_shape[1:]), optimal_shapes[name], max_shape)
    return profile


def _attach_timing_cache(config: Any, path: Path) -> Any:
    """Attaches the timing cache at `path`, or an empty one if that is from another device or version.

    The caller must keep the returned cache alive through the build.
    """
    for serialized in (path.read_bytes() if path.is_file() else b"", b""):
        cache = config.create_timing_cache(serialized)
        if cache is not None and config.set_timing_cache(cache, ignore_mismatch=False):
            return cache
    return None


@contextmanager
def _create_progress_monitor(api: Any, on_progress: ProgressCallback) -> Iterator[Any]:
    """Yields a progress monitor for the builder, which also lets Ctrl-C stop it.

    TensorRT swallows an exception in a callback, so SIGINT cancels the build, and KeyboardInterrupt is raised after.
    """
    interrupted = threading.Event()
    step_counts: dict[str, int] = {}

    class ProgressMonitor(api.IProgressMonitor):  # type: ignore[misc]
        """Forwards the builder's progress to `on_progress`."""

        def __init__(self) -> None:
            api.IProgressMonitor.__init__(self)

        def phase_start(self, phase_name: str, parent_phase: str | None, num_steps: int) -> None:
            """Records the phase's step count, which later callbacks do not receive."""
            step_counts[phase_name] = num_steps
            on_progress(phase_name, 0, num_steps)

        def step_complete(self, phase_name: str, step: int) -> bool:
            """Reports a step, and returns whether the build should continue."""
            on_progress(phase_name, step + 1, step_counts[phase_name])
            return not interrupted.is_set()

        def phase_finish(self, phase_name: str) -> None:
            """Reports all of a phase's steps as completed."""
            on_progress(phase_name, step_counts[phase_name], step_counts[phase_name])

    monitor = ProgressMonitor()
    with ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            previous_handler = signal.signal(signal.SIGINT, lambda *_: interrupted.set())
            stack.callback(signal.signal, signal.SIGINT, previous_handler)
        yield monitor
    if interrupted.is_set():
        raise KeyboardInterrupt
